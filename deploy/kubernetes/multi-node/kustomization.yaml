# `watched`, with two machines of eight GPUs that can share one job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hone
resources:
  - ../watched
  - network-policy.yaml
patches:
  - path: worker.yaml
