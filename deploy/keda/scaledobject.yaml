# Scales the engines on the router's queue. docs/scaling.md explains the triggers.
# Change the Deployment's name, the replica counts and Prometheus's address. If that Prometheus watches
# several pools, add this pool's `namespace` label to each selector.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef:
    name: vllm
  # With no engine the router holds each request for its longest wait, which wakes the pool. Give it as long
  # as an engine takes to start (`queue.max_wait_seconds`), or keep at least one engine here.
  minReplicaCount: 0
  pollingInterval: 5
  # The last engine goes once no trigger has been above 0 for this long. It must outlast an engine's start.
  cooldownPeriod: 1800
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # An engine that goes takes its KV cache with it, so they go slowly.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      name: waiting
      # The query's result is divided among the engines.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus:9090
        # Each replica holds its own requests, and all read the same count from an engine.
        query: |
          sum(avg_over_time(prefixroute_queue_requests[1m]))
            + (sum(max by (endpoint) (avg_over_time(prefixroute_engine_waiting_requests[1m]))) or vector(0))
        threshold: "4"
        # With no router to scrape, keep the engines as they are.
        ignoreNullValues: "false"
    - type: prometheus
      name: saturation
      metricType: Value
      metadata:
        serverAddress: http://prometheus:9090
        query: max(avg_over_time(prefixroute_saturation[2m]))
        threshold: "0.7"
        ignoreNullValues: "false"
    # Light traffic neither waits nor saturates. This keeps one engine for it, and never asks for a second.
    - type: prometheus
      name: traffic
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus:9090
        query: |
          (sum(rate(prefixroute_requests_total[5m])) or vector(0))
            + (sum(prefixroute_in_flight_requests) or vector(0))
        threshold: "1000000"
