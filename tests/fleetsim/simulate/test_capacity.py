"""The capacity question: a multiple of the traffic, and the fewest engines that meet a TTFT target."""

import json

import pytest
from click.testing import CliRunner

from fleetsim.simulate.capacity import multiplied
from fleetsim.simulate.command import simulate
from fleetsim.simulate.simulation import pooled_hit_rate
from fleetsim.simulate.traces import read_trace
from fleetsim.simulate.workload import Deployment, Workload


@pytest.fixture
def trace(tmp_path, request):
    """Twelve sessions of 8,192 tokens, of which the first 1,024 are common. Each has 20 turns."""
    common = getattr(request, "param", 2)
    lines = [
        {"session_id": session, "input_length": 8192, "output_length": 2}
        | {"hash_ids": [f"{block} {block < common or session}" for block in range(16)]}
        | ({"delay": 12_000} if turn else {"timestamp": session * 1000})
        for session in range(12)
        for turn in range(20)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "trace.jsonl"


def command(*arguments):
    return CliRunner().invoke(simulate, list(map(str, arguments)))


@pytest.mark.parametrize(("times", "copies"), [(0.5, 1), (2, 2), (2.5, 3)])
def test_more_traffic_shares_only_the_common_prefix(trace, times, copies):
    base = Workload(
        read_trace(trace).calls, Deployment(engine=Deployment().engine.with_cache(block_size=512))
    )
    more = multiplied(base, times)
    assert more.rate == pytest.approx(times * base.rate)
    blocks = {block for _, call in more.turns() for block in call.job(512).hashes}
    assert len(blocks) == 2 + copies * 12 * 14
    assert pooled_hit_rate(more) == pytest.approx(pooled_hit_rate(base), abs=0.001)


@pytest.mark.parametrize("trace", [0], indirect=True, ids=["nothing common"])
def test_the_fewest_engines_hold_every_session_in_one_tier_or_the_other(trace):
    # Four sessions fit in a GPU, and twelve in a CPU tier.
    flags = ["--cache-tokens=33000", "--host-cache-tokens=100000", "--endpoints=1", "--policy=dynamo-tuned"]
    rows = json.loads(command(trace, *flags, "--ttft-target=0.2", "--traffic=1", "--json").stdout)["capacity"]
    assert [row["host_cache_tokens"] for row in rows] == [0, 100_000]
    assert rows[0]["endpoints"] >= 3 and rows[1]["endpoints"] == 1
    assert all(row["ttft_s"] <= 0.2 for row in rows)
    fewer = command(trace, flags[0], flags[3], f"--endpoints={rows[0]['endpoints'] - 1}", "--json")
    assert json.loads(fewer.stdout)["policies"]["dynamo-tuned"]["ttft_p90_s"] > 0.2


def test_a_target_below_the_prefill_of_one_prompt_has_no_answer(trace):
    answer = command(trace, "--ttft-target=0.1", "--ttft-percentile=99")
    assert answer.exit_code == 0 and "even idle engines miss the target" in answer.stdout
    assert "goes with no --sweep" in command(trace, "--ttft-target=1", "--sweep").stderr
