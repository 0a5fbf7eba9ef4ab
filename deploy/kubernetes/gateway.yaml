apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: { app: gateway }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app: gateway }
  template:
    metadata:
      labels: { app: gateway }
    spec:
      # A Service's variables can have the names of flags' variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true }
      # Above the pause and the drain together.
      terminationGracePeriodSeconds: 45
      containers:
        - name: gateway
          image: inferfleet
          # Without a CPU limit, the default would follow the node's cores. Raise the requests below with it.
          args: [gateway, --http-port, "8000", --grpc-port, "8001", --gateway-processes, "1"]
          envFrom:
            - configMapRef: { name: fleet }
            - secretRef: { name: brokers }
            # INFERFLEET_INFER_KEYS and INFERFLEET_MANAGE_KEYS. Without it, the whole cluster may call and manage.
            - secretRef: { name: api-keys, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          # Not /v2/health/ready: that fails while there is no worker, and only a request brings one.
          readinessProbe:
            httpGet: { path: /v2/health/connected, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            # Every gateway loses NATS when it restarts, and they stay in the Service if it is back within 10 s.
            failureThreshold: 3
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            initialDelaySeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # It serves on until the Service has stopped sending to it.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: { cpu: 500m, memory: 256Mi }
