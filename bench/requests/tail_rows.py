"""What other work does to the slowest of the small requests."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from bench.kv_events import PREFILL_BLOCKS, StoredBatch, random_steps
from bench.report import Samples, Target, percentile, ratios
from bench.requests.jobs import BenchJob, Work
from bench.requests.load import Client
from bench.requests.sides import PASSED, Side, TurnResult, checks_of, chosen_transports, started
from bench.run import Run, in_turn

ROWS = ("p99-growing", "p99-beside")

_SMALL = Work(2000, is_shared=True)
_SMALL_PER_SECOND = 200
_LARGE_PER_SECOND = 10
# A p99 needs many requests, so a turn here is this many times as long as --seconds.
_TURN = 5
_GROWING_BLOCKS_PER_SECOND = 250_000
_GROWING_STEP_BLOCKS = 64
_MOST_GROWTHS = 3
_ALONE = "alone"


_Cases = dict[str, list[TurnResult]]
"""The turns of each case. The first case is the small requests alone."""


def measure(run: Run, row: str) -> None:
    for name, transport in chosen_transports(run).items():
        with run.row(f"{row}, {transport}"):
            _report(run, transport, (_while_growing if row == "p99-growing" else _beside_large)(run, name))


def _report(run: Run, transport: str, cases: _Cases) -> None:
    """A case that fails a check keeps its latencies, with the check beside them, and misses its target."""
    p99 = {name: _milliseconds(turns, 0.99) for name, turns in cases.items()}
    checks = {name: checks_of(run, f"2 kB requests on {transport}, {name}", cases[name]) for name in cases}
    for name, turns in cases.items():
        cells: dict[str, str | Samples | None] = {
            "Transport": transport,
            "When": name,
            "p50, ms": _milliseconds(turns, 0.5),
            "p99, ms": p99[name],
            "Slowest, ms": _milliseconds(turns, 1),
            "Checks": checks[name],
        }
        run.report.add_row(f"Latency of 2 kB requests, {_SMALL_PER_SECOND} a second", cells)
    alone, *others = p99
    for name in others:
        what = f"p99 of 2 kB requests over their p99 alone, {transport}: {name}"
        is_void = not checks[name] == checks[alone] == PASSED
        run.report.targets.append(Target(what, ratios(p99[name], p99[alone]), 3, is_void=is_void))


def _milliseconds(turns: list[TurnResult], share: float) -> Samples:
    return [percentile(each.latencies, share) * 1000 for each in turns]


def _small_requests(
    run: Run,
    side: Side,
    seconds: float,
    beside: Callable[[Client], Awaitable[object]] | None = None,
    other_jobs: Sequence[BenchJob] = (),
) -> TurnResult:
    jobs = run.jobs.make(_SMALL, max(round(seconds * _SMALL_PER_SECOND), 8))

    async def drive(client: Client) -> list[float]:
        small = client.at_rate(jobs, _SMALL_PER_SECOND)
        return (await asyncio.gather(small, beside(client)))[0] if beside else await small

    return side.measure([*jobs, *other_jobs], drive, may_fail=True)


def _while_growing(run: Run, ours: str) -> _Cases:
    """Each repeat starts a new router, since a table that has grown does not grow again."""
    options = run.options
    blocks = 2 * options.blocks
    alone: list[TurnResult] = []
    growing: list[TurnResult] = []
    source = random_steps(PREFILL_BLOCKS, _GROWING_STEP_BLOCKS)
    # Each chain goes whole to one endpoint, and the endpoints take turns.
    chains = [
        [next(source) for _ in range(PREFILL_BLOCKS // _GROWING_STEP_BLOCKS)]
        for _ in range(blocks // PREFILL_BLOCKS)
    ]
    for _ in range(min(options.repeats, _MOST_GROWTHS)):
        with started(run, ours, blocks=blocks, fill=False) as side:
            side.hold(run.jobs.prefixes(_SMALL))
            _small_requests(run, side, options.seconds)
            alone.append(_small_requests(run, side, _TURN * options.seconds))
            with run.profiled("p99-growing", side.pid):
                seconds = blocks / _GROWING_BLOCKS_PER_SECOND
                growing.append(_small_requests(run, side, seconds, partial(_grow, side, chains)))
    name = f"while the index grows to {blocks:,} blocks, {_GROWING_BLOCKS_PER_SECOND:,} a second"
    return {f"{_ALONE}, before the index grows": alone, name: growing}


async def _grow(side: Side, chains: list[list[StoredBatch]], _: Client) -> None:
    engines = side.pool.engines
    due = time.perf_counter()
    for turn, chain in enumerate(chains):
        for step in chain:
            engines[turn % len(engines)].cache.store(step)
            due += step.blocks / _GROWING_BLOCKS_PER_SECOND
            await asyncio.sleep(due - time.perf_counter())


def _beside_large(run: Run, ours: str) -> _Cases:
    seconds = _TURN * run.options.seconds
    works = [Work(400_000, is_shared) for is_shared in (True, False)]
    cases = {_ALONE: None} | {f"beside {_LARGE_PER_SECOND} a second of {work}": work for work in works}
    turns: _Cases = {name: [] for name in cases}
    with started(run, ours) as side:
        for each in (_SMALL, *works):
            side.hold(run.jobs.prefixes(each))
            side.measure(run.jobs.make(each, 8))
        with run.profiled("p99-beside", side.pid):
            for repeat in range(run.options.repeats):
                for name in in_turn(list(cases), repeat):
                    work = cases[name]
                    large = run.jobs.make(work, max(round(seconds * _LARGE_PER_SECOND), 1)) if work else []
                    beside = partial(Client.at_rate, jobs=large, per_second=_LARGE_PER_SECOND)
                    turns[name].append(_small_requests(run, side, seconds, beside, large))
    return turns
