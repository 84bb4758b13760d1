"""The benchmark runs, and its checks can fail. No figure is judged here."""

import json
import subprocess
import sys

import pytest

from bench.report import InvalidRun
from bench.requests.jobs import Work
from bench.requests.sides import BASELINE, OURS, started
from bench.run import Run, RunOptions
from extproc.errors import ConfigError
from fleetsim.tiny_model import write_tiny_model
from tests.tools import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def test_prints_figures_and_leaves_a_missing_peer_unjudged(tmp_path):
    done = subprocess.run(
        [
            *(sys.executable, "-m", "bench", "--rows=shared-32k,new-2k,events"),
            *("--sides=envoy,floor,prefixroute", "--repeats=2", "--seconds=0.01"),
            *("--endpoints=4", "--blocks=32768", f"--json={tmp_path / 'report.json'}"),
            f"--tokenizer={write_tiny_model(tmp_path / 'tiny')}",
        ],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "| Router CPU over the floor's: 32 kB, shared prefix | at most 2x |" in done.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    rows = report["tables"]["Per request"]
    assert [row["Side"] for row in rows] == ["Envoy alone", "Envoy + floor", "Envoy + prefixroute"] * 2
    assert all(len(row["CPU, ms"]) == 2 and min(row["CPU, ms"]) > 0 for row in rows)
    for target in report["targets"]:
        needs_peer = "vllm-router" in target["what"] or "Dynamo" in target["what"]
        assert (target["result"] == "not measured") == needs_peer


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
