"""The most requests a second that one replica sustains, while it adds at most 10 ms to the p99."""

import time
from collections.abc import Callable
from functools import cache, partial

from bench.report import InvalidRun, Samples, percentile
from bench.requests.jobs import Work
from bench.requests.load import Client
from bench.requests.sides import (
    ENVOY,
    RECOVERY_SECONDS,
    Side,
    TurnResult,
    chosen_routers,
    started,
)
from bench.run import Run

_WORKS = {"rate-2k": Work(2000, is_shared=True), "rate-32k": Work(32_000, is_shared=True)}
ROWS = tuple(_WORKS)

_ADDED_SECONDS = 0.010
_RATES = [round(50 * 2 ** (step / 4)) for step in range(29)]
"""From 50 to 6,400 a second, each 19% above the one before."""
_FIRST_STEP, _STRIDE = 8, 4
# A p99 needs many requests, so a turn here is this many times as long as --seconds.
_TURN = 4
# A load generator that falls behind its schedule would give the router an easier rate.
_MOST_LATENESS = 1.05


def measure(run: Run, row: str) -> None:
    work = _WORKS[row]
    with started(run, ENVOY) as alone:
        p99_alone = cache(lambda rate: percentile(_turn(run, alone, work, rate).latencies, 0.99))
        for name in chosen_routers(run):
            with run.row(f"{row}, {name}"), started(run, name) as side, run.profiled(row, side.pid):
                side.hold(run.jobs.prefixes(work))
                side.measure(run.jobs.make(work, 32))
                passed: dict[int, list[TurnResult]] = {}
                rate = highest_rate(partial(_sustains, run, side, work, p99_alone, passed))
                _report(run, side, work, rate, passed.get(rate, []), p99_alone)


def _report(
    run: Run, side: Side, work: Work, rate: int, turns: list[TurnResult], p99_alone: Callable[[int], float]
) -> None:
    cells: dict[str, str | Samples | None] = {
        "Chat": str(work),
        "Side": side.label,
        "Requests a second": f"{rate:,}" if rate else f"under {_RATES[0]}",
        "Added to the p99, ms": [_added(each, p99_alone(rate)) * 1000 for each in turns],
        "Router cores": [each.router_cpu * rate for each in turns],
        "Envoy cores": [each.envoy_cpu * rate for each in turns],
    }
    run.report.add_row(f"The highest rate that adds at most {_ADDED_SECONDS * 1000:g} ms to the p99", cells)


def highest_rate(is_sustained: Callable[[int], bool]) -> int:
    """Doubles the rate until it fails, and then halves the gap. Returns 0 if even the lowest fails."""
    good, bad = -1, len(_RATES)
    step = _FIRST_STEP
    while bad - good > 1:
        good, bad = (step, bad) if is_sustained(_RATES[step]) else (good, step)
        step = min(good + _STRIDE, (good + bad) // 2) if bad < len(_RATES) else min(good + _STRIDE, bad - 1)
    return _RATES[good] if good >= 0 else 0


def _sustains(
    run: Run,
    side: Side,
    work: Work,
    p99_alone: Callable[[int], float],
    passed: dict[int, list[TurnResult]],
    rate: int,
) -> bool:
    """Most of the repeats must pass. They stop once that is settled, and those that pass go into `passed`."""
    repeats = run.options.repeats
    passes, failures = passed.setdefault(rate, []), 0
    while 2 * len(passes) <= repeats and 2 * failures < repeats:
        try:
            turn = _turn(run, side, work, rate)
            added = _added(turn, p99_alone(rate))
        except InvalidRun as invalid:
            run.say(f"{rate} a second: {invalid}")
            time.sleep(RECOVERY_SECONDS)
            failures += 1
            continue
        run.say(f"{side.label}, {rate} a second: {added * 1000:.1f} ms added")
        if added <= _ADDED_SECONDS:
            passes.append(turn)
        else:
            failures += 1
    return 2 * len(passes) > repeats


def _added(turn: TurnResult, p99_alone: float) -> float:
    return percentile(turn.latencies, 0.99) - p99_alone


def _turn(run: Run, side: Side, work: Work, rate: int) -> TurnResult:
    jobs = run.jobs.make(work, max(round(_TURN * run.options.seconds * rate), 100))

    async def drive(client: Client) -> list[float]:
        began = time.perf_counter()
        latencies = await client.at_rate(jobs, rate)
        if time.perf_counter() - began - max(latencies) > _MOST_LATENESS * len(jobs) / rate:
            raise InvalidRun("the load generator could not keep that rate")
        return latencies

    return side.measure(jobs, drive)
