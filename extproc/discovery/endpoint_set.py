"""The endpoints of the pool: the config's list, DNS and Kubernetes, merged and resolved to IP addresses."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime

from extproc import addresses
from extproc.config.schema import Config, EndpointConfig, EngineKind, Role
from extproc.logs import fields, log

_RESOLVE_EVERY_SECONDS = 1.0
_RESOLVE_WAIT_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Pod:
    """One port of one pod."""

    address: str
    uid: str
    ready: bool
    port_position: int | None = None
    """The place of its port among the pod's engine ports, lowest first, or None if the pod has only one."""
    role: Role | None = None
    """None if nothing states it."""


@dataclass(frozen=True, slots=True)
class EndpointSpec:
    """Two specs are equal if they are the same engine with the same settings."""

    address: str
    """The address as the operator wrote it."""
    target: str | None
    """`ip:port`, since Envoy takes no names. It is None while the name does not resolve."""
    events: str | None = None
    events_listen: str | None = None
    replay: str | None = None
    ranks: int | None = None
    uid: str | None = None
    port_position: int | None = None
    """As for a `Pod`. The engines on lower ports take the first event ports."""
    engine: EngineKind | None = None
    role: Role = "both"
    expect_events: bool | None = field(default=None, compare=False)
    drain: bool | datetime = field(default=False, compare=False)
    """With a time, it keeps its conversations until then."""
    weight: float = field(default=1.0, compare=False)
    is_stale: bool = field(default=False, compare=False)
    """The name under which it was found no longer resolves, as when a headless Service has no pod."""

    @property
    def is_discovered(self) -> bool:
        return self.uid is not None


class EndpointSet:
    def __init__(self, config: Config, publish: Callable[[list[EndpointSpec]], None]) -> None:
        self._discovery = config.discovery
        self._publish = publish
        # As in llm-d, a pod with no role decodes, and does not prefill for others.
        self._unstated_role: Role = "decode" if config.disaggregation else "both"
        self._listed = config.endpoints
        self._pods: list[Pod] | None = None if config.discovery and config.discovery.kubernetes else []
        self._ips: dict[str, list[str]] = {}
        self._lookups: dict[str, asyncio.Task[None]] = {}
        self._failing: set[str] = set()
        self._changed = asyncio.Event()
        self.complete = asyncio.Event()
        """It is set once every source has answered or failed."""
        self.errors = {"dns": 0, "kubernetes": 0}

    def set_listed(self, endpoints: list[EndpointConfig]) -> None:
        self._listed = endpoints
        self._changed.set()

    def set_pods(self, pods: list[Pod]) -> None:
        self._pods = pods
        self._changed.set()

    def count_kubernetes_error(self) -> None:
        self.errors["kubernetes"] += 1

    async def run(self) -> None:
        try:
            while True:
                self._changed.clear()
                await self.refresh()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _RESOLVE_EVERY_SECONDS)
        finally:
            for lookup in self._lookups.values():
                lookup.cancel()

    async def refresh(self) -> None:
        written = [each.address for each in self._listed]
        if self._discovery:
            written += self._discovery.dns + self._discovery.prefill_dns
        names = {host for host, _ in map(addresses.split, written) if not addresses.is_ip(host)}
        self._ips = {name: ips for name, ips in self._ips.items() if name in names}
        self._failing &= names
        self._lookups = {name: lookup for name, lookup in self._lookups.items() if not lookup.done()}
        started = {name: asyncio.create_task(self._resolve(name)) for name in names - self._lookups.keys()}
        self._lookups |= started
        if started:
            # A slow name must not hold up the others; its answer counts in a later round.
            await asyncio.wait(started.values(), timeout=_RESOLVE_WAIT_SECONDS)
        self._drop_taken(written)
        self._publish(self._specs())
        if self._pods is not None and names <= self._ips.keys() | self._failing:
            self.complete.set()

    async def _resolve(self, name: str) -> None:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            self.errors["dns"] += 1
            if name not in self._failing:
                self._failing.add(name)
                log.warning(
                    "a name does not resolve, so its last addresses stay",
                    extra=fields(name=name, error=error),
                )
            return
        self._failing.discard(name)
        ips = {str(each[4][0]) for each in found}
        # A dual-stack engine has two addresses and one cache.
        ips = {ip for ip in ips if ":" not in ip} or ips
        kept = [ip for ip in self._ips.get(name, ()) if ip in ips]
        self._ips[name] = kept + sorted(ips.difference(kept))

    def _drop_taken(self, written: list[str]) -> None:
        """A name that does not resolve loses an address that a pod, or a name that resolves, now has."""
        if not self._failing:
            return
        taken = {pod.address for pod in self._pods or () if pod.ready}
        for address in written:
            if (host := addresses.split(address)[0]) in self._ips and host not in self._failing:
                taken.update(self._targets(address))
        for host, port in map(addresses.split, written):
            if host in self._failing and host in self._ips:
                self._ips[host] = [ip for ip in self._ips[host] if addresses.join(ip, port) not in taken]

    def _targets(self, address: str) -> list[str]:
        host, port = addresses.split(address)
        return (
            [address]
            if addresses.is_ip(host)
            else [addresses.join(ip, port) for ip in self._ips.get(host, ())]
        )

    def _specs(self) -> list[EndpointSpec]:
        specs = [
            EndpointSpec(target=next(iter(self._targets(each.address)), None), **each.model_dump())
            for each in self._listed
        ]
        if discovery := self._discovery:
            prefillers = [target for name in discovery.prefill_dns for target in self._targets(name)]
            others = [target for name in discovery.dns for target in self._targets(name)]
            names = discovery.dns + discovery.prefill_dns
            failing = (name for name in names if addresses.split(name)[0] in self._failing)
            stale = {target for name in failing for target in self._targets(name)}
            found = _pods_at(prefillers + others, set(prefillers))
            specs += [
                EndpointSpec(
                    pod.address,
                    pod.address,
                    events=_on_own_host(discovery.events_port),
                    replay=_on_own_host(discovery.replay_port),
                    ranks=discovery.ranks,
                    uid=pod.uid,
                    port_position=pod.port_position,
                    role=pod.role or self._unstated_role,
                    drain=not pod.ready,
                    is_stale=pod.address in stale,
                )
                # A new pod may have the address of one that is still shutting down.
                for pod in sorted(self._pods or [], key=lambda pod: not pod.ready) + found
            ]
        distinct: dict[str, EndpointSpec] = {}
        for spec in specs:
            first = distinct.setdefault(key := spec.target or spec.address, spec)
            # An entry that only drains a discovered engine must not make it start afresh.
            if first.drain and first == EndpointSpec(key, key) and spec.is_discovered:
                distinct[key] = replace(spec, drain=spec.drain or first.drain)
        return list(distinct.values())


def _pods_at(targets: list[str], prefillers: set[str]) -> list[Pod]:
    """Addresses that share a host count as the ports of one pod."""
    ports: defaultdict[str, set[int]] = defaultdict(set)
    for host, port in map(addresses.split, targets):
        ports[host].add(port)
    return [
        Pod(
            address := addresses.join(host, port),
            "",
            True,
            position,
            "prefill" if address in prefillers else None,
        )
        for host, numbers in ports.items()
        for port, position in port_positions(numbers).items()
    ]


def port_positions(ports: Iterable[int]) -> dict[int, int | None]:
    """Gives each of a pod's ports its `Pod.port_position`."""
    ordered = sorted(set(ports))
    return {port: position if len(ordered) > 1 else None for position, port in enumerate(ordered)}


def _on_own_host(port: int | None) -> str | None:
    return f"tcp://0.0.0.0:{port}" if port else None
