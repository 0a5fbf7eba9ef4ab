# It has no `replicas`, which are the autoscaler's to set, and no preStop pause, since no Service sends to it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-add-one
spec:
  selector:
    matchLabels: { app: worker, model: add-one }
  template:
    metadata:
      labels: { app: worker, model: add-one }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true }
      # The pod's first process then collects the ended processes that a model has left.
      shareProcessNamespace: true
      # Above the drain.
      terminationGracePeriodSeconds: 45
      containers:
        - name: worker
          image: inferfleet
          args: [worker, --model-repository, /models, --models, add_one]
          envFrom:
            - configMapRef: { name: fleet }
            - secretRef: { name: brokers }
          resources:
            requests: { cpu: "1", memory: 512Mi }
            # A worker sizes its models' thread pools by this.
            limits: { cpu: "2" }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models, readOnly: true }
