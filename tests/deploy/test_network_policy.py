"""Who reaches which port under the chart's network policy, by Kubernetes' rules. No network plugin runs."""

from typing import NamedTuple

import pytest

from tests.deploy.test_helm import LEAST, behind, pod_of, render


class Pod(NamedTuple):
    namespace: str
    labels: dict


# The labels are those in each controller's templates, for a GatewayClass with a name of the user's choice.
_GATEWAY_API = {
    "gateway.networking.k8s.io/gateway-name": "door",
    "gateway.networking.k8s.io/gateway-class-name": "ours",
}
_ENVOY = {
    "app.kubernetes.io/name": "envoy",
    "app.kubernetes.io/component": "proxy",
    "app.kubernetes.io/managed-by": "envoy-gateway",
}
GATEWAYS = [
    ("istio", _GATEWAY_API | {"gateway.istio.io/managed": "istio.io-gateway-controller"}),
    ("agentgateway", _GATEWAY_API | {"app.kubernetes.io/name": "door"}),
    ("envoy-ai-gateway", _ENVOY | {"gateway.envoyproxy.io/owning-gateway-name": "door"}),
    # With mergeGateways, the pods belong to the class.
    ("envoy-ai-gateway", _ENVOY | {"gateway.envoyproxy.io/owning-gatewayclass": "ours"}),
]
NEIGHBOUR, STRANGER = Pod("llm", {"app": "a"}), Pod("elsewhere", {"app": "a"})
SUBNET = [{"ipBlock": {"cidr": "192.0.2.0/24"}}]


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    assert all(each["operator"] == "Exists" for each in expressions)
    has_keys = all(each["key"] in labels for each in expressions)
    return has_keys and selector.get("matchLabels", {}).items() <= labels.items()


def is_peer(peer, pod):
    namespaces = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": "llm"}})
    return (
        "ipBlock" not in peer
        and selects(namespaces, {"kubernetes.io/metadata.name": pod.namespace})
        and selects(peer.get("podSelector", {}), pod.labels)
    )


def rules_for(objects, port, has_ranges=True):
    def covers(entry):
        last = entry.get("endPort") if has_ranges else None
        return entry.get("protocol", "TCP") == "TCP" and entry["port"] <= port <= (last or entry["port"])

    ingress = objects["NetworkPolicy", "prefixroute"]["spec"]["ingress"]
    return [rule for rule in ingress if any(map(covers, rule["ports"]))]


def admits(objects, pod, port, has_ranges=True):
    return any(
        not rule.get("from") or any(is_peer(peer, pod) for peer in rule["from"])
        for rule in rules_for(objects, port, has_ranges)
    )


@pytest.mark.parametrize(("provider", "labels"), GATEWAYS)
def test_by_default_only_the_gateways_pods_reach_grpc(provider, labels):
    objects = behind(provider)
    assert admits(objects, Pod("llm", labels), 9002) and admits(objects, Pod("gateways", labels), 9002)
    assert not admits(objects, NEIGHBOUR, 9002) and not admits(objects, STRANGER, 9002)


@pytest.mark.parametrize("provider", ["", "gke", "istio"])
def test_listed_clients_are_the_only_callers_of_grpc(provider):
    objects = behind(provider, mode="gateway", networkPolicy={"clients": SUBNET})
    assert [rule["from"] for rule in rules_for(objects, 9002)] == [SUBNET]


def test_with_our_envoy_only_the_releases_pods_reach_grpc():
    objects = render(LEAST)
    labels = pod_of(objects)["metadata"]["labels"]
    assert admits(objects, Pod("llm", labels), 9002)
    other_release = Pod("llm", labels | {"app.kubernetes.io/instance": "other"})
    assert not any(admits(objects, pod, 9002) for pod in (NEIGHBOUR, Pod("elsewhere", labels), other_release))


@pytest.mark.parametrize("provider", ["", "istio", "gke"])
def test_the_default_policy_closes_nothing_but_grpc(provider):
    values = {
        "standby": True,
        "replicas": 1,
        "gateway": {"provider": provider},
        "engines": {"inferencePool": "vllm", "eventsListenPort": 5557},
        "networkPolicy": {"clients": SUBNET, "egress": [{"ports": [{"port": 443}]}]},
    }
    objects = render(LEAST | values)
    pod = pod_of(objects)["spec"]
    containers = pod["containers"] + pod.get("initContainers", [])
    ports = {port["containerPort"] for each in containers for port in each.get("ports", ())}
    assert {port for port in ports if not admits(objects, STRANGER, port, has_ranges=False)} == {9002}
    # An extra container or a mesh's sidecar may listen anywhere.
    assert all(admits(objects, STRANGER, port) for port in (1, 9001, 9091, 15020, 65535))
    assert objects["NetworkPolicy", "prefixroute"]["spec"]["policyTypes"] == ["Ingress"]


@pytest.mark.parametrize(("provider", "ports"), [("", (8080, 9090, 9902)), ("istio", (9002, 9090))])
def test_enabled_keeps_every_port_to_the_releases_namespace(provider, ports):
    values = {"gateway": {"provider": provider}, "networkPolicy": {"enabled": True}}
    objects = render(LEAST | values | {"engines": {"inferencePool": "vllm"}})
    assert all(admits(objects, NEIGHBOUR, port) and not admits(objects, STRANGER, port) for port in ports)
    assert not admits(objects, NEIGHBOUR, 9091)


def test_there_is_no_policy_where_grpc_is_on_loopback_or_the_user_declines():
    declined = behind("gke", standby=True, networkPolicy={"enabled": False})
    assert ("NetworkPolicy", "prefixroute") not in render(LEAST | {"standby": False}) | declined
