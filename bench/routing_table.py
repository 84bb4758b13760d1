"""Simulates every policy on every workload at 50%, 80% and 95% of the best one's capacity.

python -m bench.routing_table --mooncake TRACE --plot docs/routing.png
"""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from fleetsim.engine.job import EngineSettings
from fleetsim.simulate.outcome import Outcome
from fleetsim.simulate.plot import draw
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.simulation import Simulation, pooled_hit_rate, simulate
from fleetsim.simulate.traces import read_trace
from fleetsim.simulate.workload import Deployment, Workload
from fleetsim.simulate.workloads import RAMP_REQUESTS, REQUESTS, WORKLOADS, built_in

LOADS = (0.5, 0.8, 0.95)
TIMES = ("ttft_mean_s", "ttft_p90_s", "e2e_mean_s")
_MOST_SLOWDOWN = 10
_QUIET_SPEED = 0.2
_LEAST_KEPT_UP = 0.9
_PRECISION = 1.02
_RAMP = "shared-prefix-ramp"


@dataclass
class WorkloadResult:
    name: str
    capacity: float
    """Requests a second."""
    pooled_hit_rate: float
    outcomes: dict[float, dict[str, Outcome]]


def mooncake(path: Path) -> Workload:
    trace = read_trace(path)
    engine = EngineSettings(trace.block_size, 1_000_000 // trace.block_size, prefill_rate=5500)
    return Workload(trace.calls, Deployment(engine=engine))


def best_speed(workload: Workload) -> float:
    """The highest multiple of the workload's rate at which some policy keeps the mean first-token time
    under ten times that of a quiet fleet, and keeps up. Chats wait for answers, so they need both tests."""
    limit = _MOST_SLOWDOWN * simulate(workload, POLICIES["sticky"], _QUIET_SPEED).ttft_mean_s

    def sustains(policy: str, speed: float) -> bool:
        simulation = Simulation(workload, POLICIES[policy], speed)
        is_in_time = simulation.run().ttft_mean_s <= limit
        times = sorted(each.ended_at for each in simulation.timings)
        middle_half_s = times[3 * len(times) // 4] - times[len(times) // 4]
        return is_in_time and len(times) / 2 / middle_half_s >= _LEAST_KEPT_UP * speed * (workload.rate or 0)

    best = 0.5
    for policy in POLICIES:
        if not sustains(policy, best * _PRECISION):
            continue
        best *= _PRECISION
        step = 2.0 if policy == "default" else 1.1
        while sustains(policy, best * step):
            best *= step
        while (step := step**0.5) > _PRECISION**0.5:
            if sustains(policy, best * step):
                best *= step
    return best


def measure(name: str, trace: Path | None, requests: int, seed: int) -> WorkloadResult:
    workload = mooncake(trace) if trace and name == "mooncake" else built_in(name, seed, requests)
    speed = best_speed(workload)
    outcomes = {
        load: {policy: simulate(workload, POLICIES[policy], speed * load, seed) for policy in POLICIES}
        for load in LOADS
    }
    click.echo(f"{name} is done.", err=True)
    return WorkloadResult(name, speed * (workload.rate or 0), pooled_hit_rate(workload), outcomes)


def cell(outcomes: dict[str, Outcome], time: str) -> str:
    """Ours, then the best rival's. Bold where we are more than 5% and 10 ms behind."""
    ours = getattr(outcomes["default"], time)
    best, rival = min((getattr(each, time), name) for name, each in outcomes.items() if name != "default")
    text = f"{ours:.3g} / {best:.3g} {rival}"
    return f"**{text}**" if ours > max(best * 1.05, best + 0.01) else text


def print_table(results: list[WorkloadResult]) -> None:
    print("| Workload, capacity | Load | Hit rate / pooled | First token, s | Its p90, s | End to end, s |")
    print("|---|---|---|---|---|---|")
    for result in results:
        for load, outcomes in result.outcomes.items():
            name = f"{result.name}, {result.capacity:.3g}/s" if load == LOADS[0] else ""
            hits = f"{outcomes['default'].hit_rate:.1%} / {result.pooled_hit_rate:.1%}"
            print(
                "|", " | ".join([name, f"{load:.0%}", hits, *(cell(outcomes, time) for time in TIMES)]), "|"
            )


@click.command(help=__doc__)
@click.option("--mooncake", "trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--requests", default=REQUESTS, show_default=True, help="Of each built-in workload.")
@click.option("--seed", default=0, show_default=True)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path))
def main(trace: Path | None, requests: int, seed: int, plot: Path | None) -> None:
    names = [*(["mooncake"] if trace else []), *(name for name in WORKLOADS if name != _RAMP)]
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(partial(measure, trace=trace, requests=requests, seed=seed), names))
    print_table(results)
    if trace:
        outcomes = results[0].outcomes[LOADS[-1]]
        ours, weighted = (outcomes[policy].ttft_mean_s for policy in ("default", "weighted"))
        print(f"\nMooncake at {LOADS[-1]:.0%}: first token {ours:.3g} s, weighted {weighted:.3g} s.")
    ramp = built_in(_RAMP, seed, RAMP_REQUESTS * requests // REQUESTS)
    for policy in ("default", "weighted", "random"):
        print(f"{_RAMP}, {policy}: {simulate(ramp, POLICIES[policy]).output_tokens_per_s:,.0f} tokens/s out.")
    if plot:
        draw(plot, {result.name: _curves(result) for result in results})


def _curves(result: WorkloadResult) -> dict[str, dict[float, float]]:
    return {
        policy: {result.capacity * load: each[policy].ttft_mean_s for load, each in result.outcomes.items()}
        for policy in POLICIES
    }


if __name__ == "__main__":
    main()
