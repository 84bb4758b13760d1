"""What a check of `prefixroute doctor` can find, and how the findings are printed."""

from itertools import groupby
from typing import NamedTuple

from extproc.cli.layout import Answer, paragraphs, wrapped


class Verdict(NamedTuple):
    check: str
    result: str
    """It is `ok`, `FAIL` or `skipped`."""
    found: str
    fix: str | None = None
    """Only a failure has one."""
    endpoint: str | None = None
    """None for the pool as a whole."""


def passed(check: str, found: str) -> Verdict:
    return Verdict(check, "ok", found)


def failed(check: str, found: str, fix: str) -> Verdict:
    return Verdict(check, "FAIL", found, fix)


def skipped(check: str, why: str) -> Verdict:
    return Verdict(check, "skipped", why)


def judged(check: str, is_ok: bool, found: str, fix: str) -> Verdict:
    return passed(check, found) if is_ok else failed(check, found, fix)


def doctor_lines(findings: list[Verdict], only_failures: bool = False) -> list[str]:
    shown = [each for each in findings if each.fix or not only_failures]
    width = max((len(each.check) for each in shown), default=0)
    sections = []
    for endpoint, checks in groupby(shown, lambda each: each.endpoint):
        lines = wrapped(endpoint or "The pool")
        for each in checks:
            lines += wrapped(each.found, f"  {each.check:<{width}}  {each.result:<7}  ")
            lines += wrapped(each.fix, "      Fix: ") if each.fix else []
        sections.append(lines)
    report = doctor_json(findings)
    failed, skipped, total = report["failed"], report["skipped"], len(findings)
    summary = f"{failed} of {total} checks failed." if failed else "No check failed."
    return paragraphs(*sections, [f"{summary} {skipped} of {total} were skipped." if skipped else summary])


def doctor_json(findings: list[Verdict]) -> Answer:
    failed = sum(bool(each.fix) for each in findings)
    return {
        "ok": not failed,
        "failed": failed,
        "skipped": sum(each.result == "skipped" for each in findings),
        "checks": [each._asdict() for each in findings],
    }
