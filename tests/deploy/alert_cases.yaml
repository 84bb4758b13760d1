# For `promtool test rules`. Each alert has a case that fires, beside a near miss that does not.
rule_files:
  - ../../deploy/prometheus/alerts.yaml
evaluation_interval: 1m
tests:
  - name: an endpoint that stays ejected between its tries fires, and one that returns does not
    interval: 1m
    input_series:
      - {series: 'prefixroute_endpoint_ejected{instance="r1", endpoint="a:1"}', values: 1 1 0 1 1 0 1 1}
      - {series: 'prefixroute_endpoint_ejected{instance="r1", endpoint="b:1"}', values: 1 1 0x6}
    alert_rule_test:
      - {alertname: PrefixrouteEndpointEjected, eval_time: 4m}
      - alertname: PrefixrouteEndpointEjected
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, endpoint: "a:1"}
            exp_annotations:
              summary: "a:1 is ejected: it passes its health check, but does not serve requests."
              action: Run `prefixroute status` for the reason, and read that engine's log.

  - name: 5xx above 5% fires for its model, each engine counts once, and clients' errors do not count
    interval: 1m
    input_series:
      - {series: 'prefixroute_engine_responses_total{instance="r1", model="m", endpoint="a:1", status="5xx"}', values: 0+10x12}
      - {series: 'prefixroute_engine_responses_total{instance="r2", model="m", endpoint="a:1", status="5xx"}', values: 0+10x12}
      - {series: 'prefixroute_engine_responses_total{instance="r1", model="m", endpoint="b:1", status="2xx"}', values: 0+90x12}
      - {series: 'prefixroute_engine_responses_total{instance="r1", model="n", endpoint="c:1", status="4xx"}', values: 0+96x12}
      - {series: 'prefixroute_engine_responses_total{instance="r1", model="n", endpoint="c:1", status="5xx"}', values: 0+4x12}
    alert_rule_test:
      - {alertname: PrefixrouteEnginesFailing, eval_time: 4m}
      - alertname: PrefixrouteEnginesFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: The engines of m answer 10% of requests with 5xx.
              action: Read the engines' logs. If they answer 503 because their queues are full, add engines.

  - name: ignored picks fire for the pool where one replica sees them, and a short spell does not
    interval: 1m
    input_series:
      - {series: 'prefixroute_picks_not_followed{job="a", instance="r1"}', values: 1x8}
      - {series: 'prefixroute_picks_not_followed{job="a", instance="r2"}', values: 0x8}
      - {series: 'prefixroute_picks_not_followed{job="b", instance="r3"}', values: 1x2 0x5}
    alert_rule_test:
      - {alertname: PrefixroutePicksNotFollowed, eval_time: 4m}
      - alertname: PrefixroutePicksNotFollowed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations:
              summary: The proxy sends requests to other engines than the router picks.
              action: Check that the proxy routes by x-gateway-destination-endpoint, and knows the router's endpoints.

  - name: overload fires for the replica that gives up on 2% of requests, not on 0.5%
    interval: 1m
    input_series:
      - {series: 'prefixroute_requests_total{instance="r1"}', values: 0+1000x12}
      - {series: 'prefixroute_unscored_requests_total{instance="r1", reason="overloaded"}', values: 0+20x12}
      - {series: 'prefixroute_requests_total{instance="r2"}', values: 0+1000x12}
      - {series: 'prefixroute_unscored_requests_total{instance="r2", reason="overloaded"}', values: 0+5x12}
      - {series: 'prefixroute_unscored_requests_total{instance="r2", reason="bad_json"}', values: 0+40x12}
    alert_rule_test:
      - {alertname: PrefixrouteOverloaded, eval_time: 4m}
      - alertname: PrefixrouteOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: r1}
            exp_annotations:
              summary: r1 cannot keep up, and routes 2% of requests without token ids.
              action: Check the router's CPU and prefixroute_body_bytes. Add replicas that decide.

  - name: the queue fires where 2% of requests overflow it, and not where all wait and then find room
    interval: 1m
    input_series:
      - {series: 'prefixroute_requests_total{job="a"}', values: 0+1000x12}
      - {series: 'prefixroute_queue_exits_total{job="a", reason="overdue"}', values: 0+10x12}
      - {series: 'prefixroute_queue_exits_total{job="a", reason="refused_full"}', values: 0+10x12}
      - {series: 'prefixroute_requests_total{job="b"}', values: 0+1000x12}
      - {series: 'prefixroute_queue_exits_total{job="b", reason="room"}', values: 0+995x12}
      - {series: 'prefixroute_queue_exits_total{job="b", reason="overdue"}', values: 0+5x12}
    alert_rule_test:
      - {alertname: PrefixrouteQueueOverflowing, eval_time: 4m}
      - alertname: PrefixrouteQueueOverflowing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations:
              summary: The engines cannot keep up, so requests outstay the router's queue or find it full.
              action: Add engines, or have the autoscaler count prefixroute_queue_requests.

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
      - {series: 'prefixroute_unscored_requests_total{reason="no_tokenizer"}', values: 0+60x15}
      - {series: 'prefixroute_unscored_requests_total{reason="unknown_path"}', values: 0+600x15}
    alert_rule_test:
      - {alertname: PrefixrouteUnscoredTraffic, eval_time: 9m}
      - alertname: PrefixrouteUnscoredTraffic
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, reason: unknown_model}
            exp_annotations:
              summary: "6% of requests are routed without token ids: unknown_model."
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
