"""The policies in virtual time, on short workloads. bench/routing_table.py runs the full ones."""

from dataclasses import replace
from statistics import geometric_mean

import pytest

from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.simulation import Simulation, pooled_hit_rate, simulate
from fleetsim.simulate.workload import Call, Workload
from fleetsim.simulate.workloads import FLEET, WORKLOADS, built_in


def run(name, policy, speed=1.0, requests=600, seed=7, **fleet):
    workload = built_in(name, seed, requests)
    return simulate(Workload(workload.calls, replace(workload.deployment, **fleet)), POLICIES[policy], speed)


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_request_is_answered_once(name):
    workload = built_in(name, requests=120)
    simulation = Simulation(workload, POLICIES["default"])
    simulation.run()
    assert sum(each.ended_at >= each.first_token_at for each in simulation.timings) == workload.requests
    assert sum(engine.output_tokens for engine in simulation.engines) == sum(
        call.output_length for _, call in workload.turns()
    )


@pytest.mark.parametrize("policy", POLICIES)
def test_the_same_seed_gives_the_same_result(policy):
    first, again, other = (simulate(built_in("chats", seed, 100), POLICIES[policy]) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("policy", ["default", "prefix-only", "weighted", "sticky", "lmetric", "sglang"])
def test_cache_aware_policies_reach_the_pooled_rate_on_a_quiet_fleet(policy):
    calls = [Call.of(10 * at, [(at % 3, 1280), (100 + at, 128)], (99, 5)) for at in range(12)]
    workload = Workload(calls, FLEET)
    assert pooled_hit_rate(workload) == pytest.approx(9 * 1280 / (12 * 1408))
    assert simulate(workload, POLICIES[policy]).hit_rate == pooled_hit_rate(workload)
    assert simulate(workload, POLICIES["round-robin"]).hit_rate == 0


@pytest.mark.parametrize(
    ("name", "speed", "requests", "rivals"),
    [
        ("hot-prefix", 1.2, 2400, ["least-request", "weighted", "sticky"]),
        ("agents", 1.7, 1200, ["weighted", "sticky", "lmetric"]),
        ("burst", 1.5, 1200, ["dynamo", "sticky", "lmetric"]),
        ("no-sharing", 1.3, 1200, ["least-request", "dynamo", "lmetric"]),
        ("slow-engine", 1.0, 1200, ["weighted", "dynamo", "lmetric"]),
    ],
)
def test_the_default_is_close_to_the_best_rival(name, speed, requests, rivals):
    ours, *theirs = (run(name, policy, speed, requests) for policy in ("default", *rivals))
    for time in ("ttft_mean_s", "e2e_mean_s"):
        best = min(getattr(each, time) for each in theirs)
        assert getattr(ours, time) <= max(1.05 * best, best + 0.01)


def test_deep_overload_does_not_make_it_copy_every_prefix():
    assert run("shared-prefix", "default", speed=20, requests=3000).hit_rate > 0.85


def test_engine_metrics_steer_away_from_traffic_that_bypasses_the_router():
    ours, unaware = (run("no-sharing", policy, unrouted=0.15) for policy in ("default", "lmetric"))
    assert ours.e2e_mean_s < 0.95 * unaware.e2e_mean_s


@pytest.mark.parametrize("fleet", [{"unscored": 1.0}, {"silent": 8}])
def test_with_no_scores_it_is_no_worse_than_round_robin(fleet):
    ours, plain = (run("no-sharing", policy, 1.3, **fleet) for policy in ("default", "round-robin"))
    assert ours.ttft_mean_s <= plain.ttft_mean_s
    assert ours.e2e_mean_s <= plain.e2e_mean_s


def test_the_pooled_cache_follows_the_rate_at_which_conversations_start():
    """It holds one of the two conversations, so it hits only if the first ends before the second begins."""
    calls = [Call.of(at, [(at, 200_000)], (99, 2)) for at in (0, 1)]
    for at, call in enumerate(calls):
        call.later_turns = [Call.of(5, [(at, 200_000), (7, 100)], (99, 2))]
    workload = Workload(calls, replace(FLEET, endpoints=1))
    assert pooled_hit_rate(workload) < 0.3
    assert pooled_hit_rate(workload, speed=0.1) == pytest.approx(0.5, abs=0.01)


def small_fleet(name, policy, speed, requests=300, **deployment):
    return run(name, policy, speed / 4, requests, endpoints=2, **deployment)


def test_times_count_from_arrival_at_the_router_and_a_turn_waits_for_the_answer_before_it():
    calls = [Call.of(0, [(at, 30_000)], (99, 2)) for at in range(3)]
    calls[2].later_turns = [Call.of(5, [(7, 100)], (99, 2))]
    simulation = Simulation(Workload(calls, replace(FLEET, endpoints=1)), POLICIES["dynamo-queue"])
    outcome = simulation.run()
    assert outcome.ttft_p99_s == pytest.approx(3 * FLEET.engine.seconds_alone(30_000), rel=0.05)
    assert simulation.timings[3].arrived_at == simulation.timings[2].ended_at + 5


def test_llm_ds_queue_refuses_what_has_waited_a_minute():
    calls = [Call.of(at / 10, [(at, 60_000)], (999, 2)) for at in range(120)]
    outcome = simulate(Workload(calls, replace(FLEET, endpoints=1)), POLICIES["llm-d-queue"])
    assert 0 < outcome.refused < 120


def test_the_queue_cuts_the_ttft_of_an_overloaded_fleet_and_costs_no_throughput():
    pairs = [
        [small_fleet("no-sharing", policy, 4, seed=seed) for policy in ("default", "no-queue")]
        for seed in range(6, 10)
    ]

    def ratio(figure):
        return geometric_mean(getattr(ours, figure) / getattr(plain, figure) for ours, plain in pairs)

    assert ratio("ttft_p50_s") < 0.8
    assert ratio("e2e_mean_s") < 1
    assert ratio("output_tokens_per_s") > 0.97


def test_a_quiet_tenant_stays_fast_beside_a_flood():
    ours, plain = (small_fleet("quiet-tenant", name, 1) for name in ("default", "no-queue"))
    idle = small_fleet("quiet-tenant", "default", 0.01)
    assert ours.tenants["quiet"].ttft_p50_s < 3 * idle.tenants["quiet"].ttft_p50_s
    assert ours.tenants["quiet"].ttft_p99_s < 0.1 * plain.tenants["quiet"].ttft_p99_s


def test_serving_a_quiet_tenant_first_costs_no_throughput():
    """One run's figure moves by 3% with the length of its last answer, so this takes three."""
    floods = [
        Workload(built_in("quiet-tenant", seed, 300).calls, replace(FLEET, endpoints=2)) for seed in (7, 8, 9)
    ]
    ours, plain = (
        sum(simulate(flood, POLICIES[policy], 0.25).output_tokens_per_s for flood in floods)
        for policy in ("default", "no-queue")
    )
    assert ours > 0.97 * plain


def test_not_seeing_requests_end_costs_little_and_standbys_cost_nothing():
    one = small_fleet("agents", "default", 1.7)
    assert small_fleet("agents", "default", 1.7, sees_ends=False).ttft_mean_s < 1.1 * one.ttft_mean_s
    assert small_fleet("agents", "default", 1.7, routers=3, standby=True).ttft_mean_s == one.ttft_mean_s
