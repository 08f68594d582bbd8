# `watched`, with two servers on your PostgreSQL and your bucket, which the secret `engines` names.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hone
resources:
  - ../watched
  - servers.yaml
patches:
  - path: server.yaml
configMapGenerator:
  - name: prometheus
    behavior: merge
    files: [prometheus.yml]
