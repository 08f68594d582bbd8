apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: HONE_DEVICE, value: "cuda:0,cuda:1,cuda:2,cuda:3,cuda:4,cuda:5,cuda:6,cuda:7"}
            - name: HONE_RANK_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            requests: {cpu: "32", memory: 256Gi, ephemeral-storage: 400Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # NCCL needs more than a container's 64 MiB.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
