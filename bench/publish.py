"""`python -m bench.publish`: puts a run's tables into the docs.

A page marks the place of a table with a line such as `<!-- bench: With no requests -->`.
"""

import re
from pathlib import Path

import click

from bench.peers import ROOT
from bench.report import Report, joined, load

_PLACE = re.compile(r"^(<!-- bench: (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def filled(page: str, report: Report) -> tuple[str, list[str]]:
    """Returns the new page, and the titles of the tables that the report lacks. Those stay as they are."""
    unfilled = []

    def fill(place: re.Match[str]) -> str:
        if table := report.table(place[2]):
            return f"{place[1]}{table}\n"
        unfilled.append(place[2])
        return place[0]

    return _PLACE.sub(fill, page), unfilled


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(runs: tuple[Path, ...]) -> None:
    """RUNS are files of `python -m bench --json`. A row in a later one replaces that row of an earlier one.

    The first one gives the machine and the versions.
    """
    saved = [load(path) for path in runs]
    parts = {name: part for run in saved for name, part in run.items()}
    report = joined(parts.values())
    report.setup = joined(saved[0].values()).setup
    for path in sorted((ROOT / "docs").glob("*.md")):
        page = path.read_text()
        text, unfilled = filled(page, report)
        if text != page:
            path.write_text(text)
            click.echo(f"Updated docs/{path.name}")
        for title in unfilled:
            click.echo(f"docs/{path.name} keeps its table {title!r}, for which there are no figures")
    for line in report.refused:
        click.echo(f"Failed: {line}")


if __name__ == "__main__":
    main()
