"""The rival rules, each at the edge of its thresholds."""

import random
from dataclasses import replace

import pytest

from fleetsim.simulate.policy import Arrival
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.simulation import Simulation
from fleetsim.simulate.workload import Call, Workload
from fleetsim.simulate.workloads import FLEET
from scorer.events import Removed, Stored

SIZE = FLEET.engine.block_size


def pick(name, matched_blocks, running=(0, 0), queued_blocks=(0, 0)):
    """Where a prompt of ten blocks goes, when endpoint 0 has its first blocks."""
    policy = POLICIES[name](replace(FLEET, endpoints=2), random.Random(0), None)
    known = list(range(matched_blocks))
    policy.ready = 1
    earlier = Arrival(None, len(known) * SIZE, known)
    policy.pick(earlier)
    policy.ended(earlier, 0)
    policy.events(0, [Stored(known, None, b"", SIZE, None, None)], 0)
    policy.ready, policy.running, policy.queued = 2, list(running), [each * SIZE for each in queued_blocks]
    return policy.pick(Arrival(None, 10 * SIZE, range(10)))


@pytest.mark.parametrize(("name", "blocks", "gap"), [("two-tier", 5, 32), ("sglang", 3, 64)])
def test_a_short_match_or_an_uneven_load_goes_to_the_least_loaded(name, blocks, gap):
    assert pick(name, blocks + 1, running=(gap, 0)) == 0
    assert pick(name, blocks + 1, running=(gap + 1, 0)) == 1
    assert pick(name, blocks + 1, running=(1000 + gap + 1, 1000)) == 0
    assert pick(name, blocks, running=(1, 0)) == 1
    assert pick(name, blocks, running=(0, 1)) == 0


@pytest.mark.parametrize(("name", "worth"), [("dynamo", 4), ("dynamo-tuned", 8)])
def test_what_four_cached_blocks_are_worth_to_dynamo(name, worth):
    assert [pick(name, 4, queued_blocks=(worth + more, 0)) for more in (-1, 1)] == [0, 1]


@pytest.mark.parametrize(("name", "order"), [("dynamo-queue", [0, 1, 2, 3]), ("dynamo-wspt", [0, 3, 2, 1])])
def test_the_order_of_dynamos_queues(name, order):
    calls = [Call.of(0, [(at, 60_000 - 10_000 * at)], (99, 2)) for at in range(4)]
    simulation = Simulation(Workload(calls, replace(FLEET, endpoints=1)), POLICIES[name])
    simulation.run()
    assert sorted(range(4), key=lambda at: simulation.timings[at].first_token_at) == order


@pytest.mark.parametrize(("name", "blocks"), [("weighted", 8), ("dynamo", 7.5), ("lmetric", 10)])
def test_what_ten_blocks_in_the_cpu_tier_are_worth(name, blocks):
    policy = POLICIES[name](replace(FLEET, endpoints=1), random.Random(0), None)
    policy.events(0, [Stored(range(12), None, b"", 0, tier="cpu"), Stored(range(2), None, b"", SIZE)], 0)
    policy.events(0, [Removed([0], "cpu")], 0)
    assert policy.cached(Arrival(None, 20 * SIZE, range(20))) == [(2 + blocks) * SIZE]


def test_thunderagent_pauses_the_smallest_idle_session_until_another_ends():
    def session(text, tokens, pause_s):
        first = Call.of(0, [(text, tokens)], (99, 2))
        return replace(first, later_turns=[Call.of(pause_s, [(text, tokens + 10)], (99, 2))])

    fleet = replace(FLEET, endpoints=1, engine=FLEET.engine.with_cache(20_000))
    long_answer = Call.of(0, [(3, 1000)], (99, 1000))  # It keeps the clock ticking.
    calls = [session(1, 13_000, 100), session(2, 5_000, 20), long_answer]
    simulation = Simulation(Workload(calls, fleet), POLICIES["thunderagent"])
    outcome = simulation.run()
    small, large = simulation.timings[3:]
    assert small.arrived_at < large.arrived_at < large.ended_at < small.first_token_at < large.ended_at + 6
    ends = (small.ended_at, large.ended_at, simulation.timings[2].ended_at)
    assert outcome.session_mean_s == pytest.approx(sum(ends) / 3)
