"""The chart's generated certificate, behind a real Envoy that is set up as Envoy AI Gateway sets it up."""

import base64

from extproc.proxy.names import DESTINATION
from fleetsim.stack import Stack
from tests.deploy.test_helm import behind
from tests.e2e.clients import chat, ext_proc_of, send


def as_envoy_ai_gateway(document):
    """It uses TLS with no verification and no ALPN setting, runs in full duplex, and fails closed."""
    manager, ext_proc = ext_proc_of(document)
    kind = ext_proc["@type"]
    ext_proc.clear()
    ext_proc |= {
        "@type": kind,
        "grpc_service": {"envoy_grpc": {"cluster_name": "prefixroute"}},
        "message_timeout": "300s",
        "processing_mode": {
            f"{side}_{part}_mode": "FULL_DUPLEX_STREAMED" if part == "body" else "SEND"
            for side in ("request", "response")
            for part in ("header", "body", "trailer")
        },
    }
    manager["route_config"]["virtual_hosts"][0]["routes"] = [
        {"match": {"prefix": "/"}, "route": {"cluster": "picked", "timeout": "60s"}}
    ]
    clusters = document["static_resources"]["clusters"]
    picker = next(each for each in clusters if each["name"] == "prefixroute")
    del picker["health_checks"]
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


def test_a_gateway_routes_over_tls_with_the_generated_certificate():
    secret = behind("envoy-ai-gateway")["Secret", "prefixroute-tls"]
    with Stack() as stack:
        for name, text in secret["data"].items():
            (stack.folder / name).write_bytes(base64.b64decode(text))
        tls = {"cert": str(stack.folder / "tls.crt"), "key": str(stack.folder / "tls.key")}
        (fake,) = stack.start_fakes(1)
        envoy = stack.start_envoy(stack.start_router([fake], tls=tls), edit=as_envoy_ai_gateway)
        answer = send(envoy, chat(stream=True, max_tokens=50))
        assert (answer.status, answer.endpoint) == (200, fake.address)
        assert answer.body.endswith(b"data: [DONE]\n\n")
