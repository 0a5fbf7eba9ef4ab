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
  triggers:
    # The fleet's own signal covers all of a model's versions, priorities and sequences, and needs no API key.
    - type: metrics-api
      metadata:
        # KEDA runs in another namespace, so the address names this one.
        url: http://metrics.inferfleet.svc:8002/metrics
        format: prometheus
        valueLocation: inferfleet_queue_wanted_instances{model="add_one"}
        # The instances that one worker runs: the `count` of the model's instance_group, times the pod's GPUs if it has any.
        targetValue: "1"
    # The signal above keeps one instance for jobs. This would add a worker for every 10,000 that wait.
    # - type: metrics-api
    #   metadata:
    #     url: http://metrics.inferfleet.svc:8002/metrics
    #     format: prometheus
    #     valueLocation: inferfleet_queue_background_depth{model="add_one"}
    #     targetValue: "10000"
