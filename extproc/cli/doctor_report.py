"""What `prefixroute doctor` prints."""

from dataclasses import asdict
from itertools import groupby

from extproc.cli.findings import CheckResult
from extproc.cli.layout import Answer, paragraphs, wrapped


def doctor_lines(findings: list[CheckResult]) -> list[str]:
    width = max((len(each.check) for each in findings), default=0)
    sections = []
    for endpoint, checks in groupby(findings, lambda each: each.endpoint):
        lines = wrapped("The pool" if endpoint == "-" else endpoint)
        for each in checks:
            lines += wrapped(each.found, f"  {each.check:<{width}}  {each.result:<7}  ")
            lines += wrapped(each.fix, "      Fix: ") if each.fix else []
        sections.append(lines)
    report = doctor_json(findings)
    failed, skipped, total = report["failed"], report["skipped"], len(findings)
    summary = f"{failed} of {total} checks failed." if failed else "No check failed."
    return paragraphs(*sections, [f"{summary} {skipped} of {total} were skipped." if skipped else summary])


def doctor_json(findings: list[CheckResult]) -> Answer:
    failed = sum(bool(each.fix) for each in findings)
    return {
        "ok": not failed,
        "failed": failed,
        "skipped": sum(each.result == "skipped" for each in findings),
        "checks": [
            asdict(each) | {"endpoint": None if each.endpoint == "-" else each.endpoint} for each in findings
        ],
    }
