apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 1
  # There may be no spare GPU on which a new worker could start before an old one stops.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: hone-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hone-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than HONE_STOP_SECONDS, in which an evicted worker saves its job.
      terminationGracePeriodSeconds: 330
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: hone-worker
          env:
            - {name: HONE_SERVER, value: "server:7373"}
            - {name: HONE_CREDENTIALS, value: /run/secrets/worker}
            # With `auto`, a worker that could not use its GPU would train on the CPU.
            - {name: HONE_DEVICE, value: "cuda:0"}
            - {name: HONE_STOP_SECONDS, value: "300"}
            - {name: HONE_CACHE_SIZE, value: 40GiB}
          startupProbe:
            exec: {command: [hone-worker, health]}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec: {command: [hone-worker, health]}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: "3", memory: 24Gi, ephemeral-storage: 80Gi}
            # The worker sizes its checkpoint buffers by the memory limit.
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: work, mountPath: /var/lib/hone}
            - {name: credentials, mountPath: /run/secrets/worker, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: work
          emptyDir: {}
        - name: credentials
          secret: {secretName: worker, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
