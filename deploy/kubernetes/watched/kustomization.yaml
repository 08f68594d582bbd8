# The base, with a Prometheus and a Grafana of its own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hone
resources:
  - ../base
  - ../../prometheus
  - ../../grafana
  - prometheus.yaml
  - grafana.yaml
