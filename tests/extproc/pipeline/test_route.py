"""`route()` with no proxy and no engine."""

import asyncio
import json
import random
import time
from collections import Counter

import pytest

from extproc.admin.explain import explain
from extproc.admin.status import status
from extproc.cli.status_report import engine_lines
from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.calls import HttpClient
from extproc.pipeline.request import Head, Refused, Upload
from scorer import Candidates, EngineReport, Scale
from scorer.prompts import Model, ModelSettings
from scorer.queue import QueueLimits
from scorer.sessions import Session
from tests.extproc.rig import SHIPPED_ENVOY, Rig
from tests.waiting import until

CHAT = "/v1/chat/completions"


@pytest.fixture
async def make_rig(tiny_model):
    rigs = []
    yield lambda specs, model=tiny_model, **settings: rigs.append(Rig(model, specs, **settings)) or rigs[-1]
    for rig in rigs:
        await rig.close()


@pytest.fixture(scope="module")
def unscored():
    return Model.load(ModelSettings(name="tiny", tokenize="none"))


def chat(*texts):
    roles = ("user", "assistant") * len(texts)
    return {
        "model": "tiny",
        "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)],
    }


def engines(count, **first):
    return [EndpointSpec(f"engine:{n + 1}", None, **({} if n else first)) for n in range(count)]


async def test_status_names_a_gauge_that_is_stuck(make_rig):
    rig = make_rig(engines(1))
    router, [holder], start = rig.fleet.router, rig.endpoints[0].holders, time.monotonic()
    router.report(holder, EngineReport(0, 0, 1.0), start - 2)
    assert not any("stuck" in each for each in status(rig.fleet)["endpoints"][0]["problems"])
    router.release(rig.load(rig.endpoints[0]))
    router.report(holder, EngineReport(0, 0, 1.0), start)
    assert "its gauge of KV use is stuck" in status(rig.fleet)["endpoints"][0]["problems"]


async def test_explain_and_status_say_that_a_new_session_waits_for_paused_ones(make_rig):
    rig = make_rig(engines(1))
    fleet, now, (holder,) = rig.fleet, time.monotonic() + 600, rig.endpoints[0].holders
    fleet.router.set_estimated(holder, True)
    rig.load(rig.endpoints[0])
    state = fleet.router.loads.holders[holder.slot]
    state.traffic.pauses.protected_seconds = 60
    state.paused.add(Session(1, 0, 9000), now)
    fleet.router.report(holder, EngineReport(1, 0, 0.0, 10_000), now)
    body = {"model": "tiny", "prompt": [7] * 3000}
    request = await rig.parts.reader.read_at_leisure("/v1/completions", json.dumps(body).encode(), 60)
    decision = fleet.router.decide(request.tokens, Candidates([holder]), now)
    assert (
        "kept for paused sessions" in explain(fleet, request.tokens, decision, {}, Scale.SHARE, False)["why"]
    )
    routing = asyncio.create_task(rig.route(body))
    await until(lambda: len(fleet.queue))
    said = " ".join(each.strip() for each in engine_lines(status(fleet)))
    assert "protected for 60 s" in said and "new ones wait" in said
    routing.cancel()


async def test_a_booking_on_a_removed_engine_adds_no_negative_ttft(make_rig):
    specs = [EndpointSpec("engine:1", None), EndpointSpec("engine:2", None)]
    rig = make_rig(specs)
    flight = (await rig.route({"model": "tiny", "prompt": [7] * 100})).follower
    rig.sync([each for each in specs if each.address != flight.leg.endpoint.address])
    flight.compute_alone(time.monotonic())
    flight.end(time.monotonic())
    labels = {"model": "tiny", "tenant": "other"}
    assert rig.metric("ttft_seconds_count", **labels) == 1 and rig.metric("ttft_seconds_sum", **labels) >= 0


async def test_a_weight_holds_for_requests_with_no_token_ids(make_rig, unscored):
    rig, picks = make_rig(engines(3, weight=0.1), unscored), Counter()
    for number in range(900):
        answer = await rig.route(chat(f"question {number}"), CHAT)
        picks[answer.targets[0]] += 1
        answer.follower.end(time.monotonic())
    assert 35 <= picks["engine:1"] <= 55


async def test_an_unscored_conversation_stays_on_the_engine_that_served_its_retry(make_rig, unscored):
    rig, opening = make_rig(engines(3), unscored), "the river " * 200
    first = await rig.route(chat(opening), CHAT)
    assert first.follower.served_by(served := first.targets[2], time.monotonic())
    first.follower.end(time.monotonic())
    assert (await rig.route(chat(opening, "Yes.", "Why?"), CHAT)).targets[0] == served


async def test_a_body_of_millions_of_values_is_edited_without_being_parsed(make_rig, monkeypatch):
    rig = make_rig(engines(1))
    monkeypatch.setattr(json, "loads", None)
    kept = b'{"model":"tiny","tools":[' + b"[]," * 1_000_000 + b"[]]"
    answer = await rig.route(kept + b',"bootstrap_host":"a"}', CHAT)
    assert (answer.follower.summary.reason, answer.body) == ("too_large", kept + b"}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_the_rank_goes_into_a_generate_body_and_wins_over_the_clients(make_rig, encoding):
    rig = make_rig(engines(1, engine="sglang", ranks=2), trust_clients=True)
    answer = await rig.route('{"routed_dp_rank": 9, "text": "a}é"} \n'.encode(encoding), "/generate")
    assert json.loads(answer.body) == {"routed_dp_rank": answer.follower.summary.rank, "text": "a}é"}


@pytest.mark.parametrize(("prefiller_ranks", "named"), [(1, {None, "0"}), (4, {"0", "1", "2", "3"})])
async def test_a_sidecar_gets_only_a_rank_that_the_prefiller_has_too(make_rig, prefiller_ranks, named):
    prefiller = EndpointSpec("prefiller:1", None, role="prefill", ranks=prefiller_ranks, engine="sglang")
    decoder = EndpointSpec("decoder:1", None, role="decode", ranks=4, engine="sglang")
    rig = make_rig([prefiller, decoder], disaggregation="sidecar")
    answers = [await rig.route({"model": "tiny", "prompt": [token] * 99}) for token in range(8)]
    assert {each.headers["x-prefiller-host-port"] for each in answers} == {"prefiller:1"}
    assert {each.headers.get("x-data-parallel-rank") for each in answers} == named


@pytest.mark.parametrize("seed", range(6))
async def test_whatever_happens_every_request_leaves_and_every_count_ends_at_zero(make_rig, seed):
    rng = random.Random(seed)
    specs = [EndpointSpec(f"engine:{n + 1}", None, role="prefill" if n == 3 else "decode") for n in range(4)]
    rig = make_rig(specs, disaggregation="sidecar")
    fleet, router, loads = rig.fleet, rig.fleet.router, rig.fleet.router.loads
    routing, answers, most_held = [], [], 0

    async def route():
        prompt = [rng.randrange(4)] * rng.randrange(1, 3000) + [rng.randrange(99)] * rng.randrange(3000)
        try:
            answers.append(
                await rig.route({"model": "tiny", "prompt": prompt} if rng.random() < 0.9 else b"{")
            )
        except Refused as refused:
            assert refused.status in (429, 503)

    def any_holder():
        return rng.choice(list(fleet.catalog.endpoint_of))

    def report():
        holder, is_full = any_holder(), rng.random() < 0.7
        router.set_estimated(holder, True)
        router.report(holder, EngineReport(router.running(holder), 0, float(is_full), 9000), time.monotonic())

    def end():
        follower = answers.pop(rng.randrange(len(answers))).follower
        if rng.random() < 0.2:
            follower.served_by(rng.choice(specs).address, time.monotonic())
        if rng.random() < 0.8:
            follower.responded(rng.choice([200, 200, 400, 500, 503]), time.monotonic())
        follower.end(time.monotonic(), is_detached=rng.random() < 0.2)

    def replace_an_endpoint():
        fleet.sync([each for each in specs if each is not specs[seed % 4]])
        rig.sync(specs)

    usual = [lambda: routing.append(asyncio.create_task(route())), report, lambda: answers and end()]
    rare = [
        lambda: router.clear(any_holder()),
        lambda: routing and rng.choice(routing).cancel(),
        lambda: rig.parts.scheduler.set_limits(QueueLimits(rng.choice([0, 60, 60]), 8, refuses=seed > 3)),
        replace_an_endpoint,
    ]
    for _ in range(400):
        rng.choice(usual[:1] * 4 + usual * 8 + rare)()
        await asyncio.sleep(0)
        most_held = max(most_held, len(fleet.queue))
        assert min(loads.running.min(), loads.table.min(), fleet.queue.bytes) >= 0

    rig.parts.scheduler.stop_holding()
    outcomes = await asyncio.gather(*routing, return_exceptions=True)
    assert all(each is None or isinstance(each, asyncio.CancelledError) for each in outcomes)
    while answers:
        end()
    router.expire(time.monotonic() + 3600)
    assert most_held and (len(fleet.queue), len(loads.held), fleet.queue.bytes) == (0, 0, 0)
    assert not any(each.any() for each in (loads.running, loads.requests, loads.queued_tokens))


async def test_engines_get_until_the_deadline_to_tell_their_models_and_stored_responses(
    make_rig, monkeypatch
):
    rig, given = make_rig(engines(2), deadline_seconds=60), []

    async def call(target, path, headers, body, seconds):
        given.append(seconds)
        return 404, b""

    monkeypatch.setattr(HttpClient, "call", lambda _, *request: call(*request))
    for path in ("/v1/models", "/v1/responses/r1"):
        head = Head(path, {}, "GET", 0, False, SHIPPED_ENVOY)
        await rig.parts.steering.route(Upload(head, b"", time.monotonic()), None)
    assert len(given) == 4 and min(given) > 30
