"""The benchmark runs, and its checks can fail. No figure is judged here."""

import json
import subprocess
import sys

import pytest

from bench.agents.runs import AgentRun
from bench.report import InvalidRun, Report, Target, joined, load
from bench.requests import api_rows
from bench.requests.jobs import Work
from bench.requests.rate_rows import highest_rate
from bench.requests.sides import BASELINE, OURS, started
from bench.run import Run, RunOptions
from extproc.errors import ConfigError
from fleetsim.tiny_model import write_tiny_model
from scorer.prompts import parse_body
from tests.tools import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def test_prints_figures_and_leaves_a_missing_peer_unjudged(tmp_path):
    done = subprocess.run(
        [
            *(sys.executable, "-m", "bench", "--rows=shared-32k,new-2k,events"),
            *("--sides=envoy,floor*,prefixroute*", "--repeats=2", "--seconds=0.01"),
            *("--endpoints=4", "--blocks=32768", f"--json={tmp_path / 'report.json'}"),
            f"--tokenizer={write_tiny_model(tmp_path / 'tiny')}",
        ],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "| Router CPU, grpcio over its floor: 32 kB, shared prefix | at most 1.6x |" in done.stdout
    report = joined(load(tmp_path / "report.json").values())
    rows = report.tables["Per request"]
    sides = [
        f"Envoy + {name}{transport}"
        for name in ("floor", "prefixroute")
        for transport in (", grpcio", ", nghttp2")
    ]
    assert [row["Side"] for row in rows] == ["Envoy alone", *sides] * 2
    assert all(len(row["CPU, ms"]) == 2 and min(row["CPU, ms"]) > 0 for row in rows)
    for target in report.targets:
        needs_peer = "vllm-router" in target.what or "Dynamo" in target.what
        assert (target.result == "not measured") == needs_peer


@pytest.mark.parametrize("row", ["api-messages", "api-responses"])
def test_each_api_is_timed_on_the_whole_of_the_same_run(tiny_model, row):
    case, chat = api_rows._CASES[row], json.loads(AgentRun(0).body(3))
    body = parse_body(case.path, json.dumps(case.convert(chat)).encode())
    text = tiny_model.decode(tiny_model.read(body).prompts[0].tokens.tolist())
    assert all(message["content"] in text for message in chat["messages"])
    assert all(tool["function"]["name"] in text for tool in chat["tools"])


@pytest.mark.parametrize("most", [0, 60, 100, 400, 1000, 3000])
def test_the_search_finds_the_highest_rate_that_is_sustained(most):
    found = highest_rate(lambda rate: rate <= most)
    assert most / 1.19 <= found <= most


def test_a_part_that_breaks_is_saved_with_its_cause_and_the_run_goes_on(tmp_path, capsys):
    run = Run(RunOptions(tokenizer="unused", endpoints=2, blocks=4096, json_path=tmp_path / "run.json"))
    with run.part("first"):
        run.report.add_row("Times", {"Case": "early", "ms": [1.0, 3.0, 2.0]})
        raise ZeroDivisionError("no samples")
    assert "| early | 2.00 (1.00-3.00) |" in capsys.readouterr().err
    with run.part("second"):
        run.report.add_row("Times", {"Case": "late", "ms": [4.0]})
    report = joined(load(tmp_path / "run.json").values())
    assert [row["Case"] for row in report.tables["Times"]] == ["early", "late"]
    assert report.refused == ["first: no samples"]


def test_a_target_is_met_only_by_a_figure_whose_checks_passed():
    targets = [Target("slow", [2.0], 1), Target("fast", [0.5], 1), Target("void", [0.5], 1, is_void=True)]
    assert [each.result for each in targets] == ["missed", "met", "missed"]
    text = Report(targets=targets).table("Targets")
    assert "| slow | at most 1x | 2.00x | **missed** |" in text
    assert "| void | at most 1x | 0.50x, and a check failed | **missed** |" in text
    assert "| fast | at most 1x | 0.50x | met |" in text


def test_refuses_a_turn_in_which_prefixes_did_not_hit(tmp_path):
    tokenizer = str(write_tiny_model(tmp_path))
    run = Run(RunOptions(tokenizer=tokenizer, endpoints=4, blocks=32768))
    with (
        started(run, OURS, fill=False) as side,
        pytest.raises(InvalidRun, match="0 requests went to their prefix"),
    ):
        side.measure(run.jobs.make(Work(2000, is_shared=True), 4))


def test_the_baseline_is_the_router_of_another_checkout(tmp_path):
    (tmp_path / "extproc").mkdir()
    (tmp_path / "extproc/__init__.py").write_text("raise SystemExit('this is the other checkout')")
    run = Run(RunOptions(tokenizer="unused", endpoints=2, blocks=4096, baseline=tmp_path))
    with pytest.raises(ConfigError, match="this is the other checkout"), started(run, BASELINE):
        pass
