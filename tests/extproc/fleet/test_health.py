"""Sick and healthy engines, judged by the real `Health`, poller and prober on a fake clock."""

import asyncio
import functools
import itertools
import random
import time

import pytest

from extproc.engines.calls import EngineError
from extproc.events.stream import Received
from extproc.fleet.health import signals
from extproc.fleet.health.machine import Health
from extproc.fleet.health.signals import State
from scorer import EngineReport
from scorer.prompts import Api
from tests.extproc.fleet.virtual_pool import ModelledEngine, VirtualPool, run

in_both_modes = pytest.mark.parametrize("sees", [True, False], ids=["buffered", "duplex"])


def on_a_fake_clock(test):
    @functools.wraps(test)
    def wrapped(**arguments):
        random.seed(0)
        run(test(**arguments))

    return wrapped


def engines(count, **settings):
    return [ModelledEngine(**settings) for _ in range(count)]


def polled(running=0, waiting=0, kv_use=0.0, tokens=100, begun=100, has_new_errors=False):
    return signals.Polled(
        Received(), EngineReport(running, waiting, kv_use), tokens, begun, None, has_new_errors
    )


# name: (requests sent with no response seen, the polls that follow at one a second, whether in doubt)
DOUBTS = {
    "idle": (0, [polled()] * 3, False),
    "working": (3, [polled(1, tokens=200, begun=200), polled(1, tokens=300, begun=200)], False),
    "a chunked prefill": (1, [polled(1, kv_use=step / 10) for step in range(1, 5)], False),
    "a long queue": (5, [polled(1, 5, tokens=200), polled(1, 5, tokens=300)], False),
    "counters stand still under load": (0, [polled(1)] * 3, True),
    "a request vanishes": (1, [polled()] * 3, True),
    "old streams go on, and new requests vanish": (3, [polled(1, tokens=200)], True),
    "it counts errors": (1, [polled(1, tokens=200, begun=200, has_new_errors=True)], True),
}


@pytest.mark.parametrize(("sent", "polls", "is_in_doubt"), DOUBTS.values(), ids=DOUBTS)
def test_doubts(sent, polls, is_in_doubt):
    health = Health(State.HEALTHY)
    health.observe(polled(), 0)
    for prompt in range(sent):
        health.observe(signals.Sent(Api.CHAT, prompt, 50), 0.1)
    for now, each in enumerate(polls, 1):
        health.observe(each, now)
    assert health.wants_probe(now) is is_in_doubt


def eject(health, now):
    while health.state is not State.FAILING:
        for signal in (signals.ProbeSent(), signals.Probed(Api.CHAT, 500), signals.PeerProbed(True)):
            health.observe(signal, now)


def test_the_pause_grows_to_a_bound_and_is_forgiven():
    health, now, pauses = Health(State.HEALTHY), 0, []
    for gap in [1] * 5 + [100]:
        eject(health, now := now + gap)
        pauses.append(next(pause for pause in itertools.count() if health.wants_probe(now + pause)))
        health.observe(signals.Probed(Api.CHAT, 200), now := now + pauses[-1])
    assert pauses == [1, 2, 4, 8, 8, 1]


def test_a_trial_is_a_trickle_and_ends():
    health = Health(State.HEALTHY)
    eject(health, 0)
    health.observe(signals.Probed(Api.CHAT, 200), 1)
    health.observe(signals.Sent(Api.CHAT, 1, 50), 1)
    assert [health.must_rest(now) for now in (1.5, 2.5)] == [True, False]
    health.observe(polled(), 5)
    health.observe(signals.Sent(Api.CHAT, 2, 50), 5)
    assert not health.must_rest(5)


@in_both_modes
@pytest.mark.parametrize("status", [400, 401, 404, 429, 500, 503])
@on_a_fake_clock
async def test_an_engine_that_fails_costs_few_requests_and_returns(sees, status):
    sick, *others = engines(4)
    async with VirtualPool([sick, *others], sees) as pool:
        sick.refusal = lambda api: status
        statuses = await pool.traffic(8)
        assert statuses.count(status) < 0.05 * len(statuses)
        assert pool.ejections == [{"errors": 1}, {}, {}, {}]
        sick.refusal = lambda api: None
        await asyncio.sleep(12)
        assert len(pool.candidates()) == 4


@in_both_modes
@pytest.mark.parametrize("share", [0.3, 0.5, 0.8])
@on_a_fake_clock
async def test_an_engine_that_fails_now_and_then_costs_few_requests(sees, share):
    flaky = ModelledEngine(refusal=lambda api: 500 if random.random() < share else None)
    async with VirtualPool([flaky, *engines(3)], sees) as pool:
        statuses = await pool.traffic(60)
        assert statuses.count(500) < 0.05 * len(statuses)


@in_both_modes
@pytest.mark.parametrize("status", [400, 401, 403, 404, 429, 500, 503])
@on_a_fake_clock
async def test_no_status_that_a_client_provokes_ejects_or_caps_an_engine(sees, status):
    async with VirtualPool(engines(4), sees) as pool:
        home = pool.candidates()[0]
        job = asyncio.gather(pool.traffic(10, home=home, own_fault=status), pool.traffic(10, tokens=2000))
        while not job.done():
            assert len(pool.candidates()) == 4
            await asyncio.sleep(0.1)
        assert pool.ejections == [{}] * 4


@in_both_modes
@on_a_fake_clock
async def test_a_router_whose_key_one_engine_refuses_ejects_nobody(sees):
    pool = VirtualPool(fakes := engines(3), sees)

    async def refuse(*arguments):
        raise EngineError("refused", 401)

    fakes[0].probe = refuse
    async with pool:
        for _ in range(10):
            await pool.ask(pool.candidates()[0], own_fault=500)
            await pool.traffic(1.5)
        assert pool.ejections == [{}] * 3


@in_both_modes
@pytest.mark.parametrize("asked", [Api.EMBEDDINGS, Api.CHAT], ids=["too long", "the wrong API"])
@on_a_fake_clock
async def test_embedding_servers_are_probed_for_embeddings(sees, asked):
    fakes = engines(3, refusal=lambda api: None if api is Api.EMBEDDINGS else 500)
    async with VirtualPool(fakes, sees) as pool:
        await pool.traffic(3, per_second=3, api=asked, own_fault=500)
        await asyncio.sleep(5)
        assert (pool.ejections, len(pool.candidates())) == ([{}] * 3, 3)
        assert {api for fake in fakes for api in fake.probes} == {asked}
        fakes[0].refusal = lambda api: 500
        await pool.traffic(3, api=Api.EMBEDDINGS)
        assert pool.ejections == [{"errors": 1}, {}, {}]


@in_both_modes
@on_a_fake_clock
async def test_a_fault_that_all_engines_share_ejects_none(sees):
    async with VirtualPool(engines(4, refusal=lambda api: 500), sees) as pool:
        assert set(await pool.traffic(10)) == {500}
        assert pool.ejections == [{}] * 4


@in_both_modes
@pytest.mark.parametrize("has_metrics", [True, False])
@pytest.mark.parametrize(("prompts", "patience"), [(1, 600), (2, 600), (8, 2)])
@on_a_fake_clock
async def test_slow_is_not_hung(sees, has_metrics, prompts, patience):
    async with VirtualPool(engines(3, rate=85, has_metrics=has_metrics), sees) as pool:
        home = pool.candidates()[0]
        for _ in range(3 if patience < 60 else 1):
            asked = [pool.ask(home, number + 1, 5000, patience=patience) for number in range(prompts)]
            await asyncio.gather(*asked)
        await asyncio.sleep(60)
        assert pool.ejections == [{}] * 3


@pytest.mark.parametrize(("own_rate", "ejections"), [(85, {}), (None, {"hung": 1})])
@on_a_fake_clock
async def test_an_engines_own_measure_counts_before_its_peers(own_rate, ejections):
    async with VirtualPool([ModelledEngine(rate=85), ModelledEngine()]) as pool:
        pool.fleet.router.loads.seconds_per_token = lambda slot: own_rate and 1 / own_rate
        assert await pool.ask(pool.candidates()[0], tokens=5000) == 200
        await asyncio.sleep(1)
        assert (pool.ejections[0], len(pool.candidates())) == (ejections, 2)


@on_a_fake_clock
async def test_with_no_measure_nothing_is_called_hung():
    async with VirtualPool(fakes := engines(2)) as pool:
        for fake in fakes:
            fake.ranks[0].is_hung = True
        await pool.traffic(300, per_second=0.2, patience=2)
        assert pool.ejections == [{}] * 2


@in_both_modes
@pytest.mark.parametrize("has_metrics", [True, False])
@pytest.mark.parametrize(("count", "ranks"), [(3, 1), (1, 4)], ids=["an engine", "a rank"])
@on_a_fake_clock
async def test_a_chat_leaves_what_hangs_after_two_tries(sees, has_metrics, count, ranks):
    fakes = engines(count, ranks=ranks, has_metrics=has_metrics)
    async with VirtualPool(fakes, sees) as pool:
        home, *others = pool.candidates()
        fakes[0].ranks[0].is_hung = True
        beside = asyncio.create_task(pool.traffic(12, home=others[0]))
        assert [await pool.ask(home, prompt=7, patience=2) for _ in range(3)] == [None, None, 200]
        assert set(await beside) == {200}
        assert (pool.ejections[0], pool.candidates()) == ({"hung": 1}, others)
        fakes[0].ranks[0].is_hung = False
        await asyncio.sleep(1)
        assert home in pool.candidates(prompt=7)


@in_both_modes
@on_a_fake_clock
async def test_a_prompt_that_is_answered_again_and_again_stays(sees):
    async with VirtualPool(engines(2), sees) as pool:
        home = pool.candidates()[0]
        for pause in (0, 0.1, 0.3, 1, 3) * 4:
            await pool.ask(home, prompt=7)
            await asyncio.sleep(pause)
            assert home in pool.candidates(prompt=7)


@in_both_modes
@on_a_fake_clock
async def test_a_full_queue_caps_an_engine_and_ejects_nobody(sees):
    async with VirtualPool(fakes := engines(2), sees) as pool:
        home, fakes[0].max_requests = pool.candidates()[0], 2
        long_ones = asyncio.gather(*(pool.ask(home, tokens=15_000) for _ in range(2)))
        await asyncio.sleep(0.1)
        assert await pool.ask(home) == 503
        await asyncio.sleep(0.6)
        assert home not in pool.candidates()
        await long_ones
        await asyncio.sleep(0.6)
        assert (home in pool.candidates(), pool.ejections) == (True, [{}] * 2)


@pytest.mark.parametrize("ejection", [True, False])
@on_a_fake_clock
async def test_sleeping_engines_are_ejected_but_for_the_last(ejection):
    async with VirtualPool(fakes := engines(3), ejection=ejection) as pool:
        for is_asleep, left in ((True, 1 if ejection else 3), (False, 3)):
            for fake in fakes:
                fake.is_asleep = is_asleep
            await asyncio.sleep(1)
            assert len(pool.candidates()) == left


@on_a_fake_clock
async def test_turning_ejection_off_brings_an_engine_back():
    async with VirtualPool([ModelledEngine(refusal=lambda api: 500), ModelledEngine()]) as pool:
        await pool.traffic(1)
        assert len(pool.candidates()) == 1
        pool.fleet.set_switches(pool.config.model_copy(update={"ejection": False}))
        await pool.traffic(3)
        assert len(pool.candidates()) == 2


@on_a_fake_clock
async def test_with_no_healthy_engine_a_request_goes_to_any_that_can_be_reached():
    async with VirtualPool(fakes := engines(3)) as pool:
        holders = pool.candidates()
        for health, left, can_serve in (
            ((503, 200, 200), holders[1:], True),
            ((503, 503, 503), holders, False),
            ((None, 503, 503), holders[1:], False),
            ((None, None, None), [], False),
            ((200, 200, 200), holders, True),
        ):
            for fake, status in zip(fakes, health, strict=True):
                fake.health = status
            await asyncio.sleep(1.5)
            assert (pool.candidates(), pool.fleet.can_serve(time.monotonic())) == (left, can_serve)
        pool.sync(drain=True)
        assert pool.candidates() == holders


@pytest.mark.parametrize("seed", range(12))
@on_a_fake_clock
async def test_an_engine_that_answers_its_probes_is_never_ejected(seed):
    """Clients send whatever fails or times out anywhere. In half the pools, one other engine is sick."""
    rng = random.Random(seed)
    apis = [Api.CHAT, Api.COMPLETIONS, Api.EMBEDDINGS]
    unserved, refusal = rng.choice([None, *apis]), rng.choice([400, 404, 500])
    fakes = engines(
        rng.randint(2, 4),
        rate=rng.choice([85, 2000, 20_000]),
        ranks=rng.randint(1, 2),
        has_metrics=rng.random() < 0.7,
        refusal=lambda api: refusal if api is unserved else None,
    )
    async with VirtualPool(
        [*fakes, *([ModelledEngine(refusal=lambda api: 500)] * (seed % 2))], seed % 4 < 2
    ) as pool:
        homes, asked = [None, *pool.candidates()[:2]], []
        for _ in range(150):
            fault = rng.choice([None, None, None, 400, 401, 404, 429, 500, 503])
            request = rng.choice(homes), rng.randint(1, 9), rng.choice([10, 300, 5000]), rng.choice(apis)
            asked.append(asyncio.create_task(pool.ask(*request, rng.choice([0.5, 2, 20]), fault)))
            await asyncio.sleep(rng.expovariate(rng.choice([2, 50])))
        await asyncio.gather(*asked)
        assert pool.ejections[: len(fakes)] == [{}] * len(fakes)
        assert not any(
            rank.health.is_throttled for each in pool.endpoints[: len(fakes)] for rank in each.ranks.values()
        )
