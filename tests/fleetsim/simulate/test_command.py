"""`prefixroute simulate`, and the trace files that it reads."""

import gzip
import json

import pytest
from click.testing import CliRunner

from fleetsim.simulate.command import simulate
from fleetsim.simulate.traces import BadTrace, read_trace

MOONCAKE = [
    {"timestamp": 5000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 9000, "input_length": 1300, "output_length": 5, "hash_ids": [0, 1, 3]},
]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text(jsonl(MOONCAKE))
    return path


def command(*arguments):
    return CliRunner().invoke(simulate, list(map(str, arguments)))


def test_json_has_each_policy_and_the_ceiling(trace):
    answer = json.loads(command(trace, "--json", "--policy=default", "--policy=round-robin").stdout)
    assert (answer["requests"], answer["pooled_hit_rate"]) == (2, 1024 / 2400)
    hit_rates = {name: each["hit_rate"] for name, each in answer["policies"].items()}
    assert hit_rates == {"default": 1024 / 2400, "round-robin": 0}


def timings_of(trace, *arguments):
    path = trace.with_name("timings.jsonl")
    assert command(trace, "--timings", path, *arguments).exit_code == 0
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_timings_has_a_line_for_each_request_and_policy(trace):
    lines = timings_of(trace, "--policy=sticky", "--policy=round-robin")
    names = "policy", "arrived_s", "prompt_tokens", "cached_tokens", "output_tokens"
    assert [tuple(map(line.get, names)) for line in lines] == [
        *(("sticky", 0, 1100, 0, 5), ("sticky", 4, 1300, 1024, 5)),
        *(("round-robin", 0, 1100, 0, 5), ("round-robin", 4, 1300, 0, 5)),
    ]
    assert all(line["arrived_s"] < line["first_token_s"] < line["ended_s"] for line in lines)
    assert "would overwrite" in command(trace, "--timings", trace).stderr
    assert trace.read_text() == jsonl(MOONCAKE)


@pytest.mark.parametrize(
    ("flag", "ttft_s"), [("--gpu=h200", 0.0047 * 49 + 20 + 132), ("--prefill-rate=10000", 40 + 279)]
)
def test_a_long_prompt_on_other_engines(trace, flag, ttft_s):
    trace.write_text(jsonl([MOONCAKE[0] | {"input_length": 400_000, "hash_ids": [*range(782)]}]))
    cache = [] if "gpu" in flag else ["--cache-tokens=500000"]
    (line,) = timings_of(trace, "--policy=random", flag, *cache)
    assert line["first_token_s"] == pytest.approx(ttft_s, rel=0.01)


def test_the_table_says_simulated_and_the_plot_is_drawn(tmp_path):
    result = command("chats", "--requests=30", "--policy=default", "--plot", tmp_path / "plot.png")
    assert result.stdout.startswith("Simulated:")
    assert "one pooled cache" in result.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such"], "neither a file nor one of"),
        (["chats", "--policy=best"], "choose from default, random"),
        (["chats", "--rate=nan"], "not a finite number"),
        (["chats", "--timings=no/such.jsonl"], "there is no folder no"),
        (["chats", "--plot=plot.txt"], "ends in .png"),
        (["chats", "--requests=9", "--cache-tokens=300"], "With --cache-tokens"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    result = command(*arguments)
    assert result.exit_code and message in result.stderr


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: "\n".join(reversed(text.splitlines())).encode(),
    ],
)
def test_traces_open_as_people_save_them(trace, encode):
    trace.write_bytes(encode(jsonl(MOONCAKE)))
    assert [(call.at_s, call.prompt_length) for call in read_trace(trace).calls] == [(0, 1100), (4, 1300)]


def test_openai_requests_share_a_prefix_as_their_text_does(trace):
    system = {"role": "system", "content": "Answer in one line. " * 50}
    bodies = [{"messages": [system, {"role": "user", "content": text}], "max_tokens": 7} for text in "ab"]
    trace.write_text(jsonl([bodies[0], {"url": "/v1/chat/completions", "body": bodies[1]}]))
    read = read_trace(trace)
    first, second = (call.job(16) for call in read.calls)
    assert first.hashes[:10] == second.hashes[:10] and first.tokens.tolist() != second.tokens.tolist()
    assert [call.output_length for call in read.calls] == [7, 7]
    assert any("no timestamps" in note for note in read.notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no requests"),
        (jsonl(MOONCAKE) + "{\n", "line 3 is not JSON"),
        (json.dumps(MOONCAKE), "line 1 is not a JSON object"),
        (jsonl([MOONCAKE[0], MOONCAKE[1] | {"hash_ids": [1]}]), "line 2: 1 hash_ids do not fit"),
        (jsonl([MOONCAKE[0] | {"timestamp": "noon"}]), "line 1: timestamp is noon"),
        (jsonl([{"text": "hello"}]), "line 1 is not a request"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(trace, text, message):
    trace.write_text(text)
    with pytest.raises(BadTrace, match=message):
        read_trace(trace)


def turn(session, number, **timing):
    return {
        "session_id": session,
        "input_length": 512 * number,
        "output_length": 5,
        "hash_ids": [*range(number)],
    } | timing


def test_later_turns_follow_their_conversation_and_a_timestamp_makes_a_request_of_its_own(trace):
    lines = [
        turn("a", 1, timestamp=1000),
        turn(7, 2, timestamp=0),
        turn("a", 3, delay=2500),
        turn(7, 4, delay="0", timestamp=None),
        turn("a", 5, timestamp=3000, delay=9),
    ]
    trace.write_text(jsonl(lines))
    read = read_trace(trace)
    turns = [
        [(each.at_s, each.prompt_length // 512) for each in (call, *call.later_turns)] for call in read.calls
    ]
    assert turns == [[(0, 2), (0, 4)], [(1, 1), (2.5, 3)], [(3, 5)]]
    assert [len(read.first_calls(requests)) for requests in (2, 3, None)] == [1, 2, 3]


@pytest.mark.parametrize("second", [turn("b", 2, delay=5), turn("a", 2, delay=-5), turn("a", 2)])
def test_a_turn_that_cannot_be_timed_is_refused_with_its_line(trace, second):
    trace.write_text(jsonl([turn("a", 1, timestamp=0), second]))
    with pytest.raises(BadTrace, match=r"line 2: .* the session_id of an earlier line and a delay"):
        read_trace(trace)


def test_a_long_conversation_runs_and_each_tenant_is_shown_as_plain_text(trace):
    later = [turn("a", 1, delay=1, tenant="[red]\x1b[2J")] * 1100
    trace.write_text(jsonl([turn("a", 1, timestamp=0, tenant="first"), *later]))
    table = command(trace, "--policy=random", "--endpoints=1").stdout
    assert "'first'" in table and r"'[red]\x1b[2J'" in table and "1,100" in table
