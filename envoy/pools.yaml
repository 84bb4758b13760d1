# An Envoy in front of several pools, each with its own Envoy and router. It keeps a conversation in one pool.
# Change the listener's address, and list your pools at the end. docs/scaling.md explains the rest.
static_resources:
  listeners:
  - name: pools
    address:
      socket_address: {address: 127.0.0.1, port_value: 8080}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: pools
          # Every client counts as outside, so its x-envoy-* headers cannot set retries or timeouts.
          use_remote_address: true
          preserve_external_request_id: true
          request_headers_timeout: 60s
          stream_idle_timeout: 86400s
          http_protocol_options: {accept_http_10: true, default_host_for_http_10: localhost}
          upgrade_configs:
          - upgrade_type: websocket
          route_config:
            virtual_hosts:
            - name: pools
              domains: ['*']
              routes:
              - match: {prefix: /}
                # The pools' max_body_bytes.
                request_body_buffer_limit: 33554432
                route:
                  cluster: pools
                  timeout: 0s
                  # The first of these that the request has is hashed. With none, a pool is drawn at random.
                  hash_policy:
                  - {header: {header_name: x-session-id}, terminal: true}
                  - {header: {header_name: x-prefixroute-opening}}
                  retry_policy:
                    # Another pool gets the request if this one cannot be reached, or has no engine to answer.
                    retry_on: connect-failure,reset-before-request,retriable-status-codes
                    retriable_status_codes: [503]
                    num_retries: 3
                    retry_host_predicate:
                    - name: envoy.retry_host_predicates.previous_hosts
                      typed_config:
                        '@type': type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                    host_selection_retry_max_attempts: 32
          http_filters:
          # Remove this filter if all your clients send the session header.
          - name: envoy.filters.http.lua
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
              default_source_code:
                inline_string: |
                  -- Names a conversation by its opening: the texts of the messages before the first answer.
                  -- Every turn repeats those. Key order, spaces and cache_control marks do not change the name.
                  local HEADER = "x-prefixroute-opening"
                  local LISTS = {messages = true, input = true}
                  local TEXTS = {content = true, text = true, url = true}
                  local OPENING_ROLES = {system = true, developer = true, user = true}
                  -- These bound the work for one request, to that many quotes and brackets and bytes of a text.
                  local MAX_STEPS, MAX_HASHED = 50000, 1024
                  local QUOTE, BACKSLASH, OPEN_LIST, OPEN_OBJECT = string.byte('"\\[{', 1, 4)

                  -- Adds the length and the end of a text to a hash. Texts often begin alike.
                  local function mix(hash, body, first, last)
                    hash = (hash * 65599 + last - first) % 4294967291
                    for at = math.max(first, last - MAX_HASHED + 1), last do
                      hash = (hash * 65599 + body:byte(at)) % 4294967291
                    end
                    return hash
                  end

                  local function is_escaped(body, quote)
                    local at = quote - 1
                    while body:byte(at) == BACKSLASH do at = at - 1 end
                    return (quote - at) % 2 == 0
                  end

                  -- Returns nil for a body that has no list of messages, or that is past the bound.
                  local function opening(body)
                    local at, depth, in_list = 0, 0, false
                    local text_from, key, role, hash, with_message
                    for _ = 1, MAX_STEPS do
                      if text_from then
                        at = body:find('"', at + 1, true)
                      else
                        at = body:find('["%[%]{}]', at + 1)
                      end
                      if not at then return nil end
                      local byte = body:byte(at)
                      if text_from then
                        if not is_escaped(body, at) then
                          local word = at - text_from <= 16 and body:sub(text_from, at - 1)
                          if body:find("^%s*:", at + 1) then
                            key = word
                          elseif in_list and depth == 3 and key == "role" then
                            role = word
                          elseif with_message and TEXTS[key] then
                            with_message = mix(with_message, body, text_from, at - 1)
                          end
                          text_from = nil
                        end
                      elseif byte == QUOTE then
                        text_from = at + 1
                      elseif byte == OPEN_LIST or byte == OPEN_OBJECT then
                        depth = depth + 1
                        if depth == 2 then in_list = byte == OPEN_LIST and LISTS[key] end
                        if depth == 3 and in_list then role, with_message = nil, hash or 0 end
                      else
                        depth = depth - 1
                        if in_list then
                          if depth < 2 or (depth == 2 and not OPENING_ROLES[role]) then return hash end
                          if depth == 2 then hash = with_message end
                        end
                      end
                    end
                  end

                  function envoy_on_request(request)
                    request:headers():remove(HEADER)
                    if request:headers():get(":method") ~= "POST" or request:headers():get("x-session-id") then
                      return
                    end
                    local body = request:body()
                    local hash = body and body:length() > 0 and opening(body:getBytes(0, body:length()))
                    if hash then request:headers():add(HEADER, string.format("%.0f", hash)) end
                  end
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: pools
    type: STRICT_DNS
    dns_lookup_family: V4_PREFERRED
    connect_timeout: 1s
    # When a pool goes or comes, nearly all the conversations of the others stay where they are.
    lb_policy: MAGLEV
    common_lb_config:
      # A pool with 1.5 times the mean of open requests gets no more, so one hot key cannot swamp it.
      consistent_hashing_lb_config: {hash_balance_factor: 150}
      # The health checks are ignored only when every pool fails them.
      healthy_panic_threshold: {value: 1}
      # By default Envoy acts on a health check up to a second late, and so starts without some of the pools.
      update_merge_window: 0s
    health_checks:
    - interval: 1s
      no_traffic_interval: 1s
      timeout: 3s
      unhealthy_threshold: 2
      healthy_threshold: 2
      # A pool with no engine answers 503. One that asks for an API key is alive.
      http_health_check:
        path: /v1/models
        expected_statuses: [{start: 200, end: 500}]
    circuit_breakers:
      thresholds:
      - {max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000, max_retries: 1000000}
    load_assignment:
      cluster_name: pools
      endpoints:
      # One stable address for each pool, such as its Service. Give unequal pools a load_balancing_weight.
      - lb_endpoints:
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8081}}}
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8082}}}
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8083}}}
overload_manager:
  resource_monitors:
  - name: envoy.resource_monitors.global_downstream_max_connections
    typed_config:
      '@type': type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
      max_active_downstream_connections: 1000000
