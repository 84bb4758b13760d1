"""`simulate --ttft-target`: the fewest engines that meet a target, for a multiple of a trace's traffic."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import count, takewhile

import numpy as np

from extproc.cli.layout import table
from fleetsim.simulate.outcome import Outcome, Timing
from fleetsim.simulate.policy import Policy
from fleetsim.simulate.simulation import Simulation
from fleetsim.simulate.sweep import Row
from fleetsim.simulate.workload import Call, Workload

MAX_ENDPOINTS = 4096
# A prefix that opens this many conversations, and this share of them, is common to all traffic.
_LEAST_COMMON, _COMMON_SHARE = 8, 0.01
_ANSWERS_A_CHECK = 100


def multiplied(workload: Workload, times: float) -> Workload:
    """More users of the same kind. To play a trace faster would not add conversations, only crowd them.

    The copies of the trace share only its common prefixes. Each starts at another point, and wraps around.
    """
    size, copies, span = workload.deployment.engine.block_size, math.ceil(times), workload.calls[-1].at_s
    opened = Counter(block for call in workload.calls for block in call.job(size).hashes)
    least = max(_LEAST_COMMON, _COMMON_SHARE * len(workload.calls))

    @cache
    def common_tokens(call: Call) -> int:
        return size * len(list(takewhile(lambda block: opened[block] >= least, call.job(size).hashes)))

    calls = []
    for number in range(copies):
        for call in workload.calls:
            at_s = (call.at_s + span * number / copies) % span if number and span else call.at_s
            calls.append(replace(call.copy(number, common_tokens), at_s=at_s * copies / times))
    return replace(workload, calls=sorted(calls, key=lambda call: call.at_s))


class _Missed(Exception):
    pass


def run_within(
    workload: Workload, policy: type[Policy], speed: float, seed: int, limits: Mapping[float, float]
) -> tuple[Outcome | None, list[Timing]]:
    """`limits` has seconds of TTFT by percentile. An overloaded fleet is slow to simulate, so the run stops,
    with no outcome, as soon as it is sure to exceed one."""
    answers, requests = count(1), workload.requests

    def check() -> None:
        if not next(answers) % _ANSWERS_A_CHECK:
            ttfts = np.array([(each.first_token_at or 0) - each.arrived_at for each in simulation.timings])
            for percentile, seconds in limits.items():
                if (ttfts > seconds).sum() > (1 - percentile / 100) * requests + 1:
                    raise _Missed

    simulation = Simulation(workload, policy, speed, seed, check)
    try:
        return simulation.run(), simulation.timings
    except _Missed:
        return None, simulation.timings


def fewest_engines(
    workload: Workload,
    policy: type[Policy],
    speed: float,
    seed: int,
    percentile: float,
    target_s: float,
    on_run: Callable[[int, bool], None],
) -> Row:
    """Doubles the workload's own number until it is enough, and then bisects. A refusal misses the target."""
    too_few, endpoints = 0, workload.deployment.endpoints
    found: Row = {"endpoints": None}
    if np.percentile(_least_ttfts(workload), percentile, method="inverted_cdf") > target_s:
        return found
    while endpoints > too_few:
        sized = replace(workload, deployment=replace(workload.deployment, endpoints=endpoints))
        outcome, timings = run_within(sized, policy, speed, seed, {percentile: target_s})
        ttfts = [(each.first_token_at or math.inf) - each.arrived_at for each in timings]
        ttft_s = float(np.percentile(ttfts, percentile, method="inverted_cdf"))
        if outcome and ttft_s <= target_s:
            found = {"endpoints": endpoints, "ttft_s": ttft_s} | asdict(outcome)
        else:
            too_few = endpoints
        on_run(endpoints, too_few < endpoints)
        if found["endpoints"]:
            endpoints = (too_few + found["endpoints"]) // 2
        elif endpoints < len(workload.calls):
            endpoints = min(2 * endpoints, MAX_ENDPOINTS)
    return found


def _least_ttfts(workload: Workload) -> list[float]:
    """On an idle engine that has cached all that came before."""
    engine, seen, ttfts = workload.deployment.engine, set[int](), []
    for _, call in sorted(workload.turns(), key=lambda turn: turn[0]):
        hashes = call.job(engine.block_size).hashes
        cached = engine.block_size * len(list(takewhile(seen.__contains__, hashes)))
        ttfts.append(engine.seconds_alone(call.prompt_length) - engine.seconds_alone(cached))
        seen.update(hashes)
    return ttfts


def capacity_lines(rows: Sequence[Row], percentile: float, target_s: float) -> list[str]:
    def cells(row: Row) -> tuple[object, ...]:
        setup = row["policy"], f"{row['host_cache_tokens']:,}"
        if not row["endpoints"]:
            return *setup, "none", "-", "-", "-"
        figures = f"{row['ttft_s']:.3g} s", f"{row['hit_rate']:.1%}", f"{row['tpot_mean_s'] * 1000:.0f} ms"
        return *setup, row["endpoints"], *figures

    headings = ["policy", "CPU tier of each", "engines", f"TTFT p{percentile:g}", "hit rate", "TPOT"]
    lines = [f"The fewest engines for a TTFT p{percentile:g} of {target_s:g} s:"]
    lines += table(headings, map(cells, rows))
    if not all(row["endpoints"] for row in rows):
        lines.append("With `none`, even idle engines miss the target. Raise it, or lower --ttft-percentile.")
    return lines
