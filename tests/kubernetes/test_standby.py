"""The chart with `standby: true`: its pods elect one decider through the real API server."""

import signal
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from extproc.proxy.names import EXT_PROC_SERVICE
from fleetsim.stack import Stack
from tests.kubernetes.cluster import running_cluster, wait_until
from tests.kubernetes.kubelet import RouterPod, chart_values
from tests.kubernetes.sources import Pool, Slices
from tests.kubernetes.traffic import ask, start_engine
from tests.kubernetes.values import GKE_SUBNET

ENGINE = "192.0.2.10"


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        start_engine(cluster.stack, ENGINE)
        yield cluster


@pytest.fixture
def stack(cluster):
    with Stack() as stack:
        yield stack
        for process in stack.processes:
            print(f"--- {process.log_path.stem}\n{process.log()[-4000:]}")


def install(cluster, stack, kind, **values):
    source = kind(cluster, cluster.new_namespace())
    source.add(ENGINE)
    values = chart_values(stack, source, standby=True, shutdown={"delaySeconds": 1}, **values)
    cluster.install_chart(source.namespace, values)
    return source.namespace, values


def holder(cluster, namespace, pods):
    leases = cluster.call("GET", f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")["items"]
    names = {each["spec"].get("holderIdentity", "").partition("_")[0] for each in leases}
    return next((pod for pod in pods if pod.name in names), None)


def deciders(pods):
    """The pods whose routers get any of a few requests to each pod's Envoy."""
    live = [pod for pod in pods if pod.router.exit_code() is None]
    before = [pod.router.metric("requests_total") for pod in live]
    for pod in pods * 3:
        ask(pod)
    return [
        pod for pod, count in zip(live, before, strict=True) if pod.router.metric("requests_total") > count
    ]


@contextmanager
def no_request_fails(pods):
    done = Event()

    def keep_asking():
        while not done.wait(0.02):
            for pod in pods:
                ask(pod)

    with ThreadPoolExecutor(1) as clients:
        traffic = clients.submit(keep_asking)
        try:
            yield
        finally:
            done.set()
        traffic.result()


def test_every_pods_envoy_follows_the_lease_and_a_kill_fails_no_request(cluster, stack):
    namespace, _ = install(cluster, stack, Slices)
    hosts = "\n".join(f"{ip} prefixroute-routers.{namespace}.svc" for ip in cluster.network.next_addresses(3))
    pods = [RouterPod(cluster, stack, namespace, hosts) for _ in range(3)]
    for pod in pods:
        pod.wait_ready()

    def only_the_holder_decides():
        found = holder(cluster, namespace, pods)
        return deciders(pods) == [found] and found

    with no_request_fails(pods):
        wait_until(only_the_holder_decides).router.kill()
        second = wait_until(only_the_holder_decides)
        second.router.send(signal.SIGTERM)
        wait_until(lambda: second.router.exit_code() == 0)
        wait_until(only_the_holder_decides)


def test_behind_a_gateway_health_and_the_service_follow_the_lease(cluster, stack):
    namespace, values = install(cluster, stack, Pool, gateway={"provider": "istio"})
    secret = f"/api/v1/namespaces/{namespace}/secrets/prefixroute-tls"
    generated = cluster.call("GET", secret)["data"]
    cluster.install_chart(namespace, values)
    assert cluster.call("GET", secret)["data"] == generated

    def is_serving(pod):
        trust = grpc.ssl_channel_credentials(ssl.get_server_certificate((pod.ip, 9002)).encode())
        name = ("grpc.ssl_target_name_override", f"prefixroute-decider.{namespace}.svc")
        with grpc.secure_channel(f"{pod.ip}:9002", trust, [name, ("grpc.enable_http_proxy", 0)]) as channel:
            request = health_pb2.HealthCheckRequest(service=EXT_PROC_SERVICE)
            answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
            return answer.status == answer.SERVING

    def service_leads_to():
        path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        slices = cluster.call("GET", f"{path}?labelSelector=kubernetes.io/service-name=prefixroute-decider")
        return [
            (endpoint["addresses"], endpoint["targetRef"]["uid"], port["name"], port["port"])
            for each in slices["items"]
            for endpoint in each["endpoints"]
            for port in each["ports"]
        ]

    def settled(*pods):
        pod = holder(cluster, namespace, pods)
        is_reached = pod and service_leads_to() == [([pod.ip], pod.uid, "grpc", 9002)]
        return is_reached and list(filter(is_serving, pods)) == [pod] and pod

    # As in a rollout, a new pod must turn ready while an old one holds the Lease.
    old = RouterPod(cluster, stack, namespace).wait_ready()
    wait_until(lambda: settled(old))
    new = RouterPod(cluster, stack, namespace).wait_ready()
    wait_until(lambda: "standing by" in new.router.log() and settled(old, new))

    cluster.api.kill()
    try:
        wait_until(lambda: is_serving(old) and is_serving(new))
    finally:
        cluster.start_api()
    decider = wait_until(lambda: settled(old, new))

    # The frozen holder's Lease expires. When it wakes, it stands by.
    (standby,) = {old, new} - {decider}
    decider.router.send(signal.SIGSTOP)
    wait_until(lambda: settled(standby))
    decider.router.send(signal.SIGCONT)
    decider = wait_until(lambda: settled(old, new))

    (standby,) = {old, new} - {decider}
    decider.router.send(signal.SIGTERM)
    wait_until(lambda: decider.router.exit_code() == 0 and settled(standby))

    # With nobody left to take it, the Lease shows that it was given up, and did not just expire.
    standby.stop()
    assert holder(cluster, namespace, [old, new]) is None


def test_an_account_that_may_not_write_the_lease_stops_start_up(cluster, stack):
    namespace, _ = install(cluster, stack, Pool, gateway={"provider": "gke"}, **GKE_SUBNET)
    cluster.call(
        "DELETE", f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/roles/prefixroute-lease"
    )
    router = RouterPod(cluster, stack, namespace).router
    wait_until(lambda: router.exit_code() == 1)
    assert "lease: the API server answered 403" in router.log()
