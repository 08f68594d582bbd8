global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Each server counts its own calls. The name `servers` has the addresses of all, in Compose too.
  - job_name: hone
    dns_sd_configs:
      - {names: [servers], type: A, port: 7374}
