"""Which requests wait, and where and in what order they leave."""

import math
import random
from collections import Counter

import pytest

from scorer import Candidates, EngineReport, policy, sessions
from scorer.queue import Ticket
from scorer.queue.demand import MAX_TENANTS
from tests.blocks import request_of, stored
from tests.scorer.queue.fleet import HandFleet


def saturated(size=1, **limits):
    """The engines report our requests as waiting, so they stay saturated until they announce them."""
    fleet = HandFleet(size, **limits)
    fleet.stalled.update(fleet.holders)
    for holder in fleet.holders:
        fleet.occupy(holder)
    return fleet


def test_a_fleet_with_room_holds_nothing():
    fleet = HandFleet(2)
    assert all(fleet.send(number, 300) for number in range(8))
    assert (len(fleet.queue), fleet.queue.saturation(fleet.holders, fleet.now)) == (0, 0)


def test_a_request_takes_whichever_engine_has_room_first():
    fleet = saturated(3)
    assert not fleet.send("held", 2000, body_bytes=9)
    assert (len(fleet.queue), fleet.queue.bytes, fleet.queue.saturation(fleet.holders, fleet.now)) == (
        1,
        9,
        1,
    )
    fleet.prefill(fleet.holders[2])
    assert (fleet.exits, fleet.queue.bytes) == ([("held", "room")], 0)
    assert fleet.bookings["held"].holder is fleet.holders[2]


def test_little_uncached_work_goes_first():
    fleet = saturated()
    prefix = fleet.text(16_000)
    fleet.router.apply(fleet.holders[0], [stored(prefix)], fleet.now)
    for name, tokens in [("long", 9000), ("short", 5000), ("cached", prefix + fleet.text(2500))]:
        fleet.send(name, tokens)
    assert fleet.drain() == ["cached", "short", "long"]


def test_a_long_prompt_is_not_passed_for_ever():
    fleet = saturated()
    fleet.send("long", 10_000)
    for number in range(100):
        fleet.send(number, 5000)
        fleet.prefill(fleet.holders[0])
    assert ("long", "room") in fleet.exits[5:20]


def test_a_request_waits_for_its_warm_engine_without_blocking_others():
    fleet = HandFleet(2)
    warm, other = fleet.holders
    history = fleet.text(32_000)
    fleet.router.apply(warm, [stored(history)], fleet.now)
    fleet.occupy(warm)
    assert not fleet.send("warm", history + fleet.text(100))
    assert [fleet.queue.held_for(holder) for holder in fleet.holders] == [1, 0]
    assert fleet.send("cold", 3000) is other
    fleet.prefill(warm)
    assert fleet.bookings["warm"].holder is warm


def test_an_idle_engine_takes_a_request_once_waiting_has_cost_more_than_its_prefix():
    fleet = HandFleet(2)
    warm, idle = fleet.holders
    history = fleet.text(12_000)
    fleet.router.apply(warm, [stored(history)], fleet.now)
    fleet.stalled.add(warm)
    fleet.occupy(warm)
    fleet.send("warm", history + fleet.text(100))
    fleet.wait(1)
    assert not fleet.exits
    fleet.wait(0.5)
    assert fleet.bookings["warm"].holder is idle


def test_a_request_does_not_wait_long_for_a_full_engine_that_saves_it_little(monkeypatch):
    monkeypatch.setattr(policy, "_CROWDING", 0)  # The cost itself would avoid a cache that is so full.
    fleet = HandFleet(2)
    full, other = fleet.holders
    fleet.kv_use[full] = 0.999
    for holder, tokens in ((full, 100), (other, 400)):
        fleet.occupy(holder, fleet.text(tokens))
        fleet.prefill(holder)
    assert not fleet.send("held", 1000)
    assert fleet.queue.held_for(full) == 1
    fleet.wait(0.3)
    assert fleet.bookings["held"].holder is other


def test_held_requests_find_an_engine_that_joins_and_learn_when_none_is_left():
    fleet = saturated()
    for name in "abc":
        fleet.send(name, 8000)
    joined = fleet.add_engine()
    fleet.wait(0.3)
    assert fleet.bookings["a"].holder is joined
    while fleet.holders:
        fleet.router.remove_holder(fleet.holders.pop())
    fleet.wait(0.01)
    assert sorted(fleet.exits[1:]) == [("b", "no_endpoint"), ("c", "no_endpoint")]


def test_a_full_kv_cache_takes_what_it_has_room_for():
    fleet = HandFleet(1)
    [holder] = fleet.holders
    fleet.kv_use[holder] = 0.999
    fleet.occupy(holder, fleet.text(100))
    fleet.prefill(holder)
    assert [bool(fleet.send(number, tokens)) for number, tokens in enumerate([600, 600, 100])] == [0, 0, 1]
    fleet.kv_use[holder] = 0.987
    fleet.wait(0.1)
    assert fleet.left == [0]


def test_an_engine_that_is_out_of_batch_slots_gets_a_request_for_each_that_ends():
    fleet = HandFleet(1)
    [holder] = fleet.holders
    prompt = fleet.text(100)
    fleet.router.apply(holder, [stored(prompt)], fleet.now)
    running = [fleet.occupy(holder, prompt) for _ in range(5)]
    fleet.router.report(holder, EngineReport(4, 1, 0.5, 100_000), fleet.now + 1)
    fleet.now += 1
    assert sum(bool(fleet.send(number, prompt)) for number in range(10)) == 2
    for booking in running[:3]:
        fleet.router.release(booking)
    fleet.wait(0, reports=False)
    assert 2 <= len(fleet.exits) <= 3


def test_requests_that_wait_for_something_else_do_not_hold_others_back():
    """Eight requests wait for their grammars, and the engine reports them as waiting."""
    fleet = HandFleet(1)
    [holder] = fleet.holders
    for _ in range(8):
        fleet.occupy(holder, fleet.text(300))
    fleet.prefilling[holder].clear()
    for number in range(20):
        fleet.send(number, 300)
    for _ in range(60):
        fleet.router.report(holder, EngineReport(fleet.router.running(holder) - 8, 8, 0.0), fleet.now)
        fleet.wait(0.05, reports=False)
        while fleet.prefilling[holder]:
            fleet.wait(0.03, reports=False)
            fleet.router.apply(holder, [stored(fleet.prefilling[holder].pop(0)[0])], fleet.now)
    assert len(fleet.bookings) == 20


@pytest.mark.parametrize("signal", ["reports", "events", "index"])
def test_nothing_is_held_once_a_signal_has_stopped(signal):
    fleet = HandFleet(1)
    fleet.occupy(fleet.holders[0])
    assert not fleet.send("early", 8000)
    if signal == "index":
        fleet.router.clear(fleet.holders[0])
    for _ in range(1 if signal == "index" else 24):
        fleet.wait(0.25, reports=signal != "reports")
    assert fleet.exits == [("early", "room")]
    assert all(fleet.send(number, 8000) for number in range(5))


def test_prompts_that_an_idle_engine_dropped_do_not_slow_the_queue():
    fleet = HandFleet(1)
    [holder] = fleet.holders
    fleet.router.detach(fleet.occupy(holder), fleet.now)
    assert not fleet.send("held", 8000)
    for _ in range(3):
        fleet.router.report(holder, EngineReport(0, 0, 0.0), fleet.now)
        fleet.wait(0.25, reports=False)
    assert fleet.left == ["held"]
    fleet.router.apply(holder, [stored(fleet.prefilling[holder].pop()[0])], fleet.now)
    assert all(fleet.send(number, 8000) for number in range(5))


def test_an_engine_that_is_still_reading_a_long_prompt_has_not_dropped_it():
    fleet = HandFleet(1)
    [holder] = fleet.holders
    fleet.occupy(holder, fleet.text(90_000))
    assert not fleet.send("held", 8000)
    for _ in range(4):
        fleet.router.report(holder, EngineReport(0, 0, 0.0), fleet.now)
        fleet.wait(0.25, reports=False)
    assert not fleet.left


def test_the_queue_does_not_empty_into_an_engine_whose_events_are_lost():
    fleet = saturated(3)
    for number in range(40):
        fleet.send(number, 5000)
    fleet.router.clear(fleet.holders[0])
    fleet.wait(2)
    assert len(fleet.queue) >= 36


def test_prefill_that_brings_no_events_does_not_saturate():
    fleet = HandFleet(1)
    router, candidates = fleet.router, Candidates(fleet.holders)
    with_image = request_of(fleet.text(100))
    with_image.prompts[0].unknown_tokens = 50_000
    for request in (None, with_image):
        router.book(router.decide(request, candidates, fleet.now, 50_000), fleet.now)
    assert fleet.send("next", 100)


def test_an_engine_that_other_clients_have_filled_is_not_waited_for():
    fleet = saturated()
    fleet.router.report(fleet.holders[0], EngineReport(50, 30, 1.0, 100_000), fleet.now)
    assert fleet.send("ours", 8000)


def test_tenants_share_by_uncached_tokens():
    fleet = saturated()
    for number in range(12):
        fleet.send(("large", number), 15_000, tenant="large")
    for number in range(36):
        fleet.send(("small", number), 5000, tenant="small")
    first_half = [tenant for tenant, _ in fleet.drain()[:24]]
    assert (first_half.count("large"), first_half.count("small")) == (6, 18)


def test_a_tenant_that_comes_late_goes_next_but_has_saved_up_nothing():
    fleet = saturated()
    for number in range(20):
        fleet.send(("early", number), 5000, tenant="early")
    for _ in range(10):
        fleet.prefill(fleet.holders[0])
    for number in range(10):
        fleet.send(("late", number), 5000, tenant="late")
    following = [tenant for tenant, _ in fleet.drain()[10:16]]
    assert "late" in following[:2] and following.count("late") == 3


def test_tenants_beyond_the_limit_share_one_turn():
    fleet = saturated()
    for number in range(MAX_TENANTS + 50):
        fleet.send(number, 20, tenant=f"tenant {number}")
    fleet.send("known", 20, tenant="tenant 0")
    fleet.queue.flush(fleet.now)
    first_round = fleet.left[: MAX_TENANTS + 1]
    assert sum(name >= MAX_TENANTS for name in first_round) == 1
    assert len(fleet.left) == MAX_TENANTS + 51


@pytest.mark.parametrize("is_flushed", [False, True])
def test_priorities_are_strict(is_flushed):
    fleet = saturated()
    for priority, tokens in [(-1, 5000), (0, 6000), (7, 20_000), (3, 9000)]:
        fleet.send(priority, tokens, priority=priority)
    if is_flushed:
        fleet.queue.flush(fleet.now)
    assert fleet.drain() == [7, 3, 0, -1]


def test_an_arrival_does_not_pass_a_request_that_was_not_dispatched_yet():
    fleet = saturated()
    [holder] = fleet.holders
    fleet.send("held", 5000)
    fleet.now += 0.8
    fleet.router.apply(holder, [stored(fleet.prefilling[holder].pop()[0])], fleet.now)
    assert not fleet.send("new", 5000)
    assert fleet.left == ["held"]


@pytest.mark.parametrize(("refuses", "reason"), [(False, "overdue"), (True, "refused_overdue")])
def test_no_request_waits_past_the_lesser_of_its_limits(refuses, reason):
    fleet = saturated(longest_wait_s=1, refuses=refuses)
    fleet.send("usual", 5000)
    fleet.send("brief", 5000, longest_wait_s=0.3)
    assert fleet.send("never", 5000, longest_wait_s=0)
    for seconds, left in [(0.29, []), (0.02, ["brief"]), (0.7, ["brief", "usual"])]:
        fleet.wait(seconds)
        assert fleet.exits == [(name, reason) for name in left]
    assert ("usual" in fleet.bookings) != refuses


@pytest.mark.parametrize("limit", [{"max_requests": 2}, {"max_bytes": 250}])
def test_a_full_queue_sends_its_oldest_request_on(limit):
    fleet = saturated(**limit)
    for name in "abc":
        fleet.send(name, 5000, body_bytes=100)
    assert (fleet.exits, len(fleet.queue)) == ([("a", "full")], 2)


def test_a_body_larger_than_the_queue_does_not_push_the_others_out():
    fleet = saturated(max_bytes=250)
    fleet.send("small", 5000, body_bytes=100)
    fleet.send("huge", 5000, body_bytes=300)
    assert fleet.exits == [("huge", "full")]


def test_a_full_queue_that_refuses_takes_the_lowest_priority_and_its_busiest_tenant():
    fleet = saturated(max_requests=4, refuses=True)
    for name, tenant in [("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b")]:
        fleet.send(name, 5000, tenant=tenant)
    fleet.send("urgent", 5000, priority=1)
    fleet.send("batch", 5000, priority=-1)
    assert fleet.exits == [("a3", "refused_full"), ("batch", "refused_full")]


def test_a_flood_that_is_sent_on_leaves_an_engine_clear_for_a_quiet_tenant():
    fleet = saturated(4, longest_wait_s=1)
    for number in range(30):
        fleet.send(number, 5000, tenant="noisy")
    fleet.wait(0.2)
    fleet.send("quiet", 1000, tenant="quiet")
    fleet.wait(0.84)
    assert {booking.holder for booking in fleet.bookings.values()} == set(fleet.holders[1:])


def test_an_engine_that_starts_nothing_gets_ever_rarer_trials():
    fleet = saturated()
    for number in range(20):
        fleet.send(number, 5000)
    fleet.wait(10)
    early = len(fleet.exits)
    fleet.wait(10)
    assert 1 <= early <= 3 and len(fleet.exits) - early <= 2


def test_a_client_that_leaves_is_dropped_at_once():
    fleet = saturated()
    for name in "ab":
        fleet.send(name, 5000, body_bytes=10)
    for _ in range(2):
        fleet.queue.drop(fleet.tickets["a"])
    assert (len(fleet.queue), fleet.queue.bytes, fleet.queue.held_for(fleet.holders[0])) == (1, 10, 1)
    assert fleet.drain() == ["b"]


def test_a_release_scores_one_request_however_many_are_held():
    fleet = saturated()
    asked = []
    candidates = Candidates(fleet.holders)
    decision = fleet.router.decide(request_of(fleet.text(5000)), candidates, fleet.now)
    for number in range(3000):
        ticket = Ticket(
            lambda: asked.append(1) or candidates,
            lambda _, plan: fleet.router.book_plan(plan, fleet.now),
            tenant=str(number % 100),
        )
        fleet.queue.admit(ticket, fleet.router.plan(decision, fleet.now), fleet.now)
    fleet.prefill(fleet.holders[0])
    assert len(fleet.queue) == 2999
    assert len(asked) <= 5


@pytest.mark.parametrize("seed", range(4))
def test_every_request_leaves_exactly_once_and_in_time_and_nothing_stays_behind(seed, monkeypatch):
    monkeypatch.setattr(sessions, "_LEAST_PAUSES", 16)
    monkeypatch.setattr(sessions, "_RENT", 0.01)
    rng = random.Random(seed)
    fleet = HandFleet(3, longest_wait_s=4, max_requests=12, refuses=bool(seed % 2))
    router, queue, loads = fleet.router, fleet.queue, fleet.router.loads
    histories = [fleet.text(2400) for _ in range(20)]
    direct, dropped, seen = [], [], Counter()

    def send(number):
        at, target, ttl = rng.randrange(20), rng.choice([0.5, 3, math.inf]), rng.choice([0.3, 2, math.inf])
        histories[at] = (histories[at] if rng.random() < 0.7 else []) + fleet.text(rng.randrange(20, 4000))
        details = {"tenant": rng.choice("aaab"), "weight": rng.choice([1, 3]), "priority": at < 2}
        details |= {"due": fleet.now + target, "time_to_live_s": ttl, "expects_holder": lambda: at % 2}
        session = {"session": bytes([at]), "ends_session": rng.random() < 0.1} if at % 3 == 0 else {}
        if fleet.send(number, histories[at], session, body_bytes=5, **details):
            direct.append(number)

    def replace_engines(count):
        for holder in rng.sample(fleet.holders, count):
            fleet.holders.remove(holder)
            router.remove_holder(holder)
        fleet.wait(0.3)
        seen["stranded"] += 0 if fleet.holders else len(queue)
        for _ in range(count):
            fleet.add_engine()

    for number in range(200):
        send(number)
        action, holder = rng.random(), rng.choice(fleet.holders)
        if action < 0.75:
            if fleet.prefilling[holder]:
                fleet.prefill(holder)
            for booking in fleet.bookings.values():
                if not booking.queued_tokens and rng.random() < 0.2:
                    router.release(booking)
        elif action < 0.8 and (bookings := [each for each in fleet.bookings.items() if each[1].is_open]):
            name, booking = rng.choice(bookings)
            fleet.bookings[name] = router.move(booking, holder, fleet.now)
        elif action > 0.995:
            router.clear(holder)
        elif action > 0.99:
            replace_engines(1)
        elif action > 0.9 and number not in (*direct, *fleet.left):
            queue.drop(fleet.tickets[number])
            dropped.append(number)
        if len(queue) > 2 and not seen["stranded"]:
            replace_engines(3)
        fleet.wait(0)
        seen["protected"] += any(each.spare_tokens < math.inf for each in loads.holders)
        assert all(fleet.now < each.arrived_at + min(4, each.time_to_live_s) for each in queue._held)
        assert min(loads.running.min(), *(each.open.session_tokens for each in loads.holders)) >= 0
    queue.flush(fleet.now)
    seen.update(reason for _, reason in fleet.exits)
    assert min(seen[each] for each in ("room", "expired", "protected", "stranded")), seen
    assert all(name not in fleet.bookings for name, reason in fleet.exits if reason == "expired")
    assert sorted([*direct, *dropped, *fleet.left]) == list(range(200))
    assert (len(queue), queue.bytes, len(loads.held)) == (0, 0, 0)
    for booking in fleet.bookings.values():
        router.release(booking)
    assert not (loads.saturated or loads.kv_full or loads.cache_full or loads.running.any())
    assert not any(each.open.session_tokens for each in loads.holders)
