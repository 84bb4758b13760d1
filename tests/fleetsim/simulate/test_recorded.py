"""Traces that the router recorded, a running router's fleet, and the sweep."""

import json

import pytest
from click.testing import CliRunner

from extproc.errors import ConfigError
from fleetsim.simulate.command import simulate
from fleetsim.simulate.running_fleet import fleet_settings
from fleetsim.simulate.traces import read_trace
from scorer.request import common_tokens


def record(session, length, ids, **more):
    fields = {"input_length": length, "output_length": 20, "hash_ids": ids, "model": "m"}
    return {"version": 1, **fields, "session_id": session, **more}


CHAT = [
    record("a", 1000, [1, 2], timestamp=1_800_000_000_000),
    record("b", 600, [1, 3], timestamp=1_800_000_001_000),
    record("a", 1100, [1, 4, 5], delay=3000, shared_length=1008),
    record("c", 1200, [1, 4, 6], timestamp=1_800_000_009_000),
]


@pytest.fixture
def write(tmp_path):
    def write(records, tail=""):
        path = tmp_path / "trace.jsonl"
        path.write_text("".join(json.dumps(each) + "\n" for each in records) + tail)
        return path

    return write


def shared(one, other):
    return common_tokens(one.job(16).tokens, other.job(16).tokens)


def test_a_later_turn_shares_exactly_its_shared_length(write):
    first, stranger, fork = read_trace(write(CHAT)).calls
    (second,) = first.later_turns
    assert [call.prompt_length for call in (first, stranger, second, fork)] == [1000, 600, 1100, 1200]
    assert (second.at_s, stranger.at_s, fork.at_s) == (3, 1, 9)
    assert (shared(first, second), shared(first, stranger), shared(second, fork)) == (1008, 512, 1024)


@pytest.mark.parametrize(("estimated", "output", "tokens"), [(["output_length"], 81, 1080), ([], 20, 1020)])
def test_the_next_turn_corrects_only_an_estimated_output(write, estimated, output, tokens):
    (first,) = read_trace(
        write([CHAT[0] | {"estimated": estimated}, CHAT[2] | {"shared_length": 1080}])
    ).calls
    assert (first.output_length, shared(first, first.later_turns[0])) == (output, tokens)


def test_a_file_that_is_cut_at_either_end_still_loads(write):
    calls = read_trace(write(CHAT[1:], tail='{"version":1,"input_le')).calls
    assert [(call.at_s, call.prompt_length) for call in calls] == [(0, 600), (0, 1100), (8, 1200)]


def test_another_tools_version_field_is_ignored(write):
    line = {"version": 1, "timestamp": 0, "input_length": 40, "output_length": 1, "hash_ids": [1, 2, 3]}
    assert read_trace(write([line | {"session_id": "a", "model": "m"}])).block_size == 64


def test_the_fleet_is_that_of_the_router():
    row = {"drain": False, "ranks": 2, "kv_tokens": 1000, "prefill_rate": None, "block_size": 16}
    status = {"endpoints": [row, row | {"kv_tokens": 4000}, row | {"ranks": 1}, row | {"drain": True}]}
    settings, notes = fleet_settings(status)
    assert settings == {"endpoints": 5, "cache_tokens": 1000, "block_size": 16}
    assert "1,000 to 4,000" in notes[0]
    assert "Give --prefill-rate" in notes[1]
    assert fleet_settings(status, {"endpoints", "cache_tokens", "prefill_rate"}) == ({"block_size": 16}, [])
    with pytest.raises(ConfigError, match="no endpoints"):
        fleet_settings({"endpoints": []})


def test_a_guessed_speed_is_not_taken_from_the_router():
    row = {"drain": False, "ranks": 1, "prefill_rate": 18_797, "is_speed_measured": False}
    settings, notes = fleet_settings({"endpoints": [row]}, {"cache_tokens", "block_size"})
    assert "prefill_rate" not in settings and "Give --prefill-rate" in notes[0]
    timed = row | {"prefill_rate": 85, "is_speed_measured": True}
    assert fleet_settings({"endpoints": [row, timed]})[0]["prefill_rate"] == 85


def test_the_sweep_shows_what_engines_and_cache_buy(write, tmp_path):
    # Six documents come round three times, and one engine's cache holds two of them.
    trace = write(
        record(f"s{turn}", 1024, [turn % 6, 10 + turn % 6], timestamp=5000 * turn) for turn in range(18)
    )
    arguments = [str(trace), "--sweep", "--endpoints=1", "--cache-tokens=2300"]
    answer = json.loads(CliRunner().invoke(simulate, [*arguments, "--json"]).stdout)
    hit_rates = {(row["endpoints"], row["cache_tokens"] // 2288): row["hit_rate"] for row in answer["sweep"]}
    assert hit_rates.keys() == {(engines, factor) for engines in (1, 2, 3) for factor in (1, 2, 4)}
    assert hit_rates[1, 1] == answer["policies"]["default"]["hit_rate"] == 0
    assert hit_rates[3, 1] == hit_rates[1, 4] == pytest.approx(2 / 3 * 1008 / 1024)

    lines = CliRunner().invoke(simulate, [*arguments, f"--plot={tmp_path}/sweep.png"]).stdout.splitlines()
    assert [line.split()[:4] for line in lines if "your fleet" in line] == [["default", "1", "2,288", "0.0%"]]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
