"""`simulate --sweep`: the same traffic on more or fewer engines, and on larger caches."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from extproc.cli.layout import table
from fleetsim.simulate.comparison import Trial
from fleetsim.simulate.outcome import Outcome
from fleetsim.simulate.workload import Deployment

_CACHE_FACTORS = (1, 2, 4)

Row = dict[str, Any]


def variations(base: Deployment) -> list[Deployment]:
    now = base.endpoints
    return [
        replace(
            base, endpoints=count, engine=replace(base.engine, num_blocks=base.engine.num_blocks * factor)
        )
        for count in sorted({max(now - 2, base.prefillers + 1), now, now + 2, 2 * now})
        for factor in _CACHE_FACTORS
    ]


def sweep_rows(outcomes: Mapping[Trial, Outcome], base: Deployment) -> list[Row]:
    rows = []
    for trial, outcome in outcomes.items():
        deployment = trial.deployment or base
        cache_tokens = deployment.engine.num_blocks * deployment.engine.block_size
        setup = {"policy": trial.policy, "endpoints": deployment.endpoints, "cache_tokens": cache_tokens}
        rows.append(setup | {"is_base": deployment == base} | asdict(outcome))
    return rows


def sweep_lines(rows: Sequence[Row]) -> list[str]:
    headings = ["policy", "engines", "cache of each", "hit rate", "TTFT mean", "p99", "refused", ""]
    cells = (
        (
            *(row["policy"], row["endpoints"], f"{row['cache_tokens']:,}", f"{row['hit_rate']:.1%}"),
            *(f"{row['ttft_mean_s']:.3f} s", f"{row['ttft_p99_s']:.3f} s", f"{row['refused']:,}"),
            "your fleet" if row["is_base"] else "",
        )
        for row in rows
    )
    return table(headings, cells)


def draw_sweep(path: Path, rows: Sequence[Row]) -> None:
    from matplotlib import ticker
    from matplotlib.figure import Figure

    curves: dict[str, list[Row]] = {}
    for row in rows:
        curves.setdefault(f"{row['policy']}, {row['cache_tokens']:,} tokens each", []).append(row)
    figure = Figure(figsize=(12, 4), layout="constrained")
    hits, times = figure.subplots(1, 2)
    for axes, key, label in ((hits, "hit_rate", "hit rate"), (times, "ttft_mean_s", "mean TTFT, s")):
        for name, curve in curves.items():
            axes.plot([row["endpoints"] for row in curve], [row[key] for row in curve], "o-", label=name)
        axes.set(xlabel="engines", ylabel=label, xticks=sorted({row["endpoints"] for row in rows}))
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    hits.set_ylim(top=1)
    hits.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    figure.legend(*hits.get_legend_handles_labels(), loc="outside right upper", title="simulated")
    figure.savefig(path, dpi=80)
