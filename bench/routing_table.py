"""Simulates every policy on every workload, from 50% to 120% of capacity, and prints the docs' tables.

python -m bench.routing_table --mooncake TRACE --synthetic TRACE --coding-agents TRACE --plot docs/routing.png
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean

import click

from fleetsim.engine.job import EngineSettings
from fleetsim.simulate.outcome import Outcome
from fleetsim.simulate.plot import draw
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.simulation import simulate
from fleetsim.simulate.traces import read_trace
from fleetsim.simulate.workload import Deployment, Workload
from fleetsim.simulate.workloads import REQUESTS, built_in

# Requests a second on eight engines. They are fixed, so that a change to a policy does not move the loads.
CAPACITY = {
    "mooncake": 4.17,
    "synthetic": 4.46,
    "shared-prefix": 16,
    "full-caches": 12.7,
    "hot-prefix": 11.5,
    "agents": 24.3,
    "burst": 39.6,
    "no-sharing": 24.9,
    "chats": 37,
    "joining-engine": 37,
    "slow-engine": 34,
}
LOADS = (0.5, 0.8, 1.0, 1.2)
TRACE_PREFILL_RATES = {"coding-agents": 15_000, "mooncake": 5500, "synthetic": 5500}
RULES = (
    *("random", "round-robin", "least-request", "prefix-only"),
    *("weighted", "sticky", "dynamo", "lmetric", "sglang"),
)
OTHER_RIVALS = ("three-constants", "llm-d-queue", "dynamo-queue")
TIMES = {"ttft_mean_s": "TTFT mean", "ttft_p90_s": "p90", "ttft_p99_s": "p99", "e2e_mean_s": "End to end"}
_QUIET_SPEED = 0.005

Runs = Mapping[str, Sequence[Outcome]]
"""For each policy, one outcome for each seed."""


@dataclass(frozen=True)
class Case:
    name: str
    trace: Path | None = None
    requests: int = REQUESTS
    load: float | None = None
    """A share of the capacity. None keeps the workload's own rate."""
    speed: float = 1.0
    endpoints: int = 8
    routers: int = 1
    sees_ends: bool = True


@lru_cache(maxsize=3)
def _workload(name: str, trace: Path | None, requests: int, seed: int) -> Workload:
    if trace is None:
        return built_in(name, seed, requests)
    read = read_trace(trace)
    engine = EngineSettings(read.block_size, 1_000_000 // read.block_size, TRACE_PREFILL_RATES[name])
    return Workload(read.calls, Deployment(engine=engine))


def run(case: Case, policy: str, seed: int) -> Outcome:
    workload = _workload(case.name, case.trace, case.requests, 0 if case.trace else seed)
    deployment = replace(workload.deployment, endpoints=case.endpoints, routers=case.routers)
    deployment = replace(deployment, sees_ends=case.sees_ends)
    speed = case.speed
    if case.load and workload.rate:
        speed = CAPACITY[case.name] * case.endpoints / 8 * case.load / workload.rate
    return simulate(Workload(workload.calls, deployment), POLICIES[policy], speed, seed)


def measure(case: Case, policies: Sequence[str], seeds: Sequence[int]) -> Runs:
    with ProcessPoolExecutor() as pool:
        futures = {policy: [pool.submit(run, case, policy, seed) for seed in seeds] for policy in policies}
        return {policy: [future.result() for future in each] for policy, each in futures.items()}


def mean(runs: Runs, policy: str, figure: str) -> float:
    return fmean(getattr(outcome, figure) for outcome in runs[policy])


def _is_behind(ours: float, theirs: float) -> bool:
    return ours > max(theirs * 1.05, theirs + 0.01)


def seconds(time: float) -> str:
    return f"{time:.3g} s" if time < 100 else f"{time:,.0f} s"


def row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def head(*cells: str) -> str:
    return f"\n{row(*cells)}\n|{'---|' * len(cells)}"


def _label(case: Case) -> str:
    return f"{case.name}, {case.load:.0%}" if case.load else case.name


def against_rules(results: Mapping[Case, Runs]) -> Iterator[str]:
    """Each time is ours, with its ratio to the best rule's. Bold is more than 5% and 10 ms behind."""
    yield head("Workload, load", *TIMES.values(), "Hit rate", "Fastest rival", "Its hit rate")
    for case, runs in results.items():
        rules = [name for name in RULES if name in runs]
        cells = []
        for time in TIMES:
            ours, best = mean(runs, "default", time), min(mean(runs, name, time) for name in rules)
            text = f"{seconds(ours)}, {ours / best:.2f}x"
            cells.append(f"**{text}**" if _is_behind(ours, best) else text)
        fastest = min(rules, key=lambda name: mean(runs, name, "ttft_mean_s"))
        hits = (f"{mean(runs, name, 'hit_rate'):.1%}" for name in ("default", fastest))
        yield row(_label(case), *cells, next(hits), fastest, next(hits))


def where_others_win(results: Mapping[Case, Runs]) -> Iterator[str]:
    yield head("Rival", "Workload, load", "Where it is ahead, as a share of our time", "It refused")
    for rival in OTHER_RIVALS:
        for case, runs in results.items():
            if rival not in runs:
                continue
            pairs = {title: (mean(runs, "default", t), mean(runs, rival, t)) for t, title in TIMES.items()}
            wins = [f"{title} {it / we:.2f}x" for title, (we, it) in pairs.items() if _is_behind(we, it)]
            if wins:
                yield row(rival, _label(case), ", ".join(wins), f"{mean(runs, rival, 'refused'):,.0f}")


def quiet_tenant(requests: int, seeds: Sequence[int]) -> Iterator[str]:
    case = Case("quiet-tenant", requests=requests)
    idle = measure(replace(case, speed=_QUIET_SPEED), ["default"], seeds)
    flooded = measure(case, ["default", "no-queue", "weighted", "lmetric", *OTHER_RIVALS[1:]], seeds)
    yield head("Policy", "Quiet tenant's TTFT p50", "p99", "Output tokens/s", "Refused")
    for name, outcomes in {"default, idle fleet": idle["default"], **flooded}.items():
        quiet = [outcome.tenants["quiet"] for outcome in outcomes]
        p50, p99 = (
            fmean(each.ttft_p50_s or 0 for each in quiet),
            fmean(each.ttft_p99_s or 0 for each in quiet),
        )
        output, refused = fmean(o.output_tokens_per_s for o in outcomes), fmean(o.refused for o in outcomes)
        yield row(name, f"{p50:.3g} s", f"{p99:.3g} s", f"{output:,.0f}", f"{refused:,.0f}")


def deployments(results: Mapping[Case, Runs], seeds: Sequence[int]) -> Iterator[str]:
    """Mean TTFT in other deployments, as a ratio to one replica that queues and sees requests end."""
    yield head("Workload, load", "No queue", "Behind a gateway", "Three replicas")
    for case, runs in results.items():
        if case.load not in (None, 0.8) or case.name in ("joining-engine", "slow-engine"):
            continue
        variants = [
            (case, "no-queue"),
            (replace(case, sees_ends=False), "default"),
            (replace(case, routers=3), "default"),
        ]
        times = [mean(measure(each, [policy], seeds), policy, "ttft_mean_s") for each, policy in variants]
        yield row(_label(case), *(f"{time / mean(runs, 'default', 'ttft_mean_s'):.2f}x" for time in times))


def cases(traces: Mapping[str, Path | None], requests: int) -> Iterator[Case]:
    if traces["coding-agents"]:
        yield Case("coding-agents", traces["coding-agents"])
    for name in CAPACITY:
        if name not in traces or traces[name]:
            loads = sorted({*LOADS, 1.1}) if name == "mooncake" else LOADS
            yield from (Case(name, traces.get(name), requests, load) for load in loads)


def plot_results(path: Path, results: Mapping[Case, Runs]) -> None:
    panels: dict[str, dict[str, dict[float, float]]] = {}
    for case, runs in results.items():
        if case.load:
            curves = panels.setdefault(case.name, {"default": {}, "best rival": {}})
            rate = CAPACITY[case.name] * case.load
            curves["default"][rate] = mean(runs, "default", "ttft_mean_s")
            curves["best rival"][rate] = min(
                mean(runs, name, "ttft_mean_s") for name in RULES if name in runs
            )
    draw(path, panels)


TRACE_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.option("--mooncake", "trace", type=TRACE_FILE, help="Mooncake's conversation trace.")
@click.option("--synthetic", type=TRACE_FILE, help="Mooncake's synthetic trace.")
@click.option("--coding-agents", type=TRACE_FILE, help="A trace of coding agents' conversations.")
@click.option("--requests", default=REQUESTS, show_default=True, help="Of each built-in workload.")
@click.option("--seed", default=0, show_default=True, help="The first seed.")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="How many to average.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path))
def main(
    trace: Path | None,
    synthetic: Path | None,
    coding_agents: Path | None,
    requests: int,
    seed: int,
    seeds: int,
    plot: Path | None,
) -> None:
    all_seeds = range(seed, seed + seeds)
    results = {}
    for case in cases({"coding-agents": coding_agents, "mooncake": trace, "synthetic": synthetic}, requests):
        results[case] = measure(case, ["default", *RULES, *OTHER_RIVALS], all_seeds)
        click.echo(f"{_label(case)} is done.", err=True)
    if plot:
        plot_results(plot, results)
    for table in (
        against_rules(results),
        where_others_win(results),
        quiet_tenant(requests, all_seeds),
        deployments(results, all_seeds),
    ):
        click.echo("\n".join(table))


if __name__ == "__main__":
    main()
