"""Draws mean TTFT against load."""

from collections.abc import Mapping
from pathlib import Path

Curves = Mapping[str, Mapping[float, float]]
"""For each policy, the mean TTFT at each rate."""


def draw(path: Path, panels: Mapping[str, Curves]) -> None:
    """One panel for each workload. The format follows from the file's suffix."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    columns = min(3, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(2 + 4.5 * columns, 0.5 + 3.5 * rows), layout="constrained")
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for policy, curve in curves.items():
            rates, seconds = zip(*sorted(curve.items()), strict=True)
            if policy == "default":
                axes.plot(rates, seconds, "o-", color="black", linewidth=2.5, zorder=3, label="prefixroute")
            else:
                axes.plot(rates, seconds, ".-", linewidth=1, label=policy)
        axes.set(xlabel="requests a second", ylabel="mean TTFT, s", yscale="log")
        axes.set_title(title, parse_math=False)
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", title="simulated")
    figure.savefig(path, dpi=80)
