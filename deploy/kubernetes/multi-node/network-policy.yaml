# Ranks talk on any port, without TLS or tokens, so only workers may reach workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ranks
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: hone-worker}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: hone-worker}
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: hone-worker}
