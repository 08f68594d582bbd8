# `watched`, with workers that KEDA starts as jobs come.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hone
resources:
  - ../watched
  - scaled-job.yaml
replicas:
  - {name: worker, count: 0}
# The pod is described once, in ../base/worker.yaml.
replacements:
  - source: {kind: Deployment, name: worker, fieldPath: spec.template}
    targets:
      - select: {kind: ScaledJob}
        fieldPaths: [spec.jobTargetRef.template]
# Unlike `patches`, these run after the replacements.
transformers:
  - leave-when-idle.yaml
