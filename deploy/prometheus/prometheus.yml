global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Workers open no port: the server speaks for them. It is `server` in Compose and in Kubernetes.
  - job_name: hone
    static_configs:
      - targets: ["server:7374"]
