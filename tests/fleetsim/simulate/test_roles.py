"""Simulated fleets with prefill engines, with no events, and in several pools."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from bench.simulated import pools, splitting
from fleetsim.simulate.command import simulate as command
from fleetsim.simulate.simulation import Simulation, simulate
from fleetsim.simulate.split.rules import SPLIT_POLICIES
from fleetsim.simulate.workload import Call, Workload
from fleetsim.simulate.workloads import FLEET, built_in

ONE_OF_FOUR = replace(FLEET, endpoints=4, prefillers=1)


def output_of(program, *arguments):
    result = CliRunner().invoke(program, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("policy", SPLIT_POLICIES)
def test_only_decoders_answer_and_every_block_is_freed(policy):
    workload = Workload(built_in("chats", 7, 90).calls, ONE_OF_FOUR)
    simulation = Simulation(workload, SPLIT_POLICIES[policy])
    simulation.run()
    *decoders, prefiller = simulation.engines
    assert sum(each.output_tokens for each in decoders) == sum(c.output_length for _, c in workload.turns())
    assert prefiller.output_tokens == sum(each.is_split for each in simulation.timings)
    assert [each.kv_usage for each in simulation.engines] == [0] * 4


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("always-split", [True, True, True, True, True]),
        ("never-split", [False, False, False, False, False]),
        ("llm-d-split", [True, False, True, True, False]),
        ("dynamo-split", [True, False, False, True, True]),
    ],
)
def test_the_rival_rules_split_where_their_thresholds_say(policy, expected):
    shared = (0, 12_800)
    prompts = [[shared], [shared, (1, 511)], [shared, (2, 2047)], [shared, (3, 2048)], [(4, 300)]]
    calls = [Call.of(10 * at, prompt, (99, 2)) for at, prompt in enumerate(prompts)]
    simulation = Simulation(Workload(calls, replace(ONE_OF_FOUR, endpoints=2)), SPLIT_POLICIES[policy])
    simulation.run()
    assert [each.is_split for each in simulation.timings] == expected


def test_ours_spares_the_decoders_and_does_not_swamp_the_prefiller():
    workload = Workload(built_in("long-documents", 7, 100).calls, ONE_OF_FOUR)
    ours, always, never = (
        simulate(workload, SPLIT_POLICIES[name], 0.6) for name in ("default", "always-split", "never-split")
    )
    assert ours.ttft_mean_s < always.ttft_mean_s / 2
    assert ours.tpot_mean_s < never.tpot_mean_s
    assert ours.e2e_mean_s < min(always.e2e_mean_s, never.e2e_mean_s)


def test_simulate_says_how_many_engines_should_prefill():
    arguments = "long-documents", "--requests=30", "--endpoints=4", "--prefillers=best"
    rows = json.loads(output_of(command, *arguments, "--json"))["prefillers"]
    assert [(row["prefillers"], row["split_share"] > 0) for row in rows] == [(n, n > 0) for n in range(4)]
    lowest = min(row["e2e_mean_s"] for row in rows)
    (best,) = [row for row in rows if row["is_best"]]
    assert best == next(row for row in rows if row["e2e_mean_s"] <= 1.02 * lowest)
    last_line = output_of(command, *arguments, "--must-split").splitlines()[-1]
    assert "of the 4 engines should prefill" in last_line and "none" not in last_line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prefillers=8"], "at least one of the 8 engines to decode"),
        (["--prefillers=best", "--sweep"], "give a number"),
        (["--must-split"], "give --prefillers"),
        (["--policy=always-split"], "give --prefillers"),
        (["--prefillers=2", "--policy=sticky"], "choose from default, always-split"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    result = CliRunner().invoke(command, ["chats", *arguments])
    assert result.exit_code and message in result.stderr


def test_estimates_keep_most_of_the_hits():
    calls = built_in("agents", 7, 240).calls
    exact, estimated = (
        simulate(Workload(calls, replace(FLEET, silent=silent)), SPLIT_POLICIES["default"])
        for silent in (0, 8)
    )
    assert estimated != exact
    assert estimated.hit_rate > 0.95 * exact.hit_rate


def test_the_table_of_split_rules_has_every_rule_on_every_workload():
    table = output_of(splitting.main, "--requests=30")
    assert (table.count("| default |"), table.count("| dynamo-split |"), table.count("| no roles |")) == (
        2,
        3,
        3,
    )


def test_hashed_pools_hit_as_one_pool_does_and_random_ones_do_not():
    table = output_of(pools.main, "--endpoints=6", "--pools=3", "--requests=200")
    one, hashed, _, at_random, _ = (float(line.split("|")[2].strip(" %")) for line in table.splitlines()[4:])
    assert one - 3 < hashed and at_random < hashed - 5
