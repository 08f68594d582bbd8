# This folder as a ConfigMap, for ../kubernetes/watched.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: grafana
    files:
      - grafana.ini
      - provisioning/datasources/prometheus.yaml
      - provisioning/dashboards/hone.yaml
      - dashboards/fleet.json
      - dashboards/job.json
