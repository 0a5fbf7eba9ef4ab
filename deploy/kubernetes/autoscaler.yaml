# Copy this and worker.yaml for each model.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker-add-one
spec:
  scaleTargetRef:
    name: worker-add-one
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 2
  cooldownPeriod: 300
  # One for each consumer that callers use. A sequence model has only `sequences`.
  triggers:
    - type: nats-jetstream
      metadata:
        # KEDA runs in another namespace, so the address names this one.
        natsServerMonitoringEndpoint: nats.inferfleet.svc:8222
        account: $G
        stream: inferfleet_add_one
        consumer: default
        # Waiting and running requests for each worker.
        lagThreshold: "16"
        activationLagThreshold: "0"
    # Requests that name version 1.
    - type: nats-jetstream
      metadata:
        natsServerMonitoringEndpoint: nats.inferfleet.svc:8222
        account: $G
        stream: inferfleet_add_one
        consumer: v1
        lagThreshold: "16"
        activationLagThreshold: "0"
