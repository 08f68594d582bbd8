# Scaling a Deployment down would end busy workers and idle ones alike. A ScaledJob only starts them.
apiVersion: keda.sh/v1alpha1
kind: ScaledJob
metadata:
  name: worker
spec:
  maxReplicaCount: 8
  pollingInterval: 15
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 3
  # Otherwise any change to this object would delete the running workers.
  rollout: {strategy: gradual}
  jobTargetRef:
    # KEDA replaces a worker that failed, if one is still needed.
    backoffLimit: 0
    template: {}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.hone.svc:9090
        # One worker a job. KEDA subtracts the workers that it has started, so running jobs count,
        # and a job is PREPARING until it has had a worker.
        query: sum(max by (state) (hone_jobs{state=~"PREPARING|QUEUED|RUNNING"}))
        threshold: "1"
        ignoreNullValues: "false"
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: keda
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: prometheus}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9090}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: keda}
