"""The few fields that we read of Kubernetes objects, and the pods and rewrites that they name."""

import ipaddress
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache

from msgspec import Struct, field

from extproc import addresses
from extproc.config.schema import ANY_NAME, Rewrites, Role
from extproc.discovery.endpoint_set import Pod, port_positions


class _Fields(Struct, frozen=True, rename="camel", gc=False):
    pass


class Metadata(_Fields, frozen=True):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None


class Object(_Fields, frozen=True):
    metadata: Metadata


class _Conditions(_Fields, frozen=True):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class _SliceEndpoint(_Fields, frozen=True):
    addresses: tuple[str, ...] = ()
    conditions: _Conditions = _Conditions()
    target_ref: Metadata = Metadata()


class _SlicePort(_Fields, frozen=True):
    name: str | None = None
    port: int | None = None
    protocol: str | None = None


class EndpointSlice(Object, frozen=True):
    address_type: str = ""
    endpoints: tuple[_SliceEndpoint, ...] | None = None
    ports: tuple[_SlicePort, ...] | None = None


class _Selector(_Fields, frozen=True):
    match_labels: dict[str, str] = {}


class _PoolPort(_Fields, frozen=True):
    number: int


class _PoolSpec(_Fields, frozen=True):
    selector: _Selector = _Selector()
    target_ports: tuple[_PoolPort, ...] = ()


class InferencePool(Object, frozen=True):
    spec: _PoolSpec = _PoolSpec()

    @property
    def label_selector(self) -> str:
        return ",".join(f"{key}={value}" for key, value in sorted(self.spec.selector.match_labels.items()))


POOL_GROUP = "inference.networking.k8s.io"


class _PoolRef(_Fields, frozen=True):
    name: str = ""
    group: str = POOL_GROUP


class _Target(_Fields, frozen=True):
    model_rewrite: str = ""
    weight: int = 0


class _RewriteRule(_Fields, frozen=True):
    matches: tuple[dict[str, dict[str, str]], ...] = ()
    targets: tuple[_Target, ...] = ()


class _RewriteSpec(_Fields, frozen=True):
    pool_ref: _PoolRef = _PoolRef()
    rules: tuple[_RewriteRule, ...] = ()


class InferenceModelRewrite(Object, frozen=True):
    spec: _RewriteSpec = _RewriteSpec()


def rewrites_of_pool(pool: str, objects: Iterable[InferenceModelRewrite]) -> Rewrites:
    """As in llm-d, the oldest object wins, and then its first rule. A rule with no match is for any name."""
    rewrites: dict[str, dict[str, float]] = {}
    for each in sorted(
        objects, key=lambda each: (each.metadata.creation_timestamp or "", each.metadata.name)
    ):
        is_ours = each.spec.pool_ref == _PoolRef(pool) and not each.metadata.deletion_timestamp
        for rule in each.spec.rules if is_ours else ():
            weights, are_equal = dict[str, float](), not any(target.weight for target in rule.targets)
            for target in rule.targets:
                weights[target.model_rewrite] = weights.get(target.model_rewrite, 0) + (
                    target.weight or are_equal
                )
            for name in [match.get("model", {}).get("value", "") for match in rule.matches] or [ANY_NAME]:
                rewrites.setdefault(name, weights)
    return rewrites


class _PodCondition(_Fields, frozen=True):
    type: str = ""
    status: str = ""


class _PodIp(_Fields, frozen=True):
    ip: str = ""


class _PodStatus(Struct, frozen=True, gc=False, rename={"ips": "podIPs"}):
    phase: str = ""
    conditions: tuple[_PodCondition, ...] | None = None
    ips: tuple[_PodIp, ...] | None = None


class _Annotations(Struct, frozen=True, gc=False):
    """A pod may list, with commas, which of the pool's ports it serves. llm-d's name comes first."""

    llm_d_ports: str | None = field(default=None, name="llm-d.ai/active-ports")
    gateway_api_ports: str | None = field(default=None, name="inference.networking.k8s.io/active-ports")

    def is_active(self, port: int) -> bool:
        listed = self.gateway_api_ports if self.llm_d_ports is None else self.llm_d_ports
        return listed is None or str(port) in map(str.strip, listed.split(","))


class _Labels(Struct, frozen=True, gc=False):
    role: str = field(default="", name="llm-d.ai/role")


class _PodMetadata(Metadata, frozen=True):
    labels: _Labels | None = None
    annotations: _Annotations | None = None


class PodObject(Object, frozen=True):
    metadata: _PodMetadata
    status: _PodStatus = _PodStatus()

    @property
    def role_label(self) -> str:
        return self.metadata.labels.role.lower() if self.metadata.labels else ""


_ROLES: dict[str, Role] = {
    "decode": "decode",
    **dict.fromkeys(("prefill", "encode-prefill"), "prefill"),
    **dict.fromkeys(("both", "prefill-decode", "encode-prefill-decode"), "both"),
}
_ONLY_ENCODES = "encode"
"""Such a pod runs a vision encoder for others, and can answer no request."""


def with_roles(pods: Iterable[Pod], objects: Iterable[PodObject]) -> list[Pod]:
    """A slice has no labels. So a pod is left out until its own object has come, lest it be a prefiller."""
    labels = {each.metadata.uid: each.role_label for each in objects}
    # An address in a slice that was written by hand has no pod.
    labels[""] = ""
    return [
        replace(pod, role=_ROLES.get(labels[pod.uid]))
        for pod in pods
        if labels.get(pod.uid, _ONLY_ENCODES) != _ONLY_ENCODES
    ]


def pods_of_slices(slices: Collection[EndpointSlice], port: str | None) -> tuple[list[Pod], str | None]:
    """Returns the pods, and a description of any mistake in the settings that may have left some out."""
    problem = None if slices else "the Service has no EndpointSlice; check its name and namespace"
    pods: dict[tuple[str, int], Pod] = {}
    has_ipv4 = any(each.address_type == "IPv4" and each.endpoints for each in slices)
    # A dual-stack pod has two addresses and one cache. IPv4 sorts first, and stays.
    for each in sorted((each for each in slices if each.endpoints), key=lambda each: each.address_type):
        if each.address_type not in ("IPv4", "IPv6"):
            problem = "an EndpointSlice holds names, not IP addresses; list those under discovery.dns"
            continue
        number = _port_number(each.ports or (), port)
        if number is None:
            offered = ", ".join(f"{one.name or 'unnamed'} {one.port}" for one in each.ports or ())
            problem = (
                f"set discovery.kubernetes.port to the engines' HTTP port; the pods have: {offered or 'none'}"
            )
            continue
        for endpoint in each.endpoints or ():
            uid = endpoint.target_ref.uid or endpoint.target_ref.name
            # With no uid to match them by, IPv6 addresses are taken to be the IPv4 pods' second ones.
            if not uid and has_ipv4 and each.address_type == "IPv6":
                continue
            if address := _address(next(iter(endpoint.addresses), ""), number):
                state = endpoint.conditions
                # With publishNotReadyAddresses, `ready` is always true, and only `serving` shows the state.
                ready = state.ready is not False and state.serving is not False and not state.terminating
                known = pods.setdefault((uid or address, number), Pod(address, uid, ready))
                # A pod that moves between slices is in both for a moment.
                if ready and not known.ready and known.address == address:
                    pods[uid or address, number] = Pod(address, uid, ready)
    return _in_order(pods.values()), problem


def pods_of_pool(pool: InferencePool, selected: Iterable[PodObject]) -> list[Pod]:
    pods = []
    positions = port_positions(port.number for port in pool.spec.target_ports)
    for each in selected:
        status = each.status
        # A pod that has ended still shows its address, which another may have by now.
        if not status.ips or status.phase in ("Succeeded", "Failed") or each.role_label == _ONLY_ENCODES:
            continue
        ip = min((one.ip for one in status.ips), key=lambda ip: ":" in ip)
        ready = _READY in (status.conditions or ()) and not each.metadata.deletion_timestamp
        annotations = each.metadata.annotations or _Annotations()
        for port, position in positions.items():
            if annotations.is_active(port) and (address := _address(ip, port)):
                pods.append(Pod(address, each.metadata.uid, ready, position, _ROLES.get(each.role_label)))
    return _in_order(pods)


_READY = _PodCondition("Ready", "True")


def _port_number(ports: Iterable[_SlicePort], wanted: str | None) -> int | None:
    by_name = {each.name or "": each.port for each in ports if each.port and each.protocol in (None, "TCP")}
    if wanted is None:
        return next(iter(by_name.values())) if len(by_name) == 1 else by_name.get("http")
    if wanted.isascii() and wanted.isdigit():
        # A headless Service need not list any port.
        return int(wanted) if int(wanted) in by_name.values() or not by_name else None
    return by_name.get(wanted)


@lru_cache(maxsize=16_384)
def _address(ip: str, port: int) -> str | None:
    try:
        return addresses.parse_address(addresses.join(str(ipaddress.ip_address(ip)), port))
    except ValueError:
        return None


def _in_order(pods: Iterable[Pod]) -> list[Pod]:
    return sorted(pods, key=lambda pod: (pod.address, pod.uid))
