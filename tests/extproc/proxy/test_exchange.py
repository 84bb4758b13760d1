"""The ext_proc state machine and the routing behind it, with no socket between them and the test."""

import gc
import json
import time
import weakref

import pytest

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.pipeline.request import Caller, Refused
from extproc.proxy.exchange import Exchange, Proxy, Sampler, State
from extproc.proxy.messages import ProcessingRequest, ProcessingResponse
from extproc.proxy.protocol import BUFFERED, FULL_DUPLEX, NO_BODY, STREAMED, BodyModes
from tests.extproc import rig as router_rig
from tests.waiting import until

BODY = json.dumps({"prompt": "the river " * 40}).encode()
LENGTH = len(BODY)
SHIPPED, GATEWAY = Proxy(BodyModes(BUFFERED, NO_BODY)), Proxy(BodyModes(FULL_DUPLEX, FULL_DUPLEX))


def headers(length=LENGTH, ends=False):
    pairs = {":path": "/v1/completions", "content-length": str(length), "x-ours": "b", "x-other": "c"}
    listed = [{"key": key, "raw_value": value.encode()} for key, value in pairs.items()]
    return ProcessingRequest(request_headers={"headers": {"headers": listed}, "end_of_stream": ends})


def body(data=BODY, ends=True):
    return ProcessingRequest(request_body={"body": data, "end_of_stream": ends})


TRAILERS = ProcessingRequest(request_trailers={})
STATUS = ProcessingRequest(
    response_headers={"headers": {"headers": [{"key": ":status", "raw_value": b"200"}]}}
)
_SIZED = [{"key": ":status", "raw_value": b"200"}, {"key": "content-length", "raw_value": b"4"}]
SIZED = ProcessingRequest(response_headers={"headers": {"headers": _SIZED}})
CHUNK = ProcessingRequest(response_body={"body": b"data"})


def describe(raw):
    """Names an answer by its phase, and by what it does."""
    answer = ProcessingResponse.FromString(raw)
    phase = answer.WhichOneof("response")
    words = [phase]
    if not phase.endswith("trailers"):
        common = getattr(answer, phase).response
        if common.header_mutation.set_headers:
            words.append("pick")
        if common.body_mutation.HasField("streamed_response"):
            piece = common.body_mutation.streamed_response
            words.append(f"{len(piece.body)} bytes" + " end" * piece.end_of_stream)
    if answer.mode_override.response_body_mode == STREAMED:
        words.append("audit")
    return " ".join(words)


class Rig(router_rig.Rig):
    def __init__(self, model, proxy, waited=0.0, taken=0, rewrite=None, dropped=(), **settings):
        super().__init__(model, [EndpointSpec("engine:1", None)], **settings)
        self.budget.used = taken
        handling = self.parts.steering._replace(
            sampler=Sampler(settings.get("audit_share", 0)),
            headers=self.parts.steering.headers | frozenset(dropped),
            dropped_headers=dropped,
        )
        self.exchange = Exchange(handling, proxy, waited, is_behind=True)
        self.rewrite, self.sent = rewrite or {}, []
        read = self.parts.reader.read

        async def watched_read(upload):
            request = await read(upload)
            self.request = request.tokens and weakref.ref(request.tokens.prompts[0].tokens)
            return request

        self.parts.reader.read = watched_read

    async def feed(self, message):
        answers = self.exchange.receive(message, time.monotonic())
        words = []
        if self.exchange.state is State.ROUTING:
            answer = await self.exchange.handling.route(self.exchange.take_upload(), None)
            answers = self.exchange.answer(answer._replace(**self.rewrite))
            words = [f"({answer.follower.summary.reason})"]
        answers = list(answers)
        self.sent += map(ProcessingResponse.FromString, answers)
        words += map(describe, answers)
        self.exchange.sent()
        return ", ".join(words + ["leave"] * (self.exchange.state is State.OVER))


@pytest.fixture
async def make_rig(tiny_model):
    rigs = []
    yield lambda *more, **settings: rigs.append(Rig(tiny_model, *more, **settings)) or rigs[-1]
    for rig in rigs:
        await rig.close()


WHOLE = f"request_body {LENGTH} bytes"
FULL = {"taken": 64 << 20}
CASES = {
    "buffered": (
        SHIPPED,
        {},
        [
            (headers(), "request_headers"),
            (body(), "(scored), request_body pick"),
            (STATUS, "response_headers"),
        ],
    ),
    "buffered and audited": (
        SHIPPED,
        {"audit_share": 1},
        [
            (headers(), "request_headers"),
            (body(), "(scored), request_body pick"),
            (STATUS, "response_headers audit"),
            (CHUNK, "response_body"),
        ],
    ),
    "a proxy that would buffer the response": (
        Proxy(BodyModes(BUFFERED, BUFFERED)),
        {"audit_share": 1},
        [
            (headers(), "request_headers"),
            (body(), "(scored), request_body pick"),
            (STATUS, "response_headers, leave"),
        ],
    ),
    "no body": (SHIPPED, {}, [(headers(0, ends=True), "(no_body), request_headers pick")]),
    "buffered, past the budget": (SHIPPED, FULL, [(headers(), "(overloaded), request_headers pick, leave")]),
    "buffered, far behind": (
        SHIPPED,
        {"waited": 30},
        [(headers(), "(overloaded), request_headers pick, leave")],
    ),
    "far behind, in a pool that needs each body": (
        GATEWAY,
        {"waited": 30, "disaggregation": "direct"},
        [(headers(), ""), (body(), f"(overloaded), request_headers pick, {WHOLE} end, leave")],
    ),
    **{
        f"a response of known length, {name}": (
            proxy,
            settings,
            [(headers(), "request_headers"), (body(), "(scored), request_body pick"), (SIZED, answer)],
        )
        for name, proxy, settings, answer in (
            ("unaudited", SHIPPED, {}, "response_headers, leave"),
            ("audited", SHIPPED, {"audit_share": 1}, "response_headers audit"),
            (
                "and a proxy that we cannot leave",
                SHIPPED._replace(lets_us_leave=False),
                {},
                "response_headers",
            ),
        )
    },
    "a proxy whose modes are unknown": (
        Proxy(BodyModes(BUFFERED, None)),
        {},
        [(headers(0, ends=True), "(no_body), request_headers pick, leave")],
    ),
    "full duplex": (
        GATEWAY,
        {},
        [
            (headers(), ""),
            (body(BODY[:9], ends=False), ""),
            (body(BODY[9:]), f"(scored), request_headers pick, {WHOLE} end, leave"),
        ],
    ),
    "full duplex with trailers": (
        GATEWAY,
        {},
        [
            (headers(), ""),
            (body(ends=False), ""),
            (TRAILERS, f"(scored), request_headers pick, {WHOLE}, request_trailers, leave"),
        ],
    ),
    "full duplex, past the budget": (
        GATEWAY,
        FULL,
        [
            (headers(), "(overloaded), request_headers pick"),
            (body(b"abc", ends=False), "request_body 3 bytes"),
            (body(b"de"), "request_body 2 bytes end, leave"),
        ],
    ),
    "full duplex, outgrowing the budget": (
        GATEWAY,
        {"taken": (64 << 20) - 4},
        [
            (headers(2), ""),
            (body(b"abc", ends=False), ""),
            (body(b"de", ends=False), "(overloaded), request_headers pick, request_body 5 bytes"),
            (body(b"f"), "request_body 1 bytes end, leave"),
        ],
    ),
    "a response that overtakes the request": (
        GATEWAY,
        FULL,
        [
            (headers(), "(overloaded), request_headers pick"),
            (STATUS, "response_headers"),
            (body(b"de"), "request_body 2 bytes end"),
            (CHUNK, "response_body 4 bytes"),
        ],
    ),
    **{
        f"full duplex, {name}": (
            proxy,
            settings,
            [
                (headers(), ""),
                (body(), f"(scored), request_headers pick, {WHOLE} end"),
                (STATUS, "response_headers"),
                (CHUNK, "response_body 4 bytes"),
            ],
        )
        for name, proxy, settings in (
            ("audited", GATEWAY, {"audit_share": 1}),
            ("and a proxy that we cannot leave", Proxy(GATEWAY.modes, lets_us_leave=False), {}),
        )
    },
}


@pytest.mark.parametrize(("proxy", "settings", "steps"), CASES.values(), ids=CASES)
async def test_the_answers(make_rig, proxy, settings, steps):
    rig = make_rig(proxy, **settings)
    assert [await rig.feed(message) for message, _ in steps] == [answers for _, answers in steps]
    rig.exchange.close(0.0)
    assert rig.budget.used == settings.get("taken", 0)
    # A request that we have left stays booked until the engine's signals end it, unless it had finished.
    is_out_of_sight = rig.exchange.state is State.OVER and steps[-1][0] is not SIZED
    assert rig.fleet.endpoints["engine:1"].open_requests == is_out_of_sight


@pytest.mark.parametrize("proxy", [SHIPPED, GATEWAY])
@pytest.mark.parametrize("messages", [[headers(2000)], [headers(0), body(bytes(2000))]])
async def test_a_body_past_the_limit_is_refused(make_rig, proxy, messages):
    rig = make_rig(proxy, max_body_bytes=1024)
    with pytest.raises(Refused, match="larger than 1024 bytes"):
        for message in messages:
            await rig.feed(message)


@pytest.mark.parametrize(
    ("proxy", "rest"), [(SHIPPED, [body()]), (GATEWAY, [body()]), (GATEWAY, [body(ends=False), TRAILERS])]
)
async def test_a_route_may_change_the_headers_and_the_body(make_rig, proxy, rest):
    new = bytes(70_000)
    rig = make_rig(proxy, rewrite={"headers": {"x-ours": "a"}, "body": new}, dropped=("x-ours", "x-other"))
    for message in (headers(), *rest):
        await rig.feed(message)
    parts = [getattr(each, each.WhichOneof("response")) for each in rig.sent]
    parts = [part.response for part in parts if hasattr(part, "response")]
    first, *_ = changes = [part.header_mutation for part in parts if part.HasField("header_mutation")]
    set_headers = {each.header.key: each.header.raw_value for each in changes[-1].set_headers}
    assert (set_headers["x-ours"], set_headers["content-length"]) == (b"a", b"70000")
    assert {"x-ours", "x-other"} <= set(first.remove_headers)
    bodies = (part.body_mutation.body or part.body_mutation.streamed_response.body for part in parts)
    assert b"".join(bodies) == new


@pytest.mark.parametrize("proxy", [SHIPPED, GATEWAY])
@pytest.mark.parametrize("length", [0, 1_500_000])
async def test_bodies_that_wait_for_a_prefiller_or_in_the_queue_leave_the_budget(make_rig, proxy, length):
    rig, data = make_rig(proxy, disaggregation="direct"), bytes(length or 8000)
    for _ in range(50):
        exchange = Exchange(rig.parts.steering, proxy)
        for message in (headers(length), body(data)):
            exchange.receive(message, 0.0)
        assert (exchange.take_upload().is_unread, rig.budget.used) == (False, len(data))
        exchange.hold()


async def test_an_open_request_does_not_keep_its_token_ids(make_rig):
    rig = make_rig(Proxy(SHIPPED.modes, Caller(fallbacks=2)))
    for message in (headers(), body(json.dumps({"prompt": list(range(9))}).encode())):
        await rig.feed(message)
    # They are kept for a moment, until the request's misses are counted.
    await until(lambda: (gc.collect(), rig.request())[1] is None)


async def test_a_body_that_we_have_made_longer_counts_until_it_is_sent(make_rig):
    rig = make_rig(SHIPPED)
    await rig.feed(headers())
    rig.exchange.receive(body(), time.monotonic())
    answer = await rig.exchange.handling.route(rig.exchange.take_upload(), None)
    rig.exchange.answer(answer._replace(body=BODY * 3))
    assert rig.budget.used == 3 * LENGTH
    rig.exchange.sent()
    assert rig.budget.used == 0
