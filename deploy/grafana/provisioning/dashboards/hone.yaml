apiVersion: 1
providers:
  - name: Hone
    type: file
    folder: Hone
    options:
      path: /etc/grafana/dashboards
