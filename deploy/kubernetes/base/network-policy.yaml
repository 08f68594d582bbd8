# Nothing passes but DNS, and what the other policies allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    # To any address, since some clusters answer on the node.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: server
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: hone-server}
  policyTypes: [Ingress]
  ingress:
    # TLS and tokens guard the APIs and the page. Nothing but this policy guards the metrics.
    - ports: [{port: 7373}, {port: 7375}]
    - ports: [{port: 7374}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: hone-worker}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 7373}]
      to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: hone-server}
    # The Hub has no fixed addresses, so this is HTTPS to all that are not private or link-local.
    - ports: [{port: 443}]
      to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock:
            cidr: 2000::/3
