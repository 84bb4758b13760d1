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
          upgrade_configs:
          - upgrade_type: websocket
          early_header_mutation_extensions:
          - name: envoy.http.early_header_mutation.header_mutation
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
              mutations:
              - remove: x-gateway-destination-endpoint
          route_config:
            virtual_hosts:
            - name: inference
              domains:
              - '*'
              routes:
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
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
          access_log:
          - name: envoy.access_loggers.stdout
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
              log_format:
                json_format:
                  time: '%START_TIME%'
                  request_id: '%REQ(X-REQUEST-ID)%'
                  path: '%PATH(NQ)%'
                  status: '%RESPONSE_CODE%'
                  duration_ms: '%DURATION%'
                  upstream: '%UPSTREAM_HOST%'
                  decision: '%DYNAMIC_METADATA(prefixroute)%'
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
admin:
  address:
    socket_address:
      address: 127.0.0.1
      port_value: 9901
