"""Lays out the commands' reports as plain lines of at most 100 columns, in a terminal and in a pipe."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

Answer = dict[str, Any]
"""The JSON from an admin route. The router may be of an older release, which lacks the newer keys."""

_MAX_COLUMNS = 100
_MIN_COLUMNS = 60
_GAP = "  "


def columns() -> int:
    if not sys.stdout.isatty():
        return _MAX_COLUMNS
    return max(_MIN_COLUMNS, min(_MAX_COLUMNS, shutil.get_terminal_size().columns))


def escaped(value: object) -> str:
    """Spells out each character that could steer a terminal, start a line, or hide or reorder text."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def wrapped(text: object, lead: str = "") -> list[str]:
    """Wraps at spaces only, so that a flag stays whole. `lead` starts the first line and indents the rest."""
    lines = Text(escaped(text)).wrap(Console(), columns() - len(lead), overflow="fold")
    return [((" " * len(lead) if at else lead) + line.plain).rstrip() for at, line in enumerate(lines)]


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """The first column names the row. A name that does not fit gets a line of its own, and so stays whole.

    A heading may have two lines. None is shown as a dash.
    """
    heads = list(zip(*(heading.rpartition("\n")[::2] for heading in headings), strict=True))
    body = [["-" if cell is None else escaped(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*heads, *body, strict=True)]
    room = columns() - sum(len(_GAP) + width for width in widths[1:])
    widths[0] = max((cell_len(row[0]) for row in (*heads, *body) if cell_len(row[0]) <= room), default=0)

    def lines(row: Sequence[str]) -> list[str]:
        if cell_len(row[0]) > widths[0]:
            return wrapped(row[0]) + lines(["", *row[1:]])
        name, *rest = [
            (cell, " " * (width - cell_len(cell))) for cell, width in zip(row, widths, strict=True)
        ]
        return [_GAP.join(["".join(name), *(padding + cell for cell, padding in rest)]).rstrip()]

    rule = "-" * min(columns(), sum(widths) + len(_GAP) * (len(widths) - 1))
    top = [line for head in heads if any(head) for line in lines(head)]
    return [*top, rule, *(line for row in body for line in lines(row))]


def paragraphs(*parts: list[str]) -> list[str]:
    """Joins the parts that have lines, with an empty line between two."""
    return [line for part in parts if part for line in ("", *part)][1:]


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))
