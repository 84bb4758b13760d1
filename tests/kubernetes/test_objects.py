import json

import msgspec
import pytest

from extproc.discovery.endpoint_set import Pod
from extproc.discovery.kubernetes.objects import (
    EndpointSlice,
    InferenceModelRewrite,
    InferencePool,
    PodObject,
    pods_of_pool,
    pods_of_slices,
    rewrites_of_pool,
)

HTTP = [{"name": "http", "port": 8000}]
TWO_PORTS = [{"name": "api", "port": 8000}, {"name": "events", "port": 5557}]


def decode(kind, **fields):
    return msgspec.json.decode(json.dumps({"metadata": {"name": "x"}} | fields), type=kind)


def endpoint(ip, uid=None, **conditions):
    return {"addresses": [ip], "conditions": conditions} | ({"targetRef": {"uid": uid}} if uid else {})


def slice_of(*endpoints, ports=HTTP, family="IPv4"):
    return decode(EndpointSlice, addressType=family, endpoints=endpoints or None, ports=ports)


@pytest.mark.parametrize(
    ("conditions", "ready"),
    [
        ({}, True),
        ({"ready": True, "serving": True, "terminating": False}, True),
        ({"ready": False}, False),
        ({"ready": True, "serving": False}, False),
        ({"ready": True, "serving": True, "terminating": True}, False),
    ],
)
def test_readiness_in_a_slice(conditions, ready):
    slices = [slice_of(endpoint("192.0.2.1", "a", **conditions))]
    assert pods_of_slices(slices, None) == ([Pod("192.0.2.1:8000", "a", ready)], None)


@pytest.mark.parametrize(
    ("ports", "wanted", "number"),
    [
        (TWO_PORTS, "api", 8000),
        (TWO_PORTS, "8000", 8000),
        ([{"port": 8001}], None, 8001),
        ([TWO_PORTS[1], *HTTP], None, 8000),
        ([{"name": "u", "port": 53, "protocol": "UDP"}, TWO_PORTS[0]], None, 8000),
        (None, "8002", 8002),
        (TWO_PORTS, None, None),
        (TWO_PORTS, "http", None),
        (TWO_PORTS, "80", None),
    ],
)
def test_the_port_is_found_or_the_choices_are_named(ports, wanted, number):
    pods, problem = pods_of_slices([slice_of(endpoint("192.0.2.1"), ports=ports)], wanted)
    if number:
        assert (pods, problem) == ([Pod(f"192.0.2.1:{number}", "", True)], None)
    else:
        assert not pods and "api 8000, events 5557" in problem


@pytest.mark.parametrize("uid", ["a", None])
def test_a_dual_stack_pod_is_one_endpoint(uid):
    slices = [slice_of(endpoint("2001:db8::1", uid), family="IPv6"), slice_of(endpoint("192.0.2.1", uid))]
    assert [pod.address for pod in pods_of_slices(slices, None)[0]] == ["192.0.2.1:8000"]


def test_ipv6_is_written_as_envoy_compares_it():
    slices = [slice_of(endpoint("2001:DB8:0::1"), family="IPv6"), slice_of()]
    assert pods_of_slices(slices, None) == ([Pod("[2001:db8::1]:8000", "", True)], None)


def test_a_pod_in_two_slices_is_ready_if_either_says_so():
    slices = [slice_of(endpoint("192.0.2.1", "a", ready=ready)) for ready in (False, True)]
    for order in (slices, slices[::-1]):
        assert pods_of_slices(order, None)[0] == [Pod("192.0.2.1:8000", "a", True)]


def test_an_empty_list_is_explained_unless_the_service_is_scaled_to_zero():
    assert "check its name" in pods_of_slices([], None)[1]
    assert "discovery.dns" in pods_of_slices([slice_of(endpoint("vllm.test"), family="FQDN")], None)[1]
    assert pods_of_slices([slice_of(ports=None)], None) == ([], None)


def test_a_pool_has_each_port_of_each_live_pod():
    def pod(uid, *ips, phase="Running", ready="True", **metadata):
        conditions = [{"type": "Initialized", "status": "True"}, {"type": "Ready", "status": ready}]
        status = {"phase": phase, "podIPs": [{"ip": ip} for ip in ips], "conditions": conditions}
        return decode(PodObject, metadata={"uid": uid, **metadata}, status=status)

    selected = [
        pod("dual", "2001:db8::1", "192.0.2.1"),
        pod("loading", "192.0.2.2", ready="False"),
        pod("leaving", "192.0.2.3", deletionTimestamp="2026-01-01T00:00:00Z"),
        pod("evicted", "192.0.2.1", phase="Failed"),
        pod("unscheduled", phase="Pending"),
    ]
    pool = decode(InferencePool, spec={"targetPorts": [{"number": 8000}, {"number": 8001}]})
    assert pods_of_pool(pool, selected) == [
        Pod(f"192.0.2.{number}:{port}", uid, uid == "dual", port - 8000)
        for number, uid in enumerate(["dual", "loading", "leaving"], 1)
        for port in (8000, 8001)
    ]


@pytest.mark.parametrize(
    ("annotations", "positions"),
    [
        (None, {8000: 0, 8001: 1, 8002: 2}),
        ({"other": "8000"}, {8000: 0, 8001: 1, 8002: 2}),
        ({"inference.networking.k8s.io/active-ports": " 8002, x,9000,8000"}, {8000: 0, 8002: 2}),
        ({"inference.networking.k8s.io/active-ports": ""}, {}),
        ({"inference.networking.k8s.io/active-ports": "8000", "llm-d.ai/active-ports": "8001"}, {8001: 1}),
    ],
)
def test_a_pod_may_name_its_active_ports_and_each_keeps_its_position(annotations, positions):
    pool = decode(InferencePool, spec={"targetPorts": [{"number": port} for port in (8002, 8000, 8001)]})
    pod = decode(PodObject, metadata={"annotations": annotations}, status={"podIPs": [{"ip": "192.0.2.1"}]})
    found = {each.address: each.port_position for each in pods_of_pool(pool, [pod])}
    assert found == {f"192.0.2.1:{port}": position for port, position in positions.items()}


def test_the_oldest_rewrite_of_our_pool_wins_and_then_its_first_rule():
    def rule(names, **weights):
        targets = [{"modelRewrite": to} | ({"weight": each} if each else {}) for to, each in weights.items()]
        return {
            "matches": [{"model": {"type": "Exact", "value": each}} for each in names],
            "targets": targets,
        }

    def rewrite(day, *rules, pool=None, **more):
        metadata = {"name": f"r{9 - day}", "creationTimestamp": f"2026-01-0{day}T00:00:00Z", **more}
        spec = {"poolRef": pool or {"name": "vllm"}, "rules": rules}
        return decode(InferenceModelRewrite, metadata=metadata, spec=spec)

    objects = [
        rewrite(5, rule("a", late=1), rule("c", x=None, y=None)),
        rewrite(4, rule("", any=1), rule("ab", v1=9, v2=1), rule("b", second=1)),
        rewrite(3, rule("a", deleted=1), deletionTimestamp="2026-02-01T00:00:00Z"),
        rewrite(2, rule("a", other=1), pool={"name": "other"}),
        rewrite(1, rule("a", other=1), pool={"name": "vllm", "group": "example.com"}),
    ]
    split = {"v1": 9, "v2": 1}
    assert rewrites_of_pool("vllm", objects) == {
        "*": {"any": 1},
        "a": split,
        "b": split,
        "c": {"x": 1, "y": 1},
    }
