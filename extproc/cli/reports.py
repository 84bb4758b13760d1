"""What `explain`, `status` and `doctor` print."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from extproc.cli.findings import Finding
from extproc.logs import printable

_Answer = dict[str, Any]
"""The JSON from an admin route. The router may be of an older release, which lacks the newer keys."""


def _console() -> Console:
    # Markup is off, so that brackets in a prompt or an address stay text. Output to a pipe is not wrapped.
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)


def _print_table(headings: list[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*("-" if cell is None else printable(cell) for cell in row))
    _console().print(table)


def _say(line: str = "") -> None:
    _console().print(line, soft_wrap=True)


def print_explanation(answer: _Answer) -> None:
    _say(f"{answer['prompt_tokens']} prompt tokens\n")
    _print_table(
        ["", "endpoint", "cached", "with bookings", "score", "in flight", "queued tokens", "cost"],
        (
            (
                "*" if row["address"] == answer["picked"] else "",
                row["address"] + (f" rank {row['rank']}" if row["rank"] else ""),
                row["cached_tokens"],
                row["expected_tokens"],
                f"{row['score']:.2f}",
                row["in_flight"],
                row["queued_tokens"],
                (row.get("skipped") or "not a candidate") if row["cost"] is None else f"{row['cost']:.6g}",
            )
            for row in answer["endpoints"]
        ),
    )
    _say(f"\nPicked {answer['picked'] or 'none'}: {answer['why']}.")


def print_comparison(answer: _Answer) -> None:
    shared, first, second = answer["shared_tokens"], answer["first_tokens"], answer["second_tokens"]
    if answer["differs_in"]:
        _say(f"The requests differ in {' and '.join(answer['differs_in'])}, so they share no blocks.")
    elif shared == min(first, second):
        _say(f"The prompts never part: they have {first} and {second} tokens, and share {shared}.")
        return
    else:
        _say(f"The prompts part after {shared} tokens.")
        for label, key in (("both", "before"), ("first", "first"), ("second", "second")):
            if answer[key] is not None:
                _say(f"  {label:<7}{printable(json.dumps(answer[key], ensure_ascii=False))}")
    _say(f"That costs the second request up to {min(first, second) - shared} of its {second} tokens.")


def print_status(answer: _Answer) -> None:
    _print_table(
        [
            "endpoint",
            "health",
            "models",
            "events",
            "blocks",
            "in flight",
            "requests",
            "4xx",
            "5xx",
            "hit rate",
            "problems",
        ],
        (
            (
                row["address"] + (f" ({row['ranks']} ranks)" if row["ranks"] > 1 else ""),
                row["health"] + ", draining" * row["drain"] + ", ejected" * bool(row.get("ejected")),
                ", ".join(row["models"][:3] + ["..."] * (len(row["models"]) > 3)) or None,
                "connected" if row["events_connected"] else "none",
                f"{row['blocks']} x {row['block_size']}" if row["block_size"] else 0,
                row["in_flight"],
                row["requests"],
                row.get("responses", {}).get("4xx"),
                row.get("responses", {}).get("5xx"),
                None if row["hit_rate"] is None else f"{row['hit_rate']:.1%}",
                ", ".join(row["problems"]) or None,
            )
            for row in answer["endpoints"]
        ),
    )
    if queue := answer.get("queue"):
        _say(f"\nQueue: {queue['requests']} requests wait. The fleet is {queue['saturation']:.0%} saturated.")
    for problem in answer.get("problems", ()):
        _say(f"Problem: {printable(problem)}")


def print_findings(findings: list[Finding]) -> None:
    _print_table(
        ["endpoint", "check", "result", "found", "fix"],
        ((each.endpoint, each.check, each.result, each.found, each.fix or "") for each in findings),
    )
    failed = sum(bool(each.fix) for each in findings)
    skipped = sum(each.result == "skipped" for each in findings)
    summary = f"{failed} of {len(findings)} checks failed." if failed else "No check failed."
    _say(f"\n{summary} {skipped} of {len(findings)} were skipped." if skipped else f"\n{summary}")
