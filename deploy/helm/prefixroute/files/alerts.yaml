# Copied from deploy/prometheus/alerts.yaml by `python -m deploy.generate`.
# docs/monitoring.md says what to do about each. tests/deploy/alert_cases.yaml tests them.
groups:
  - name: prefixroute
    rules:
      # An ejected endpoint is tried again now and then. The window bridges those tries.
      - alert: PrefixrouteEndpointEjected
        expr: max by (namespace, job, model, endpoint) (max_over_time(prefixroute_endpoint_ejected[2m])) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.endpoint }} is ejected: it passes its health check, but does not serve requests."
          action: Run `prefixroute status` for the reason, and read that engine's log.

      # The router never ejects a whole pool, so this is the alert for a fault that all engines share.
      # Every replica reads the same counts from an engine, so the largest stands for all.
      - alert: PrefixrouteEnginesFailing
        expr: |
          sum by (namespace, job, model) (
            max without (instance, pod) (rate(prefixroute_engine_responses_total{status="5xx"}[5m]))
          )
            /
          sum by (namespace, job, model) (
            max without (instance, pod) (rate(prefixroute_engine_responses_total[5m]))
          )
            > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The engines of {{ $labels.model }} answer {{ $value | humanizePercentage }} of requests with 5xx."
          action: Read the engines' logs. If they answer 503 because their queues are full, add engines.

      - alert: PrefixroutePicksNotFollowed
        expr: max by (namespace, job) (prefixroute_picks_not_followed) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The proxy sends requests to other engines than the router picks.
          action: Check that the proxy routes by x-gateway-destination-endpoint, and knows the router's endpoints.

      - alert: PrefixrouteOverloaded
        expr: |
          sum by (namespace, job, instance) (rate(prefixroute_unscored_requests_total{reason="overloaded"}[5m]))
            /
          sum by (namespace, job, instance) (rate(prefixroute_requests_total[5m]))
            > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot keep up, and routes {{ $value | humanizePercentage }} of requests without token ids."
          action: Check the router's CPU and prefixroute_body_bytes. Add replicas that decide.

      # Waiting is normal under load. This counts the requests that found no room in time, or no place.
      - alert: PrefixrouteQueueOverflowing
        expr: |
          sum by (namespace, job) (
            rate(prefixroute_queue_exits_total{reason=~"overdue|full|refused_overdue|refused_full"}[5m])
          )
            /
          sum by (namespace, job) (rate(prefixroute_requests_total[5m]))
            > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The engines cannot keep up, so requests outstay the router's queue or find it full.
          action: Add engines, or have the autoscaler count prefixroute_queue_requests.

      - alert: PrefixrouteEndpointBlind
        expr: max by (namespace, job, model, endpoint) (prefixroute_endpoint_blind) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.endpoint }} gets requests and sends no KV events."
          action: Run `prefixroute doctor`, and check vLLM's --kv-events-config and the path to its event port.

      - alert: PrefixroutePredictionDrift
        expr: |
          max by (namespace, job, model, endpoint) (
            prefixroute_endpoint_drifting + prefixroute_endpoint_tokenizer_mismatch
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.endpoint }} reports other tokens than the router predicts."
          action: Run `prefixroute doctor`, and give the router the tokenizer and chat template that vLLM has.

      # Health checks and model listings have no prompt, so they count on neither side.
      # `tokenize: none` says that a model is unscored on purpose.
      - alert: PrefixrouteUnscoredTraffic
        expr: |
          sum by (namespace, job, reason) (
            rate(prefixroute_unscored_requests_total{reason!~"no_body|unknown_path|no_tokenizer"}[5m])
          )
            / on (namespace, job) group_left ()
          sum by (namespace, job) (rate(prefixroute_requests_total{outcome!~"no_body|unknown_path"}[5m]))
            > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are routed without token ids: {{ $labels.reason }}."
          action: Give such a request to `prefixroute explain`, which says why it has no score.

      - alert: PrefixrouteEventsLost
        expr: |
          max by (namespace, job, model, endpoint) (
            increase(prefixroute_event_gaps_total{outcome="lost"}[15m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "KV events from {{ $labels.endpoint }} were lost, so its blocks are being learnt again."
          action: Set replay_endpoint in vLLM's --kv-events-config, or raise buffer_steps there.

      - alert: PrefixrouteSlowDecisions
        expr: |
          histogram_quantile(
            0.99, sum by (namespace, job, instance, le) (rate(prefixroute_decision_seconds_bucket[5m]))
          ) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "1% of decisions on {{ $labels.instance }} take over {{ $value | humanizeDuration }}."
          action: Check the router's CPU. Add replicas, or lower max_prompt_chars if tokenizing is the slow part.

      # The shipped Envoy goes on without a router, so no client would report this.
      - alert: PrefixrouteAbsent
        expr: absent(prefixroute_build_info)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No router is being scraped. If none runs, Envoy routes by load alone.
          action: Read the router's log, and check its scrape target.
