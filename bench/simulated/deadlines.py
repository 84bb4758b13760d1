"""How many requests meet a TTFT target, when a third of the traffic has one and the fleet is overloaded.

python -m bench.simulated.deadlines --traces FOLDER

Each workload runs at 110% of its capacity, with and without targets. For agents, capacity is the load that
`bench.simulated.agents` finds. For the others it is the rate at which a flooded fleet answers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import click

from bench.routing_table import TRACE_FOLDER, head, row
from bench.simulated import agents
from fleetsim.simulate.production import Production
from fleetsim.simulate.simulation import Simulation
from fleetsim.simulate.workload import Call, Workload
from fleetsim.simulate.workloads import built_in

_OVERLOAD = 1.1
_FLOOD = 4


def _with_target(call: Call, target_s: float) -> Call:
    turns = [replace(turn, target_s=target_s) for turn in call.later_turns]
    return replace(call, target_s=target_s, later_turns=turns)


def run(workload: Workload, speed: float, seed: int, target_s: float, is_told: bool) -> tuple[float, float]:
    """The share of every third conversation's requests that meet the target, and output tokens a second."""
    calls = [
        _with_target(call, target_s) if is_told and not number % 3 else call
        for number, call in enumerate(workload.calls)
    ]
    simulation = Simulation(replace(workload, calls=calls), Production, speed, seed)
    outcome = simulation.run()
    timings = [each for each in simulation.timings if not each.conversation % 3]
    met = fmean((each.first_token_at or 1e9) - each.arrived_at <= target_s for each in timings)
    return met, outcome.output_tokens_per_s


def _capacity(workload: Workload) -> float:
    """As a multiple of the workload's own rate."""
    simulation = Simulation(workload, Production, _FLOOD)
    simulation.run()
    ends = sorted(each.ended_at for each in simulation.timings)
    middle = ends[len(ends) // 4 : -len(ends) // 4]
    return len(middle) / (middle[-1] - middle[0]) / (workload.rate or 1)


@click.command(help=__doc__)
@click.option("--traces", type=TRACE_FOLDER, required=True)
@click.option("--carried", type=float, nargs=2, required=True, help="Sessions a minute, for both traces.")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="How many to average.")
def main(traces: Path, carried: tuple[float, float], seeds: int) -> None:
    cases: list[tuple[str, Callable[[int], Workload], float, float]] = [
        (trace, partial(agents.workload, agents.Case(trace, "report"), traces), rate, 10)
        for trace, rate in zip(agents.TRACES, carried, strict=True)
    ]
    cases += [
        (name, partial(built_in, name), _capacity(built_in(name)), 2) for name in ("chats", "no-sharing")
    ]
    click.echo(head("Workload", "Target", "Met", "Met if not told", "Throughput, over not told"))
    for name, make, capacity, target_s in cases:
        told, untold = (
            [run(make(seed), _OVERLOAD * capacity, seed, target_s, is_told) for seed in range(seeds)]
            for is_told in (True, False)
        )
        met = (f"{fmean(share for share, _ in each):.1%}" for each in (told, untold))
        throughput = fmean(ours / other for (_, ours), (_, other) in zip(told, untold, strict=True))
        click.echo(row(f"`{name}`", f"{target_s} s", *met, f"{throughput:.2f}x"))


if __name__ == "__main__":
    main()
