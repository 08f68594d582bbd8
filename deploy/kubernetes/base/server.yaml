apiVersion: v1
kind: Service
metadata:
  name: server
  labels: {app.kubernetes.io/name: hone-server}
spec:
  selector: {app.kubernetes.io/name: hone-server}
  ports:
    - {name: api, port: 7373, targetPort: api}
    - {name: metrics, port: 7374, targetPort: metrics}
    - {name: web, port: 7375, targetPort: web}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: server
spec:
  # One server owns this volume; ../two-servers has more.
  replicas: 1
  serviceName: server
  selector:
    matchLabels: {app.kubernetes.io/name: hone-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hone-server}
    spec:
      automountServiceAccountToken: false
      # A Service named hone-* would become HONE_* variables, which the programs read as flags.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every start would walk all the blobs, and open them to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: hone-server
          env:
            - {name: HONE_CREDENTIALS, value: /run/secrets/server}
          ports:
            - {name: api, containerPort: 7373}
            - {name: metrics, containerPort: 7374}
            - {name: web, containerPort: 7375}
          startupProbe:
            exec: {command: [hone-server, health]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 300
          livenessProbe:
            exec: {command: [hone-server, health]}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The data folder lies one level down, where the server makes it private.
            - {name: data, mountPath: /var/lib/hone}
            - {name: credentials, mountPath: /run/secrets/server, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # A secret's files belong to root, and are read through fsGroup.
        - name: credentials
          secret: {secretName: server, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
