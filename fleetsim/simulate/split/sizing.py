"""`simulate --prefillers best`: the same traffic with each number of prefill engines."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from extproc.cli.layout import table
from fleetsim.simulate.comparison import Trial
from fleetsim.simulate.outcome import Outcome
from fleetsim.simulate.sweep import Row
from fleetsim.simulate.workload import Deployment

_MOST_RUNS = 13
_LARGEST_SHARE = 0.75
# Another seed moves the end-to-end time by about this much, so a smaller gain is no reason for more roles.
_NOISE = 0.02


def divisions(base: Deployment) -> list[Deployment]:
    """From no prefillers up to three quarters of the fleet, in even steps."""
    most = int(base.endpoints * _LARGEST_SHARE)
    counts = {round(most * step / (_MOST_RUNS - 1)) for step in range(_MOST_RUNS)}
    return [replace(base, prefillers=count) for count in sorted(counts) if count or not base.must_split]


def division_rows(outcomes: Mapping[Trial, Outcome]) -> list[Row]:
    """Each policy's best row has the fewest prefillers of those with about the lowest end-to-end time."""
    rows: list[Row] = [
        {"policy": trial.policy, "prefillers": trial.deployment.prefillers, "is_best": False}
        | asdict(outcome)
        for trial, outcome in outcomes.items()
        if trial.deployment
    ]
    for policy in {row["policy"] for row in rows}:
        own = [row for row in rows if row["policy"] == policy]
        good_enough = min(row["e2e_mean_s"] for row in own) * (1 + _NOISE)
        good = (row for row in own if row["e2e_mean_s"] <= good_enough)
        min(good, key=lambda row: row["prefillers"])["is_best"] = True
    return rows


def division_lines(rows: Sequence[Row], endpoints: int) -> list[str]:
    headings = [
        "policy",
        "prefill",
        "decode",
        "split",
        "hit rate",
        "TTFT mean",
        "p99",
        "TPOT",
        "end to end",
        "",
    ]
    cells = (
        (
            *(row["policy"], row["prefillers"], endpoints - row["prefillers"], f"{row['split_share']:.0%}"),
            *(f"{row['hit_rate']:.1%}", f"{row['ttft_mean_s']:.3f} s", f"{row['ttft_p99_s']:.3f} s"),
            *(f"{row['tpot_mean_s'] * 1000:.1f} ms", f"{row['e2e_mean_s']:.2f} s"),
            "best" if row["is_best"] else "",
        )
        for row in rows
    )
    best = next(row for row in rows if row["is_best"])
    answer = (
        f"With {best['policy']}, {best['prefillers'] or 'none'} of the {endpoints} engines should prefill: "
        f"that is the fewest within {_NOISE:.0%} of the lowest end-to-end time."
    )
    return [*table(headings, cells), answer]
