"""The clusters of the engines and of the routers."""

from collections.abc import Collection

from extproc import addresses
from extproc.config.schema import Config, EndpointTlsConfig
from extproc.engines.calls import BEHIND_SIDECAR_PATH
from extproc.engines.choice import HEALTH_PATH, checks_model, proxy_health_path
from extproc.proxy import names
from extproc.proxy.bootstrap import nodes
from extproc.proxy.bootstrap.nodes import AT_START, EnvoyOptions, Node, extension

_ROUTER_CHECK_SECONDS = 0.25
_TAKES_UNPICKED = {"takes_unpicked": True}
"""Marks the engines among which Envoy may balance by itself. Any other could answer for another model."""
_ONE_HEALTHY_HOST_IS_ENOUGH = 1_000_000
"""Envoy spills traffic to the next level when the healthy share of a level, times this percentage, is low."""
_UNCHECKED = {"health_check_config": {"disable_active_health_check": True}}


def load_assignment(
    cluster: str, members: list[str], unchecked: Collection[str] = (), takes_unpicked: Collection[str] = ()
) -> Node:
    mark = {"metadata": {"filter_metadata": {names.LB_NAMESPACE: _TAKES_UNPICKED}}}
    endpoints = [
        {
            "endpoint": {
                "address": nodes.socket_address(member),
                **(_UNCHECKED if member in unchecked else {}),
            },
            **(mark if member in takes_unpicked else {}),
        }
        for member in members
    ]
    return {"cluster_name": cluster, "endpoints": [{"lb_endpoints": endpoints}]}


def _cluster(name: str, **values: object) -> Node:
    limits = dict.fromkeys(
        ("max_connections", "max_pending_requests", "max_requests", "max_retries"), nodes.MAX_OPEN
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
    options = {f"envoy.extensions.{message}": nodes.typed(message, **values)}
    return {"typed_extension_protocol_options": options}


def _health_check(seconds: float, timeout: str, **check: object) -> Node:
    interval = nodes.duration(seconds)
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


def pool_clusters(config: Config, listed: list[str]) -> list[Node]:
    """The engines as the router lists them, and as the config does, for an Envoy that starts alone."""

    def policy(name: str, message: str, **values: object) -> Node:
        chosen = extension(
            f"load_balancing_policies.{name}", f"load_balancing_policies.{name}.v3.{message}", **values
        )
        return {"policies": [{"typed_extension_config": chosen}]}

    engines: Node = {
        "load_balancing_policy": policy(
            "override_host",
            "OverrideHost",
            # Metadata, unlike a header, can only come from the router.
            override_host_sources=[
                {"metadata": {"key": names.LB_NAMESPACE, "path": [{"key": names.DESTINATION}]}}
            ],
            selected_host_key={"key": names.LB_NAMESPACE, "path": [{"key": names.SERVED}]},
            fallback_policy=policy(
                "subset",
                "Subset",
                subset_selectors=[{"keys": list(_TAKES_UNPICKED)}],
                fallback_policy="DEFAULT_SUBSET",
                default_subset=_TAKES_UNPICKED,
                subset_lb_policy=policy("least_request", "LeastRequest"),
            ),
        ),
        **_http_options(
            # vLLM closes a connection after 5 idle seconds; a request that races that would fail.
            common_http_protocol_options={"idle_timeout": "4s"},
            explicit_http_config={"http_protocol_options": {}},
        ),
    }
    if config.endpoint_tls:
        engines["transport_socket"] = _tls_to_engines(config.endpoint_tls)
    health_path = BEHIND_SIDECAR_PATH if config.disaggregation == "sidecar" else proxy_health_path(config)
    live = _cluster(
        names.ENGINES_CLUSTER,
        type="EDS",
        eds_cluster_config={"eds_config": nodes.from_router("1s")},
        ignore_health_on_host_removal=True,
        # These steer only Envoy's own balancing. A pick of ours is followed whatever they say.
        health_checks=[_health_check(2, "2s", http_health_check=_engine_check(health_path))],
        **engines,
    )
    # With no router to ask, only the config tells which engines refuse a request for another model.
    kinds = {each.address: each.engine for each in config.endpoints}
    served = {name for each in config.models for name in (each.name, *each.aliases)}
    has_one_model = len(config.models) == 1 and all(
        served >= set(each) for each in config.weights_by_name.values()
    )
    safe = [each for each in listed if has_one_model or checks_model(kinds.get(each) or config.engine)]
    return [live, _cluster(AT_START, **_members(AT_START, listed, safe), **engines)] if listed else [live]


def _tls(context: Node, **settings: object) -> Node:
    message = "transport_sockets.tls.v3.UpstreamTlsContext"
    return extension("transport_sockets.tls", message, common_tls_context=context, **settings)


def _trusting(ca: str | None, hosts: list[str]) -> Node:
    kinds = {host: "IP_ADDRESS" if addresses.is_ip(host) else "DNS" for host in hosts}
    matchers = [{"san_type": kind, "matcher": {"exact": host}} for host, kind in kinds.items()]
    named = {"match_typed_subject_alt_names": matchers} if matchers else {}
    return {"validation_context": {"trusted_ca": {"filename": ca}, **named}} if ca else {}


def _tls_to_engines(tls: EndpointTlsConfig) -> Node:
    # Without this Envoy offers TLS 1.2 at most, which a server may refuse.
    versions = {"tls_params": {"tls_maximum_protocol_version": "TLSv1_3"}}
    if tls.server_name:
        return _tls(versions | _trusting(tls.ca, [tls.server_name]), sni=tls.server_name)
    return _tls(versions | _trusting(tls.ca, []))


def _tls_to_routers(options: EnvoyOptions, routers: list[str]) -> Node:
    hosts = [addresses.split(router)[0] for router in routers]
    context = {"alpn_protocols": ["h2"], **_trusting(options.router_ca, hosts)}
    if options.client_cert:
        files = {"certificate_chain": options.client_cert, "private_key": options.client_key}
        context["tls_certificates"] = [{key: {"filename": name} for key, name in files.items()}]
    return _tls(context)


def router_clusters(config: Config, options: EnvoyOptions) -> list[Node]:
    routers = list(options.routers or [addresses.reachable(config.grpc)])
    # An audited stream waits for a frozen router until these pings find it out. gRPC answers them on a thread
    # of its own, so a router that is only busy passes.
    keepalive = {
        "connection_keepalive": {"interval": "1s", "timeout": "1.5s", "interval_jitter": {"value": 0}}
    }
    common = _http_options(explicit_http_config={"http2_protocol_options": keepalive})
    if options.router_ca:
        common["transport_socket"] = _tls_to_routers(options, routers)
    check = _health_check(
        _ROUTER_CHECK_SECONDS, "1s", grpc_health_check={"service_name": names.EXT_PROC_SERVICE}
    )
    # With a Lease the last router is the pod's own, and the pod is ready once that one has sent its list.
    listers = routers[-1:] if options.standby and config.lease else routers
    deciders = _members("prefixroute", routers)
    if options.standby:
        deciders["load_assignment"] = _by_priority(deciders["load_assignment"], bool(config.lease))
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


def _by_priority(assignment: Node, has_lease: bool) -> Node:
    """Gives each member of a cluster a level of its own, in order. Envoy uses the first healthy level."""
    members = assignment["endpoints"][0]["lb_endpoints"]
    if has_lease and len(members) > 1:
        # Only the holder of the Lease passes the health check. The last router serves while none holds it.
        members = [*members[:-1], {"endpoint": members[-1]["endpoint"] | _UNCHECKED}]
    return assignment | {
        "endpoints": [{"priority": level, "lb_endpoints": [each]} for level, each in enumerate(members)],
        "policy": {"overprovisioning_factor": _ONE_HEALTHY_HOST_IS_ENOUGH},
    }
