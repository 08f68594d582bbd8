apiVersion: v1
kind: Service
metadata:
  name: servers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: hone-server}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: hone-server}
---
# The usual ports of PostgreSQL, S3 and MinIO. Narrow this to your engines' addresses.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engines
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: hone-server}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 5432}, {port: 443}, {port: 9000}]
