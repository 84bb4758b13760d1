# For `promtool test rules`. Each alert has a case that fires, beside a near miss that does not.
# The last case is a healthy pool, in which none may fire.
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

  - name: drift blames the tokenizer only where the tokens differ, and a flag that clears does not fire
    interval: 1m
    input_series:
      - {series: 'prefixroute_endpoint_drifting{endpoint="a:1"}', values: 1x12}
      - {series: 'prefixroute_endpoint_tokenizer_mismatch{endpoint="a:1"}', values: 0x12}
      - {series: 'prefixroute_endpoint_drifting{endpoint="b:1"}', values: 1x12}
      - {series: 'prefixroute_endpoint_tokenizer_mismatch{endpoint="b:1"}', values: 1x12}
      - {series: 'prefixroute_endpoint_drifting{endpoint="c:1"}', values: 1x7 0x4}
      - {series: 'prefixroute_endpoint_tokenizer_mismatch{endpoint="c:1"}', values: 0x12}
    alert_rule_test:
      - {alertname: PrefixroutePredictionDrift, eval_time: 1m}
      - alertname: PrefixroutePredictionDrift
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, cause: audits, endpoint: "a:1"}
            exp_annotations:
              summary: The usage that a:1 reports differs from the router's predictions.
              action: Run `prefixroute status`, which says what differs, and then `prefixroute doctor`.
          - exp_labels: {severity: warning, cause: tokenizer, endpoint: "b:1"}
            exp_annotations:
              summary: b:1 turns prompts into other tokens than the router does.
              action: Run `prefixroute doctor`, and give the router the tokenizer and chat template that the engine has.

  - name: an engine that is down is called down, and neither ejected nor blind
    interval: 1m
    input_series:
      - {series: 'prefixroute_serving_endpoints{model="m"}', values: 2x12}
      - {series: 'prefixroute_endpoint_state{model="m", endpoint="a:1", state="down"}', values: 1x12}
      - {series: 'prefixroute_endpoint_up{model="m", endpoint="a:1"}', values: 0x12}
      - {series: 'prefixroute_endpoint_ejected{model="m", endpoint="a:1"}', values: 1x12}
      - {series: 'prefixroute_endpoint_blind{model="m", endpoint="a:1"}', values: 1x12}
      - {series: 'prefixroute_endpoint_state{model="m", endpoint="b:1", state="draining"}', values: 1x12}
    alert_rule_test:
      - alertname: PrefixrouteEndpointDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, endpoint: "a:1"}
            exp_annotations:
              summary: "a:1 is down: it fails its health check, or does not answer."
              action: Read that engine's log, and restart it. If it was stopped on purpose, take it out of the pool.
      - {alertname: PrefixrouteEndpointEjected, eval_time: 10m}
      - {alertname: PrefixrouteEndpointBlind, eval_time: 10m}
      - {alertname: PrefixrouteNoEngines, eval_time: 10m}

  - name: with every engine down from 2m, the pool and its refusals page within a minute, and no single engine does
    interval: 15s
    input_series:
      - {series: 'prefixroute_serving_endpoints{model="m"}', values: 1x7 0x20}
      - {series: 'prefixroute_endpoint_state{model="m", endpoint="a:1", state="down"}', values: 0x7 1x20}
      - {series: 'prefixroute_tenant_requests_total{model="m"}', values: 0+10x7 70x20}
      - {series: 'prefixroute_refused_requests_total{reason="no_endpoint"}', values: 0x7 10+10x20}
    alert_rule_test:
      - {alertname: PrefixrouteNoEngines, eval_time: 1m}
      - alertname: PrefixrouteNoEngines
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations:
              summary: No engine of m is up, so its requests fail.
              action: Run `prefixroute status`, and read the engines' logs. If they run, check the network from the router.
      - {alertname: PrefixrouteRefusingRequests, eval_time: 1m}
      - alertname: PrefixrouteRefusingRequests
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, reason: no_endpoint}
            exp_annotations:
              summary: "The router refuses 100% of requests: no_endpoint."
              action: Run `prefixroute status`. For overloaded, add engines. Otherwise bring back the engines that it lists as down.
      - {alertname: PrefixrouteEndpointDown, eval_time: 6m}
    promql_expr_test:
      - expr: count(ALERTS{alertname="PrefixrouteRefusingRequests", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{value: 1}]

  - name: an empty pool fires once it refuses or has a dead endpoint, and not while it is idle or starting
    interval: 1m
    input_series:
      - {series: 'prefixroute_serving_endpoints{job="idle", model="m"}', values: 0x5}
      - {series: 'prefixroute_endpoint_state{job="idle", model="m", endpoint="a:1", state="starting"}', values: 1x5}
      - {series: 'prefixroute_endpoint_state{job="idle", model="other", endpoint="b:1", state="down"}', values: 1x5}
      - {series: 'prefixroute_serving_endpoints{job="asked", model="m"}', values: 0x5}
      - {series: 'prefixroute_refused_requests_total{job="asked", reason="no_endpoint"}', values: 0+1x5}
      - {series: 'prefixroute_serving_endpoints{job="dead", model="m"}', values: 0x5}
      - {series: 'prefixroute_endpoint_state{job="dead", endpoint="a:1", state="down"}', values: 1x5}
    alert_rule_test:
      - alertname: PrefixrouteNoEngines
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: asked, model: m}
            exp_annotations:
              summary: No engine of m is up, so its requests fail.
              action: Run `prefixroute status`, and read the engines' logs. If they run, check the network from the router.
          - exp_labels: {severity: critical, job: dead, model: m}
            exp_annotations:
              summary: No engine of m is up, so its requests fail.
              action: Run `prefixroute status`, and read the engines' logs. If they run, check the network from the router.

  - name: refusals page above 5%, a client's mistakes warn above 25%, and a scanner does neither
    interval: 1m
    input_series:
      - {series: 'prefixroute_tenant_requests_total{job="a"}', values: 0+50x12}
      - {series: 'prefixroute_refused_requests_total{job="a", reason="overloaded"}', values: 0+10x12}
      - {series: 'prefixroute_refused_requests_total{job="a", reason="model_not_found"}', values: 0+40x12}
      - {series: 'prefixroute_tenant_requests_total{job="b"}', values: 0+90x12}
      - {series: 'prefixroute_refused_requests_total{job="b", reason="overloaded"}', values: 0+2x12}
      - {series: 'prefixroute_refused_requests_total{job="b", reason="model_not_found"}', values: 0+8x12}
      - {series: 'prefixroute_refused_requests_total{job="b", reason="path_not_served"}', values: 0+100x12}
    alert_rule_test:
      - alertname: PrefixrouteRefusingRequests
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: a, reason: overloaded}
            exp_annotations:
              summary: "The router refuses 10% of requests: overloaded."
              action: Run `prefixroute status`. For overloaded, add engines. Otherwise bring back the engines that it lists as down.
      - alertname: PrefixrouteBadRequests
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: a, reason: model_not_found}
            exp_annotations:
              summary: "The router answers 40% of requests with 4xx: model_not_found."
              action: If the config or a client has just changed, undo that. The dashboard's row for tenants shows who sends them.

  - name: the TTFT budget burns fast at 20% late and slowly at 8%, and not at 2% or for a few requests
    interval: 1m
    input_series:
      - {series: 'prefixroute_ttft_seconds_count{model="fast"}', values: 0+100x40}
      - {series: 'prefixroute_ttft_seconds_bucket{model="fast", le="10.0"}', values: 0+80x40}
      - {series: 'prefixroute_ttft_seconds_count{model="slow"}', values: 0+100x40}
      - {series: 'prefixroute_ttft_seconds_bucket{model="slow", le="10.0"}', values: 0+92x40}
      - {series: 'prefixroute_ttft_seconds_count{model="fine"}', values: 0+100x40}
      - {series: 'prefixroute_ttft_seconds_bucket{model="fine", le="10.0"}', values: 0+98x40}
      - {series: 'prefixroute_ttft_seconds_count{model="quiet"}', values: 0+0.25x40}
      - {series: 'prefixroute_ttft_seconds_bucket{model="quiet", le="10.0"}', values: 0x40}
    alert_rule_test:
      - alertname: PrefixrouteTtftBudgetFastBurn
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, objective: ttft, model: fast}
            exp_annotations:
              summary: Late first tokens of fast spend the TTFT budget 20 times as fast as the objective allows.
              action: Run `prefixroute status`, which says why each tenant is slow. If requests wait, add engines.
      - alertname: PrefixrouteTtftBudgetSlowBurn
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, objective: ttft, model: slow}
            exp_annotations:
              summary: Late first tokens of slow have spent the TTFT budget 8 times too fast for hours.
              action: Run `prefixroute status`, which says why each tenant is slow. If requests wait, add engines.
      - {alertname: PrefixrouteErrorBudgetFastBurn, eval_time: 30m}

  - name: three late minutes in a good hour page no one, and a page ends minutes after its fault
    interval: 1m
    input_series:
      - {series: 'prefixroute_ttft_seconds_count{model="spike"}', values: 0+100x80}
      - {series: 'prefixroute_ttft_seconds_bucket{model="spike", le="10.0"}', values: 0+100x60 6000x2 6100+100x17}
      - {series: 'prefixroute_ttft_seconds_count{model="over"}', values: 0+100x80}
      - {series: 'prefixroute_ttft_seconds_bucket{model="over", le="10.0"}', values: 0+50x57 2950+100x22}
    alert_rule_test:
      - {alertname: PrefixrouteTtftBudgetFastBurn, eval_time: 66m}

  - name: the error budget counts refusals and 5xx after retries, or behind a gateway each engine's own 5xx once
    interval: 1m
    input_series:
      - {series: 'prefixroute_build_info{job="fast"}', values: 1x40}
      - {series: 'prefixroute_tenant_requests_total{job="fast"}', values: 0+990x40}
      - {series: 'prefixroute_refused_requests_total{job="fast", reason="overloaded"}', values: 0+10x40}
      - {series: 'prefixroute_responses_total{job="fast", status="2xx"}', values: 0+980x40}
      - {series: 'prefixroute_responses_total{job="fast", status="5xx"}', values: 0+10x40}
      - {series: 'prefixroute_engine_responses_total{job="fast", instance="r1", endpoint="a:1", status="5xx"}', values: 0+10x40}
      - {series: 'prefixroute_engine_responses_total{job="fast", instance="r2", endpoint="a:1", status="5xx"}', values: 0+10x40}
      - {series: 'prefixroute_build_info{job="gateway"}', values: 1x40}
      - {series: 'prefixroute_tenant_requests_total{job="gateway"}', values: 0+1000x40}
      - {series: 'prefixroute_refused_requests_total{job="gateway", reason="overloaded"}', values: 0+0x40}
      - {series: 'prefixroute_responses_total{job="gateway", status="2xx"}', values: 0+0x40}
      - {series: 'prefixroute_responses_total{job="gateway", status="5xx"}', values: 0+0x40}
      - {series: 'prefixroute_engine_responses_total{job="gateway", instance="r1", endpoint="a:1", status="5xx"}', values: 0+30x40}
      - {series: 'prefixroute_engine_responses_total{job="gateway", instance="r2", endpoint="a:1", status="5xx"}', values: 0+30x40}
      - {series: 'prefixroute_build_info{job="slow"}', values: 1x40}
      - {series: 'prefixroute_tenant_requests_total{job="slow"}', values: 0+1000x40}
      - {series: 'prefixroute_refused_requests_total{job="slow", reason="overloaded"}', values: 0+0x40}
      - {series: 'prefixroute_responses_total{job="slow", status="2xx"}', values: 0+992x40}
      - {series: 'prefixroute_responses_total{job="slow", status="5xx"}', values: 0+8x40}
      - {series: 'prefixroute_engine_responses_total{job="slow", instance="r1", endpoint="a:1", status="5xx"}', values: 0+8x40}
      - {series: 'prefixroute_engine_responses_total{job="slow", instance="r2", endpoint="a:1", status="5xx"}', values: 0+8x40}
      - {series: 'prefixroute_build_info{job="retried"}', values: 1x40}
      - {series: 'prefixroute_tenant_requests_total{job="retried"}', values: 0+1000x40}
      - {series: 'prefixroute_refused_requests_total{job="retried", reason="overloaded"}', values: 0+0x40}
      - {series: 'prefixroute_responses_total{job="retried", status="2xx"}', values: 0+1000x40}
      - {series: 'prefixroute_responses_total{job="retried", status="5xx"}', values: 0+0x40}
      - {series: 'prefixroute_engine_responses_total{job="retried", instance="r1", endpoint="a:1", status="5xx"}', values: 0+50x40}
      - {series: 'prefixroute_engine_responses_total{job="retried", instance="r2", endpoint="a:1", status="5xx"}', values: 0+50x40}
    alert_rule_test:
      - alertname: PrefixrouteErrorBudgetFastBurn
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, objective: errors, job: fast}
            exp_annotations:
              summary: Failed requests spend the error budget 20 times as fast as the objective allows.
              action: Run `prefixroute status`. The dashboard's row for errors shows whether the router refuses or engines fail.
          - exp_labels: {severity: critical, objective: errors, job: gateway}
            exp_annotations:
              summary: Failed requests spend the error budget 30 times as fast as the objective allows.
              action: Run `prefixroute status`. The dashboard's row for errors shows whether the router refuses or engines fail.
      - alertname: PrefixrouteErrorBudgetSlowBurn
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, objective: errors, job: slow}
            exp_annotations:
              summary: Failed requests have spent the error budget 8 times too fast for hours.
              action: Run `prefixroute status`. The dashboard's row for errors shows whether the router refuses or engines fail.

  - name: a reload that fails at 1m fires within a minute, and until the file is repaired
    interval: 1m
    input_series:
      - {series: 'prefixroute_config_last_reload_successful{instance="r1"}', values: 1 0x20 1x3}
      - {series: 'prefixroute_config_last_reload_successful{instance="r2"}', values: 1x25}
    alert_rule_test:
      - alertname: PrefixrouteReloadFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The config file is broken. The router keeps its old settings, and would not start again.
              action: Run `prefixroute check-config`, which names the cause, and repair the file.
      - {alertname: PrefixrouteReloadFailed, eval_time: 22m}

  - name: stopped token ids, a queue that is off and look-ups that keep failing fire, and one failed look-up does not
    interval: 1m
    input_series:
      - {series: 'prefixroute_token_ids_stopped{model="m"}', values: 0 1x20}
      - {series: 'prefixroute_queue_off', values: 1x20}
      - {series: 'prefixroute_discovery_errors_total{source="dns"}', values: 0+5x20}
      - {series: 'prefixroute_discovery_errors_total{source="kubernetes"}', values: 0 1x20}
    alert_rule_test:
      - alertname: PrefixrouteTokenIdsStopped
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations:
              summary: An engine tokenized a request differently from the router, so m gets no more token ids.
              action: Run `prefixroute doctor`. Some earlier answers may have had a wrong prompt.
      - alertname: PrefixrouteQueueOff
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The queue is off, since Envoy's bootstrap gives the router no time to hold requests.
              action: Run `prefixroute envoy-config` again, and restart Envoy.
      - alertname: PrefixrouteDiscoveryFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, source: dns}
            exp_annotations:
              summary: Look-ups in dns keep failing, so the list of engines may be out of date.
              action: Read the router's log, which names the cause.

  - name: lasting bypass fires, and a router's restart does not
    interval: 1m
    input_series:
      - {series: 'envoy_http_downstream_rq_total{job="a", envoy_http_conn_manager_prefix="inference"}', values: 0+100x8}
      - {series: 'envoy_http_ext_proc_failure_mode_allowed{job="a", envoy_http_conn_manager_prefix="inference"}', values: 0+50x8}
      - {series: 'envoy_http_downstream_rq_total{job="b", envoy_http_conn_manager_prefix="inference"}', values: 0+100x8}
      - {series: 'envoy_http_ext_proc_failure_mode_allowed{job="b", envoy_http_conn_manager_prefix="inference"}', values: 0x2 50x6}
    alert_rule_test:
      - alertname: PrefixrouteBypassed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations:
              summary: Envoy sends 50% of requests on without the router, so they miss their caches.
              action: If the router runs, check its CPU, and that Envoy reaches its gRPC port.

  - name: one replica of a pool warns, the last one pages though another pool is up, and a pod that starts does neither
    interval: 1m
    input_series:
      - {series: 'prefixroute_build_info{job="a", instance="r1"}', values: 1 stale}
      - {series: 'up{job="a", instance="r1"}', values: 1 0x20}
      - {series: 'prefixroute_build_info{job="a", instance="r2"}', values: 1x9 stale}
      - {series: 'up{job="a", instance="r2"}', values: 1x9 0x10}
      - {series: 'up{job="a", instance="new"}', values: 0x20}
      - {series: 'prefixroute_build_info{job="b", instance="r3"}', values: 1x20}
    alert_rule_test:
      - alertname: PrefixrouteReplicaDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: a, instance: r1}
            exp_annotations:
              summary: The router r1 is down. Another replica is up.
              action: Read its log, and check whether it ran out of memory.
      - {alertname: PrefixrouteAbsent, eval_time: 9m}
      - alertname: PrefixrouteAbsent
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: a}
            exp_annotations:
              summary: No router is being scraped. If none runs, our Envoy routes by load alone, and a gateway may fail every request.
              action: Read the router's log, and check its scrape target.
      - {alertname: PrefixrouteReplicaDown, eval_time: 15m}

  - name: a router that was never scraped pages
    interval: 1m
    input_series:
      - {series: 'up{job="a"}', values: 0x5}
    alert_rule_test:
      - alertname: PrefixrouteAbsent
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No router is being scraped. If none runs, our Envoy routes by load alone, and a gateway may fail every request.
              action: Read the router's log, and check its scrape target.

  - name: a healthy pool with everyday blemishes raises nothing
    interval: 1m
    input_series:
      - {series: 'up{instance="r1"}', values: 1x45}
      - {series: 'prefixroute_build_info{instance="r1"}', values: 1x45}
      - {series: 'prefixroute_serving_endpoints{model="m"}', values: 1x45}
      - {series: 'prefixroute_endpoint_state{model="m", endpoint="a:1", state="up"}', values: 1x19 0 1x24}
      - {series: 'prefixroute_endpoint_state{model="m", endpoint="a:1", state="silent"}', values: 0x19 1 0x24}
      - {series: 'prefixroute_endpoint_up{model="m", endpoint="a:1"}', values: 1x19 0 1x24}
      - {series: 'prefixroute_endpoint_ejected{model="m", endpoint="a:1"}', values: 0x45}
      - {series: 'prefixroute_endpoint_blind{model="m", endpoint="a:1"}', values: 0x45}
      - {series: 'prefixroute_endpoint_drifting{model="m", endpoint="a:1"}', values: 0x45}
      - {series: 'prefixroute_endpoint_tokenizer_mismatch{model="m", endpoint="a:1"}', values: 0x45}
      - {series: 'prefixroute_config_last_reload_successful', values: 1x45}
      - {series: 'prefixroute_token_ids_stopped{model="m"}', values: 0x45}
      - {series: 'prefixroute_queue_off', values: 0x45}
      - {series: 'prefixroute_picks_not_followed', values: 0x45}
      - {series: 'prefixroute_requests_total{model="m", endpoint="a:1", outcome="scored"}', values: 0+1990x45}
      - {series: 'prefixroute_requests_total{model="m", endpoint="a:1", outcome="bad_json"}', values: 0+10x45}
      - {series: 'prefixroute_unscored_requests_total{reason="bad_json"}', values: 0+10x45}
      - {series: 'prefixroute_unscored_requests_total{reason="overloaded"}', values: 0+1x45}
      - {series: 'prefixroute_tenant_requests_total{model="m"}', values: 0+2000x45}
      - {series: 'prefixroute_refused_requests_total{reason="overloaded"}', values: 0x9 2x35}
      - {series: 'prefixroute_refused_requests_total{reason="model_not_found"}', values: 0+20x45}
      - {series: 'prefixroute_responses_total{model="m", endpoint="a:1", status="2xx"}', values: 0+1999x45}
      - {series: 'prefixroute_responses_total{model="m", endpoint="a:1", status="5xx"}', values: 0+1x45}
      - {series: 'prefixroute_engine_responses_total{model="m", endpoint="a:1", status="2xx"}', values: 0+1999x45}
      - {series: 'prefixroute_engine_responses_total{model="m", endpoint="a:1", status="5xx"}', values: 0+1x45}
      - {series: 'prefixroute_ttft_seconds_count{model="m"}', values: 0+2000x45}
      - {series: 'prefixroute_ttft_seconds_bucket{model="m", le="10.0"}', values: 0+1990x45}
      - {series: 'prefixroute_queue_exits_total{reason="room"}', values: 0+500x45}
      - {series: 'prefixroute_queue_exits_total{reason="overdue"}', values: 0+1x45}
      - {series: 'prefixroute_event_gaps_total{model="m", endpoint="a:1", outcome="lost"}', values: 0x45}
      - {series: 'prefixroute_event_gaps_total{model="m", endpoint="a:1", outcome="replayed"}', values: 0+1x45}
      - {series: 'prefixroute_discovery_errors_total{source="dns"}', values: 0x9 1x35}
      - {series: 'prefixroute_decision_seconds_bucket{le="0.005"}', values: 0+1995x45}
      - {series: 'prefixroute_decision_seconds_bucket{le="0.1"}', values: 0+2000x45}
      - {series: 'prefixroute_decision_seconds_bucket{le="+Inf"}', values: 0+2000x45}
      - {series: 'envoy_http_downstream_rq_total{envoy_http_conn_manager_prefix="inference"}', values: 0+2000x45}
      - {series: 'envoy_http_ext_proc_failure_mode_allowed{envoy_http_conn_manager_prefix="inference"}', values: 0+2x45}
    alert_rule_test:
      - {alertname: PrefixrouteNoEngines, eval_time: 45m}
      - {alertname: PrefixrouteEndpointDown, eval_time: 45m}
      - {alertname: PrefixrouteRefusingRequests, eval_time: 45m}
      - {alertname: PrefixrouteBadRequests, eval_time: 45m}
      - {alertname: PrefixrouteErrorBudgetFastBurn, eval_time: 45m}
      - {alertname: PrefixrouteErrorBudgetSlowBurn, eval_time: 45m}
      - {alertname: PrefixrouteTtftBudgetFastBurn, eval_time: 45m}
      - {alertname: PrefixrouteTtftBudgetSlowBurn, eval_time: 45m}
      - {alertname: PrefixrouteReloadFailed, eval_time: 45m}
      - {alertname: PrefixrouteTokenIdsStopped, eval_time: 45m}
      - {alertname: PrefixrouteQueueOff, eval_time: 45m}
      - {alertname: PrefixrouteEndpointEjected, eval_time: 45m}
      - {alertname: PrefixrouteEnginesFailing, eval_time: 45m}
      - {alertname: PrefixroutePicksNotFollowed, eval_time: 45m}
      - {alertname: PrefixrouteOverloaded, eval_time: 45m}
      - {alertname: PrefixrouteQueueOverflowing, eval_time: 45m}
      - {alertname: PrefixrouteEndpointBlind, eval_time: 45m}
      - {alertname: PrefixroutePredictionDrift, eval_time: 45m}
      - {alertname: PrefixrouteUnscoredTraffic, eval_time: 45m}
      - {alertname: PrefixrouteEventsLost, eval_time: 45m}
      - {alertname: PrefixrouteSlowDecisions, eval_time: 45m}
      - {alertname: PrefixrouteDiscoveryFailing, eval_time: 45m}
      - {alertname: PrefixrouteBypassed, eval_time: 45m}
      - {alertname: PrefixrouteReplicaDown, eval_time: 45m}
      - {alertname: PrefixrouteAbsent, eval_time: 45m}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[45m])
        eval_time: 45m
        exp_samples: []
