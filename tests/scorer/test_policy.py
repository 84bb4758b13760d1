"""The pick. tests/fleetsim/simulate/test_simulation.py judges it on whole workloads."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from scorer import Booking, Candidates, Router
from scorer.load import EngineReport, Loads
from scorer.policy import costs
from tests.blocks import MODEL, ids, request_of, stored

PREFIX = ids(8000)


class Pool:
    def __init__(self, size):
        self.router = Router()
        self.holders = []
        self._next_id = 100_000
        for _ in range(size):
            self.add()

    def add(self):
        self.holders.append(self.router.add_holder(f"pod:{len(self.holders)}", MODEL))
        return self.holders[-1]

    def text(self, tokens):
        self._next_id += tokens
        return ids(tokens, self._next_id - tokens)

    def decide(self, tokens, now=0, among=None):
        return self.router.decide(request_of(tokens), Candidates(among or self.holders), now)

    def send(self, tokens, now=0, among=None):
        return self.router.book(self.decide(tokens, now, among), now)

    def serve(self, tokens, now=0, among=None, prefill_s=0):
        """Sends a request, whose holder announces it. It keeps running."""
        booking = self.send(tokens, now, among)
        self.router.apply(booking.holder, [stored(tokens)], now + prefill_s)
        return booking


def test_a_warm_pod_keeps_its_prefix_while_a_few_requests_run_there():
    pool = Pool(4)
    pool.router.apply(pool.holders[2], [stored(PREFIX)], 0)
    assert {pool.serve(PREFIX + pool.text(100)).holder for _ in range(3)} == {pool.holders[2]}


def test_on_an_idle_fleet_a_short_prefix_outweighs_one_request():
    pool = Pool(2)
    warm = pool.holders[1]
    pool.router.apply(warm, [stored(ids(64))], 0)
    pool.router.report(warm, EngineReport(1, 0, 0.0), 0)
    assert pool.decide(ids(200)).holder is warm


def test_a_hot_prefix_spreads_to_every_pod_and_to_one_that_joins_cold():
    pool = Pool(4)
    pool.router.apply(pool.holders[0], [stored(PREFIX)], 0)
    counts = Counter(pool.serve(PREFIX + pool.text(100)).holder for _ in range(80))
    assert min(counts[holder] for holder in pool.holders) >= 15
    cold = pool.add()
    assert Counter(pool.serve(PREFIX + pool.text(100)).holder for _ in range(20))[cold] >= 15


def test_a_prefix_cools_when_its_requests_end():
    pool = Pool(2)
    warm, cold = pool.holders
    for _ in range(4):
        pool.serve(pool.text(8000), among=[warm])
    pool.router.apply(warm, [stored(PREFIX)], 0)
    bookings = [pool.send(PREFIX, among=[warm]) for _ in range(20)]
    assert pool.decide(PREFIX).holder is cold
    for booking in bookings:
        pool.router.release(booking)
    assert pool.decide(PREFIX).holder is warm


def test_simultaneous_fully_cached_requests_do_not_herd():
    pool = Pool(8)
    for holder in pool.holders:
        pool.router.apply(holder, [stored(PREFIX)], 0)
    assert Counter(pool.send(PREFIX).holder for _ in range(64)) == dict.fromkeys(pool.holders, 8)


def test_siblings_of_a_cold_burst_gather_and_the_guess_ends_with_them():
    pool = Pool(8)
    bookings = [pool.send(PREFIX + pool.text(100)) for _ in range(12)]
    assert len({booking.holder for booking in bookings[:6]}) == 1
    assert len({booking.holder for booking in bookings}) <= 3
    for booking in bookings:
        pool.router.release(booking)
    assert not pool.decide(PREFIX).expected.any()


def test_queued_prefill_counts_until_its_blocks_are_announced():
    pool = Pool(2)
    first, second = pool.holders
    pool.send(PREFIX, among=[first])
    pool.serve(pool.text(8100), among=[second])
    assert pool.decide(pool.text(100)).holder is second
    pool.router.apply(first, [stored(PREFIX)], 0)
    assert pool.decide(pool.text(100)).holder is first


def test_prefill_that_is_never_announced_ends_when_the_engine_reports_no_queue():
    pool = Pool(1)
    [holder] = pool.holders
    pool.router.apply(holder, [stored(pool.text(16))], 0)
    booking = pool.send(PREFIX)
    for waiting, now, queued in [(0, 1, 8000), (1, 6, 8000), (0, 7, 0)]:
        pool.router.report(holder, EngineReport(1 - waiting, waiting, 0.0), now)
        assert pool.router.loads.queued_tokens[holder.slot] == queued
    pool.router.release(booking)
    assert not pool.router.loads.table[:3].any()


@pytest.mark.parametrize("report", [EngineReport(20, 0, 0.0), EngineReport(1, 0, 0.99, 100_000)])
def test_load_that_others_placed_counts_until_its_report_is_stale(report):
    pool = Pool(2)
    busy, idle = pool.holders
    pool.router.report(busy, report, 100)
    pool.router.report(idle, EngineReport(1, 0, 0.01, 100_000), 100)
    assert pool.decide(PREFIX, 101).holder is idle
    assert pool.decide(PREFIX, 103).holder is busy


def test_our_own_requests_are_not_counted_again_from_a_report():
    pool = Pool(1)
    [holder] = pool.holders
    for _ in range(3):
        pool.send(pool.text(100))
    pool.router.report(holder, EngineReport(2, 3, 0.0), 0)
    loads = pool.router.loads
    assert (loads.requests[holder.slot], loads.own_queued_tokens(holder.slot)) == (5, 300)


def test_an_engine_that_prefills_slowly_gets_less_but_keeps_its_turn_when_idle():
    pool = Pool(2)
    slow, fast = pool.holders
    for now in range(0, 40, 4):
        for holder, seconds in ((slow, 2), (fast, 0.5)):
            pool.router.release(pool.serve(pool.text(8000), now, [holder], seconds))
    burst = [pool.send(pool.text(2000), 40) for _ in range(30)]
    counts = Counter(booking.holder for booking in burst)
    assert counts[fast] >= 1.5 * counts[slow] > 0
    for booking in burst:
        pool.router.release(booking)
    picks = []
    for now in range(40, 60):
        picks.append(pool.send(pool.text(8000), now))
        pool.router.release(picks[-1])
    assert slow in {booking.holder for booking in picks}


def test_fully_cached_requests_do_not_make_an_engine_look_slow():
    pool = Pool(2)
    mixed = pool.holders[0]
    pool.router.apply(mixed, [stored(PREFIX)], 0)
    for now in range(0, 80, 4):
        pool.send(PREFIX, now, [mixed])
        for holder in pool.holders:
            pool.serve(pool.text(4000), now + 3, [holder], prefill_s=0.5)
    mixed_speed, plain_speed = (pool.router.loads.holders[each.slot].speed for each in pool.holders)
    assert mixed_speed.prefill_seconds(4000) == pytest.approx(plain_speed.prefill_seconds(4000), rel=0.02)


def test_answers_that_are_still_running_do_not_inflate_the_usual_output():
    """Ten answers of 1,000 tokens start each second, and each takes 50 s."""
    pool, tokens, guesses = Pool(1), 0, []
    for second in range(400):
        running, finished = 10 * min(second, 50), 10 * max(second - 50, 0)
        tokens += 20 * running
        report = EngineReport(running, 0, 0.5, output_tokens=tokens, finished_requests=finished)
        pool.router.report(pool.holders[0], report, second)
        guesses.append(pool.router.loads.traffic(0).usual_output_tokens)
    assert max(guesses) < 1200 and guesses[-1] == pytest.approx(1000, rel=0.05)


@pytest.mark.parametrize("is_reused", [True, False])
def test_a_new_prefix_goes_to_the_emptier_cache_where_prefixes_are_used_again(is_reused):
    pool = Pool(2)
    for _ in range(2):
        pool.serve((PREFIX if is_reused else pool.text(8000)) + pool.text(100), among=pool.holders[:1])
    for holder, running, kv_use in zip(pool.holders, (2, 1), (0.2, 0.6), strict=True):
        pool.router.report(holder, EngineReport(running, 0, kv_use, 30_000), 0)
    assert pool.decide(pool.text(8000)).holder is pool.holders[0 if is_reused else 1]


@pytest.mark.parametrize(
    ("is_protected", "fill", "moves"), [(1, 0.5, True), (0, 0.5, False), (1, 0.9, False)]
)
def test_a_young_session_leaves_a_long_prefill_while_the_caches_have_room(is_protected, fill, moves):
    pool = Pool(2)
    warm, other = pool.holders
    pool.router.apply(warm, [stored(history := pool.text(20_000))], 0)
    pool.send(pool.text(100_000), among=[warm])
    pool.router.loads.traffic(0).pauses.protected_seconds = 60 * is_protected
    pool.router.loads.fill[:] = fill
    assert pool.decide(history + pool.text(500)).holder is (other if moves else warm)


def test_the_usual_prompt_ignores_requests_with_no_body_and_other_models():
    pool = Pool(1)
    other = pool.router.add_holder("other:0", "other")
    pool.send(PREFIX)
    for _ in range(300):
        pool.router.book(pool.router.decide(None, Candidates(pool.holders), 0), 0)
    pool.router.book(pool.router.decide(request_of(ids(50), model="other"), Candidates([other]), 0), 0)
    usual = [pool.router.loads.traffic(holder.slot).usual_prompt_tokens for holder in (*pool.holders, other)]
    assert usual == [8000, 50]


@pytest.mark.parametrize("report", [None, EngineReport(1, 1, 0.5)], ids=["no metrics", "always a queue"])
def test_an_unscored_prefill_ends_in_time(report):
    pool = Pool(1)
    [holder] = pool.holders
    router = pool.router
    for tokens in (20_000, 100):
        router.book(router.decide(None, Candidates([holder]), 0, tokens), 0)
    queued = []
    for now in (1, 3):
        if report:
            router.report(holder, report, now)
        router.expire(now)
        queued.append(router.loads.queued_tokens[holder.slot])
    assert queued == [20_100, 100 if report else 0]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("prompt_tokens", [50, 1000])
def test_adapters_settle_on_the_engines_that_have_them(seed, prompt_tokens):
    """Eight clients call four adapters at random, on four engines of one slot each."""
    pool, rng = Pool(4), random.Random(seed)
    running, waited = [], 0
    for now in range(96):
        if len(running) == 8:
            pool.router.release(running.pop(rng.randrange(8))[1])
        in_use = {each: frozenset(a for a, b in running if b.holder is each) for each in pool.holders}
        for holder, adapters in in_use.items():
            pool.router.report(holder, EngineReport(0, 0, 0.0, None, adapters, 1), now)
        adapter, tokens = rng.choice("abcd"), pool.text(prompt_tokens)
        decision = pool.router.decide(request_of(tokens, adapter=adapter), Candidates(pool.holders), now)
        running.append((adapter, pool.router.book(decision, now)))
        pool.router.apply(decision.holder, [stored(tokens, adapter=adapter, seed=adapter)], now + 0.1)
        waited += bool(in_use[decision.holder] - {adapter})
    assert waited <= 9


def test_a_busy_adapter_spreads_to_free_slots():
    pool = Pool(4)
    requests = (request_of(pool.text(500), adapter="a") for _ in range(60))
    picks = {
        pool.router.book(pool.router.decide(each, Candidates(pool.holders), 0), 0).holder for each in requests
    }
    assert len(picks) == 4


def book(loads, slot, tokens, new_tokens):
    booking = Booking(SimpleNamespace(slot=slot), tokens, 0)
    loads.add(booking, new_tokens, tokens, True)
    return booking


def test_the_pick_that_the_docs_work_through():
    loads = Loads()
    for slot, (requests, queued) in enumerate([(6, 2000), (2, 0), (4, 0)]):
        loads.open(slot)
        for number in range(requests):
            book(loads, slot, 8000, 0 if number else queued)
    cost = costs(loads, np.arange(3), 10_000, 300, np.array([8000.0, 0, 4000]), np.zeros(3), 1)
    assert cost.tolist() == pytest.approx([9.87, 16.34, 12.83], abs=0.005)


def test_floats_and_arrays_give_the_same_costs_to_the_bit(monkeypatch):
    rng, loads = random.Random(1), Loads()
    for slot in range(12):
        loads.open(slot)
        for _ in range(rng.randrange(9)):
            booking = book(loads, slot, rng.randrange(4000, 9000), rng.randrange(1000, 4000))
            loads.prefilled(booking, rng.randrange(1000), rng.random())
        loads.report(slot, EngineReport(rng.randrange(20), rng.randrange(3), rng.random(), 100_000), 1)
    cached, held_seconds = (np.array([rng.random() * most for _ in range(11)]) for most in (9000, 1))
    arguments = loads, np.arange(1, 12), 10_000, 300, cached, held_seconds, 3
    from_floats = costs(*arguments).tolist()
    monkeypatch.setattr("scorer.policy._FEW_CANDIDATES", 0)
    assert costs(*arguments).tolist() == from_floats and len(set(from_floats)) == 11
