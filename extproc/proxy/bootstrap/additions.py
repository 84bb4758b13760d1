"""What an operator adds to the shipped Envoy: filters, clusters, client TLS, tracing and a stats port."""

from pathlib import Path
from typing import Any

import yaml

from extproc import addresses
from extproc.errors import ConfigError
from extproc.proxy.bootstrap.clusters import load_assignment
from extproc.proxy.bootstrap.nodes import Node, http_listener, router_filter

_KINDS = {"http_filters": list, "clusters": list, "transport_socket": dict, "tracing": dict}
_STATS_PATH = "/stats/prometheus"


def add_from_file(document: Node, path: Path) -> None:
    """The filters go ahead of ours, so that a request which they refuse never reaches the router."""
    additions = _read(path)
    resources = document["static_resources"]
    chain = resources["listeners"][0]["filter_chains"][0]
    manager = chain["filters"][0]["typed_config"]
    manager["http_filters"][:0] = additions.get("http_filters", [])
    resources["clusters"] += additions.get("clusters", [])
    if "transport_socket" in additions:
        chain["transport_socket"] = additions["transport_socket"]
    if "tracing" in additions:
        manager["tracing"] = additions["tracing"]


def add_stats_listener(document: Node, listen: str, admin: str) -> None:
    """Passes on one path of the admin port, whose other paths can stop Envoy."""
    route = {"match": {"path": _STATS_PATH}, "route": {"cluster": "envoy_admin"}}
    routes = {"virtual_hosts": [{"name": "stats", "domains": ["*"], "routes": [route]}]}
    resources = document["static_resources"]
    resources["listeners"].append(
        http_listener("stats", listen, route_config=routes, http_filters=[router_filter()])
    )
    members = load_assignment("envoy_admin", [addresses.reachable(admin)])
    resources["clusters"].append({"name": "envoy_admin", "load_assignment": members})


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key. YAML would keep the last, and so silently drop a filter."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem="a key appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _read(path: Path) -> Node:
    # No message quotes the file, which may hold API keys.
    try:
        additions = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}); check the --add path") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}:{line}: is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError):
        raise ConfigError(f"{path}: is not plain YAML; save it as UTF-8 text") from None
    if not (isinstance(additions, dict) and additions and additions.keys() <= _KINDS.keys()):
        raise ConfigError(f"{path}: must have one or more of the keys {', '.join(_KINDS)}, and no other")
    for key, value in additions.items():
        if not isinstance(value, _KINDS[key]):
            raise ConfigError(
                f"{path}: {key} must be {'a list' if _KINDS[key] is list else 'keys and values'}"
            )
    return additions
