"""Simulates each rule for when to split, on the same engines, for docs/benchmarks.md.

python -m bench.simulated.splitting --coding-agents TRACE
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import click

from bench.routing_table import TRACE_FILE, head, row, seconds
from fleetsim.engine.job import EngineSettings
from fleetsim.simulate.outcome import Outcome
from fleetsim.simulate.simulation import simulate
from fleetsim.simulate.split.rules import SPLIT_POLICIES
from fleetsim.simulate.traces import read_trace
from fleetsim.simulate.workload import Deployment, Workload
from fleetsim.simulate.workloads import FLEET, built_in

_CACHE_TOKENS = 1_000_000
_NO_ROLES = "no roles"
_CLOSE = 1.05


def workloads(trace: Path | None, fleet: Deployment, requests: int, seed: int) -> dict[str, Workload]:
    """The built-in ones keep their load for each engine. A small fleet gets half the trace."""

    def engines(block_size: int) -> Deployment:
        return replace(fleet, engine=EngineSettings(block_size, _CACHE_TOKENS // block_size))

    made = {}
    for name, count, block_size in (("chats", requests, 128), ("long-documents", requests // 3, 512)):
        calls = built_in(name, seed, count).calls
        for call in calls:
            call.at_s *= FLEET.endpoints / fleet.endpoints
        made[name] = Workload(calls, engines(block_size))
    if trace:
        read = read_trace(trace)
        calls = read.calls if fleet.endpoints >= FLEET.endpoints else read.calls[1::2]
        made["coding-agents"] = Workload(calls, engines(read.block_size))
    return made


def measure(workload: Workload, seed: int) -> dict[str, Outcome]:
    outcomes = {name: simulate(workload, policy, seed=seed) for name, policy in SPLIT_POLICIES.items()}
    all_alike = replace(workload, deployment=replace(workload.deployment, prefillers=0))
    return outcomes | {_NO_ROLES: simulate(all_alike, SPLIT_POLICIES["default"], seed=seed)}


def rows(name: str, outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    """Bold is where ours is over 5% behind the best of the other rules."""
    rivals = [each for policy, each in outcomes.items() if policy not in ("default", _NO_ROLES)]
    for policy, each in outcomes.items():
        times = {"ttft_mean_s": seconds(each.ttft_mean_s), "tpot_mean_s": f"{each.tpot_mean_s * 1000:.1f} ms"}
        if policy == "default":
            for time, text in times.items():
                ratio = getattr(each, time) / min(getattr(rival, time) for rival in rivals)
                times[time] = f"**{text}, {ratio:.2f}x**" if ratio > _CLOSE else f"{text}, {ratio:.2f}x"
        shares = f"{each.split_share:.0%}", f"{each.hit_rate:.1%}"
        yield row(
            name if policy == "default" else "", policy, *shares, *times.values(), seconds(each.e2e_mean_s)
        )


def together(results: Mapping[str, Mapping[str, Outcome]]) -> Iterator[str]:
    yield head("Our end-to-end time over that of", *results, "Geometric mean")
    for rival in [*SPLIT_POLICIES, _NO_ROLES]:
        if rival != "default":
            ratios = [each["default"].e2e_mean_s / each[rival].e2e_mean_s for each in results.values()]
            yield row(rival, *(f"{ratio:.2f}x" for ratio in (*ratios, geometric_mean(ratios))))


@click.command(help=__doc__)
@click.option("--coding-agents", type=TRACE_FILE, help="Below 8 engines, every second conversation is used.")
@click.option("--endpoints", type=click.IntRange(2), default=4, show_default=True)
@click.option("--prefillers", type=click.IntRange(1), default=1, show_default=True)
@click.option("--requests", type=click.IntRange(30), default=3000, show_default=True, help="Of the chats.")
@click.option("--seed", default=0, show_default=True)
def main(coding_agents: Path | None, endpoints: int, prefillers: int, requests: int, seed: int) -> None:
    if prefillers >= endpoints:
        raise click.UsageError("--prefillers must leave at least one engine to decode")
    fleet = Deployment(endpoints, prefillers=prefillers)
    click.echo(head("Workload", "Rule", "Split", "Hit rate", "Mean TTFT", "Mean TPOT", "End to end"))
    results = {}
    for name, workload in workloads(coding_agents, fleet, requests, seed).items():
        results[name] = measure(workload, seed)
        click.echo("\n".join(rows(name, results[name])))
    click.echo("\n".join(together(results)))


if __name__ == "__main__":
    main()
