"""What a check of `prefixroute doctor` can find."""

from dataclasses import dataclass
from typing import NamedTuple


class Verdict(NamedTuple):
    check: str
    result: str
    """It is `ok`, `FAIL` or `skipped`."""
    found: str
    fix: str | None = None


@dataclass(frozen=True)
class CheckResult:
    """A verdict, and the endpoint that it is about."""

    endpoint: str
    check: str
    result: str
    found: str
    fix: str | None = None
    """Only a failure has one."""


def passed(check: str, found: str) -> Verdict:
    return Verdict(check, "ok", found)


def failed(check: str, found: str, fix: str) -> Verdict:
    return Verdict(check, "FAIL", found, fix)


def skipped(check: str, why: str) -> Verdict:
    return Verdict(check, "skipped", why)


def judged(check: str, is_ok: bool, found: str, fix: str) -> Verdict:
    return passed(check, found) if is_ok else failed(check, found, fix)
