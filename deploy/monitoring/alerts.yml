# For one target with the job name "inferfleet". docs/operate.md lists them.
groups:
  - name: inferfleet
    rules:
      - alert: InferfleetMetricsAway
        expr: up{job="inferfleet"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The role that serves the metrics does not answer, so no other alert can fire.

      # Depths are left out while NATS is away, and the count of sequences while Redis is.
      - alert: InferfleetNatsAway
        expr: count(inferfleet_instances_ready) unless count(nv_inference_pending_request_count)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: NATS does not answer, so nothing can be served.

      - alert: InferfleetRedisAway
        expr: |
          (count(inferfleet_sequences_lost_total) unless count(inferfleet_sequences_active))
            and count(nv_inference_pending_request_count)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Redis does not answer, so sequences cannot be served.

      # An idle model may have no instance: it is scaled to zero.
      - alert: InferfleetNoInstance
        expr: inferfleet_queue_wanted_instances > 0 and on (model) sum by (model) (inferfleet_instances_ready) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} has requests and no instance. `inferfleet status` says why."

      - alert: InferfleetTooFewInstances
        expr: inferfleet_queue_wanted_instances > on (model) (sum by (model) (inferfleet_instances_ready) > 0)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} has fewer instances than the {{ $value }} that its load needs."

      - alert: InferfleetLongWait
        expr: inferfleet_queue_oldest_age_seconds > 30
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A request for {{ $labels.model }} has waited {{ $value }} s. `inferfleet doctor` says why."

      - alert: InferfleetRequestsRejected
        expr: |
          sum by (model) (rate(nv_inference_request_failure{reason="REJECTED"}[5m]))
            / (sum by (model) (rate(nv_inference_request_success[5m])) + sum by (model) (rate(nv_inference_request_failure[5m])))
            > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} time out or are refused."

      - alert: InferfleetModelErrors
        expr: |
          sum by (model) (rate(nv_inference_request_failure{reason="BACKEND"}[5m]))
            / (sum by (model) (rate(nv_inference_request_success[5m])) + sum by (model) (rate(nv_inference_request_failure[5m])))
            > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: InferfleetInstancesDying
        expr: sum by (model) (increase(inferfleet_instance_restarts_total[15m])) >= 3
        labels: { severity: warning }
        annotations:
          summary: "Instances of {{ $labels.model }} keep dying. Their worker's log has the cause."

      - alert: InferfleetDeadLetters
        expr: sum by (model) (increase(inferfleet_dead_letters_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A request kept killing instances of {{ $labels.model }}. `inferfleet dead-letters` lists it."

      - alert: InferfleetOutOfMemory
        expr: sum by (model) (increase(inferfleet_out_of_memory_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A batch of {{ $labels.model }} ran out of memory. Lower its max_batch_size."

      - alert: InferfleetSequencesWaiting
        expr: sum by (model) (inferfleet_sequences_waiting) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} sequences of {{ $labels.model }} wait for a slot."

      - alert: InferfleetSequencesLost
        expr: sum by (model) (increase(inferfleet_sequences_lost_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Sequences of {{ $labels.model }} have lost their state."

      - alert: InferfleetKvCacheTooSmall
        expr: sum by (model) (rate(inferfleet_llm_preemptions_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Requests for {{ $labels.model }} keep giving up their KV cache, and computing it again."
