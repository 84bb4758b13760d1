"""Routers and engines that die, freeze and restart, behind real Envoy."""

import asyncio
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import aiohttp
import pytest

from extproc import addresses
from extproc.proxy.names import DESTINATION
from fleetsim.stack import free_port
from fleetsim.tiny_model import CHAT_TEMPLATE
from tests.e2e.clients import CHAT, begin, chat, ext_proc_of, predicted, send, text
from tests.stack import SHIPPED_TIMES, Stack
from tests.waiting import eventually

SLOW = {"step_s": 0.02}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def stack():
    with Stack() as stack:
        yield stack


def warm(router, fake, body):
    eventually(lambda: fake.stats()["subscribed"])
    send(fake, body)
    return eventually(lambda: predicted(router, fake, body))


def is_scored(envoy):
    return send(envoy, chat()).headers["x-prefixroute-reason"] == "scored"


@pytest.mark.both_transports
def test_requests_flow_while_the_router_is_frozen_killed_or_not_yet_there(stack):
    *fakes, outsider = stack.start_fakes(3)
    router = stack.start_router(fakes, response_headers=True, **SHIPPED_TIMES)
    envoy = stack.start_envoy(router)

    def flows(envoy):
        for body, path in ((chat(), CHAT), (b"{", CHAT), (None, "/v1/models")):
            answer = send(envoy, body, path, {DESTINATION: outsider.address})
            assert answer.endpoint in {fake.address for fake in fakes}
            assert answer.status == (400 if body == b"{" else 200)

    flows(envoy)
    router.send(signal.SIGSTOP)
    flows(envoy)
    router.send(signal.SIGCONT)
    eventually(lambda: is_scored(envoy))
    router.kill()
    flows(envoy)
    late_envoy = stack.start_envoy(router)
    flows(late_envoy)
    router.start()
    eventually(lambda: is_scored(envoy) and is_scored(late_envoy))


def test_a_dead_endpoint_fails_no_request_and_returns(stack):
    dead, alive = stack.start_fakes(2, **SLOW)
    # A probe of the dead one would be followed by one of the other, which must get no request.
    router = stack.start_router([dead, alive], response_headers=True, ejection=False)
    envoy = stack.start_envoy(router)
    body = chat()
    warm(router, dead, body)

    started = begin(envoy, body | {"max_tokens": 5000})
    eventually(lambda: dead.stats()["running"])
    dead.kill()
    # It may have run there, so it must not run again elsewhere.
    assert started.getresponse().status == 503
    assert alive.stats()["requests"] == 0
    assert {send(envoy, body).endpoint for _ in range(10)} == {alive.address}
    eventually(lambda: router.status()[dead.address]["health"] == "down")

    alive.kill()
    eventually(lambda: b"no_endpoint" in send(envoy, body).body)
    refused = send(envoy, body)
    assert (refused.status, refused.json["error"]["type"]) == (503, "server_error")
    dead.start()
    eventually(lambda: send(envoy, body).endpoint == dead.address)
    eventually(lambda: router.metric("in_flight_requests") == 0)


def test_a_frozen_endpoint_leaves_the_picks(stack):
    frozen, alive = stack.start_fakes(2)
    router = stack.start_router([frozen, alive], **SHIPPED_TIMES)
    envoy = stack.start_envoy(router)
    body = chat()
    warm(router, frozen, body)
    frozen.send(signal.SIGSTOP)
    eventually(lambda: router.status()[frozen.address]["health"] == "silent")
    assert send(envoy, body).endpoint == alive.address


def test_the_router_starts_before_its_engines(stack):
    fake = stack.start_fakes(1)[0]
    fake.kill()
    router = stack.start_router([fake])
    envoy = stack.start_envoy(router)
    assert send(envoy, chat()).json["error"]["code"] == "no_endpoint"
    fake.start().wait_ready()
    eventually(lambda: router.status()[fake.address]["events_connected"])
    assert warm(router, fake, chat())


@pytest.mark.both_transports
def test_counts_return_to_zero_after_a_disconnect_at_any_stage(stack):
    fakes = stack.start_fakes(2, **SLOW)
    router = stack.start_router(fakes, audit_share=0.5)
    envoy = stack.start_envoy(router)
    with socket.create_connection(addresses.split(envoy.address)) as half_sent:
        half_sent.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n{{".encode())
        before_headers = [begin(envoy, chat(max_tokens=5000)) for _ in range(4)]
        streaming = [begin(envoy, chat(max_tokens=5000, **STREAM)).getresponse() for _ in range(4)]
        assert all(response.readline().startswith(b"data: ") for response in streaming)
        eventually(lambda: (router.metric("in_flight_requests"), router.metric("open_streams")) == (8, 9))

        # A flap with requests open: the counts must neither reset nor go below zero.
        for drain in (True, False):
            router.write_config(endpoints=[{"address": each.address, "drain": drain} for each in fakes])
            eventually(lambda: all(row["drain"] is drain for row in router.status().values()))  # noqa: B023
            assert router.metric("in_flight_requests") == 8
        for each in (*before_headers, *streaming):
            each.close()
    eventually(lambda: router.metric("open_streams") == 0)
    assert [row["in_flight"] for row in router.status().values()] == [0, 0]
    assert router.metric("queued_tokens") == router.metric("stream_errors_total") == 0


@pytest.mark.both_transports
def test_two_thousand_streams_are_open_at_once(stack):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    fakes = stack.start_fakes(2, step_s=600)
    router = stack.start_router(fakes)
    envoy = stack.start_envoy(router)

    async def hold():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            responses = []
            # On a slow machine the router would rightly step aside for larger bursts.
            for _ in range(50):
                posts = (session.post(envoy.url + CHAT, json=chat("hello", stream=True)) for _ in range(40))
                responses += await asyncio.gather(*posts)
            assert {response.status for response in responses} == {200}
            assert router.metric("in_flight_requests") == 2000

    asyncio.run(hold())
    eventually(lambda: router.metric("in_flight_requests") == 0)


@pytest.mark.parametrize("audit_share", [0, 1])
@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
@pytest.mark.both_transports
def test_a_response_outlives_the_router(stack, end, audit_share):
    fakes = stack.start_fakes(1, **SLOW)
    router = stack.start_router(fakes, grace_seconds=2, audit_share=audit_share, **SHIPPED_TIMES)
    envoy = stack.start_envoy(router)
    response = begin(envoy, chat(max_tokens=200, **STREAM)).getresponse()
    first = response.readline()
    router.send(end)
    if end == signal.SIGTERM:
        metrics = SimpleNamespace(address=router.settings["metrics"])
        eventually(lambda: send(metrics, path="/readyz").status == 503)
    whole = first + response.read()
    assert whole.endswith(b"data: [DONE]\n\n")
    assert whole.count(b"data: ") == 203
    assert eventually(lambda: [code] if (code := router.exit_code()) is not None else None) == [
        0 if end == signal.SIGTERM else -end
    ]


def test_a_slow_template_gets_a_pick_by_load_and_holds_nothing_up(stack):
    endless = "{% for a in range(99999) %}" * 2 + "{% set b = range(999) | sum %}" + "{% endfor %}" * 2
    template = f"{{% if messages[0].content == 'stall' %}}{endless}{{% endif %}}{CHAT_TEMPLATE}"
    fakes = stack.start_fakes(1)
    models = [{"name": "tiny", "tokenizer": str(stack.tokenizer), "chat_template": template}]
    router = stack.start_router(fakes, models=models, deadline_seconds=4, response_headers=True)
    envoy = stack.start_envoy(router, edit=lambda it: ext_proc_of(it)[1].update(message_timeout="30s"))
    with ThreadPoolExecutor(64) as threads:
        stalled = [threads.submit(send, envoy, chat("stall")) for _ in range(3)]
        eventually(lambda: router.metric("open_streams") == 3)
        # A request that loses the CPU while it is read on the loop rightly joins the line for a thread.
        others = []
        while not any(each.done() and each.result() for each in others):
            assert not any(each.done() for each in stalled)
            others.append(threads.submit(is_scored, envoy))
            wait(others[-1:], 0.2)
        assert not any(each.done() for each in stalled)
        assert {
            (each.result().status, each.result().headers["x-prefixroute-reason"]) for each in stalled
        } == {(200, "deadline")}


@pytest.mark.both_transports
def test_the_list_reloads_and_envoy_follows_even_after_the_router_is_gone(stack):
    old, new = stack.start_fakes(2)
    router = stack.start_router([old])
    envoy = stack.start_envoy(router)
    at_old, at_new = chat(), chat()
    cached = warm(router, old, at_old)

    router.write_config(endpoints=[{"address": old.address}, {"address": new.address}])
    eventually(lambda: router.status().get(new.address, {}).get("events_connected"))
    warm(router, new, at_new)
    eventually(lambda: router.status()[new.address]["health"] == "up")
    assert [send(envoy, body).endpoint for body in (at_new, at_old)] == [new.address, old.address]

    router.config_path.write_text("endpoints: [")
    eventually(lambda: router.metric("config_reloads_total", result="failed"))
    assert "is not valid YAML" in router.log()
    assert send(envoy, at_old).endpoint == old.address

    router.write_config(endpoints=[{"address": old.address, "drain": True}, {"address": new.address}])
    eventually(lambda: router.status()[old.address]["drain"])
    assert (send(envoy, at_old).endpoint, predicted(router, old, at_old)) == (new.address, cached)

    router.write_config(endpoints=[{"address": new.address}])
    eventually(lambda: old.address not in router.metrics())
    router.kill()
    assert {send(envoy, chat()).endpoint for _ in range(20)} == {new.address}


@pytest.mark.parametrize("replay", [False, True])
def test_predictions_recover_from_a_router_restart_and_are_never_too_high(stack, replay):
    fakes = stack.start_fakes(3, replay=replay)
    router = stack.start_router(fakes, response_headers=True)
    envoy = stack.start_envoy(router)
    rules = text(300)
    chats = [[{"role": "system", "content": rules}] for _ in range(12)]

    def take_turns():
        totals = [0, 0]
        for messages in chats:
            messages.append({"role": "user", "content": text(80)})
            body = {"model": "tiny", "messages": messages, "max_tokens": 20}
            answer = send(envoy, body)
            pair = int(answer.headers["x-prefixroute-cached-tokens"]), answer.cached_tokens
            assert pair[0] <= pair[1]
            totals = [total + each for total, each in zip(totals, pair, strict=True)]
            fake = next(each for each in fakes if each.address == answer.endpoint)
            eventually(lambda: predicted(router, fake, body) >= answer.json["usage"]["prompt_tokens"] - 16)  # noqa: B023
            messages.append({"role": "assistant", "content": answer.json["choices"][0]["message"]["content"]})
        return totals[0] / totals[1]

    eventually(lambda: all(fake.stats()["subscribed"] for fake in fakes))
    for fake in fakes:
        send(fake, {"model": "tiny", "messages": chats[0]})
    take_turns()
    router.kill()
    router.start().wait_ready()
    eventually(lambda: all(fake.stats()["subscriptions"] > 1 for fake in fakes))
    eventually(lambda: is_scored(envoy))
    first, second = take_turns(), take_turns()
    assert second >= 0.95
    assert (first >= 0.95) is replay
    assert (router.metric("index_inferred_blocks_total") > 0) is not replay


def test_silent_failures_are_named(stack):
    blind = stack.start_fakes(1, events=False, prompt_tokens_details=False, model="mute")[0]
    wiped = stack.start_fakes(1, replay=False)[0]
    models = [{"name": name, "tokenizer": str(stack.tokenizer)} for name in ("tiny", "mute")]
    router = stack.start_router([blind, wiped], models=models, audit_share=1, max_index_blocks=20)
    envoy = stack.start_envoy(router)
    for _ in range(4):
        send(envoy, chat(model="mute"))
    eventually(lambda: router.status()[blind.address]["problems"] == ["blind"])
    assert router.log().count("endpoint is blind") == 1
    assert router.metric("audits_total", result="no_usage") == 4
    assert "prefixroute_audit_actual_cached_tokens_total{" not in router.metrics()

    body = chat()
    warm(router, wiped, body)
    send(wiped, chat())
    eventually(lambda: "the index is full" in router.log())
    send(wiped, {}, "/fake/drop_events?batches=1000")
    for _ in range(6):
        send(wiped, {}, "/reset_prefix_cache")
        send(envoy, body)
    eventually(lambda: router.metric("endpoint_drifting", endpoint=wiped.address))


def test_the_engine_may_tokenize(stack):
    fakes = stack.start_fakes(2)
    router = stack.start_router(fakes, models=[{"name": "tiny", "tokenize": "engine"}], deadline_seconds=3)
    envoy = stack.start_envoy(router)
    for fake in fakes:
        body = chat()
        cached = warm(router, fake, body)
        answer = send(envoy, body)
        assert (answer.endpoint, answer.cached_tokens) == (fake.address, cached)
    for fake in fakes:
        fake.send(signal.SIGSTOP)
    waiting = begin(envoy, chat())
    eventually(lambda: router.metric("unscored_requests_total", reason="deadline"))
    for fake in fakes:
        fake.send(signal.SIGCONT)
    assert waiting.getresponse().status == 200


@pytest.mark.both_transports
def test_a_busy_port_stops_start_up_with_its_name(stack):
    for key in ("grpc", "metrics", "events_listen"):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"127.0.0.1:{taken.getsockname()[1]}"
            router = stack.start_router(
                [{"address": f"127.0.0.1:{free_port()}"}], wait=False, **{key: address}
            )
            assert eventually(router.exit_code) == 1
        assert address in router.log().splitlines()[-1]
        assert "Traceback" not in router.log()
