"""Requests wait for the first engine of an empty pool."""

import asyncio
import json
import time
from functools import partial

import pytest

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.adapter import ServedName
from extproc.fleet.eligibility import Need
from extproc.fleet.health.signals import State
from extproc.pipeline.request import Caller, Refused
from scorer import EngineReport
from scorer.prompts import Model, ModelSettings
from scorer.queue import holding
from tests.extproc.rig import Rig
from tests.waiting import until

BODY = {"model": "tiny", "prompt": "one two three"}
ENGINE = EndpointSpec("127.0.0.1:1", None)


@pytest.fixture
async def start(tiny_model, monkeypatch):
    monkeypatch.setattr(holding, "_LOOK_AGAIN_SECONDS", 0.001)
    rigs = []
    yield lambda specs=(), **settings: rigs.append(Rig(tiny_model, list(specs), **settings)) or rigs[-1]
    for rig in rigs:
        await rig.close()


async def hold(rig, body=BODY, **more):
    before, task = len(rig.fleet.queue), asyncio.create_task(rig.route(body, **more))
    while len(rig.fleet.queue) == before:
        assert not task.done()
        await asyncio.sleep(0)
    return task


def of(tenant):
    return {"x-llm-d-inference-fairness-id": tenant}


def saturate(rig):
    router, (holder,) = rig.fleet.router, rig.endpoints[0].holders
    router.set_estimated(holder, True)
    rig.load(rig.endpoints[0])
    # With a time in the future, the report stays fresh however slow the machine is.
    router.report(holder, EngineReport(running=1, waiting=0, kv_use=1.0), time.monotonic() + 600)


async def refusal(routing):
    with pytest.raises(Refused) as refused:
        await routing
    assert refused.value.cause == "rejected-no-endpoints"
    return refused.value.status, refused.value.code


async def test_it_is_scored_and_sent_when_an_engine_appears_unless_its_client_has_left(start):
    rig = start()
    stays, leaves = await hold(rig), await hold(rig)
    assert rig.metric("queue_requests") == 2 and rig.metric("queue_bytes") > 0
    leaves.cancel()
    rig.sync([ENGINE])
    answer = await stays
    assert (answer.targets, answer.follower.summary.reason) == ((ENGINE.address,), "scored")
    assert (rig.metric("queue_requests"), rig.metric("queue_bytes")) == (0, 0)
    assert [rig.metric("queue_exits_total", reason=each) for each in ("room", "left")] == [1, 1]
    waited = rig.metric("tenant_wait_seconds_total", model="tiny", tenant="other", priority="0")
    assert 0 < waited <= rig.metric("queue_wait_seconds_sum")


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
    assert (rig.grants, rig.metric("queue_exits_total", reason="no_endpoint")) == (1, 2)


async def test_a_held_request_counts_by_its_token_ids_where_they_outweigh_its_body(start):
    rig = start([ENGINE])
    saturate(rig)
    held = await hold(rig, {"model": "tiny", "prompt": [7] * 5000})
    assert rig.fleet.queue.bytes >= 4 * 5000
    held.cancel()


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


async def test_an_engine_that_has_listed_its_models_and_is_not_up_yet_is_still_starting(start, tiny_model):
    rig = start()
    rig.fleet.sync([ENGINE])
    (endpoint,) = rig.fleet.endpoints.values()
    endpoint.set_names([ServedName("tiny")], tiny_model)
    held = await hold(rig)
    endpoint.checked(State.HEALTHY)
    assert (await held).targets == (ENGINE.address,)


async def test_a_decoder_that_cannot_serve_alone_waits_for_its_prefiller(start):
    specs = [
        EndpointSpec(f"engine:{port}", None, engine="sglang", role=role)
        for port, role in enumerate(("decode", "prefill"), 1)
    ]
    rig = start(specs[:1], disaggregation="sidecar")
    held = await hold(rig)
    rig.sync(specs)
    assert (await held).follower.summary.prefiller == "engine:2"


async def test_an_engine_of_any_target_ends_the_wait_of_a_rewritten_name(start, tiny_model):
    rig = start(rewrites=[{"model": "chat", "to": [{"model": "tiny"}, {"model": "other"}]}])
    rig.fleet.set_models(
        {"tiny": tiny_model, "other": Model.load(ModelSettings(name="other", tokenize="none"))}
    )
    held = [await hold(rig, {"model": "chat", "prompt": str(number)}) for number in range(20)]
    rig.sync([ENGINE])
    rig.endpoints[0].set_names([ServedName("tiny")], tiny_model)
    assert {json.loads(each.body)["model"] for each in await asyncio.gather(*held)} == {"tiny"}


async def test_tenants_leave_by_weight_and_a_full_queue_refuses_the_busiest(start):
    rig = start(queue={"tenant_weights": {"heavy": 3, "light": 1}, "max_requests": 24})
    held = [await hold(rig, headers=of("light")) for _ in range(12)]
    held += [await hold(rig, headers=of("heavy")) for _ in range(12)]
    held[0].cancel()
    await until(lambda: len(rig.fleet.queue) == 23)
    held += [await hold(rig), asyncio.create_task(rig.route(BODY))]
    assert await refusal(held.pop(23)) == (503, "no_endpoint")
    tenants, read = [], rig.parts.reader.read
    rig.parts.reader.read = lambda upload: tenants.extend(upload.head.headers.values()) or read(upload)
    rig.sync([ENGINE])
    await asyncio.gather(*held[1:])
    assert tenants[:12].count("heavy") == 9


async def test_a_request_that_is_held_for_room_stays_when_the_last_engine_goes(start):
    rig = start([ENGINE])
    saturate(rig)
    held, (holder,) = await hold(rig), rig.endpoints[0].holders
    rig.sync([])
    await until(lambda: not rig.fleet.queue.held_for(holder))
    assert not held.done() and rig.metric("queue_requests") == 1
    rig.sync([EndpointSpec("127.0.0.1:2", None)])
    assert (await held).targets == ("127.0.0.1:2",)


async def test_the_wait_for_an_engine_counts_against_the_limits_of_a_wait_for_room(start):
    rig = start([ENGINE])
    saturate(rig)
    headers, scheduler = {"x-llm-d-inference-ttl": "20s"}, rig.parts.scheduler
    request = await rig.parts.reader.read_at_leisure(
        "/v1/completions", json.dumps(BODY).encode(), 60, headers
    )
    waiting = scheduler.place(request._replace(held_seconds=20), Need("tiny"))
    assert waiting.ticket.longest_wait_s == 40
    with pytest.raises(Refused) as refused:
        await scheduler.wait(waiting, partial(asyncio.sleep, 0))
    assert refused.value.cause == "rejected-ttl-expired"
