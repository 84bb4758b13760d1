"""Routers with the chart's certificate, behind a real Envoy that is set up as a gateway sets it up."""

import base64
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from extproc.proxy.names import DESTINATION
from fleetsim.stack import Stack
from tests.deploy.test_helm import behind
from tests.e2e.clients import begin, chat, ext_proc_of, send
from tests.waiting import eventually


def as_envoy_ai_gateway(document, body_mode="FULL_DUPLEX_STREAMED"):
    """It uses TLS with no verification and no ALPN setting, checks no health, and fails closed."""
    manager, ext_proc = ext_proc_of(document)
    kind = ext_proc["@type"]
    ext_proc.clear()
    ext_proc |= {
        "@type": kind,
        "grpc_service": {"envoy_grpc": {"cluster_name": "prefixroute"}},
        "message_timeout": "300s",
        "processing_mode": {
            f"{side}_{part}_mode": body_mode if part == "body" else "SEND"
            for side in ("request", "response")
            for part in ("header", "body", "trailer")
        },
    }
    manager["route_config"]["virtual_hosts"][0]["routes"] = [
        {"match": {"prefix": "/"}, "route": {"cluster": "picked", "timeout": "60s"}}
    ]
    clusters = document["static_resources"]["clusters"]
    picker = next(each for each in clusters if each["name"] == "prefixroute")
    del picker["health_checks"], picker["common_lb_config"]
    (options,) = picker["typed_extension_protocol_options"].values()
    options["explicit_http_config"]["http2_protocol_options"] = {}
    context = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext"
    picker["transport_socket"] = {"name": "envoy.transport_sockets.tls", "typed_config": {"@type": context}}
    picked = {
        "name": "picked",
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        "original_dst_lb_config": {"use_http_header": True, "http_header_name": DESTINATION},
    }
    document["static_resources"]["clusters"] = [picker, picked]
    for key in ("dynamic_resources", "layered_runtime"):
        del document[key]


def as_istio(document, objects):
    """Applies the chart's DestinationRule as Istio translates it, and the patch of its EnvoyFilter."""
    as_envoy_ai_gateway(document)
    policy = objects["DestinationRule", "prefixroute"]["spec"]["trafficPolicy"]
    pool, outliers = policy["connectionPool"], policy["outlierDetection"]
    picker = document["static_resources"]["clusters"][0]
    (options,) = picker["typed_extension_protocol_options"].values()
    pings = {"connection_keepalive": pool["http"]["http2KeepAlive"]}
    options["explicit_http_config"]["http2_protocol_options"] = pings
    picker["connect_timeout"] = pool["tcp"]["connectTimeout"]
    picker["common_lb_config"] = {"healthy_panic_threshold": {"value": 0}}
    picker["outlier_detection"] = {
        "enforcing_consecutive_5xx": 100 * bool(outliers["consecutive5xxErrors"]),
        "split_external_local_origin_errors": outliers["splitExternalLocalOriginErrors"],
        "consecutive_local_origin_failure": outliers["consecutiveLocalOriginFailures"],
        "interval": outliers["interval"],
        "base_ejection_time": outliers["baseEjectionTime"],
        "max_ejection_percent": outliers["maxEjectionPercent"],
    }
    if patches := objects.get(("EnvoyFilter", "prefixroute-llm")):
        value = json.dumps(patches["spec"]["configPatches"][0]["patch"]["value"])
        value = value.replace("outbound|9002||prefixroute.llm.svc.cluster.local", picker["name"])
        ext_proc_of(document)[0]["route_config"]["virtual_hosts"][0]["routes"][0] |= json.loads(value)


@pytest.fixture(scope="module")
def stack():
    with Stack() as stack:
        yield stack


@pytest.fixture(scope="module")
def fake(stack):
    return stack.start_fakes(1, step_s=0.01)[0]


@pytest.fixture(scope="module")
def routers(stack, fake):
    for name, text in behind("envoy-ai-gateway")["Secret", "prefixroute-tls"]["data"].items():
        (stack.folder / name).write_bytes(base64.b64decode(text))
    tls = {"cert": str(stack.folder / "tls.crt"), "key": str(stack.folder / "tls.key")}
    return [stack.start_router([fake], tls=tls, deadline_seconds=20) for _ in range(2)]


def test_a_gateway_routes_over_tls_with_the_generated_certificate(stack, fake, routers):
    envoy = stack.start_envoy(routers[0], edit=as_envoy_ai_gateway)
    answer = send(envoy, chat(stream=True, max_tokens=5))
    assert (answer.status, answer.endpoint) == (200, fake.address)
    assert answer.body.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("mode", ["BUFFERED", "BUFFERED_PARTIAL"])
def test_a_gateway_that_buffers_bodies_does_not_hold_back_a_stream(stack, routers, mode):
    envoy = stack.start_envoy(routers[0], edit=partial(as_envoy_ai_gateway, body_mode=mode))
    # This answer would take ten minutes.
    with closing(begin(envoy, chat(stream=True, max_tokens=60_000))) as connection:
        response = connection.getresponse()
        assert response.status == 200 and response.readline().startswith(b"data: {")
    assert send(envoy, chat(stream=True)).body.endswith(b"data: [DONE]\n\n")
    assert send(envoy, chat()).json["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("routes", [[], ["llm.chat.0"]], ids=["default", "with retries"])
def test_behind_istio_no_request_hangs_on_a_frozen_router(stack, routers, routes):
    objects = behind("istio", gateway={"provider": "istio", "istio": {"routes": routes}})
    envoy = stack.start_envoy(*routers, edit=partial(as_istio, objects=objects))
    before = [router.metric("requests_total") for router in routers]

    def both_are_called():
        send(envoy, chat())
        return all(router.metric("requests_total") > was for router, was in zip(routers, before, strict=True))

    def statuses(count):
        with ThreadPoolExecutor(16) as clients:
            return list(clients.map(lambda _: send(envoy, chat()).status, range(count)))

    eventually(both_are_called)
    routers[1].send(signal.SIGSTOP)
    try:
        failed = [status for status in statuses(160) if status != 200]
        print(f"{len(failed)} of 160 failed")
        # Each client loses one request before the ejection. A slow run may see the ejection end and recur.
        assert not failed if routes else 0 < len(failed) <= 3 * 16
    finally:
        routers[1].send(signal.SIGCONT)
