"""A complete Envoy bootstrap for a router config. `docs/envoy.md` gives the reason for each setting."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from extproc import addresses
from extproc.config.schema import Config, EndpointTlsConfig
from extproc.engines.calls import BEHIND_SIDECAR_PATH
from extproc.engines.choice import HEALTH_PATH, checks_model, proxy_health_path
from extproc.pipeline.request import RETRIED_STATUSES_HEADER
from extproc.pipeline.screening import Screening
from extproc.proxy import additions, front_door, standby, transfer_guard
from extproc.proxy.names import (
    DECISION_NAMESPACE,
    DESTINATION,
    ENGINES_CLUSTER,
    EXT_PROC_SERVICE,
    FALLBACKS_METADATA,
    GRACEFUL_CLOSE_FLAG,
    HOLD_MARGIN_SECONDS,
    HOLD_METADATA,
    LB_NAMESPACE,
    LIVE_LIST_KEY,
    RUNTIME_LAYER,
    SCREENED_NAMESPACE,
    SERVED,
    SUBSET_NAMESPACE,
)

Node = dict[str, Any]

NOTICE_SECONDS = 0.4
"""Long enough for this Envoy to notice a change in the router's health."""
_ROUTER_CHECK_SECONDS = 0.25
_FALLBACKS = 2
_AT_START = "engines_at_start"
_MAX_OPEN = 100_000
_EXT_PROC_FILTER = "filters.http.ext_proc"
_RETRIED_STATUSES = (404, 429, 503)
_TAKES_UNPICKED = {"takes_unpicked": True}
"""Marks the engines among which Envoy may balance by itself. Any other could answer for another model."""


@dataclass(frozen=True)
class EnvoyOptions:
    """The flags of `prefixroute envoy-config`."""

    listen: str
    routers: tuple[str, ...] = ()
    admin: str | None = None
    access_log: bool = False
    router_ca: str | None = None
    client_cert: str | None = None
    client_key: str | None = None
    standby: bool = False
    stats: str | None = None
    additions: Path | None = None


class _Dumper(yaml.SafeDumper):
    """Writes repeated parts out in full, so that each can be copied by itself."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def render(config: Config, options: EnvoyOptions) -> str:
    text = yaml.dump(bootstrap(config, options), Dumper=_Dumper, sort_keys=False, width=160)
    return f"# Written by `prefixroute envoy-config`.\n{text}"


def bootstrap(config: Config, options: EnvoyOptions) -> Node:
    listed = [each.address for each in config.endpoints if not each.drain and each.role != "prefill"]
    listed += config.discovery.dns if config.discovery else []
    listener = {
        "name": "inference",
        "address": _socket(options.listen),
        "filter_chains": [{"filters": [_connection_manager(config, options, bool(listed))]}],
    }
    clusters = [*_pool_clusters(config, listed), *_router_clusters(config, options)]
    reconnect = {"retry_back_off": {"base_interval": "0.1s", "max_interval": "0.25s"}}
    document: Node = {
        "node": {"id": "prefixroute-envoy", "cluster": "prefixroute"},
        "static_resources": {"listeners": [listener], "clusters": clusters},
        "dynamic_resources": {
            "ads_config": {
                "api_type": "GRPC",
                "transport_api_version": "V3",
                "set_node_on_first_message_only": True,
                "grpc_services": [
                    {"envoy_grpc": {"cluster_name": "prefixroute_xds", "retry_policy": reconnect}}
                ],
            }
        },
        "layered_runtime": {
            "layers": [
                {"name": "flags", "static_layer": {GRACEFUL_CLOSE_FLAG: True}},
                {
                    "name": RUNTIME_LAYER,
                    "rtds_layer": {"name": RUNTIME_LAYER, "rtds_config": _from_router("0.01s")},
                },
            ]
        },
        "overload_manager": {
            "resource_monitors": [
                _extension(
                    "resource_monitors.global_downstream_max_connections",
                    "resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig",
                    max_active_downstream_connections=_MAX_OPEN,
                )
            ]
        },
    }
    if options.admin:
        document["admin"] = {"address": _socket(options.admin)}
        if options.stats:
            additions.add_stats_listener(document, options.stats, options.admin)
    if options.additions:
        additions.add_from_file(document, options.additions)
    return document


def load_assignment(
    cluster: str, members: list[str], unchecked: Collection[str] = (), takes_unpicked: Collection[str] = ()
) -> Node:
    no_check = {"health_check_config": {"disable_active_health_check": True}}
    mark = {"metadata": {"filter_metadata": {LB_NAMESPACE: _TAKES_UNPICKED}}}
    endpoints = [
        {
            "endpoint": {"address": _socket(member), **(no_check if member in unchecked else {})},
            **(mark if member in takes_unpicked else {}),
        }
        for member in members
    ]
    return {"cluster_name": cluster, "endpoints": [{"lb_endpoints": endpoints}]}


def _socket(address: str) -> Node:
    host, port = addresses.split(address)
    return {"socket_address": {"address": host, "port_value": port}}


def _any(message: str, **values: object) -> Node:
    return {"@type": f"type.googleapis.com/envoy.extensions.{message}", **values}


def _extension(name: str, message: str, **values: object) -> Node:
    return {"name": f"envoy.{name}", "typed_config": _any(message, **values)}


def _seconds(seconds: float) -> str:
    return f"{round(seconds, 3):g}s"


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
                    _extension(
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
    disabled = _any("filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True)
    return route | {"typed_per_filter_config": {f"envoy.{_EXT_PROC_FILTER}": disabled}}


def _for_websockets(route: Node) -> Node:
    """A WebSocket has no body to score, and the filter would wait for one until the socket closed."""
    upgrade = [{"name": "upgrade", "string_match": {"exact": "websocket", "ignore_case": True}}]
    match = route["match"] | {"headers": upgrade}
    return _without_router({"match": match, "route": route["route"]})


def _routes(config: Config, has_list: bool) -> list[Node]:
    to_engines = [_route(config, ENGINES_CLUSTER)]
    if has_list:
        once_sent = {"default_value": {"numerator": 0}, "runtime_key": LIVE_LIST_KEY}
        to_engines = [_route(config, ENGINES_CLUSTER, runtime_fraction=once_sent), _route(config, _AT_START)]
    refusals = map(_without_router, front_door.refusing_routes(config.paths))
    unread = [*refusals, *map(_for_websockets, to_engines)]
    if Screening(config).screens_transfers:
        for route in unread:
            route["typed_per_filter_config"] |= transfer_guard.turned_off()
    return [*unread, *to_engines]


def _connection_manager(config: Config, options: EnvoyOptions, has_list: bool) -> Node:
    routes, screening = _routes(config, has_list), Screening(config)
    strip_destination = _extension(
        "http.early_header_mutation.header_mutation",
        "http.early_header_mutation.header_mutation.v3.HeaderMutation",
        mutations=[{"remove": name} for name in (DESTINATION, *screening.headers)],
    )
    guards = [transfer_guard.lua_filter()] if screening.screens_transfers else []
    router = _extension("filters.http.router", "filters.http.router.v3.Router")
    return _extension(
        "filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="inference",
        # Every client counts as outside, so its x-envoy-* headers cannot set retries or timeouts.
        use_remote_address=True,
        preserve_external_request_id=True,
        request_headers_timeout="60s",
        stream_idle_timeout="86400s",
        http_protocol_options={"accept_http_10": True, "default_host_for_http_10": "localhost"},
        **front_door.normalisation(config.paths),
        upgrade_configs=[{"upgrade_type": "websocket"}],
        early_header_mutation_extensions=[strip_destination],
        route_config={"virtual_hosts": [{"name": "inference", "domains": ["*"], "routes": routes}]},
        http_filters=[_ext_proc(config), *guards, router],
        **({"access_log": [_access_log()]} if options.access_log else {}),
    )


def _ext_proc(config: Config) -> Node:
    return _extension(
        _EXT_PROC_FILTER,
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={
            "envoy_grpc": {"cluster_name": "prefixroute"},
            "initial_metadata": [
                {"key": FALLBACKS_METADATA, "value": str(_FALLBACKS)},
                {"key": HOLD_METADATA, "value": f"{config.hold_seconds:g}"},
            ],
        },
        failure_mode_allow=True,
        message_timeout=_seconds(config.deadline_seconds + 0.5),
        # A second more than the router will ask for, since Envoy ignores a longer time without a word.
        max_message_timeout=_seconds(config.hold_seconds + HOLD_MARGIN_SECONDS + 1),
        allow_mode_override=True,
        processing_mode={
            "request_header_mode": "SEND",
            "request_body_mode": "BUFFERED",
            "response_header_mode": "SEND",
            # Keeps the stream open until the response ends, which is how we learn that it has.
            "response_trailer_mode": "SEND",
        },
        metadata_options={
            "forwarding_namespaces": {"untyped": [LB_NAMESPACE, SUBSET_NAMESPACE]},
            "receiving_namespaces": {"untyped": [LB_NAMESPACE, DECISION_NAMESPACE, SCREENED_NAMESPACE]},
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
        "decision": f"%DYNAMIC_METADATA({DECISION_NAMESPACE})%",
    }
    return _extension(
        "access_loggers.stdout", "access_loggers.stream.v3.StdoutAccessLog", log_format={"json_format": line}
    )


def _cluster(name: str, **values: object) -> Node:
    limits = dict.fromkeys(
        ("max_connections", "max_pending_requests", "max_requests", "max_retries"), _MAX_OPEN
    )
    return {"name": name, "connect_timeout": "1s", **values, "circuit_breakers": {"thresholds": [limits]}}


def _members(name: str, members: list[str], takes_unpicked: Collection[str] = ()) -> Node:
    assignment = load_assignment(name, members, takes_unpicked=takes_unpicked)
    if all(addresses.is_ip(addresses.split(member)[0]) for member in members):
        return {"type": "STATIC", "load_assignment": assignment}
    return {
        "type": "STRICT_DNS",
        "dns_lookup_family": "V4_PREFERRED",
        "dns_refresh_rate": "1s",
        "ignore_health_on_host_removal": True,
        "load_assignment": assignment,
    }


def _http_options(**values: object) -> Node:
    message = "upstreams.http.v3.HttpProtocolOptions"
    return {f"envoy.extensions.{message}": _any(message, **values)}


def _health_check(seconds: float, timeout: str, **check: object) -> Node:
    interval = _seconds(seconds)
    return {
        "interval": interval,
        "no_traffic_interval": interval,
        "timeout": timeout,
        "unhealthy_threshold": 2,
        "healthy_threshold": 1,
        **check,
    }


def _engine_check(path: str) -> Node:
    if path == HEALTH_PATH:
        return {"path": path}
    # An engine that lacks this route shows by its refusal that it is alive.
    return {"path": path, "expected_statuses": [{"start": code, "end": code + 1} for code in (200, 401, 404)]}


def _pool_clusters(config: Config, listed: list[str]) -> list[Node]:
    """The engines as the router lists them, and as the config does, for an Envoy that starts alone."""

    def policy(name: str, message: str, **values: object) -> Node:
        extension = _extension(
            f"load_balancing_policies.{name}", f"load_balancing_policies.{name}.v3.{message}", **values
        )
        return {"policies": [{"typed_extension_config": extension}]}

    engines: Node = {
        "load_balancing_policy": policy(
            "override_host",
            "OverrideHost",
            # Metadata, unlike a header, can only come from the router.
            override_host_sources=[{"metadata": {"key": LB_NAMESPACE, "path": [{"key": DESTINATION}]}}],
            selected_host_key={"key": LB_NAMESPACE, "path": [{"key": SERVED}]},
            fallback_policy=policy(
                "subset",
                "Subset",
                subset_selectors=[{"keys": list(_TAKES_UNPICKED)}],
                fallback_policy="DEFAULT_SUBSET",
                default_subset=_TAKES_UNPICKED,
                subset_lb_policy=policy("least_request", "LeastRequest"),
            ),
        ),
        "typed_extension_protocol_options": _http_options(
            # vLLM closes a connection after 5 idle seconds; a request that races that would fail.
            common_http_protocol_options={"idle_timeout": "4s"},
            explicit_http_config={"http_protocol_options": {}},
        ),
    }
    if config.endpoint_tls:
        engines["transport_socket"] = _tls_to_engines(config.endpoint_tls)
    health_path = BEHIND_SIDECAR_PATH if config.disaggregation == "sidecar" else proxy_health_path(config)
    live = _cluster(
        ENGINES_CLUSTER,
        type="EDS",
        eds_cluster_config={"eds_config": _from_router("1s")},
        ignore_health_on_host_removal=True,
        # These steer only Envoy's own balancing. A pick of ours is followed whatever they say.
        health_checks=[_health_check(2, "2s", http_health_check=_engine_check(health_path))],
        **engines,
    )
    # With no router to ask, only the config tells which engines refuse a request for another model.
    kinds = {each.address: each.engine for each in config.endpoints}
    safe = [
        each for each in listed if len(config.models) == 1 or checks_model(kinds.get(each) or config.engine)
    ]
    return [live, _cluster(_AT_START, **_members(_AT_START, listed, safe), **engines)] if listed else [live]


def _tls_to_engines(tls: EndpointTlsConfig) -> Node:
    context: Node = {}
    if tls.ca:
        context["validation_context"] = {"trusted_ca": {"filename": tls.ca}}
        if tls.server_name:
            names = [{"san_type": "DNS", "matcher": {"exact": tls.server_name}}]
            context["validation_context"]["match_typed_subject_alt_names"] = names
    return _extension(
        "transport_sockets.tls",
        "transport_sockets.tls.v3.UpstreamTlsContext",
        # Without this Envoy offers TLS 1.2 at most, which a server may refuse.
        common_tls_context={"tls_params": {"tls_maximum_protocol_version": "TLSv1_3"}, **context},
        **({"sni": tls.server_name} if tls.server_name else {}),
    )


def _from_router(wait: str) -> Node:
    return {"ads": {}, "resource_api_version": "V3", "initial_fetch_timeout": wait}


def _router_clusters(config: Config, options: EnvoyOptions) -> list[Node]:
    routers = list(options.routers or [addresses.reachable(config.grpc)])
    # An audited stream waits for a frozen router until these pings find it out. gRPC answers them on a thread
    # of its own, so a router that is only busy passes.
    keepalive = {
        "connection_keepalive": {"interval": "1s", "timeout": "1.5s", "interval_jitter": {"value": 0}}
    }
    common: Node = {
        "typed_extension_protocol_options": _http_options(
            explicit_http_config={"http2_protocol_options": keepalive}
        )
    }
    if options.router_ca:
        common["transport_socket"] = _tls(options, routers)
    check = _health_check(_ROUTER_CHECK_SECONDS, "1s", grpc_health_check={"service_name": EXT_PROC_SERVICE})
    # With a Lease the last router is the pod's own, and the pod is ready once that one has sent its list.
    listers = routers[-1:] if options.standby and config.lease else routers
    deciders = _members("prefixroute", routers)
    if options.standby:
        deciders["load_assignment"] = standby.by_priority(deciders["load_assignment"], bool(config.lease))
    return [
        _cluster(
            "prefixroute",
            **deciders,
            health_checks=[check],
            common_lb_config={
                # With no healthy router, fail at once rather than wait for a frozen one.
                "healthy_panic_threshold": {"value": 0},
                # By default a change of health that closely follows another takes effect a second late.
                "update_merge_window": "0s",
            },
            **common,
        ),
        _cluster("prefixroute_xds", **_members("prefixroute_xds", listers), **common),
    ]


def _tls(options: EnvoyOptions, routers: list[str]) -> Node:
    names = [
        {"san_type": "IP_ADDRESS" if addresses.is_ip(host) else "DNS", "matcher": {"exact": host}}
        for host in dict.fromkeys(addresses.split(router)[0] for router in routers)
    ]
    context: Node = {
        "alpn_protocols": ["h2"],
        "validation_context": {
            "trusted_ca": {"filename": options.router_ca},
            "match_typed_subject_alt_names": names,
        },
    }
    if options.client_cert:
        context["tls_certificates"] = [
            {
                "certificate_chain": {"filename": options.client_cert},
                "private_key": {"filename": options.client_key},
            }
        ]
    return _extension(
        "transport_sockets.tls", "transport_sockets.tls.v3.UpstreamTlsContext", common_tls_context=context
    )
