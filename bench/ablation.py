"""Removes each constant of the routing rule in turn, and prints what that costs.

python -m bench.ablation --mooncake TRACE --synthetic TRACE --coding-agents TRACE
"""

import math
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

import click

from bench.routing_table import CAPACITY, TRACE_FILE, Case, run
from fleetsim.simulate.outcome import Outcome

# The rule was tuned with neither this seed nor this fleet size.
SEED = 20
ENDPOINTS = 9
LOAD = 0.9
TIMES = {"ttft_mean_s": "TTFT mean", "ttft_p90_s": "TTFT p90", "e2e_mean_s": "end to end"}
REMOVALS = {
    "The weight of `queued`": ("scorer.policy._QUEUE", 1),
    "The stall of running requests": ("scorer.policy._INTERFERENCE", 0),
    "Affinity": ("scorer.policy._AFFINITY", 0),
    "Popularity": ("scorer.policy._POPULARITY", 0),
    "Cache use": ("scorer.policy._CACHE_USE", 0),
    "Slowness": ("scorer.pace._MOST_DIFFERENCE", 1),
    "Forgetting old speeds": ("scorer.pace._MEMORY_TOKENS", math.inf),
}


def run_all(cases: list[Case], removal: tuple[str, float] | None = None) -> list[Outcome]:
    if removal is None:
        return [run(case, "default", SEED) for case in cases]
    with patch(*removal):
        return run_all(cases)


@click.command(help=__doc__)
@click.option("--mooncake", type=TRACE_FILE)
@click.option("--synthetic", type=TRACE_FILE)
@click.option("--coding-agents", type=TRACE_FILE)
def main(mooncake: Path | None, synthetic: Path | None, coding_agents: Path | None) -> None:
    traces = {"mooncake": mooncake, "synthetic": synthetic}
    names = [name for name in CAPACITY if name not in traces or traces[name]]
    cases = [Case(name, traces.get(name), load=LOAD, endpoints=ENDPOINTS) for name in names]
    if coding_agents:
        cases.append(Case("coding-agents", coding_agents, endpoints=ENDPOINTS))
    whole = run_all(cases)
    click.echo("| Without | Mean TTFT | End to end | Worst case |\n|---|---|---|---|")
    for title, removal in REMOVALS.items():
        ratios = {
            (case.name, time): getattr(without, time) / getattr(outcome, time)
            for case, outcome, without in zip(cases, whole, run_all(cases, removal), strict=True)
            for time in TIMES
        }
        ttft, e2e = (geometric_mean(ratios[c.name, t] for c in cases) for t in ("ttft_mean_s", "e2e_mean_s"))
        name, time = max(ratios, key=ratios.__getitem__)
        click.echo(
            f"| {title} | {ttft:.2f}x | {e2e:.2f}x | {ratios[name, time]:.2f}x, {TIMES[time]} on {name} |"
        )


if __name__ == "__main__":
    main()
