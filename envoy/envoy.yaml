# Written by `prefixroute envoy-config`.
node:
  id: prefixroute-envoy
  cluster: prefixroute
static_resources:
  listeners:
  - name: inference
    address:
      socket_address:
        address: 127.0.0.1
        port_value: 8080
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: inference
          use_remote_address: true
          preserve_external_request_id: true
          request_headers_timeout: 60s
          stream_idle_timeout: 86400s
          http_protocol_options:
            accept_http_10: true
            default_host_for_http_10: localhost
          normalize_path: true
          merge_slashes: true
          upgrade_configs:
          - upgrade_type: websocket
          early_header_mutation_extensions:
          - name: envoy.http.early_header_mutation.header_mutation
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
              mutations:
              - remove: x-gateway-destination-endpoint
              - remove: x-prefiller-host-port
              - remove: x-llm-d-prefiller-host-port
              - remove: x-encoder-hosts-ports
              - remove: x-llm-d-encoder-hosts-ports
              - remove: x-kv-cache-source-host-port
              - remove: x-llm-d-kv-cache-source-host-port
              - remove: x-data-parallel-host-port
              - remove: x-llm-d-data-parallel-host-port
              - remove: x-override-bootstrap-host
              - remove: x-override-bootstrap-port
              - remove: x-override-bootstrap-room
              - remove: x-override-disagg-prefill-dp-rank
              - remove: x-body-compressed
              - remove: x-data-parallel-rank
              - remove: x-override-routed-dp-rank
              - remove: x-vllm-priority
              - remove: x-override-priority
          route_config:
            virtual_hosts:
            - name: inference
              domains:
              - '*'
              routes:
              - match:
                  prefix: /
                  headers:
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/chat/completions/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/completions/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/responses/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/messages/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/embeddings/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/generate/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/inference/v1/generate/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/health/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/models/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/models/[A-Za-z0-9_.~:@=+-]+(/[A-Za-z0-9_.~:@=+-]+)*/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/responses/[A-Za-z0-9_.~:@=+-]+(/[A-Za-z0-9_.~:@=+-]+)*/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/messages/count_tokens/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/chat/completions/batch/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/audio/transcriptions/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/audio/translations/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/audio/speech/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/realtime/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/score/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/rerank/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/classify/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v2/rerank/?(\?.*)?
                    invert_match: true
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v2/embed/?(\?.*)?
                    invert_match: true
                direct_response:
                  status: 404
                  body:
                    inline_string: '{"error": {"message": "This path is not served here. The `paths` setting of prefixroute lists those that are.", "type": "invalid_request_error",
                      "code": "path_not_served"}}'
                response_headers_to_add:
                - header:
                    key: content-type
                    value: application/json
                  append_action: OVERWRITE_IF_EXISTS_OR_ADD
                typed_per_filter_config:
                  envoy.filters.http.ext_proc:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
                    disabled: true
                  envoy.filters.http.lua:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.lua.v3.LuaPerRoute
                    disabled: true
              - match:
                  prefix: /
                  headers:
                  - name: :path
                    string_match:
                      safe_regex:
                        regex: ^/v1/responses/render/?(\?.*)?
                    invert_match: false
                direct_response:
                  status: 404
                  body:
                    inline_string: '{"error": {"message": "This path is not served here. The `paths` setting of prefixroute lists those that are.", "type": "invalid_request_error",
                      "code": "path_not_served"}}'
                response_headers_to_add:
                - header:
                    key: content-type
                    value: application/json
                  append_action: OVERWRITE_IF_EXISTS_OR_ADD
                typed_per_filter_config:
                  envoy.filters.http.ext_proc:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
                    disabled: true
                  envoy.filters.http.lua:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.lua.v3.LuaPerRoute
                    disabled: true
              - match:
                  prefix: /
                  runtime_fraction:
                    default_value:
                      numerator: 0
                    runtime_key: prefixroute.live_list
                  headers:
                  - name: upgrade
                    string_match:
                      exact: websocket
                      ignore_case: true
                route:
                  cluster: engines
                  timeout: 0s
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,retriable-status-codes
                    retriable_status_codes:
                    - 404
                    - 429
                    - 503
                    num_retries: 4
                    retry_host_predicate:
                    - name: envoy.retry_host_predicates.previous_hosts
                      typed_config:
                        '@type': type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                    host_selection_retry_max_attempts: 16
                typed_per_filter_config:
                  envoy.filters.http.ext_proc:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
                    disabled: true
                  envoy.filters.http.lua:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.lua.v3.LuaPerRoute
                    disabled: true
              - match:
                  prefix: /
                  headers:
                  - name: upgrade
                    string_match:
                      exact: websocket
                      ignore_case: true
                route:
                  cluster: engines_at_start
                  timeout: 0s
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,retriable-status-codes
                    retriable_status_codes:
                    - 404
                    - 429
                    - 503
                    num_retries: 4
                    retry_host_predicate:
                    - name: envoy.retry_host_predicates.previous_hosts
                      typed_config:
                        '@type': type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                    host_selection_retry_max_attempts: 16
                typed_per_filter_config:
                  envoy.filters.http.ext_proc:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
                    disabled: true
                  envoy.filters.http.lua:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.lua.v3.LuaPerRoute
                    disabled: true
              - match:
                  prefix: /
                  runtime_fraction:
                    default_value:
                      numerator: 0
                    runtime_key: prefixroute.live_list
                request_body_buffer_limit: 33554432
                route:
                  cluster: engines
                  timeout: 0s
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,retriable-status-codes
                    retriable_status_codes:
                    - 404
                    - 429
                    - 503
                    num_retries: 4
                    retry_host_predicate:
                    - name: envoy.retry_host_predicates.previous_hosts
                      typed_config:
                        '@type': type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                    host_selection_retry_max_attempts: 16
              - match:
                  prefix: /
                request_body_buffer_limit: 33554432
                route:
                  cluster: engines_at_start
                  timeout: 0s
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,retriable-status-codes
                    retriable_status_codes:
                    - 404
                    - 429
                    - 503
                    num_retries: 4
                    retry_host_predicate:
                    - name: envoy.retry_host_predicates.previous_hosts
                      typed_config:
                        '@type': type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                    host_selection_retry_max_attempts: 16
          http_filters:
          - name: envoy.filters.http.ext_proc
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
              grpc_service:
                envoy_grpc:
                  cluster_name: prefixroute
                initial_metadata:
                - key: x-prefixroute-fallbacks
                  value: '2'
                - key: x-prefixroute-limits-retries
                  value: 'true'
                - key: x-prefixroute-hold-seconds
                  value: '60'
              failure_mode_allow: true
              message_timeout: 1s
              max_message_timeout: 63s
              allow_mode_override: true
              processing_mode:
                request_header_mode: SEND
                request_body_mode: BUFFERED
                response_header_mode: SEND
                response_trailer_mode: SEND
              metadata_options:
                forwarding_namespaces:
                  untyped:
                  - envoy.lb
                  - envoy.lb.subset_hint
                receiving_namespaces:
                  untyped:
                  - envoy.lb
                  - prefixroute
                  - prefixroute.screened
              mutation_rules:
                allow_envoy: true
          - name: envoy.filters.http.lua
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
              default_source_code:
                inline_string: "function envoy_on_request(request)\n  if request:streamInfo():dynamicMetadata():get(\"prefixroute.screened\") then return end\n  local\
                  \ body = request:body()\n  if not body then return end\n  local text = body:getBytes(0, body:length())\n  local function has(part) return text:find(part,\
                  \ 1, true) end\n  if has(\"\\\\u005\") or has(\"\\\\u006\") or has(\"\\\\u007\") then\n    text = text:gsub(\"\\\\u00([5-7]%x)\", function(code)\
                  \ return string.char(tonumber(code, 16)) end)\n  end\n  local refuse = text:find(\"^.?%z\") or text:find(\"^[\\254\\255]\")\n    or has('bootstrap_host\"\
                  ') and text:find('\"bootstrap_host\"%s*:%s*[\"%[]')\n    or has('kv_hints\"') and text:find('\"kv_hints\"%s*:%s*{')\n  for params in (has('_transfer_params\"\
                  ') and text or \"\"):gmatch('_transfer_params\"%s*:%s*{([^}]*)') do\n    for _, name in ipairs({'\"prompt_token_ids\"', '\"max_offload_tokens\"\
                  ', '\"max_load_tokens\"', '\"kv_load_tiers\"'}) do params = params:gsub(name, \"\") end\n    refuse = refuse or params:find('\"', 1, true)\n  end\n\
                  \  if refuse then\n    request:respond({[\":status\"] = \"400\", [\"content-type\"] = \"application/json\"}, [[{\"error\": {\"message\": \"A request\
                  \ may not set KV transfer parameters.\", \"type\": \"invalid_request_error\", \"code\": \"transfer_parameters\"}}]])\n  end\nend\n"
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: engines
    connect_timeout: 1s
    type: EDS
    eds_cluster_config:
      eds_config:
        ads: {}
        resource_api_version: V3
        initial_fetch_timeout: 1s
    ignore_health_on_host_removal: true
    health_checks:
    - interval: 2s
      no_traffic_interval: 2s
      timeout: 2s
      unhealthy_threshold: 2
      healthy_threshold: 1
      http_health_check:
        path: /health
    load_balancing_policy:
      policies:
      - typed_extension_config:
          name: envoy.load_balancing_policies.override_host
          typed_config:
            '@type': type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
            override_host_sources:
            - metadata:
                key: envoy.lb
                path:
                - key: x-gateway-destination-endpoint
            selected_host_key:
              key: envoy.lb
              path:
              - key: x-gateway-destination-endpoint-served
            fallback_policy:
              policies:
              - typed_extension_config:
                  name: envoy.load_balancing_policies.subset
                  typed_config:
                    '@type': type.googleapis.com/envoy.extensions.load_balancing_policies.subset.v3.Subset
                    subset_selectors:
                    - keys:
                      - takes_unpicked
                    fallback_policy: DEFAULT_SUBSET
                    default_subset:
                      takes_unpicked: true
                    subset_lb_policy:
                      policies:
                      - typed_extension_config:
                          name: envoy.load_balancing_policies.least_request
                          typed_config:
                            '@type': type.googleapis.com/envoy.extensions.load_balancing_policies.least_request.v3.LeastRequest
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          idle_timeout: 4s
        explicit_http_config:
          http_protocol_options: {}
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
  - name: engines_at_start
    connect_timeout: 1s
    type: STATIC
    load_assignment:
      cluster_name: engines_at_start
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 8001
          metadata:
            filter_metadata:
              envoy.lb:
                takes_unpicked: true
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 8002
          metadata:
            filter_metadata:
              envoy.lb:
                takes_unpicked: true
    load_balancing_policy:
      policies:
      - typed_extension_config:
          name: envoy.load_balancing_policies.override_host
          typed_config:
            '@type': type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
            override_host_sources:
            - metadata:
                key: envoy.lb
                path:
                - key: x-gateway-destination-endpoint
            selected_host_key:
              key: envoy.lb
              path:
              - key: x-gateway-destination-endpoint-served
            fallback_policy:
              policies:
              - typed_extension_config:
                  name: envoy.load_balancing_policies.subset
                  typed_config:
                    '@type': type.googleapis.com/envoy.extensions.load_balancing_policies.subset.v3.Subset
                    subset_selectors:
                    - keys:
                      - takes_unpicked
                    fallback_policy: DEFAULT_SUBSET
                    default_subset:
                      takes_unpicked: true
                    subset_lb_policy:
                      policies:
                      - typed_extension_config:
                          name: envoy.load_balancing_policies.least_request
                          typed_config:
                            '@type': type.googleapis.com/envoy.extensions.load_balancing_policies.least_request.v3.LeastRequest
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          idle_timeout: 4s
        explicit_http_config:
          http_protocol_options: {}
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
  - name: prefixroute
    connect_timeout: 1s
    type: STATIC
    load_assignment:
      cluster_name: prefixroute
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 9002
    health_checks:
    - interval: 0.25s
      no_traffic_interval: 0.25s
      timeout: 1s
      unhealthy_threshold: 2
      healthy_threshold: 1
      grpc_health_check:
        service_name: envoy.service.ext_proc.v3.ExternalProcessor
    common_lb_config:
      healthy_panic_threshold:
        value: 0
      update_merge_window: 0s
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            connection_keepalive:
              interval: 1s
              timeout: 1.5s
              interval_jitter:
                value: 0
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
  - name: prefixroute_xds
    connect_timeout: 1s
    type: STATIC
    load_assignment:
      cluster_name: prefixroute_xds
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 9002
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            connection_keepalive:
              interval: 1s
              timeout: 1.5s
              interval_jitter:
                value: 0
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
dynamic_resources:
  ads_config:
    api_type: GRPC
    transport_api_version: V3
    set_node_on_first_message_only: true
    grpc_services:
    - envoy_grpc:
        cluster_name: prefixroute_xds
        retry_policy:
          retry_back_off:
            base_interval: 0.1s
            max_interval: 0.25s
layered_runtime:
  layers:
  - name: flags
    static_layer:
      envoy.reloadable_features.ext_proc_graceful_grpc_close: true
  - name: prefixroute
    rtds_layer:
      name: prefixroute
      rtds_config:
        ads: {}
        resource_api_version: V3
        initial_fetch_timeout: 0.01s
overload_manager:
  resource_monitors:
  - name: envoy.resource_monitors.global_downstream_max_connections
    typed_config:
      '@type': type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
      max_active_downstream_connections: 100000
