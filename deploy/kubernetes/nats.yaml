apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  selector: { app: nats }
  ports:
    - { name: client, port: 4222, targetPort: client }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nats
data:
  nats.conf: |
    authorization { user: fleet, password: $PASSWORD }
    # Monitoring takes no password and shows inboxes that must stay secret, so only this pod can reach it.
    http: "127.0.0.1:8222"
    jetstream {
      # A power cut loses about this much of what was acknowledged. The default is two minutes.
      sync_interval: "1s"
      # The default follows the disk that is free at each start, and queues that no longer fit are then left out.
      max_file_store: 1024TB
    }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
spec:
  serviceName: nats
  replicas: 1
  selector:
    matchLabels: { app: nats }
  template:
    metadata:
      labels: { app: nats }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: nats
          # The default variant has no wget for the probe.
          image: nats:2.12-alpine
          # NATS would accept an empty password.
          command: [sh, -c, ': "${PASSWORD:?}" && exec "$0" "$@"', nats-server]
          args: [--config, /etc/inferfleet/nats.conf, --jetstream, --store_dir, /data,
                 --addr, 0.0.0.0, --port, "4222"]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: { name: brokers, key: INFERFLEET_NATS_PASSWORD }
          ports:
            - { name: client, containerPort: 4222 }
          # Without the query, one damaged queue would take the only server out of the Service.
          readinessProbe:
            exec:
              command: [wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz?js-server-only=true"]
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: config, mountPath: /etc/inferfleet, readOnly: true }
      volumes:
        - name: config
          configMap: { name: nats }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
