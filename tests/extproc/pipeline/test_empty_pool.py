"""Requests wait for the first engine of an empty pool."""

import asyncio

import pytest

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.fleet.health.signals import State
from extproc.pipeline import empty_pool
from extproc.pipeline.request import Caller, Refused
from tests.extproc.rig import Rig

BODY = {"model": "tiny", "prompt": "one two three"}
ENGINE = EndpointSpec("127.0.0.1:1", None)


@pytest.fixture
async def start(tiny_model, monkeypatch):
    monkeypatch.setattr(empty_pool, "_LOOK_SECONDS", 0.001)
    rigs = []
    yield lambda specs=(), **settings: rigs.append(Rig(tiny_model, list(specs), **settings)) or rigs[-1]
    for rig in rigs:
        await rig.close()


async def hold(rig):
    before, task = rig.metric("queue_requests"), asyncio.create_task(rig.route(BODY))
    while rig.metric("queue_requests") == before:
        assert not task.done()
        await asyncio.sleep(0)
    return task


async def refusal(routing):
    with pytest.raises(Refused) as refused:
        await routing
    assert refused.value.cause == "rejected-no-endpoints"
    return refused.value.status, refused.value.code


async def test_it_is_scored_and_sent_when_an_engine_appears_unless_its_client_has_left(start):
    rig = start()
    stays, leaves = await hold(rig), await hold(rig)
    assert rig.metric("queue_bytes") > 0
    leaves.cancel()
    rig.sync([ENGINE])
    answer = await stays
    assert (answer.targets, answer.follower.summary.reason) == ((ENGINE.address,), "scored")
    assert (rig.metric("queue_requests"), rig.metric("queue_bytes")) == (0, 0)
    assert [rig.metric("queue_exits_total", reason=each) for each in ("room", "left")] == [1, 1]


async def test_the_wait_ends_at_the_longest_wait_or_ttl_at_a_full_queue_and_when_we_stop(start):
    rig = start(queue={"max_wait_seconds": 0.01})
    assert await refusal(rig.route(BODY)) == (503, "no_endpoint")
    rig = start(queue={"max_wait_seconds": 600})
    routing = rig.route(BODY, headers={"x-llm-d-inference-ttl": "10ms"}, caller=Caller(hold_seconds=600))
    assert await asyncio.wait_for(refusal(routing), 30) == (503, "no_endpoint")
    rig = start(queue={"max_requests": 1})
    held = await hold(rig)
    assert await refusal(rig.route(BODY)) == (503, "no_endpoint")
    rig.parts.scheduler.stop_holding()
    assert await refusal(held) == (503, "no_endpoint")
    assert (rig.grants, rig.metric("queue_exits_total", reason="no_endpoint")) == (1, 1)


async def test_what_no_autoscaler_could_help_is_refused_at_once(start):
    empty, broken, without_queue = start(), start([ENGINE]), start(queue={"enabled": False})
    broken.endpoints[0].checked(State.DOWN)
    for routing in (
        broken.route(BODY),
        without_queue.route(BODY),
        empty.route(BODY, caller=Caller()),
        empty.route(BODY, subset=frozenset()),
        empty.route(BODY, "/tokenize"),
    ):
        assert await refusal(routing) == (503, "no_endpoint")
    assert empty.grants == broken.grants == without_queue.grants == 0


async def test_an_engine_that_is_down_and_whose_name_is_gone_has_been_scaled_away(start):
    rig = start([EndpointSpec(ENGINE.address, None, is_stale=True)])
    rig.endpoints[0].checked(State.DOWN)
    held = await hold(rig)
    rig.endpoints[0].checked(State.HEALTHY)
    assert (await held).targets == (ENGINE.address,)
