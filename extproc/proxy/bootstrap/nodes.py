"""What the parts of the bootstrap share: its options, and the small pieces of Envoy's config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from extproc import addresses

Node = dict[str, Any]

AT_START = "engines_at_start"
MAX_OPEN = 100_000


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


def socket_address(address: str) -> Node:
    host, port = addresses.split(address)
    return {"socket_address": {"address": host, "port_value": port}}


def typed(message: str, **values: object) -> Node:
    return {"@type": f"type.googleapis.com/envoy.extensions.{message}", **values}


def extension(name: str, message: str, **values: object) -> Node:
    return {"name": f"envoy.{name}", "typed_config": typed(message, **values)}


def duration(seconds: float) -> str:
    return f"{round(seconds, 3):g}s"


def from_router(wait: str) -> Node:
    return {"ads": {}, "resource_api_version": "V3", "initial_fetch_timeout": wait}


def http_listener(name: str, address: str, **settings: object) -> Node:
    """`settings` are those of its connection manager."""
    manager = extension(
        "filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix=name,
        **settings,
    )
    return {"name": name, "address": socket_address(address), "filter_chains": [{"filters": [manager]}]}


def router_filter() -> Node:
    return extension("filters.http.router", "filters.http.router.v3.Router")
