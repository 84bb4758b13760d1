# docs/monitoring.md says what to do about each. tests/deploy/alert_cases.yaml tests them.
groups:
  - name: prefixroute
    rules:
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
      - alert: PrefixrouteUnscoredTraffic
        expr: |
          sum by (namespace, job, reason) (
            rate(prefixroute_unscored_requests_total{reason!~"no_body|unknown_path"}[5m])
          )
            / on (namespace, job) group_left ()
          sum by (namespace, job) (rate(prefixroute_requests_total{outcome!~"no_body|unknown_path"}[5m]))
            > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are routed by load alone: {{ $labels.reason }}."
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

      # Envoy goes on without a router, so no client will tell you.
      - alert: PrefixrouteAbsent
        expr: absent(prefixroute_build_info)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No router is being scraped. If none runs, Envoy routes by load alone.
          action: Read the router's log, and check its scrape target.
