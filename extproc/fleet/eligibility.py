"""Decides which endpoints may take a request. A new reason to skip an endpoint is a new line in `_RULES`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from extproc.fleet.catalog import Catalog
from extproc.fleet.endpoint import Endpoint, Health
from scorer import Candidates


class Need(NamedTuple):
    """What a request asks of an endpoint."""

    name: str | None
    """The model, as the client named it."""
    subset: frozenset[str] | None = None
    """The only addresses that it may go to."""


@dataclass(frozen=True)
class _Rule:
    reason: str
    skips: Callable[[Endpoint, Need, Catalog], bool]
    is_strict: bool = False
    """A rule that is not strict gives way when it would leave no endpoint."""


_RULES = (
    _Rule("outside the subset", lambda e, need, _: not _is_in(e, need.subset), is_strict=True),
    _Rule("another model", lambda e, need, catalog: not catalog.serves(e, need.name), is_strict=True),
    _Rule("draining", lambda e, *_: e.spec.drain, is_strict=True),
    _Rule("down", lambda e, *_: e.health is Health.DOWN, is_strict=True),
    _Rule("silent", lambda e, *_: e.health is Health.SILENT),
)


@dataclass(frozen=True, slots=True)
class Eligible:
    candidates: Candidates
    """The ranks of the endpoints that are left, which may be none."""
    skipped: dict[Endpoint, str]
    """The reason for each of the others."""


class Eligibility:
    """Applies the rules to one state of the fleet, and remembers the outcome for each kind of request."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: dict[Need, Eligible] = {}

    def of(self, need: Need) -> Eligible:
        # Clients choose names and proxies choose subsets, so neither may grow the table.
        if not self._catalog.knows(need.name):
            need = need._replace(name="")
        if need.subset is not None:
            return self._apply_rules(need)
        if need not in self._known:
            self._known[need] = self._apply_rules(need)
        return self._known[need]

    def _apply_rules(self, need: Need) -> Eligible:
        left = self._catalog.endpoints
        skipped: dict[Endpoint, str] = {}
        for rule in _RULES:
            failing = [each for each in left if rule.skips(each, need, self._catalog)]
            if rule.is_strict or len(failing) < len(left):
                skipped |= dict.fromkeys(failing, rule.reason)
                left = [each for each in left if each not in skipped]
        return Eligible(Candidates(holder for each in left for holder in each.holders), skipped)


def _is_in(endpoint: Endpoint, subset: frozenset[str] | None) -> bool:
    return subset is None or endpoint.target in subset or endpoint.address in subset
