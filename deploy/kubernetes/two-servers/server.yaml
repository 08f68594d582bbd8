apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: server
spec:
  replicas: 2
  # Clients look for a server that is away once a second.
  minReadySeconds: 5
  volumeClaimTemplates: []
  template:
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: hone-server}
      containers:
        - name: server
          envFrom:
            - secretRef: {name: engines}
          env:
            - {name: HONE_SECRET_KEY_FILE, value: /run/secrets/server/secret.key}
          readinessProbe:
            tcpSocket: {port: api}
            periodSeconds: 2
          # The Service must have stopped sending connections before the port closes.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
      volumes:
        # Only files on their way over HTTP lie here.
        - name: data
          emptyDir: {}
