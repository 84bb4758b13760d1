"""Direct mode without a proxy. The prefiller is a mock that keeps what it was sent."""

import asyncio
import json
import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.fleet.health.signals import State
from extproc.pipeline.dispatch import calls
from extproc.pipeline.request import Refused
from scorer import EngineReport
from tests.extproc.rig import SHIPPED_ENVOY, Rig
from tests.waiting import until

OFFER = '{"do_remote_prefill": true, "new_in_some_release": [1.50]}'


class Pool(Rig):
    def __init__(self, model, prefiller, **settings):
        specs = [
            EndpointSpec(prefiller, None, role="prefill"),
            EndpointSpec("decoder:1", None, role="decode"),
        ]
        super().__init__(model, specs, disaggregation="direct", api_key="ours", **settings)
        self.prefiller, self.decoder = self.endpoints
        for _ in range(50):
            self.load(self.decoder, 1)

    async def route(self, more=None, hold_seconds=60, **details):
        self.body = json.dumps({"model": "tiny", "prompt": [7] * 5000, **(more or {})}).encode()
        return await super().route(
            self.body, caller=SHIPPED_ENVOY._replace(hold_seconds=hold_seconds), **details
        )

    def booked(self):
        """On the prefiller and on the decoder, apart from the load that makes a split pay."""
        prefiller, decoder = (
            self.fleet.router.running(each.holders[0]) for each in (self.prefiller, self.decoder)
        )
        return prefiller, decoder - 50

    def count(self, outcome):
        return self.metric("splits_total", outcome=outcome)


@pytest.fixture
async def mock():
    mock = SimpleNamespace(headers=[], status=200, may_answer=asyncio.Event())
    mock.may_answer.set()

    async def answer(request):
        mock.headers.append(request.headers)
        await mock.may_answer.wait()
        return web.Response(status=mock.status, text=f'{{"kv_transfer_params": {OFFER}}}')

    app = web.Application()
    app.router.add_post("/v1/completions", answer)
    async with Server(app) as server:
        mock.address = f"{server.host}:{server.port}"
        yield mock
        mock.may_answer.set()


@pytest.fixture
async def make_pool(tiny_model, mock):
    pools = []

    def make(**settings):
        pools.append(Pool(tiny_model, mock.address, **settings))
        return pools[-1]

    yield make
    for pool in pools:
        await pool.close()


async def test_each_leg_is_released_on_its_own(make_pool, mock):
    pool = make_pool()
    mock.may_answer.clear()
    routing = asyncio.create_task(pool.route())
    await until(lambda: mock.headers)
    assert pool.booked() == (1, 1)
    mock.may_answer.set()
    route = await routing
    assert pool.booked() == (0, 1)
    assert route.body == pool.body[:-1] + f',"kv_transfer_params":{OFFER}}}'.encode()
    route.follower.end(time.monotonic())
    assert pool.booked() == (0, 0)


@pytest.mark.parametrize("authorization", ["Bearer theirs", None])
async def test_the_prefiller_gets_the_clients_credentials_and_never_ours(make_pool, mock, authorization):
    sent = {"x-api-key": "k", "x-tenant": "t"} | ({"authorization": authorization} if authorization else {})
    await make_pool().route(headers=sent)
    (headers,) = mock.headers
    assert (headers.get("authorization"), headers["x-api-key"], "x-tenant" in headers) == (
        authorization,
        "k",
        False,
    )


@pytest.mark.parametrize(
    ("asked", "outcome"),
    [
        ({"more": {"n": 2}}, "unsplittable"),
        ({"hold_seconds": 0}, "no_time"),
        ({"subset": frozenset(["decoder:1"])}, "no_prefiller"),
    ],
)
async def test_a_request_that_must_stay_whole_is_counted(make_pool, mock, asked, outcome):
    pool = make_pool()
    route = await pool.route(**asked)
    assert (route.targets, route.body, mock.headers, pool.count(outcome)) == (("decoder:1",), None, [], 1)


async def test_a_prefill_is_bounded_in_time(make_pool, mock):
    pool = make_pool(prefill_seconds=0.1)
    mock.may_answer.clear()
    route = await pool.route()
    assert (route.body, pool.booked(), pool.count("prefill_failed")) == (None, (0, 1), 1)
    assert pool.fleet.router.loads.own_queued_tokens(pool.decoder.holders[0].slot) >= 5000


async def test_a_call_ends_when_its_prefiller_is_found_down(make_pool, mock):
    pool = make_pool()
    mock.may_answer.clear()
    routing = asyncio.create_task(pool.route())
    await until(lambda: mock.headers)
    pool.prefiller.checked(State.DOWN)
    await until(routing.done)
    assert (routing.result().body, pool.booked()) == (None, (0, 1))


async def test_open_calls_are_bounded_in_bytes(make_pool, mock, monkeypatch):
    monkeypatch.setattr(calls, "_LEAST_OPEN_BYTES", 0)
    pool = make_pool(max_body_bytes=20_000)
    mock.may_answer.clear()
    waiting = [asyncio.create_task(pool.route({"prompt": [token] * 5000})) for token in (8, 9)]
    await until(lambda: len(mock.headers) == 2)
    assert ((await pool.route()).body, pool.count("overloaded")) == (None, 1)
    mock.may_answer.set()
    assert all(route.body for route in await asyncio.gather(*waiting))


async def test_a_body_that_was_not_read_is_refused(make_pool):
    pool = make_pool()
    with pytest.raises(Refused, match="no memory"):
        await pool.route(is_unread=True)
    assert pool.booked() == (0, 0)


async def test_a_request_waits_for_a_saturated_prefiller_on_one_grant_of_time(make_pool, mock):
    pool = make_pool()
    router, holder = pool.fleet.router, pool.prefiller.holders[0]
    router.set_estimated(holder, True)
    others = [pool.load(pool.prefiller, 1) for _ in range(20)]
    # With a time in the future, the report stays fresh however slow the machine is.
    router.report(holder, EngineReport(running=20, waiting=0, kv_use=1.0), time.monotonic() + 600)
    routing = asyncio.create_task(pool.route())
    await until(lambda: len(pool.fleet.queue) == 1)
    assert (pool.fleet.queue.held_for(pool.prefiller.holders[0]), mock.headers) == (1, [])
    for booking in others:
        router.release(booking)
    assert (await routing).follower.summary.prefiller == mock.address
    assert pool.grants == 1
