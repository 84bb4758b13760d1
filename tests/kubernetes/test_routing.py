"""The installed chart's pods, with its service account, in front of fake engines."""

import base64
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import trustme
import yaml

from fleetsim.stack import Stack, fetch
from tests.deploy.test_security_page import FILTERS
from tests.kubernetes.cluster import running_cluster, wait_until
from tests.kubernetes.kubelet import RouterPod, chart_values
from tests.kubernetes.sources import PORT, Pool, Slices
from tests.kubernetes.traffic import ask, connect, new_body, send, served_by, start_engine

A, B, C = (f"192.0.2.{number}" for number in (10, 11, 12))


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        for ip in (A, B):
            start_engine(cluster.stack, ip)
        yield cluster


@pytest.fixture
def stack(cluster):
    with Stack() as stack:
        yield stack
        for process in stack.processes:
            print(f"--- {process.log_path.stem}\n{process.log()[-4000:]}")


def start_pod(cluster, stack, kind, *ips, **values):
    source = kind(cluster, cluster.new_namespace())
    for ip in ips:
        source.add(ip)
    cluster.install_chart(source.namespace, chart_values(stack, source, **values))
    return source, RouterPod(cluster, stack, source.namespace)


def row(pod, ip):
    return pod.status().get(f"{ip}:{PORT}", {})


@pytest.mark.parametrize("kind", [Slices, Pool])
def test_routing_follows_the_pods(cluster, stack, kind):
    # Without replay, blocks that were dropped do not come back.
    engine = start_engine(stack, C, replay=False)
    source, pod = start_pod(cluster, stack, kind, A, B)
    assert served_by(pod.wait_ready()) == {A, B}

    source.add(C)
    wait_until(lambda: engine.stats()["subscribed"] and served_by(pod) == {A, B, C})
    on_c = wait_until(lambda: ask(pod, body := new_body()) == C and body)
    wait_until(lambda: row(pod, C)["blocks"])

    for _ in range(3):
        source.set_ready(C, False)
        wait_until(lambda: served_by(pod) == {A, B})
        assert row(pod, C)["blocks"]
        source.set_ready(C, True)
        wait_until(lambda: C in served_by(pod))
        assert [ask(pod, on_c) for _ in range(4)] == [C] * 4

    # Another pod at the same address. The engine's sockets stay up, so only the uid can tell.
    source.add(C)
    wait_until(lambda: row(pod, C).get("blocks") == 0 and row(pod, C)["events_connected"])
    wait_until(lambda: served_by(pod) == {A, B, C} and row(pod, C)["blocks"])

    source.terminate(C)
    wait_until(lambda: served_by(pod) == {A, B})
    assert C in pod.router.metrics() and C in pod.peers()
    source.remove(C)
    wait_until(lambda: not row(pod, C))
    assert served_by(pod) == {A, B}
    assert C not in pod.router.metrics()
    wait_until(lambda: C not in pod.peers())
    assert pod.router.metric("discovery_errors_total") == 0

    source.remove(A)
    source.remove(B)
    wait_until(lambda: not pod.status())
    # The pod stays ready, and holds a request until the pool has scaled from zero.
    pod.wait_ready()
    with ThreadPoolExecutor(1) as client:
        held = client.submit(ask, pod)
        wait_until(lambda: pod.router.metric("queue_requests") == 1)
        source.add(B)
        assert held.result() == B


def test_a_pool_moves_from_vllm_to_sglang(cluster, stack):
    engine = start_engine(stack, C, kind="sglang", block_size=1, health_s=0)
    source, pod = start_pod(cluster, stack, Slices, A)
    assert served_by(pod.wait_ready()) == {A}
    source.add(C)
    wait_until(lambda: engine.stats()["subscribed"] and served_by(pod) == {A, C})
    assert [row(pod, ip)["engine"] for ip in (A, C)] == ["vllm", "sglang"]
    on_c = wait_until(lambda: ask(pod, body := new_body()) == C and body)

    def is_all_cached():
        with pod.network:
            explained = pod.router.explain(on_c, "/v1/completions")
        return max(each["cached_tokens"] for each in explained["endpoints"]) == explained["prompt_tokens"] - 1

    wait_until(is_all_cached)
    assert [ask(pod, on_c) for _ in range(4)] == [C] * 4
    source.remove(A)
    wait_until(lambda: served_by(pod) == {C})


def test_a_pod_that_stops_finishes_its_requests(cluster, stack):
    engine = start_engine(stack, C, step_s=0.01)
    _, pod = start_pod(cluster, stack, Slices, C, shutdown={"delaySeconds": 1})
    pod.wait_ready()
    with closing(connect(pod)) as streaming, closing(connect(pod)) as short:
        response = send(streaming, new_body(max_tokens=400, stream=True))
        hook = pod.start_pre_stop()

        def is_told_to_leave():
            answer = send(short, new_body())
            assert answer.status == 200 and answer.read()
            return answer.will_close

        wait_until(is_told_to_leave)
        # A client that has not yet heard of the stop is still served, by the router's pick.
        assert ask(pod) == C
        assert pod.router.metric("requests_total", outcome="scored") == engine.stats()["requests"]
        assert hook.wait(60) == 0
        pod.stop()
        assert response.read().endswith(b"data: [DONE]\n\n")
    assert pod.router.exit_code() == 0


def test_the_hook_of_a_liveness_kill_leaves_envoy_serving(cluster, stack):
    _, pod = start_pod(cluster, stack, Slices, A)
    pod.wait_ready().router.send(signal.SIGSTOP)
    hook = pod.start_pre_stop()

    def called_ports():
        with pod.network:
            return {each.raddr.port for each in psutil.Process(hook.pid).net_connections() if each.raddr}

    wait_until(lambda: 9090 in called_ports())
    hook.kill()
    hook.wait()
    with closing(connect(pod)) as connection:
        answer = send(connection, new_body())
        assert answer.status == 200 and not answer.will_close
    # Nor does it log a line for each request that goes on without the router.
    assert not any("[ext_proc]" in process.log() for process in stack.processes)


@pytest.mark.parametrize("is_secret", [False, True], ids=["values", "secret"])
def test_extra_filters_guard_the_pod_and_its_envoy_serves_stats(cluster, stack, is_secret):
    source = Slices(cluster, cluster.new_namespace())
    source.add(A)
    envoy = {"extraFilters": yaml.safe_load(FILTERS)["http_filters"]}
    if is_secret:
        secret = {"metadata": {"name": "s"}, "stringData": {"envoy-additions.yaml": FILTERS}}
        cluster.call("POST", f"/api/v1/namespaces/{source.namespace}/secrets", secret)
        envoy = {"additionsSecretName": "s"}
    cluster.install_chart(source.namespace, chart_values(stack, source, envoy=envoy))
    pod = RouterPod(cluster, stack, source.namespace)
    with closing(connect(pod)) as connection:
        assert send(connection, new_body()).status == 401
    assert b"envoy_http_downstream_rq_xx" in fetch(f"http://{pod.ip}:9902/stats/prometheus")


def test_gateway_mode_serves_its_own_pool_over_tls(cluster, stack):
    start_engine(stack, C, api_key="secret")
    source = Pool(cluster, cluster.new_namespace())
    source.add(C, app="chosen")
    source.add(A)
    authority = trustme.CA()
    cert = authority.issue_cert("prefixroute")
    files = {"tls.crt": cert.cert_chain_pems[0].bytes(), "tls.key": cert.private_key_pem.bytes()}
    data = {
        name: base64.b64encode(value).decode() for name, value in (files | {"api-key": b"secret"}).items()
    }
    cluster.call(
        "POST", f"/api/v1/namespaces/{source.namespace}/secrets", {"metadata": {"name": "s"}, "data": data}
    )
    engines = {"selector": {"app": "chosen"}, "apiKey": {"secretName": "s"}}
    values = chart_values(stack, source, mode="gateway", engines=engines, gateway={"tlsSecretName": "s"})
    cluster.install_chart(source.namespace, values | {"networkPolicy": {"enabled": False}})

    pod = RouterPod(cluster, stack, source.namespace).wait_ready()
    assert {address: each["models"] for address, each in pod.status().items()} == {f"{C}:{PORT}": ["tiny"]}
    context = ssl.create_default_context()
    authority.configure_trust(context)
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(
        socket.create_connection((pod.ip, 9002), 30), server_hostname="prefixroute"
    ) as tls:
        assert tls.selected_alpn_protocol() == "h2"
    pod.router.send(signal.SIGTERM)
    wait_until(lambda: pod.router.exit_code() == 0)


def test_an_outage_and_an_expired_watch_keep_the_list(cluster, stack):
    both = [start_pod(cluster, stack, kind, A) for kind in (Slices, Pool)]
    pods = [pod.wait_ready() for _, pod in both]

    cluster.api.kill()
    try:
        for pod, watches in zip(pods, (1, 2), strict=True):
            wait_until(lambda pod=pod: pod.router.metric("discovery_errors_total", source="kubernetes") >= 6)
            assert served_by(pod) == {A}
            assert pod.router.log().count("the Kubernetes watch failed") == watches
    finally:
        cluster.start_api("--watch-cache=false")
    for source, pod in both:
        source.add(B)
        wait_until(lambda pod=pod: served_by(pod) == {A, B})

    cluster.expire_watches()
    for source, pod in both:
        wait_until(lambda pod=pod: served_by(pod) and '"cause": "410 ' in pod.router.log())
        assert served_by(pod) == {A, B}
        assert "endpoint removed" not in pod.router.log()
        source.remove(A)
        wait_until(lambda pod=pod: served_by(pod) == {B})
