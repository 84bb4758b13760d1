# For `promtool test rules`. Each alert has a case that fires, beside a near miss that does not.
rule_files:
  - ../../deploy/prometheus/alerts.yaml
evaluation_interval: 1m
tests:
  - name: a blind endpoint fires once for all replicas, and a short spell does not
    interval: 1m
    input_series:
      - {series: 'prefixroute_endpoint_blind{instance="r1", model="m", endpoint="a:1"}', values: 1x10}
      - {series: 'prefixroute_endpoint_blind{instance="r2", model="m", endpoint="a:1"}', values: 1x10}
      - {series: 'prefixroute_endpoint_blind{instance="r1", model="m", endpoint="b:1"}', values: 0x2 1x2 0x4}
    alert_rule_test:
      - {alertname: PrefixrouteEndpointBlind, eval_time: 4m}
      - alertname: PrefixrouteEndpointBlind
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, endpoint: "a:1"}
            exp_annotations:
              summary: a:1 gets requests and sends no KV events.
              action: Run `prefixroute doctor`, and check vLLM's --kv-events-config and the path to its event port.

  - name: drift fires for audits and for a tokenizer mismatch
    interval: 1m
    input_series:
      - {series: 'prefixroute_endpoint_drifting{endpoint="a:1"}', values: 1x12}
      - {series: 'prefixroute_endpoint_tokenizer_mismatch{endpoint="a:1"}', values: 0x12}
      - {series: 'prefixroute_endpoint_drifting{endpoint="b:1"}', values: 0x12}
      - {series: 'prefixroute_endpoint_tokenizer_mismatch{endpoint="b:1"}', values: 1x12}
      - {series: 'prefixroute_endpoint_drifting{endpoint="c:1"}', values: 0x12}
      - {series: 'prefixroute_endpoint_tokenizer_mismatch{endpoint="c:1"}', values: 0x12}
    alert_rule_test:
      - {alertname: PrefixroutePredictionDrift, eval_time: 9m}
      - alertname: PrefixroutePredictionDrift
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, endpoint: "a:1"}
            exp_annotations:
              summary: a:1 reports other tokens than the router predicts.
              action: &drift Run `prefixroute doctor`, and give the router the tokenizer and chat template that vLLM has.
          - exp_labels: {severity: warning, endpoint: "b:1"}
            exp_annotations:
              summary: b:1 reports other tokens than the router predicts.
              action: *drift

  - name: unscored traffic fires by reason above 5%, and health checks count on neither side
    interval: 1m
    input_series:
      - {series: 'prefixroute_requests_total{outcome="scored"}', values: 0+90x15}
      - {series: 'prefixroute_requests_total{outcome="unknown_model"}', values: 0+6x15}
      - {series: 'prefixroute_requests_total{outcome="bad_json"}', values: 0+4x15}
      - {series: 'prefixroute_requests_total{outcome="unknown_path"}', values: 0+600x15}
      - {series: 'prefixroute_unscored_requests_total{reason="unknown_model"}', values: 0+6x15}
      - {series: 'prefixroute_unscored_requests_total{reason="bad_json"}', values: 0+4x15}
      - {series: 'prefixroute_unscored_requests_total{reason="unknown_path"}', values: 0+600x15}
    alert_rule_test:
      - {alertname: PrefixrouteUnscoredTraffic, eval_time: 9m}
      - alertname: PrefixrouteUnscoredTraffic
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, reason: unknown_model}
            exp_annotations:
              summary: "6% of requests are routed by load alone: unknown_model."
              action: Give such a request to `prefixroute explain`, which says why it has no score.

  - name: a lost gap fires and then clears, and a replayed one never fires
    interval: 1m
    input_series:
      - {series: 'prefixroute_event_gaps_total{endpoint="a:1", outcome="lost"}', values: 0x4 1x25}
      - {series: 'prefixroute_event_gaps_total{endpoint="b:1", outcome="lost"}', values: 0x30}
      - {series: 'prefixroute_event_gaps_total{endpoint="b:1", outcome="replayed"}', values: 0+3x30}
    alert_rule_test:
      - {alertname: PrefixrouteEventsLost, eval_time: 4m}
      - alertname: PrefixrouteEventsLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, endpoint: "a:1"}
            exp_annotations:
              summary: KV events from a:1 were lost, so its blocks are being learnt again.
              action: Set replay_endpoint in vLLM's --kv-events-config, or raise buffer_steps there.
      - {alertname: PrefixrouteEventsLost, eval_time: 21m}

  - name: slow decisions fire for the replica where 2% are slow, not where 0.5% are
    interval: 1m
    input_series:
      - {series: 'prefixroute_decision_seconds_bucket{instance="r1", le="0.05"}', values: 0+980x15}
      - {series: 'prefixroute_decision_seconds_bucket{instance="r1", le="0.1"}', values: 0+1000x15}
      - {series: 'prefixroute_decision_seconds_bucket{instance="r1", le="+Inf"}', values: 0+1000x15}
      - {series: 'prefixroute_decision_seconds_bucket{instance="r2", le="0.05"}', values: 0+995x15}
      - {series: 'prefixroute_decision_seconds_bucket{instance="r2", le="0.1"}', values: 0+1000x15}
      - {series: 'prefixroute_decision_seconds_bucket{instance="r2", le="+Inf"}', values: 0+1000x15}
    alert_rule_test:
      - {alertname: PrefixrouteSlowDecisions, eval_time: 9m}
      - alertname: PrefixrouteSlowDecisions
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: r1}
            exp_annotations:
              summary: 1% of decisions on r1 take over 75ms.
              action: Check the router's CPU. Add replicas, or lower max_prompt_chars if tokenizing is the slow part.

  - name: absent fires when the last replica has gone
    interval: 1m
    input_series:
      - {series: 'prefixroute_build_info{instance="r1"}', values: 1 stale}
      - {series: 'prefixroute_build_info{instance="r2"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: PrefixrouteAbsent, eval_time: 14m}
      - alertname: PrefixrouteAbsent
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No router is being scraped. If none runs, Envoy routes by load alone.
              action: Read the router's log, and check its scrape target.
