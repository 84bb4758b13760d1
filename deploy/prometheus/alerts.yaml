# docs/monitoring.md says what to do about each. tests/deploy/alert_cases.yaml tests them.
groups:
  - name: prefixroute
    rules:
      # A pool that was scaled to zero is no fault until it refuses a request. An endpoint that has never
      # answered may have no model.
      - alert: PrefixrouteNoEngines
        expr: |
          max by (namespace, job, model) (prefixroute_serving_endpoints) == 0
            and on (namespace, job, model) prefixroute_endpoint_state{state=~"down|silent|ejected"} == 1
          or
          max by (namespace, job, model) (prefixroute_serving_endpoints) == 0
            and on (namespace, job) (
              prefixroute_endpoint_state{state=~"down|silent", model=""} == 1
                or rate(prefixroute_refused_requests_total{reason="no_endpoint"}[2m]) > 0
            )
        for: 15s
        labels:
          severity: critical
        annotations:
          summary: "No engine of {{ $labels.model }} is up, so its requests fail."
          action: Run `prefixroute status`, and read the engines' logs. If they run, check the network from the router.

      - alert: PrefixrouteEndpointDown
        expr: |
          max by (namespace, job, model, endpoint) (prefixroute_endpoint_state{state=~"down|silent"}) == 1
            unless on (namespace, job, model) max by (namespace, job, model) (prefixroute_serving_endpoints) == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.endpoint }} is down: it fails its health check, or does not answer."
          action: Read that engine's log, and restart it. If it was stopped on purpose, take it out of the pool.

      # These refusals are the pool's fault. The next alert has those that are a client's.
      - alert: PrefixrouteRefusingRequests
        expr: |
          sum by (namespace, job, reason) (
            rate(prefixroute_refused_requests_total{reason=~"no_endpoint|overloaded|prefill_failed"}[2m])
          )
            / on (namespace, job) group_left ()
          (
            sum by (namespace, job) (rate(prefixroute_tenant_requests_total[2m]))
              + sum by (namespace, job) (rate(prefixroute_refused_requests_total[2m]))
          )
            > 0.05
        for: 15s
        labels:
          severity: critical
        annotations:
          summary: "The router refuses {{ $value | humanizePercentage }} of requests: {{ $labels.reason }}."
          action: Run `prefixroute status`. For overloaded, add engines. Otherwise bring back the engines that it lists as down.

      # Scanners ask for paths that are not served, so those count on neither side.
      - alert: PrefixrouteBadRequests
        expr: |
          sum by (namespace, job, reason) (
            rate(prefixroute_refused_requests_total{reason!~"no_endpoint|overloaded|prefill_failed|path_not_served"}[5m])
          )
            / on (namespace, job) group_left ()
          (
            sum by (namespace, job) (rate(prefixroute_tenant_requests_total[5m]))
              + sum by (namespace, job) (rate(prefixroute_refused_requests_total{reason!="path_not_served"}[5m]))
          )
            > 0.25
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The router answers {{ $value | humanizePercentage }} of requests with 4xx: {{ $labels.reason }}."
          action: If the config or a client has just changed, undo that. The dashboard's row for tenants shows who sends them.

      # Each fast burn spends 2% of a month's budget in an hour, and each slow burn 5% in six hours. The short
      # window ends the alert soon after the fault. A few bad requests in a quiet pool page no one.
      - alert: PrefixrouteErrorBudgetFastBurn
        expr: |
          prefixroute:burn_rate:1h{objective="errors"} > 14.4
            and prefixroute:burn_rate:5m > 14.4
            and prefixroute:objective_misses:rate5m * 300 >= 10
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'Failed requests spend the error budget {{ $value | printf "%.0f" }} times as fast as the objective allows.'
          action: Run `prefixroute status`. The dashboard's row for errors shows whether the router refuses or engines fail.

      - alert: PrefixrouteErrorBudgetSlowBurn
        expr: |
          prefixroute:burn_rate:6h{objective="errors"} > 6
            and prefixroute:burn_rate:30m > 6
            and avg_over_time(prefixroute:objective_misses:rate5m[30m]) * 1800 >= 10
            unless (prefixroute:burn_rate:1h > 14.4 and prefixroute:burn_rate:5m > 14.4 and prefixroute:objective_misses:rate5m * 300 >= 10)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'Failed requests have spent the error budget {{ $value | printf "%.0f" }} times too fast for hours.'
          action: Run `prefixroute status`. The dashboard's row for errors shows whether the router refuses or engines fail.

      - alert: PrefixrouteTtftBudgetFastBurn
        expr: |
          prefixroute:burn_rate:1h{objective="ttft"} > 14.4
            and prefixroute:burn_rate:5m > 14.4
            and prefixroute:objective_misses:rate5m * 300 >= 10
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'Late first tokens of {{ $labels.model }} spend the TTFT budget {{ $value | printf "%.0f" }} times as fast as the objective allows.'
          action: Run `prefixroute status`, which says why each tenant is slow. If requests wait, add engines.

      - alert: PrefixrouteTtftBudgetSlowBurn
        expr: |
          prefixroute:burn_rate:6h{objective="ttft"} > 6
            and prefixroute:burn_rate:30m > 6
            and avg_over_time(prefixroute:objective_misses:rate5m[30m]) * 1800 >= 10
            unless (prefixroute:burn_rate:1h > 14.4 and prefixroute:burn_rate:5m > 14.4 and prefixroute:objective_misses:rate5m * 300 >= 10)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'Late first tokens of {{ $labels.model }} have spent the TTFT budget {{ $value | printf "%.0f" }} times too fast for hours.'
          action: Run `prefixroute status`, which says why each tenant is slow. If requests wait, add engines.

      - alert: PrefixrouteReloadFailed
        expr: min by (namespace, job) (prefixroute_config_last_reload_successful) == 0
        for: 15s
        labels:
          severity: warning
        annotations:
          summary: The config file is broken. The router keeps its old settings, and would not start again.
          action: Run `prefixroute check-config`, which names the cause, and repair the file.

      - alert: PrefixrouteTokenIdsStopped
        expr: max by (namespace, job, model) (prefixroute_token_ids_stopped) > 0
        labels:
          severity: critical
        annotations:
          summary: "An engine tokenized a request differently from the router, so {{ $labels.model }} gets no more token ids."
          action: Run `prefixroute doctor`. Some earlier answers may have had a wrong prompt.

      - alert: PrefixrouteQueueOff
        expr: max by (namespace, job) (prefixroute_queue_off) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The queue is off, since Envoy's bootstrap gives the router no time to hold requests.
          action: Run `prefixroute envoy-config` again, and restart Envoy.

      # An ejected endpoint is tried again now and then. The window bridges those tries.
      - alert: PrefixrouteEndpointEjected
        expr: |
          max by (namespace, job, model, endpoint) (max_over_time(prefixroute_endpoint_ejected[2m])) == 1
            unless on (namespace, job, endpoint) prefixroute_endpoint_up == 0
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
        expr: |
          max by (namespace, job, model, endpoint) (prefixroute_endpoint_blind) == 1
            unless on (namespace, job, endpoint) prefixroute_endpoint_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.endpoint }} gets requests and sends no KV events."
          action: Run `prefixroute doctor`, and check vLLM's --kv-events-config and the path to its event port.

      - alert: PrefixroutePredictionDrift
        expr: max by (namespace, job, model, endpoint) (prefixroute_endpoint_tokenizer_mismatch) == 1
        for: 2m
        labels:
          severity: warning
          cause: tokenizer
        annotations:
          summary: "{{ $labels.endpoint }} turns prompts into other tokens than the router does."
          action: Run `prefixroute doctor`, and give the router the tokenizer and chat template that the engine has.

      # An audit cannot tell whether the tokens or the index are wrong, so this one blames neither.
      - alert: PrefixroutePredictionDrift
        expr: |
          max by (namespace, job, model, endpoint) (prefixroute_endpoint_drifting) == 1
            unless on (namespace, job, endpoint) prefixroute_endpoint_tokenizer_mismatch == 1
        for: 10m
        labels:
          severity: warning
          cause: audits
        annotations:
          summary: "The usage that {{ $labels.endpoint }} reports differs from the router's predictions."
          action: Run `prefixroute status`, which says what differs, and then `prefixroute doctor`.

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

      # A look-up that fails leaves the list of engines as it was, so no request would show this.
      - alert: PrefixrouteDiscoveryFailing
        expr: sum by (namespace, job, source) (rate(prefixroute_discovery_errors_total[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Look-ups in {{ $labels.source }} keep failing, so the list of engines may be out of date."
          action: Read the router's log, which names the cause.

      # The shipped Envoy goes on without a router, so no client would report the next three.
      - alert: PrefixrouteBypassed
        expr: |
          sum by (namespace, job) (
            rate(envoy_http_ext_proc_failure_mode_allowed{envoy_http_conn_manager_prefix="inference"}[2m])
          )
            /
          sum by (namespace, job) (
            rate(envoy_http_downstream_rq_total{envoy_http_conn_manager_prefix="inference"}[2m])
          )
            > 0.05
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "Envoy sends {{ $value | humanizePercentage }} of requests on without the router, so they miss their caches."
          action: If the router runs, check its CPU, and that Envoy reaches its gRPC port.

      - alert: PrefixrouteReplicaDown
        expr: |
          up == 0
            and on (namespace, job, instance) last_over_time(prefixroute_build_info[1d])
            and on (namespace, job) prefixroute_build_info
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The router {{ $labels.instance }} is down. Another replica is up."
          action: Read its log, and check whether it ran out of memory.

      # The first half is for one pool among several. A pool that was removed stops firing after an hour.
      - alert: PrefixrouteAbsent
        expr: |
          group by (namespace, job) (last_over_time(prefixroute_build_info[1h]))
            unless group by (namespace, job) (prefixroute_build_info)
          or absent_over_time(prefixroute_build_info[1h])
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No router is being scraped. If none runs, our Envoy routes by load alone, and a gateway may fail every request.
          action: Read the router's log, and check its scrape target.

  # Two objectives: 99% of first tokens come within 10 s, and 99.9% of requests do not fail. Each of these three
  # numbers stands once, below. The seconds must be a bucket of prefixroute_ttft_seconds.
  - name: prefixroute-objectives
    rules:
      - record: prefixroute:objective_target
        expr: vector(0.99)
        labels:
          objective: ttft

      - record: prefixroute:objective_requests:rate5m
        expr: sum by (namespace, job, model) (rate(prefixroute_ttft_seconds_count[5m]))
        labels:
          objective: ttft

      - record: prefixroute:objective_misses:rate5m
        expr: |
          sum by (namespace, job, model) (rate(prefixroute_ttft_seconds_count[5m]))
            - sum by (namespace, job, model) (rate(prefixroute_ttft_seconds_bucket{le="10.0"}[5m]))
        labels:
          objective: ttft

      - record: prefixroute:objective_target
        expr: vector(0.999)
        labels:
          objective: errors

      - record: prefixroute:objective_requests:rate5m
        expr: |
          sum by (namespace, job) (rate(prefixroute_tenant_requests_total[5m]))
            + sum by (namespace, job) (rate(prefixroute_refused_requests_total{reason!="path_not_served"}[5m]))
        labels:
          objective: errors

      # The router sees each status after Envoy's retries. Behind a gateway it sees few or none, and the engines'
      # own count stands in. Every replica reads the same count, so the largest stands for all.
      - record: prefixroute:objective_misses:rate5m
        expr: |
          sum by (namespace, job) (
            rate(prefixroute_refused_requests_total{reason=~"no_endpoint|overloaded|prefill_failed"}[5m])
          )
            +
          (
            sum by (namespace, job) (rate(prefixroute_responses_total{status="5xx"}[5m]))
              and 2 * sum by (namespace, job) (rate(prefixroute_responses_total[5m]))
                >= sum by (namespace, job) (rate(prefixroute_tenant_requests_total[5m]))
            or sum by (namespace, job) (
              max by (namespace, job, endpoint) (rate(prefixroute_engine_responses_total{status="5xx"}[5m]))
            )
            or 0 * group by (namespace, job) (prefixroute_build_info)
          )
        labels:
          objective: errors

      # A burn rate is the share of requests that missed, over the share that the objective allows.
      - record: prefixroute:burn_rate:5m
        expr: |
          prefixroute:objective_misses:rate5m / (prefixroute:objective_requests:rate5m > 0)
            / on (objective) group_left () (1 - prefixroute:objective_target)

      - record: prefixroute:burn_rate:30m
        expr: |
          sum_over_time(prefixroute:objective_misses:rate5m[30m])
            / (sum_over_time(prefixroute:objective_requests:rate5m[30m]) > 0)
            / on (objective) group_left () (1 - prefixroute:objective_target)

      - record: prefixroute:burn_rate:1h
        expr: |
          sum_over_time(prefixroute:objective_misses:rate5m[1h])
            / (sum_over_time(prefixroute:objective_requests:rate5m[1h]) > 0)
            / on (objective) group_left () (1 - prefixroute:objective_target)

      - record: prefixroute:burn_rate:6h
        expr: |
          sum_over_time(prefixroute:objective_misses:rate5m[6h])
            / (sum_over_time(prefixroute:objective_requests:rate5m[6h]) > 0)
            / on (objective) group_left () (1 - prefixroute:objective_target)
