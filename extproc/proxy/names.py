"""Names that the router and the Envoy config must agree on."""

EXT_PROC_SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"

DESTINATION = "x-gateway-destination-endpoint"
SUBSET = "x-gateway-destination-endpoint-subset"
SERVED = "x-gateway-destination-endpoint-served"
SCORES = "x-gateway-destination-endpoint-scores"
TRACE_HEADERS = frozenset(("traceparent", "tracestate"))

LB_NAMESPACE = "envoy.lb"
SUBSET_NAMESPACE = "envoy.lb.subset_hint"
DECISION_NAMESPACE = "prefixroute"
SCREENED_NAMESPACE = "prefixroute.screened"

FALLBACKS_METADATA = "x-prefixroute-fallbacks"
"""gRPC metadata in which a proxy says how many fallback endpoints it can use after the picked one."""
RETRY_LIMIT_METADATA = "x-prefixroute-limits-retries"
"""gRPC metadata in which a proxy says that the router may set `x-envoy-max-retries`."""
HOLD_METADATA = "x-prefixroute-hold-seconds"
"""gRPC metadata in which a proxy says how long it lets the router hold a request."""
HOLD_MARGIN_SECONDS = 2
"""The router asks for this much more time than it may hold a request, to pick and answer in."""
GRACEFUL_CLOSE_FLAG = "envoy.reloadable_features.ext_proc_graceful_grpc_close"
"""Without it Envoy resets nearly every stream."""
ENGINES_CLUSTER = "engines"
RUNTIME_LAYER = "prefixroute"
LIVE_LIST_KEY = "prefixroute.live_list"
"""The percentage of requests that go to the router's list of endpoints, not the bootstrap's."""
