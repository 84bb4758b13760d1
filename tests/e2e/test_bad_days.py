"""The router is stopped, overloaded or ignored, behind real Envoy."""

import hashlib
import http.client
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from extproc import addresses
from fleetsim.tiny_model import CHAT_TEMPLATE
from tests.e2e.clients import CHAT, begin, chat, ext_proc_of, predicted, send, text
from tests.e2e.modes import MODES, full_duplex, start_envoys
from tests.stack import SHIPPED_TIMES, Stack
from tests.waiting import eventually

STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def stack():
    with Stack() as stack:
        stack.fakes = stack.start_fakes(3, step_s=0.01)
        yield stack


@pytest.fixture
def start_router(stack):
    started = len(stack.processes)
    yield lambda **settings: stack.start_router(stack.fakes, **settings)
    for process in stack.processes[started:]:
        process.kill()


def open_streams(envoy, count):
    responses = [begin(envoy, chat(max_tokens=300, **STREAM)).getresponse() for _ in range(count)]
    return [(response, response.readline()) for response in responses]


def is_whole(body):
    return body.endswith(b"data: [DONE]\n\n") and body.count(b"data: ") == 303


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP], ids=lambda end: end.name)
def test_full_duplex_streams_do_not_depend_on_the_router(stack, start_router, end):
    router = start_router(grace_seconds=0, **SHIPPED_TIMES)
    streams = open_streams(stack.start_envoy(router, edit=full_duplex), 6)
    assert (router.metric("requests_total"), router.metric("open_streams")) == (6, 0)
    router.send(end)
    assert all(is_whole(first + response.read()) for response, first in streams)


@pytest.mark.both_transports
def test_a_full_duplex_stream_that_we_stay_on_is_whole_or_visibly_cut(stack, start_router):
    router = start_router(grace_seconds=0, audit_share=1)
    streams = open_streams(stack.start_envoy(router, edit=full_duplex), 6)
    assert router.metric("open_streams") == 6
    router.send(signal.SIGTERM)
    for response, first in streams:
        try:
            assert is_whole(first + response.read())
        except (http.client.IncompleteRead, ConnectionError):
            continue


@pytest.mark.both_transports
def test_quick_answers_are_whole_though_the_router_leaves_meanwhile(stack, start_router):
    router = start_router()
    envoy = stack.start_envoy(router, edit=full_duplex)

    def ask(number):
        if number % 2:
            return send(envoy, None, "/v1/models").json["data"][0]["id"] == "tiny"
        return send(envoy, chat(text(3000), max_tokens=10**7)).json["error"]["code"] == 400

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(ask, range(200)))
    eventually(lambda: router.metric("in_flight_requests") == router.metric("body_bytes") == 0)


def test_behind_a_gateway_the_engines_counters_audit_the_predictions(stack, start_router):
    router = start_router()
    envoy, fake, body = stack.start_envoy(router, edit=full_duplex), stack.fakes[0], chat(text(400))
    send(fake, body)
    cached = eventually(lambda: predicted(router, fake, body))
    eventually(lambda: send(envoy, body) and router.metric("audits_total", result="counters"))
    predicted_sum, actual_sum = (
        router.metric(f"audit_{side}_cached_tokens_total") for side in ("predicted", "actual")
    )
    assert predicted_sum >= 25 * cached
    assert actual_sum == pytest.approx(predicted_sum, rel=0.1)


@pytest.mark.both_transports
def test_an_audited_stream_outlasts_a_frozen_router(stack, start_router):
    """Envoy's own timeout starts again with each chunk, so only the connection's pings end the wait."""
    router = start_router(audit_share=1, **SHIPPED_TIMES)
    ((response, first),) = open_streams(stack.start_envoy(router), 1)
    router.send(signal.SIGSTOP)
    response.fp.raw._sock.settimeout(9)
    assert is_whole(first + response.read())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.both_transports
def test_overload_sheds_tokenizing_and_fails_no_request(stack, start_router, mode):
    slow = "{% for a in range(3000) %}{% set b = range(999) | sum %}{% endfor %}" + CHAT_TEMPLATE
    models = [{"name": "tiny", "tokenizer": str(stack.tokenizer), "chat_template": slow}]
    router = start_router(models=models, **SHIPPED_TIMES)
    envoy = start_envoys(stack, router)[mode]
    with ThreadPoolExecutor(64) as threads:
        assert {each.status for each in threads.map(lambda _: send(envoy, chat()), range(256))} == {200}
    assert router.metric("unscored_requests_total", reason="overloaded")


@pytest.mark.both_transports
def test_the_time_that_a_request_waits_for_a_stalled_router_is_counted(stack, start_router):
    router = start_router()
    envoy = stack.start_envoy(router)

    def is_counted():
        """A router that loses the CPU again as it wakes knows only of that later, shorter stall."""
        count, total = (router.metric(f"decision_seconds_{each}") for each in ("count", "sum"))
        router.send(signal.SIGSTOP)
        with closing(begin(envoy, chat())) as waiting:
            waiting.sock.settimeout(0.6)
            with pytest.raises(TimeoutError):
                waiting.sock.recv(1)
            router.send(signal.SIGCONT)
            eventually(lambda: router.metric("decision_seconds_count") > count)
        return router.metric("decision_seconds_sum") > total + 0.4

    assert any(is_counted() for _ in range(3))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.both_transports
def test_past_the_byte_budget_a_body_is_routed_unread_and_arrives_whole(stack, start_router, mode):
    router = start_router()
    envoy = start_envoys(stack, router)[mode]
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {15 << 20}\r\n\r\n{{".encode()
    data, stalled = json.dumps(chat()).encode().ljust(8 << 20), []
    digest = hashlib.sha256(data).hexdigest()

    def is_routed_unread():
        """An upload that has stalled for 0.25 s loses its claim, so a busy machine may need another try."""
        while stalled:
            stalled.pop().close()
        eventually(lambda: router.metric("body_bytes") == 0)
        before = router.metric("requests_total", outcome="overloaded")
        stalled.extend(socket.create_connection(addresses.split(envoy.address)) for _ in range(3))
        for each in stalled:
            each.sendall(head)
        eventually(lambda: router.metric("body_bytes") == 45 << 20)
        answer = send(envoy, data)
        assert (answer.status, answer.headers["x-fake-body-sha256"]) == (200, digest)
        return router.metric("requests_total", outcome="overloaded") == before + 1

    eventually(is_routed_unread)
    scored = router.metric("requests_total", outcome="scored")
    assert send(envoy, chat()).status == 200
    assert router.metric("requests_total", outcome="scored") == scored + 1
    for each in stalled:
        each.close()
    eventually(lambda: router.metric("body_bytes") == router.metric("in_flight_requests") == 0)


@pytest.mark.parametrize("mode", MODES)
def test_an_envoy_that_ignores_the_picks_is_found_out(stack, start_router, mode):
    def ignoring(document):
        del ext_proc_of(document)[1]["metadata_options"]
        if mode == "duplex":
            full_duplex(document)

    router = start_router()
    following, ignoring = start_envoys(stack, router)[mode], stack.start_envoy(router, edit=ignoring)
    eventually(lambda: send(following, chat()) and router.metric("pick_checks_total", result="followed") > 5)
    assert router.metric("pick_checks_total", result="not_followed") == 0
    eventually(lambda: send(ignoring, chat()) and router.metric("picks_not_followed"))
    assert any("picks not followed" in row["problems"] for row in router.status().values())
    assert router.log().count("not going where we pick") == 1
