"""The listener for clients: its routes and its filters."""

import json

from extproc.config.schema import Config
from extproc.pipeline.paths import NOT_SERVED, Conditions, refusals
from extproc.pipeline.request import RETRIED_STATUSES_HEADER
from extproc.pipeline.screening import Screening
from extproc.proxy import names
from extproc.proxy.bootstrap import nodes, transfer_guard
from extproc.proxy.bootstrap.nodes import AT_START, EnvoyOptions, Node, extension

_FALLBACKS = 2
_EXT_PROC_FILTER = "filters.http.ext_proc"
_RETRIED_STATUSES = (404, 429, 503)


def _route(config: Config, cluster: str, **match: object) -> Node:
    is_direct = config.disaggregation == "direct"
    # As a header, the router can replace the list for a request whose transfer parameters are good only once.
    statuses = {"key": RETRIED_STATUSES_HEADER, "value": ",".join(map(str, _RETRIED_STATUSES))}
    by_header = {"request_headers_to_add": [{"header": statuses, "append_action": "ADD_IF_ABSENT"}]}
    return {
        "match": {"prefix": "/", **match},
        **(by_header if is_direct else {}),
        "request_body_buffer_limit": int(config.max_body_bytes),
        "route": {
            "cluster": cluster,
            "timeout": "0s",
            "retry_policy": {
                # Envoy retries only where no engine can have started work on the request.
                "retry_on": "connect-failure,reset-before-request,retriable-status-codes",
                "retriable_status_codes": [] if is_direct else list(_RETRIED_STATUSES),
                "num_retries": _FALLBACKS + 2,
                "retry_host_predicate": [
                    extension(
                        "retry_host_predicates.previous_hosts",
                        "retry.host.previous_hosts.v3.PreviousHostsPredicate",
                    )
                ],
                "host_selection_retry_max_attempts": 16,
            },
        },
    }


def _without_router(route: Node) -> Node:
    """Turns off our filter alone, so that a filter ahead of it, such as authentication, still runs."""
    disabled = nodes.typed("filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True)
    return route | {"typed_per_filter_config": {f"envoy.{_EXT_PROC_FILTER}": disabled}}


def _for_websockets(route: Node) -> Node:
    """A WebSocket has no body to score, and the filter would wait for one until the socket closed."""
    upgrade = [{"name": "upgrade", "string_match": {"exact": "websocket", "ignore_case": True}}]
    match = route["match"] | {"headers": upgrade}
    return _without_router({"match": match, "route": route["route"]})


def _routes(config: Config, has_list: bool) -> list[Node]:
    to_engines = [_route(config, names.ENGINES_CLUSTER)]
    if has_list:
        once_sent = {"default_value": {"numerator": 0}, "runtime_key": names.LIVE_LIST_KEY}
        to_engines = [
            _route(config, names.ENGINES_CLUSTER, runtime_fraction=once_sent),
            _route(config, AT_START),
        ]
    not_found = [_without_router(_not_found(each)) for each in refusals(config.paths)]
    unread = [*not_found, *map(_for_websockets, to_engines)]
    if Screening(config).screens_transfers:
        for route in unread:
            route["typed_per_filter_config"] |= transfer_guard.turned_off()
    return [*unread, *to_engines]


def inference_listener(config: Config, options: EnvoyOptions, has_list: bool) -> Node:
    routes, screening = _routes(config, has_list), Screening(config)
    strip_destination = extension(
        "http.early_header_mutation.header_mutation",
        "http.early_header_mutation.header_mutation.v3.HeaderMutation",
        mutations=[{"remove": name} for name in (names.DESTINATION, *screening.headers)],
    )
    guards = [transfer_guard.lua_filter()] if screening.screens_transfers else []
    # A path is normalised, matched against `paths`, and sent on as it was matched. Any other spelling gets
    # 404, so nothing depends on how an engine would have read it. With `all`, each path stays as written.
    normalisation = {} if "all" in config.paths else {"normalize_path": True, "merge_slashes": True}
    return nodes.http_listener(
        "inference",
        options.listen,
        # Every client counts as outside, so its x-envoy-* headers cannot set retries or timeouts.
        use_remote_address=True,
        preserve_external_request_id=True,
        request_headers_timeout="60s",
        stream_idle_timeout="86400s",
        http_protocol_options={"accept_http_10": True, "default_host_for_http_10": "localhost"},
        **normalisation,
        upgrade_configs=[{"upgrade_type": "websocket"}],
        early_header_mutation_extensions=[strip_destination],
        route_config={"virtual_hosts": [{"name": "inference", "domains": ["*"], "routes": routes}]},
        http_filters=[_ext_proc(config), *guards, nodes.router_filter()],
        **({"access_log": [_access_log()]} if options.access_log else {}),
    )


def _ext_proc(config: Config) -> Node:
    return extension(
        _EXT_PROC_FILTER,
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={
            "envoy_grpc": {"cluster_name": "prefixroute"},
            "initial_metadata": [
                {"key": names.FALLBACKS_METADATA, "value": str(_FALLBACKS)},
                {"key": names.RETRY_LIMIT_METADATA, "value": "true"},
                {"key": names.HOLD_METADATA, "value": f"{config.hold_seconds:g}"},
            ],
        },
        failure_mode_allow=True,
        message_timeout=nodes.duration(config.deadline_seconds + 0.5),
        # A second more than the router will ask for, since Envoy ignores a longer time without a word.
        max_message_timeout=nodes.duration(config.hold_seconds + names.HOLD_MARGIN_SECONDS + 1),
        allow_mode_override=True,
        processing_mode={
            "request_header_mode": "SEND",
            "request_body_mode": "BUFFERED",
            "response_header_mode": "SEND",
            # Keeps the stream open until the response ends, which is how we learn that it has.
            "response_trailer_mode": "SEND",
        },
        metadata_options={
            "forwarding_namespaces": {"untyped": [names.LB_NAMESPACE, names.SUBSET_NAMESPACE]},
            "receiving_namespaces": {
                "untyped": [names.LB_NAMESPACE, names.DECISION_NAMESPACE, names.SCREENED_NAMESPACE]
            },
        },
        # The router limits the retries of a request that must not reach another engine.
        mutation_rules={"allow_envoy": True},
    )


def _access_log() -> Node:
    line = {
        "time": "%START_TIME%",
        "request_id": "%REQ(X-REQUEST-ID)%",
        "path": "%PATH(NQ)%",
        "status": "%RESPONSE_CODE%",
        "duration_ms": "%DURATION%",
        "upstream": "%UPSTREAM_HOST%",
        "decision": f"%DYNAMIC_METADATA({names.DECISION_NAMESPACE})%",
    }
    return extension(
        "access_loggers.stdout", "access_loggers.stream.v3.StdoutAccessLog", log_format={"json_format": line}
    )


def _not_found(conditions: Conditions) -> Node:
    # Envoy limits the size of a regex. The literal text after a leading ^ does not count towards it.
    headers = [
        {"name": ":path", "string_match": {"safe_regex": {"regex": f"^{each}"}}, "invert_match": not wanted}
        for each, wanted in conditions
    ]
    error = {"error": {"message": NOT_SERVED, "type": "invalid_request_error", "code": "path_not_served"}}
    return {
        "match": {"prefix": "/", "headers": headers},
        "direct_response": {"status": 404, "body": {"inline_string": json.dumps(error)}},
        "response_headers_to_add": [
            {
                "header": {"key": "content-type", "value": "application/json"},
                "append_action": "OVERWRITE_IF_EXISTS_OR_ADD",
            }
        ],
    }
