"""How long the router takes to turn ready, and each command to end, with a small pool and a large one."""

import json
import subprocess
import sys
import time
from collections import defaultdict

from bench.agents.runs import AgentRun
from bench.report import InvalidRun, Samples
from bench.requests.jobs import MODEL
from bench.requests.stubs import StubPool
from bench.run import Run
from fleetsim.stack import RouterProcess, Stack
from scorer.prompts import Model, ModelSettings

ROWS = ("commands",)

_POOLS = {"Small, s": (2, 1), "Large, s": (200, 200)}
"""The engines, and the turns of the agent's request that is explained."""
_BLOCKS_AN_ENGINE = 4096


def measure(run: Run, row: str) -> None:
    tokenizer = run.options.tokenizer
    model = Model.load(ModelSettings(name=MODEL, tokenizer=tokenizer))
    seconds: dict[str, dict[str, Samples]] = defaultdict(lambda: defaultdict(list))
    for column, (engines, turns) in _POOLS.items():
        pool = StubPool(engines, engines * _BLOCKS_AN_ENGINE, sends_events=False)
        pool.tokenized = {
            json.dumps({"model": MODEL, **query}).encode(): model.probe_ids(name)
            for name, query in model.probes().items()
        }
        run.wait(pool.open())
        endpoints = [{"address": each.address, "events": each.cache.url} for each in pool.engines]
        try:
            for _ in range(run.options.repeats):
                with Stack() as stack:
                    started = time.monotonic()
                    router = stack.start_router(endpoints, models=[{"name": MODEL, "tokenizer": tokenizer}])
                    times = {"`serve`, until it is ready": time.monotonic() - started}
                    if "unchecked" in router.log() or router.metric("endpoint_up") != engines:
                        raise InvalidRun("the router turned ready before it had checked every engine")
                    (request := stack.folder / "request.json").write_bytes(AgentRun(0).body(turns))
                    times |= _commands(router, str(request))
                for name, each in times.items():
                    seconds[name][column].append(each)
        finally:
            run.wait(pool.close())
    with Stack() as stack:
        fakes = [f"--endpoint={each.address}" for each in stack.start_fakes(2)]
        small = {
            "doctor": ["--model=tiny", f"--tokenizer={stack.tokenizer}", *fakes],
            "simulate": ["burst", "--policy=default"],
            "--help": [],
        }
        for name, flags in small.items():
            figure = [_seconds_of(name, *flags) for _ in range(run.options.repeats)]
            seconds[f"`{name}`"]["Small, s"] = figure
    for name, figures in seconds.items():
        run.report.add_row("Commands", {"Command": name, **figures})


def _commands(router: RouterProcess, request: str) -> dict[str, float]:
    config, admin = f"--config={router.config_path}", f"--admin={router.settings['admin']}"
    commands = {
        "check-config": [config],
        "envoy-config": [config],
        "status": [admin],
        "misses": [admin],
        "explain": [admin, request],
    }
    return {f"`{name}`": _seconds_of(name, *flags) for name, flags in commands.items()}


def _seconds_of(*arguments: str) -> float:
    started = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "extproc", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise InvalidRun(f"{arguments[0]} failed: {(done.stdout + done.stderr)[-400:]}")
    return time.monotonic() - started
