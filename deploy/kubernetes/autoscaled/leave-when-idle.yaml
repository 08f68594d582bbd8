# A worker ends itself once it is idle, so nothing that scales has a reason to evict it.
apiVersion: builtin
kind: PatchTransformer
metadata:
  name: leave-when-idle
target: {kind: ScaledJob}
patch: |
  - op: add
    path: /spec/jobTargetRef/template/spec/containers/0/env/-
    value: {name: HONE_EXIT_WHEN_IDLE, value: "300"}
  - op: add
    path: /spec/jobTargetRef/template/spec/restartPolicy
    value: Never
  - op: add
    path: /spec/jobTargetRef/template/metadata/annotations
    value:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      karpenter.sh/do-not-disrupt: "true"
