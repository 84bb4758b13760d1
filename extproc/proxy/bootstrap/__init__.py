"""A complete Envoy bootstrap for a router config. `docs/envoy.md` gives the reason for each setting."""

import yaml

from extproc.config.schema import Config
from extproc.proxy.bootstrap import additions
from extproc.proxy.bootstrap.clusters import pool_clusters, router_clusters
from extproc.proxy.bootstrap.listener import inference_listener
from extproc.proxy.bootstrap.nodes import MAX_OPEN, Node, extension, from_router, socket_address
from extproc.proxy.bootstrap.nodes import EnvoyOptions as EnvoyOptions
from extproc.proxy.names import GRACEFUL_CLOSE_FLAG, RUNTIME_LAYER

NOTICE_SECONDS = 0.4
"""Long enough for this Envoy to notice a change in the router's health."""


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
    listener = inference_listener(config, options, bool(listed))
    clusters = [*pool_clusters(config, listed), *router_clusters(config, options)]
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
                    "rtds_layer": {"name": RUNTIME_LAYER, "rtds_config": from_router("0.01s")},
                },
            ]
        },
        "overload_manager": {
            "resource_monitors": [
                extension(
                    "resource_monitors.global_downstream_max_connections",
                    "resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig",
                    max_active_downstream_connections=MAX_OPEN,
                )
            ]
        },
    }
    if options.admin:
        document["admin"] = {"address": socket_address(options.admin)}
        if options.stats:
            additions.add_stats_listener(document, options.stats, options.admin)
    if options.additions:
        additions.add_from_file(document, options.additions)
    return document
