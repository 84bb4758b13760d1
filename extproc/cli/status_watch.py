"""`prefixroute status --watch`: asks the router every second, and redraws the terminal."""

import json
import signal
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import click
from rich.live import Live
from rich.text import Text

from extproc.cli import status_report
from extproc.cli.admin_client import AdminClient
from extproc.cli.layout import Answer, paragraphs, print_lines, wrapped
from extproc.errors import ConfigError

_EVERY_SECONDS = 1
_ANSWER_SECONDS = 5
_RECENT_ANSWERS = 11


def watch_status(client: AdminClient, as_json: bool) -> None:
    """Runs until it is interrupted. In a pipe it prints one report, or one line of JSON, after another."""
    # Both signals must give the terminal its screen and its cursor back. A background job inherits an ignored
    # SIGINT, so that one is set too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        answers = _answers(replace(client, seconds=_ANSWER_SECONDS), client.status())
        if as_json:
            for answer in answers:
                click.echo(json.dumps({"error": answer} if isinstance(answer, str) else answer))
        elif not sys.stdout.isatty():
            for frame in _frames(client.address, answers):
                print_lines([*frame, ""])
        else:
            with Live(screen=True, auto_refresh=False) as live:
                for frame in _frames(client.address, answers):
                    lines = _cropped(frame, live.console.height)
                    live.update(Text("\n".join(lines), no_wrap=True), refresh=True)


def _answers(client: AdminClient, first: Answer) -> Iterator[Answer | str]:
    """Yields each answer, or why there was none. The view outlives a restart of the router."""
    yield first
    while True:
        time.sleep(_EVERY_SECONDS)
        try:
            yield client.status()
        except ConfigError as error:
            yield str(error)


def _frames(address: str, answers: Iterator[Answer | str]) -> Iterator[list[str]]:
    recent: deque[tuple[float, Answer]] = deque(maxlen=_RECENT_ANSWERS)
    for answer in answers:
        title = wrapped(f"prefixroute at {address}, {datetime.now():%H:%M:%S}. Ctrl-C quits.")
        if isinstance(answer, str):
            recent.clear()
            yield paragraphs(title, wrapped(answer, "Problem: "))
            continue
        now = time.monotonic()
        recent.append((now, answer))
        since, oldest = recent[0]
        # The summary and the problems come first, because a large fleet's table outgrows the screen.
        yield paragraphs(
            title,
            status_report.fleet_lines(answer) + recent_lines(oldest, answer, now - since),
            status_report.problem_lines(answer),
            status_report.removal_lines(answer),
            status_report.tenant_lines(answer),
            status_report.endpoint_table(answer),
            status_report.engine_lines(answer),
        )


def recent_lines(before: Answer, after: Answer, seconds: float) -> list[str]:
    """Reports on the traffic between two answers. The rates since the start hardly move on an old router."""
    if not seconds:
        return []
    earlier = {row["address"]: row for row in before["endpoints"]}
    rises, rates = defaultdict[str, float](float), status_report.RATES
    for row in after["endpoints"]:
        old = earlier.get(row["address"])
        # An endpoint that is new, or that was replaced, has counted from zero.
        for sign, each in [(1, row), (-1, old)] if old and old["requests"] <= row["requests"] else [(1, row)]:
            for key in ("requests", "prompt_tokens", "engine_prompt_tokens"):
                rises[key] += sign * each.get(key, 0)
            for key, (_, of) in rates.items():
                rises[key] += sign * each.get(of, 0) * (each.get(f"{key}_hit_rate") or 0)
    shares = {
        f"{key}_hit_rate": max(0, rises[key] / rises[of]) for key, (_, of) in rates.items() if rises[of] > 0
    }
    hits = f"; hit rate {status_report.hit_rates(shares)}" if shares else ""
    return wrapped(f"Last {seconds:.0f} s: {rises['requests'] / seconds:,.1f} requests/s{hits}.")


def _cropped(lines: list[str], height: int) -> list[str]:
    if len(lines) <= height:
        return lines
    return [
        *lines[: height - 1],
        f"... {len(lines) - height + 1} more lines; `prefixroute status` prints all.",
    ]
