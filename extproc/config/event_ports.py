"""Finds event and replay ports that collide. Rank r of an engine adds r to each of its ports."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from extproc import addresses
from extproc.config.schema import Config, DiscoveryConfig
from extproc.errors import ConfigError

# Where the ranks are not stated, we allow for one on each GPU of a usual node.
_LIKELY_RANKS = 8
_FIX = (
    "Leave a port for each rank, here and in vLLM's --kv-events-config, "
    "such as 5557 for events and 5857 for replay"
)


class Collision(NamedTuple):
    message: str
    is_certain: bool
    """It is False if the ports collide only with more ranks than the config states."""


class _Ports(NamedTuple):
    """The ports that one setting takes on one machine."""

    first: int
    ranks: int | None
    setting: str
    interface: str = "*"


def check_event_ports(config: Config) -> list[str]:
    """Refuses ports that are known to collide, and returns a warning for each pair that may."""
    collisions = find_collisions(config)
    if certain := [each.message for each in collisions if each.is_certain]:
        raise ConfigError("\n".join(certain[:10]))
    return [each.message for each in collisions]


def find_collisions(config: Config) -> list[Collision]:
    engine_hosts: defaultdict[str, list[_Ports]] = defaultdict(list)
    router = [each for url in config.events_listen for each in _listening(url, 1, "events_listen")]
    for key in ("grpc", "grpc_health", "metrics", "admin"):
        if address := getattr(config, key):
            router += _listening(f"tcp://{address}", 1, key)
    for endpoint in config.endpoints:
        name, ranks = endpoint.address, endpoint.ranks
        own_host, http_port = addresses.split(name)
        engine_hosts[_machine(own_host)].append(_Ports(http_port, 1, f"the HTTP port of {name}"))
        router += _listening(endpoint.events_listen, ranks, f"events_listen of {name}")
        for key, url in (("events", endpoint.events), ("replay", endpoint.replay)):
            for host, port in _tcp(url):
                machine = _machine(own_host if addresses.is_wildcard(host) else host)
                engine_hosts[machine].append(_Ports(port, ranks, f"{key} of {name}"))
    machines = [*engine_hosts.values(), router, _of_each_pod(config.discovery) if config.discovery else []]
    return [collision for ports in machines for collision in _collisions(ports)]


def _machine(host: str) -> str:
    return "127.0.0.1" if host == "localhost" else host


def _tcp(url: str | None) -> list[tuple[str, int]]:
    return [addresses.split(url.removeprefix("tcp://"))] if url and url.startswith("tcp://") else []


def _listening(url: str | None, ranks: int | None, setting: str) -> list[_Ports]:
    return [_Ports(port, ranks, setting, _machine(host)) for host, port in _tcp(url)]


def _of_each_pod(discovery: DiscoveryConfig) -> list[_Ports]:
    # A DNS name with several ports has an engine on each, and their ranks take the ports in turn.
    engines = max(Counter(addresses.split(name)[0] for name in set(discovery.dns)).values(), default=1)
    ranks = discovery.ranks and discovery.ranks * engines
    ports = {"events_port": discovery.events_port, "replay_port": discovery.replay_port}
    return [_Ports(port, ranks, f"discovery.{key}") for key, port in ports.items() if port]


def _collisions(taken: list[_Ports]) -> Iterator[Collision]:
    """Reports each setting once, with the nearest port that its ranks run into."""
    taken = sorted(taken, key=lambda ports: ports.first)
    for position, lower in enumerate(taken):
        upper = next((each for each in taken[position + 1 :] if _share_an_interface(lower, each)), None)
        if lower.first + (lower.ranks or 1) > 65536:
            yield Collision(
                f"{lower.setting} ({lower.first}) passes port 65535 with {lower.ranks} ranks. {_FIX}.", True
            )
        if upper is None:
            continue
        gap = upper.first - lower.first
        pair = f"{lower.setting} ({lower.first}) and {upper.setting} ({upper.first})"
        if gap == 0:
            yield Collision(f"{pair} are the same port on one host. {_FIX}.", True)
        elif lower.ranks and gap < lower.ranks:
            yield Collision(f"{pair} collide at rank {gap}, since rank r adds r to a port. {_FIX}.", True)
        elif not lower.ranks and gap < _LIKELY_RANKS:
            yield Collision(
                f"{pair} collide if the engine has {gap + 1} data-parallel ranks or more, "
                f"since rank r adds r to a port. {_FIX}; or state `ranks`.",
                False,
            )


def _share_an_interface(one: _Ports, other: _Ports) -> bool:
    interfaces = {one.interface, other.interface}
    return len(interfaces) == 1 or any(map(addresses.is_wildcard, interfaces))
