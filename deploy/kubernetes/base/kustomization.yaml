# The server and a fixed number of GPU workers. docs/deploy.md is the manual.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hone
resources:
  - namespace.yaml
  - server.yaml
  - worker.yaml
  - network-policy.yaml
# Name the registry to which you pushed the images.
images:
  - {name: hone-server, newName: registry.example/hone-server, newTag: "0.1.0"}
  - {name: hone-worker, newName: registry.example/hone-worker, newTag: "0.1.0"}
