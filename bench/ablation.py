"""Removes each constant of the routing rule in turn, and prints what that costs.

python -m bench.ablation --traces FOLDER
"""

from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

import click

from bench.routing_table import BUILT_IN, CODING_AGENTS, MOONCAKE, TRACE_FOLDER, run
from fleetsim.simulate.outcome import Outcome

# The rule was tuned with neither this seed nor this fleet size.
SEED = 20
ENDPOINTS = 9
TIMES = {"ttft_mean_s": "TTFT mean", "ttft_p90_s": "TTFT p90", "e2e_mean_s": "end to end"}
CASES = [
    replace(case, endpoints=ENDPOINTS, speed=case.speed * ENDPOINTS / case.endpoints)
    for case in (*MOONCAKE[1::2], CODING_AGENTS, *BUILT_IN)
]
REMOVALS = {
    "The start of a wait": ("scorer.policy._PROMPTNESS", 0),
    "Its length among sessions": ("scorer.policy._SESSION_WAIT", 0),
    "Crowding": ("scorer.policy._CROWDING", 0),
    "The stall's weight": ("scorer.policy._STALL", 1),
    "Followers": ("scorer.policy._FOLLOWERS", 0),
    "A second copy": ("scorer.policy._COPY", 0),
    "Popularity": ("scorer.policy._POPULARITY", 0),
    "Stretch": ("scorer.load._MOST_BUSY", 0),
    "Shortest first": ("scorer.router._AGING", 0),
}


def run_all(traces: Path, removal: tuple[str, float] | None = None) -> list[Outcome]:
    if removal is None:
        return [run(case, traces, seed=SEED) for case in CASES]
    with patch(*removal):
        return run_all(traces)


@click.command(help=__doc__)
@click.option("--traces", type=TRACE_FOLDER, required=True)
def main(traces: Path) -> None:
    whole = run_all(traces)
    click.echo("| Without | Mean TTFT | End to end | Worst case |\n|---|---|---|---|")
    for title, removal in REMOVALS.items():
        ratios = {
            (case.name, time): getattr(without, time) / getattr(outcome, time)
            for case, outcome, without in zip(CASES, whole, run_all(traces, removal), strict=True)
            for time in TIMES
        }
        ttft, e2e = (geometric_mean(ratios[c.name, t] for c in CASES) for t in ("ttft_mean_s", "e2e_mean_s"))
        name, time = max(ratios, key=ratios.__getitem__)
        click.echo(
            f"| {title} | {ttft:.2f}x | {e2e:.2f}x | {ratios[name, time]:.2f}x, {TIMES[time]} on {name} |"
        )


if __name__ == "__main__":
    main()
