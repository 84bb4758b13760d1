"""Paused sessions, and slower tiers."""

from dataclasses import replace

import pytest

from fleetsim.simulate.production import Production
from fleetsim.simulate.simulation import Simulation
from fleetsim.simulate.workload import Call, Deployment, Workload
from fleetsim.simulate.workloads import FLEET
from scorer import Candidates, sessions
from scorer.sessions import Pauses
from tests.blocks import request_of, stored
from tests.scorer.queue.fleet import HandFleet


def learned(pauses_s, refill_seconds):
    """None stands for a session that does not return."""
    pauses = Pauses()
    for seconds in pauses_s * (1000 // len(pauses_s)):
        pauses.add_pause(1000, refill_seconds)
        if seconds is not None:
            pauses.add_return(1000, seconds)
    return pauses


@pytest.mark.parametrize(
    ("pauses_s", "refill_seconds", "least", "most"),
    [
        ([5, 10, 20, 60] * 5 + [None], 80, 60, 70),
        ([5, 10, 20, 600] * 5 + [None], 80, 20, 25),
        ([2, 3, None], 80, 3, 4),
        ([100, None, None], 20, 0, 0),
    ],
)
def test_a_pause_is_protected_for_as_long_as_that_pays(pauses_s, refill_seconds, least, most):
    assert least <= learned(pauses_s, refill_seconds).protected_seconds <= most


def test_the_chance_of_a_return_falls_as_a_pause_lasts():
    chances = learned([2, 30, None, None], 80).chances
    assert [chances[at] for at in (0, 12, 30)] == pytest.approx([1 / 2, 1 / 3, 0], abs=0.02)


def test_a_session_returns_when_its_turn_is_held_and_not_when_a_pick_is_only_explained():
    fleet = HandFleet(1)
    (holder,), history = fleet.holders, fleet.text(8000)
    fleet.send("first", history)
    fleet.prefill(holder)
    fleet.router.release(fleet.bookings["first"])
    session = fleet.bookings["first"].session
    before, tokens = replace(session), history + fleet.text(500)
    assert fleet.router.decide(request_of(tokens), Candidates([holder]), fleet.now).session is session
    assert (session.returned_at, session.is_awaited) == (before.returned_at, False)
    fleet.occupy(holder)
    assert not fleet.send("second", tokens)
    assert (session.returned_at, session.is_awaited) == (fleet.now, True)


def run(count, host_tokens=0, host_rate=100_000, gap_s=6, pause_s=5, output=200):
    """Sessions of 20,000 tokens and 12 turns, on one engine that holds ten of them."""
    calls = []
    for number in range(count):
        history = [(number << 8, 20_000), *((number << 8 | turn, 200) for turn in range(1, 12))]
        turns = [Call.of(pause_s, history[: turn + 1], (1 << 30, output)) for turn in range(12)]
        calls.append(replace(turns[0], at_s=number * gap_s, later_turns=turns[1:]))
    engine = replace(FLEET.engine.with_cache(220_000, 512), host_tokens=host_tokens, host_rate=host_rate)

    class Patient(Production):
        limits = replace(Production.limits, longest_wait_s=300)

    simulation = Simulation(Workload(calls, Deployment(1, engine)), Patient)
    return simulation.run(), simulation._routers[0]._router.loads


@pytest.fixture(autouse=True)
def quick_learning(monkeypatch):
    monkeypatch.setattr(sessions, "_LEAST_PAUSES", 16)


def test_sessions_that_outgrow_the_cache_take_turns(monkeypatch):
    taking_turns, _ = run(24)
    monkeypatch.setattr(sessions, "_RENT", 1e9)
    thrashing, _ = run(24)
    assert taking_turns.hit_rate > 0.75 > 0.5 > thrashing.hit_rate
    assert taking_turns.session_mean_s < thrashing.session_mean_s / 2
    assert taking_turns.ttft_max_s < 300


def test_a_host_tier_counts_as_room_and_its_size_is_learned():
    outcome, loads = run(40, host_tokens=600_000, output=20, gap_s=5)
    assert outcome.hit_rate > 0.88 and outcome.ttft_max_s < 5
    assert loads.holders[0].cache_tokens == pytest.approx(600_000, rel=0.05)


@pytest.mark.parametrize("host_rate", [30_000, 400_000])
def test_the_time_of_a_load_is_learned(host_rate):
    _, loads = run(24, host_tokens=900_000, host_rate=host_rate, gap_s=4, pause_s=97, output=20)
    # A block in CPU memory has half the weight of one on the GPU.
    assert 2 / loads.traffic(0).per_loaded == pytest.approx(host_rate, rel=0.35)


def test_a_new_session_avoids_a_crowded_cache_but_a_short_chat_stays_with_its_history():
    fleet = HandFleet(2)
    crowded, roomy = fleet.holders
    fleet.router.loads.traffic(crowded.slot).pauses.add_return(3000, 5)
    history = fleet.text(480)
    fleet.router.apply(crowded, [stored(history)], fleet.now)
    fleet.kv_use[crowded] = 0.5
    fleet.occupy(roomy, fleet.text(100))
    fleet.prefill(roomy)
    assert fleet.send("chat", history + fleet.text(500)) is crowded
    fleet.prefill(crowded)
    fleet.occupy(roomy, fleet.text(100))
    fleet.prefill(roomy)
    assert fleet.send("new", 1000) is roomy
