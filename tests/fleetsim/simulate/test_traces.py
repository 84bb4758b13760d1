"""Traces that a crash has damaged, and those in other tools' forms."""

import json

import pytest

from fleetsim.simulate.traces import read_trace
from scorer.scores import common_tokens


@pytest.fixture
def read(tmp_path):
    def read(content):
        if not isinstance(content, bytes):
            content = "".join(json.dumps(record) + "\n" for record in content).encode()
        (tmp_path / "trace").write_bytes(content)
        return read_trace(tmp_path / "trace")

    return read


def recorded(number):
    fields = {
        "version": 1,
        "timestamp": 1_800_000_000_000 + number,
        "input_length": number,
        "output_length": 1,
    }
    fields |= {"hash_ids": [number], "model": "m", "tenant": "租户", "session_id": str(number)}
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"


@pytest.mark.parametrize("zeros", [b"", b"\0" * 64], ids=["plain", "zeros"])
@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize("after", [b"", b"\n"], ids=["glued", "on a new line"])
def test_every_whole_record_is_read_wherever_a_crash_tore_one(read, before, zeros, after):
    for cut in range(1, len(recorded(2)) - 1):
        torn = recorded(2)[:cut] + zeros
        trace = read(recorded(1) * before + torn + after + recorded(3) + torn)
        assert [(call.prompt_length, call.tenant) for call in trace.calls] == [(1, "租户")] * before + [
            (3, "租户")
        ]
        [note] = trace.notes
        assert f"damaged on 2 of its lines: line {before + 1}, " in note


def test_a_record_that_lost_only_its_newline_is_kept(read):
    assert [call.prompt_length for call in read(recorded(1).strip() + recorded(2)).calls] == [1, 2]


def test_any_trace_may_end_in_half_a_character(read):
    trace = read('{"prompt": "a"}\n{"prompt": "ü'.encode()[:-1])
    assert len(trace.calls) == 1 and any(note.endswith("line 2.") for note in trace.notes)


def turn(session, length, ids, **timing):
    return {"session_id": session, "input_length": length, "output_length": 512, "hash_ids": ids, **timing}


def test_aiperfs_form_gives_the_same_prompts_as_whole_ones(read):
    starts = [turn("a", 1024, [0, 1], timestamp=0), turn("b", 1024, [0, 2], timestamp=5000)]
    short = read([*starts, turn("a", 512, [3], delay=10.5), turn("a", 600, [4, 5], delay=7)])
    whole = read(
        [*starts, turn("a", 2048, [0, 1, 8, 3], delay=10.5), turn("a", 3160, [0, 1, 8, 3, 9, 4, 5], delay=7)]
    )
    short_turns, whole_turns = ([each.calls[0], *each.calls[0].later_turns] for each in (short, whole))
    assert [(each.at_s, each.prompt_length) for each in short_turns] == [
        (each.at_s, each.prompt_length) for each in whole_turns
    ]
    first, second, third, stranger = (each.job(512).tokens for each in (*short_turns, short.calls[1]))
    assert [common_tokens(third, each) for each in (first, second, stranger)] == [1536, 2560, 512]
    assert "aiperf" in short.notes[0] and not whole.notes


def test_an_agent_that_compacts_its_context_is_not_taken_for_aiperfs_form(read):
    later = [turn("a", 1024, [0, each], delay=1) for each in range(2, 14)]
    trace = read([turn("a", 1024, [0, 1], timestamp=0), *later, turn("a", 512, [99], delay=1)])
    assert (trace.calls[0].later_turns[-1].prompt_length, trace.notes) == (512, [])


def test_turns_with_timestamps_and_no_shared_prefix_stay_whole_and_get_a_note(read):
    trace = read([turn("a", 1024, [0, 1], timestamp=0), turn("a", 512, [2], timestamp=5000)])
    assert [call.prompt_length for call in trace.calls] == [1024, 512]
    assert "aiperf" in trace.notes[0]


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_unix_time_in_any_unit(read, per_second):
    trace = read(turn(at, 9, [at], timestamp=(1_800_000_000 + at) * per_second) for at in (0, 3))
    assert ([call.at_s for call in trace.calls], trace.notes) == ([0, 3], [])


@pytest.mark.parametrize("seconds", [range(0, 3600, 9), [0, 0.5, 600.25]])
def test_timestamps_that_look_like_seconds_get_a_note(read, seconds):
    assert "If they are in seconds" in read(turn(at, 9, [1], timestamp=at) for at in seconds).notes[0]
    assert not read(turn(at, 9, [1], timestamp=at * 1000) for at in seconds).notes
