"""How many coding-agent sessions eight H200 engines carry, under our policy and its rivals.

python -m bench.simulated.agents --traces FOLDER

The folder has coding-agents.jsonl and coding-agents-long-pauses.jsonl. Every other session of a trace is
for tuning, and the rest for reporting. A run starts 240 sessions of one half at random times.
"""

import gc
import json
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import click

from bench.routing_table import OURS, TRACE_FOLDER, head, row, seconds
from bench.simulated.gpu_runs import read_once
from fleetsim.engine.job import GPUS
from fleetsim.simulate.capacity import run_within
from fleetsim.simulate.outcome import Outcome
from fleetsim.simulate.production import Production
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.workload import Call, Deployment, Workload

TRACES = ("coding-agents", "coding-agents-long-pauses")
HALVES = ("tune", "report")
HOST_TOKENS = 1_400_000
# On the tuning half `sticky` and `lmetric` carried less than the best of these.
RIVALS = ("thunderagent", "dynamo-wspt", "dynamo-tuned", "weighted")
_SESSIONS = 240
_COMMON_TOKENS = 8192
_P90_S, _P99_S = 5.0, 20.0
_RATE_STEP = 1.07
_MOST_STRAIN = 2.0
_OVERLOADS = (1.1, 1.3)


@dataclass(frozen=True)
class Case:
    trace: str
    half: str
    host_tokens: int = 0
    max_wait_s: float = 60.0
    """Of our queue."""


@lru_cache(maxsize=6)
def _copy(file: Path, number: int) -> Sequence[Call]:
    """A copy of the trace's sessions that shares only its first 8,192 tokens with other copies."""
    return [call.copy(number, lambda _: _COMMON_TOKENS) for call in read_once(file).calls]


def workload(case: Case, traces: Path, seed: int) -> Workload:
    """Sessions start once a minute on average. Each of the half comes once before any comes again."""
    file, rng = traces / f"{case.trace}.jsonl", random.Random(seed)
    sessions: list[Call] = []
    for number in range(_SESSIONS):
        if len(sessions) >= _SESSIONS:
            break
        half = _copy(file, number)[HALVES.index(case.half) :: 2]
        sessions += rng.sample(half, len(half))
    starts = list(accumulate(rng.expovariate(1) for _ in range(_SESSIONS)))
    # Every seed gets the same mean rate.
    scale = 60 * _SESSIONS / starts[-1]
    calls = [replace(call, at_s=start * scale) for call, start in zip(sessions, starts, strict=False)]
    engine = GPUS["h200"].with_cache(block_size=read_once(file).block_size)
    return Workload(calls, Deployment(engine=replace(engine, host_tokens=case.host_tokens)))


def run(
    case: Case, traces: Path, policy: str, rate: float, seed: int = 0, gives_up: bool = False
) -> Outcome | None:
    """`rate` is in sessions a minute. An overloaded fleet is slow to simulate. So with `gives_up`, it returns
    None as soon as TTFT is sure to be over twice a target."""

    class Ours(Production):
        limits = replace(Production.limits, longest_wait_s=case.max_wait_s)

    rule = Ours if policy == OURS else POLICIES[policy]
    limits = {90.0: _MOST_STRAIN * _P90_S, 99.0: _MOST_STRAIN * _P99_S} if gives_up else {}
    sessions = workload(case, traces, seed)
    gc.freeze()  # The collector would walk the traces again and again.
    try:
        return run_within(sessions, rule, rate, seed, limits)[0]
    finally:
        gc.unfreeze()


class Results:
    """Runs each simulation once. The rivals' outcomes can be kept in a file from one command to the next."""

    def __init__(self, traces: Path, seeds: Sequence[int], rivals_file: Path | None) -> None:
        self._traces, self._seeds, self._file = traces, seeds, rivals_file
        self._rivals = json.loads(rivals_file.read_text()) if rivals_file and rivals_file.exists() else {}
        self._ours: dict[str, Any] = {}

    def outcomes(self, case: Case, policy: str, rate: float, gives_up: bool = False) -> Iterator[Any]:
        """For each seed, the fields of `run`'s outcome, or None."""
        known = self._ours if policy == OURS else self._rivals
        for seed in self._seeds:
            key = repr((case, policy, rate, seed, gives_up))
            if key not in known:
                outcome = run(case, self._traces, policy, rate, seed, gives_up)
                known[key] = outcome and asdict(outcome)
                if self._file and known is self._rivals:
                    self._file.write_text(json.dumps(known))
            yield known[key]

    def mean(self, case: Case, policy: str, rate: float, figure: str) -> float:
        return fmean(each[figure] for each in self.outcomes(case, policy, rate))

    def strain(self, case: Case, policy: str, rate: float) -> float:
        """TTFT over its target at p90 or p99, whichever is worse, up to 2. A geometric mean of seeds."""
        strains = (
            max(each["ttft_p90_s"] / _P90_S, each["ttft_p99_s"] / _P99_S) if each else math.inf
            for each in self.outcomes(case, policy, rate, gives_up=True)
        )
        return geometric_mean(min(each, _MOST_STRAIN) for each in strains)

    def carried(self, case: Case, policy: str, guess: float) -> float:
        """The rate at which the strain is 1, between two rates that are 7% apart."""

        def excess(step: int) -> float:
            return math.log(self.strain(case, policy, round(_RATE_STEP**step, 2)))

        step = math.floor(math.log(guess, _RATE_STEP))
        while excess(step) > 0:
            step -= 1
        while excess(step + 1) <= 0:
            step += 1
        return float(_RATE_STEP ** (step + excess(step) / (excess(step) - excess(step + 1))))

    def best_rival(self, case: Case, rivals: Sequence[str]) -> tuple[str, float]:
        """A rival that misses the targets just below the best rate so far is run no further."""
        guess = 5.2 if case.host_tokens else 3.4 if case.trace == TRACES[0] else 2
        best, most = rivals[0], self.carried(case, rivals[0], guess)
        for name in rivals[1:]:
            below = round(_RATE_STEP ** math.floor(math.log(most, _RATE_STEP)), 2)
            if self.strain(case, name, below) <= 1 and (rate := self.carried(case, name, most)) > most:
                best, most = name, rate
        return best, most


def tables(results: Results, half: str, rivals: Sequence[str]) -> Iterator[str]:
    yield head("Trace", "CPU tier", "Sessions a minute", "Best rival", "Ours over it")
    best_rates = {}
    for case in (Case(trace, half, host) for host in (0, HOST_TOKENS) for trace in TRACES):
        rival, best_rates[case] = results.best_rival(case, rivals)
        ours, best = results.carried(case, OURS, 1.1 * best_rates[case]), best_rates[case]
        cells = (f"{case.host_tokens:,}", f"{ours:.1f}", f"`{rival}`, {best:.1f}", f"{ours / best:.2f}x")
        yield row(f"`{case.trace}`", *cells)

    yield head("Trace", "Sessions a minute", "Mean session: ours, `thunderagent`", "Longest wait")
    for case in (Case(trace, half) for trace in TRACES):
        for rate in (round(times * best_rates[case], 1) for times in _OVERLOADS):
            pairs = (
                (
                    results.mean(replace(case, max_wait_s=300), OURS, rate, figure),
                    results.mean(case, "thunderagent", rate, figure),
                )
                for figure in ("session_mean_s", "ttft_max_s")
            )
            times = (f"{seconds(ours)}, {seconds(its)} ({ours / its:.2f}x)" for ours, its in pairs)
            yield row(f"`{case.trace}`", f"{rate:g}", *times)


@click.command(help=__doc__)
@click.option("--traces", type=TRACE_FOLDER, required=True)
@click.option("--half", type=click.Choice(HALVES), default="report", show_default=True)
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="How many to average.")
@click.option("--rival", "rivals", type=click.Choice(list(POLICIES)), multiple=True, default=RIVALS)
@click.option(
    "--rivals-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the rivals' outcomes here. Delete it when a rival, a workload or the engine model changes.",
)
def main(traces: Path, half: str, seeds: int, rivals: tuple[str, ...], rivals_file: Path | None) -> None:
    for line in tables(Results(traces, range(seeds), rivals_file), half, rivals):
        click.echo(line)


if __name__ == "__main__":
    main()
