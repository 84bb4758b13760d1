"""Goodput, the workloads that are cut from traces, and the tables that report them."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from bench import routing_table
from bench.simulated import gpu_runs
from fleetsim.engine.job import GPUS
from fleetsim.simulate.outcome import Timing, summarize

H100 = GPUS["h100"]


def test_a_good_request_is_steady_and_not_too_slow_and_comes_after_the_warm_up():
    alone = H100.seconds_alone(30_000, 2)

    def timing(at, slowdown, tpot_s=0.25):
        ended = at + slowdown * alone
        return Timing("", at, ended - tpot_s, ended, prompt_tokens=30_000, output_tokens=2)

    timings = [timing(0, 1), timing(1, 9), timing(10, 3.46), timing(11, 3.47), timing(12, 1, tpot_s=0.26)]
    outcome = summarize([*timings, Timing("", 14, prompt_tokens=30_000)], H100, warm_up_s=10)
    assert (outcome.goodput, outcome.goodput_tokens, outcome.refused) == (1 / 4, 30_000 / 4, 1)
    assert outcome.ttft_max_s == pytest.approx(9 * alone - 0.25)


def write_trace(path, requests):
    lines = (
        {"timestamp": at_s * 1000, "input_length": 512 * ids, "output_length": 5, "hash_ids": [*range(ids)]}
        for at_s, ids in requests
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_cut_keeps_its_window_spreads_equal_timestamps_and_leaves_out_what_is_too_long(tmp_path):
    cut = replace(gpu_runs.CONVERSATION, start_s=10, end_s=20)
    write_trace(tmp_path / cut.file, [(0, 1), (11, 2), (11, 3), (11, 256), (11, 4), (20, 5), (21, 6)])
    first, other = (gpu_runs.workload(cut, tmp_path, seed).calls for seed in (0, 1))
    assert [(call.at_s, call.prompt_length // 512) for call in first] == [(1, 2), (2, 3), (3, 4), (10, 5)]
    assert [call.at_s for call in other] == [1, 2, 3, 10]
    assert [call.prompt_length for call in other] != [call.prompt_length for call in first]


def test_the_tables_take_only_the_rivals_from_their_file(tmp_path):
    write_trace(tmp_path / "coding-agents.jsonl", [(0, 4), (5, 8)])
    kept = tmp_path / "rivals.json"
    arguments = [f"--traces={tmp_path}", "--table=coding-agents", "--seeds=1", f"--rivals-file={kept}"]

    def end_to_end():
        table = CliRunner().invoke(routing_table.main, arguments, catch_exceptions=False).stdout
        return table.splitlines()[-1].split(" | ")[1]

    assert end_to_end().endswith(" 1.00x")
    outcomes = json.loads(kept.read_text())
    assert len(outcomes) == len(routing_table.RIVALS)
    for outcome in outcomes.values():
        outcome["e2e_mean_s"] /= 2
    kept.write_text(json.dumps(outcomes))
    assert end_to_end().endswith(" 2.00x**")
