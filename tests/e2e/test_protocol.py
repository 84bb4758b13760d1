"""The endpoint-picker protocol, through real Envoy set up as other gateways set it up."""

import hashlib
import json
import signal
import socket
import threading
from types import SimpleNamespace

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from extproc import addresses
from extproc.proxy.messages import ProcessingRequest, ProcessingResponse
from extproc.proxy.names import DESTINATION, EXT_PROC_SERVICE, SCORES, SUBSET, SUBSET_NAMESPACE
from fleetsim.stack import free_port
from tests.e2e.clients import CHAT, begin, chat, ext_proc_of, predicted, send
from tests.stack import Stack
from tests.waiting import eventually

TYPE = "type.googleapis.com/envoy.extensions."


@pytest.fixture(scope="module")
def pool():
    with Stack() as stack:
        fakes = stack.start_fakes(3)
        router = stack.start_router(fakes, audit_share=1, score_metadata=True)
        yield SimpleNamespace(stack=stack, fakes=fakes, router=router)


def warmed(pool, fake, **more):
    body = chat(**more)
    send(fake, body)
    eventually(lambda: predicted(pool.router, fake, body))
    return body


def as_llm_d(document):
    """The settings of llm-d's chart: full duplex both ways, one address in a header, no metadata."""
    manager, ext_proc = ext_proc_of(document)
    manager["http_filters"] = [each for each in manager["http_filters"] if "lua" not in each["name"]]
    resources = document["static_resources"]
    resources["listeners"][0]["per_connection_buffer_limit_bytes"] = 32768
    for key in ("metadata_options", "allow_mode_override"):
        del ext_proc[key]
    ext_proc["grpc_service"] = {"envoy_grpc": {"cluster_name": "prefixroute"}, "timeout": "10s"}
    ext_proc["message_timeout"] = "1000s"
    ext_proc["processing_mode"] = {
        f"{side}_{part}_mode": "FULL_DUPLEX_STREAMED" if part == "body" else "SEND"
        for side in ("request", "response")
        for part in ("header", "body", "trailer")
    }
    route = {"match": {"prefix": "/"}, "route": {"cluster": "picked", "timeout": "86400s"}}
    manager["route_config"]["virtual_hosts"][0]["routes"] = [route]
    picked = {
        "name": "picked",
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        "connect_timeout": "1000s",
        "original_dst_lb_config": {"use_http_header": True, "http_header_name": DESTINATION},
    }
    resources["clusters"].append(picked)


@pytest.fixture(scope="module")
def duplex(pool):
    return pool.stack.start_envoy(pool.router, edit=as_llm_d)


@pytest.mark.both_transports
def test_full_duplex_routes_streams_and_audits(pool, duplex):
    audited = pool.router.metric("audits_total", result="audited")
    for fake in pool.fakes:
        body = warmed(pool, fake, max_tokens=500, stream=True, stream_options={"include_usage": True})
        answer = send(duplex, body)
        assert (answer.endpoint, answer.body.count(b"data: ")) == (fake.address, 503)
    assert send(duplex, path="/v1/models").json["data"][0]["id"] == "tiny"
    eventually(lambda: pool.router.metric("audits_total", result="audited") == audited + 3)
    eventually(lambda: pool.router.metric("in_flight_requests") == 0)


@pytest.mark.parametrize("size", [62_000, 62_001, 5 << 20])
@pytest.mark.both_transports
def test_full_duplex_gives_every_byte_back(pool, duplex, size):
    data = json.dumps(warmed(pool, pool.fakes[1])).encode().ljust(size)
    answer = send(duplex, data)
    assert answer.endpoint == pool.fakes[1].address
    assert answer.headers["x-fake-body-sha256"] == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("mode", ["duplex", "buffered"])
@pytest.mark.both_transports
def test_a_request_may_end_with_trailers(pool, mode):
    def edit(document):
        if mode == "duplex":
            as_llm_d(document)
        manager, ext_proc = ext_proc_of(document)
        manager["http_protocol_options"] = {"enable_trailers": True}
        ext_proc["processing_mode"]["request_trailer_mode"] = "SEND"

    envoy = pool.stack.start_envoy(pool.router, edit=edit)
    data = json.dumps(warmed(pool, pool.fakes[2])).encode()
    with socket.create_connection(addresses.split(envoy.address), 30) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n".encode())
        client.sendall(b"%x\r\n%s\r\n0\r\nx-sum: 1\r\n\r\n" % (len(data), data))
        head = client.recv(4096).decode()
    assert head.startswith("HTTP/1.1 200")
    assert f"x-fake-endpoint: {pool.fakes[2].address}" in head


def test_the_subset_hint_and_the_scores(pool):
    lua = f"""function envoy_on_request(handle)
      local listed = {{}}
      for each in handle:headers():get("x-subset"):gmatch("[^,]+") do table.insert(listed, each) end
      handle:streamInfo():dynamicMetadata():set("{SUBSET_NAMESPACE}", "{SUBSET}", listed)
    end"""

    def edit(document):
        manager, _ = ext_proc_of(document)
        script = {"@type": TYPE + "filters.http.lua.v3.Lua", "default_source_code": {"inline_string": lua}}
        manager["http_filters"].insert(0, {"name": "lua", "typed_config": script})
        header = {"key": "x-scores", "value": f"%DYNAMIC_METADATA(envoy.lb:{SCORES})%"}
        manager["route_config"]["response_headers_to_add"] = [{"header": header}]

    envoy = pool.stack.start_envoy(pool.router, edit=edit)
    holder, second, third = (fake.address for fake in pool.fakes)
    body = warmed(pool, pool.fakes[0])
    answer = send(envoy, body, headers={"x-subset": f"{holder},{third}"})
    assert (answer.endpoint, json.loads(answer.headers["x-scores"])) == (holder, {holder: 1, third: 0})
    assert send(envoy, body, headers={"x-subset": second}).endpoint == second
    for subset in (",", f"127.0.0.1:{free_port()}"):
        refused = send(envoy, body, headers={"x-subset": subset})
        assert (refused.status, refused.json["error"]["code"]) == (503, "no_endpoint")


def test_the_booking_follows_a_retry_down_the_fallback_list():
    with Stack() as stack:
        refusing, second, third = stack.start_fakes(1, api_key="other") + stack.start_fakes(2, step_s=0.02)
        router = stack.start_router([refusing, third, second], response_headers=True)

        def retry_on_401(document):
            for route in ext_proc_of(document)[0]["route_config"]["virtual_hosts"][0]["routes"]:
                if policy := route.get("route", {}).get("retry_policy"):
                    policy |= {"retry_on": "retriable-status-codes", "retriable_status_codes": [401]}

        envoy = stack.start_envoy(router, edit=retry_on_401)
        body = chat()
        send(refusing, body, headers={"authorization": "Bearer other"})
        send(second, chat(body["messages"][0]["content"][:400]))
        eventually(lambda: predicted(router, refusing, body) > predicted(router, second, body) > 0)

        response = begin(envoy, body | {"stream": True, "max_tokens": 5000}).getresponse()
        assert (
            response.headers["x-fake-endpoint"]
            == response.headers["x-prefixroute-endpoint"]
            == second.address
        )
        assert [router.status()[each.address]["in_flight"] for each in (refusing, second, third)] == [0, 1, 0]
        assert router.metric("moved_bookings_total") == 1


def test_429_only_when_every_queue_is_past_the_limit():
    with Stack() as stack:
        fakes = stack.start_fakes(2, step_s=0.02, max_running=1)
        router = stack.start_router(fakes, max_waiting=1)
        envoy = stack.start_envoy(router)
        held = [begin(fakes[0], chat(max_tokens=5000)) for _ in range(3)]
        eventually(lambda: router.metric("engine_waiting_requests") == 2)
        assert send(envoy, chat()).endpoint == fakes[1].address
        held += [begin(fakes[1], chat(max_tokens=5000)) for _ in range(3)]
        eventually(lambda: router.metric("engine_waiting_requests") == 4)
        refused = send(envoy, chat())
        assert (refused.status, refused.json["error"]["type"]) == (429, "rate_limit_error")


@pytest.mark.both_transports
def test_the_three_health_names(pool):
    with grpc.insecure_channel(pool.router.settings["grpc"]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for name in ("liveness", "readiness", EXT_PROC_SERVICE, ""):
            assert (
                check(health_pb2.HealthCheckRequest(service=name)).status
                == health_pb2.HealthCheckResponse.SERVING
            )


@pytest.mark.parametrize("is_duplex", [True, False])
@pytest.mark.both_transports
def test_a_proxy_that_does_not_state_its_mode(pool, is_duplex):
    """Envoy 1.33, which llm-d's chart pins, is not to be had as a package, so this plays its part."""
    data = json.dumps(warmed(pool, pool.fakes[1])).encode()
    headers = ProcessingRequest(
        request_headers={"headers": {"headers": [{"key": ":path", "raw_value": CHAT.encode()}]}}
    )
    answered = threading.Event()

    def messages():
        if is_duplex:
            # Envoy sends these two together, and the router waits only a moment for the second.
            pool.router.send(signal.SIGSTOP)
            try:
                yield headers
                yield ProcessingRequest(request_body={"body": data[:9]})
            finally:
                pool.router.send(signal.SIGCONT)
        else:
            yield headers
            answered.wait(30)
        yield ProcessingRequest(request_body={"body": data[9 if is_duplex else 0 :], "end_of_stream": True})

    with grpc.insecure_channel(
        pool.router.settings["grpc"], [("grpc.use_local_subchannel_pool", 1)]
    ) as channel:
        grpc.channel_ready_future(channel).result(30)
        process = channel.stream_stream(
            f"/{EXT_PROC_SERVICE}/Process", ProcessingRequest.SerializeToString, ProcessingResponse.FromString
        )
        answers = process(messages())
        first = next(answers)
        answered.set()
        second = next(answers)
    deciding = first.request_headers if is_duplex else second.request_body
    assert deciding.response.header_mutation.set_headers[0].header.raw_value.decode() == pool.fakes[1].address
    assert second.request_body.response.body_mutation.streamed_response.body == (data if is_duplex else b"")


@pytest.mark.both_transports
def test_mutual_tls_and_the_admin_token():
    with Stack() as stack:
        authority = trustme.CA()
        files = {name: str(stack.folder / f"{name}.pem") for name in ("ca", "router", "envoy")}
        authority.cert_pem.write_to_path(files["ca"])
        for name in ("router", "envoy"):
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files[name])
        tls = {"cert": files["router"], "key": files["router"], "client_ca": files["ca"]}
        router = stack.start_router(stack.start_fakes(1), tls=tls, admin_token="hush", response_headers=True)

        known = stack.start_envoy(
            router, router_ca=files["ca"], client_cert=files["envoy"], client_key=files["envoy"]
        )
        assert send(known, chat()).headers["x-prefixroute-reason"] == "scored"
        for options in ({}, {"router_ca": files["ca"]}):
            answer = send(stack.start_envoy(router, **options), chat())
            assert (answer.status, answer.headers["x-prefixroute-reason"]) == (200, None)

        admin = SimpleNamespace(address=router.settings["admin"])
        statuses = [
            send(admin, None, "/status", {"authorization": f"Bearer {each}"}).status
            for each in ("no", "hush")
        ]
        assert statuses == [401, 200]
