"""Decides which ranks may take a request. A new reason to skip one is a new line in `_RULES`."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from cachetools import FIFOCache

from extproc.config.schema import EngineKind
from extproc.fleet.catalog import Catalog
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.health.signals import EJECTIONS, State
from extproc.fleet.ranks import Rank
from scorer import Candidates

NOT_LISTED = "does not list the model"
ANSWERS_ANY = "it would answer for any model"
NOT_ALONE = "it cannot serve this request alone"
_OUTSIDE, _ANOTHER_MODEL = "outside the subset", "another model"
_ANOTHER_VERSION = "another version"
_UNFIT = frozenset(("down", "draining", "ejected", "silent", NOT_LISTED, _ANOTHER_VERSION))
_MAX_REMEMBERED_BYTES = 16 << 20
_BYTES_AN_OUTCOME, _BYTES_A_HOLDER = 2000, 100
_NO_RANKS: frozenset[Rank] = frozenset()


class Need(NamedTuple):
    """What a request asks of an endpoint."""

    name: str | None
    """The model, as the client named it."""
    subset: frozenset[str] | None = None
    """The only addresses that it may go to."""
    context_tokens: int = 0
    """The length of its prompt and the output that it asks for."""
    over_weight: frozenset[Endpoint] = frozenset()
    """The endpoints that have had more than their share, and are no warmer for it than others."""
    refusing_kinds: frozenset[EngineKind] = frozenset()
    may_name_model: bool = False
    """Whether the client may have named a model: it did, or we have not read its body."""
    must_stay_whole: bool = False
    """Whether a split would lose part of the answer."""
    given_up_on: frozenset[Rank] = frozenset()
    """The ranks on which its client has twice waited in vain."""
    stays_on: Endpoint | None = None
    """The draining endpoint that has its conversation."""
    version: str | None = None
    """The label of the version that was chosen for it."""


class _Case(NamedTuple):
    """All that the rules look at, apart from the endpoint and its rank."""

    need: Need
    resting: frozenset[Rank]
    full: frozenset[Rank]
    catalog: Catalog


@dataclass(frozen=True)
class _Rule:
    reason: str
    skips: Callable[[Endpoint, Rank, _Case], object]
    is_strict: bool = False
    """A rule that is not strict gives way when it would leave no endpoint."""


def _could_answer_wrongly(endpoint: Endpoint, _: Rank, case: _Case) -> bool:
    need, catalog = case.need, case.catalog
    is_at_risk = need.may_name_model and catalog.may_answer_for_another(endpoint)
    return is_at_risk and not catalog.surely_serves(endpoint, need.name)


def _is_another_version(endpoint: Endpoint, _: Rank, case: _Case) -> object:
    return case.need.version and (version := endpoint.version) and version.label != case.need.version


_RULES = (
    _Rule(_OUTSIDE, lambda e, r, case: not _is_in(e, case.need.subset), is_strict=True),
    _Rule(_ANOTHER_MODEL, lambda e, r, case: not case.catalog.could_serve(e, case.need.name), is_strict=True),
    _Rule(ANSWERS_ANY, _could_answer_wrongly, is_strict=True),
    _Rule(NOT_ALONE, lambda e, r, case: case.need.must_stay_whole and e.needs_prefiller, is_strict=True),
    _Rule("down", lambda e, r, _: r.health.state is State.DOWN, is_strict=True),
    # With nothing better left, Envoy alone would try these too, and they may well serve.
    _Rule("down", lambda e, r, _: r.health.state is State.UNREADY),
    _Rule("draining", lambda e, r, case: e.spec.drain and e is not case.need.stays_on),
    _Rule(
        "its engine would refuse the request", lambda e, r, case: e.engine.kind in case.need.refusing_kinds
    ),
    _Rule("context too short", lambda e, r, case: e.context_tokens < case.need.context_tokens),
    _Rule("ejected", lambda e, r, _: r.health.state in EJECTIONS),
    _Rule("silent", lambda e, r, _: r.health.state is State.SILENT),
    _Rule(NOT_LISTED, lambda e, r, case: not case.catalog.lists(e, case.need.name)),
    _Rule(_ANOTHER_VERSION, _is_another_version),
    _Rule("its client gave up twice", lambda e, r, case: r in case.need.given_up_on),
    _Rule("over its weight", lambda e, r, case: e in case.need.over_weight),
    _Rule("on trial", lambda e, r, case: r in case.resting or r.health.state is State.SUSPECT),
    _Rule("its queue is full", lambda e, r, case: r in case.full),
)
ONLY_PREFILLS = "it only prefills"
FOR_CLIENTS = (_Rule(ONLY_PREFILLS, lambda e, r, _: e.spec.role == "prefill", is_strict=True), *_RULES)
FOR_PREFILLS = (_Rule("it only decodes", lambda e, r, _: e.spec.role == "decode", is_strict=True), *_RULES)
FOR_OPTIONAL_PREFILLS = tuple(replace(rule, is_strict=True) for rule in FOR_PREFILLS)
"""Where the decoder can compute the prompt itself, no prefiller is better than a doubtful one."""


@dataclass(frozen=True, slots=True)
class Eligible:
    candidates: Candidates
    """The ranks that are left, which may be none."""
    skipped: dict[Endpoint, str]
    """The reason for each endpoint that has no rank left."""
    unlisted: list[Endpoint]
    """Those skipped only because their model list, which may be stale, lacks the name."""
    is_listed: bool
    """Whether the candidates list the name."""
    is_confined: bool
    """Whether the pool has an engine that must never get the request, not even in a retry."""
    is_fit: bool
    """Whether the candidates are healthy engines of the version, and not merely all that is left."""


class Eligibility:
    """Applies the rules to one state of the fleet, and remembers the outcome for each kind of request."""

    def __init__(self, catalog: Catalog, rules: tuple[_Rule, ...] = FOR_CLIENTS) -> None:
        self._catalog = catalog
        self._rules = rules
        self._ranks = [(each, rank) for each in catalog.endpoints for rank in each.ranks.values()]
        self._throttled = [(each, rank) for each, rank in self._ranks if rank.health.is_throttled]
        self._contexts = sorted({each.context_tokens for each in catalog.endpoints})
        size = _BYTES_AN_OUTCOME + _BYTES_A_HOLDER * len(catalog.endpoint_of)
        self._known: FIFOCache[tuple[object, ...], Eligible] = FIFOCache(1 + _MAX_REMEMBERED_BYTES // size)

    def of(self, need: Need, now: float = math.inf) -> Eligible:
        if need.stays_on and not need.stays_on.keeps_conversations:
            need = need._replace(stays_on=None)  # The time ran out while the request was held.
        name = need.name if self._catalog.knows(need.name) else ""
        # Lengths that fit the same endpoints share an entry. One that fits none gets the longest contexts.
        fit = min(bisect_left(self._contexts, need.context_tokens), len(self._contexts) - 1)
        resting = full = _NO_RANKS
        if throttled := self._throttled:
            resting = frozenset(rank for _, rank in throttled if rank.health.must_rest(now))
            full = frozenset(rank for each, rank in throttled if rank.health.is_full(each.open_requests))
        key = name, need.subset, need[3:], fit, resting, full
        try:
            return self._known[key]
        except KeyError:
            need = need._replace(name=name, context_tokens=self._contexts[fit] if self._contexts else 0)
            eligible = _apply_rules(self._rules, self._ranks, _Case(need, resting, full, self._catalog))
            if need.subset is None:
                self._known[key] = eligible
            return eligible


def _apply_rules(rules: tuple[_Rule, ...], left: list[tuple[Endpoint, Rank]], case: _Case) -> Eligible:
    skipped: dict[Endpoint, str] = {}
    is_fit = True
    for rule in rules:
        passing = [(each, rank) for each, rank in left if not rule.skips(each, rank, case)]
        is_fit &= bool(passing) or rule.reason not in _UNFIT
        if len(passing) < len(left) and (passing or rule.is_strict):
            kept = {each for each, _ in passing}
            skipped |= {each: rule.reason for each, _ in left if each not in kept}
            left = passing
    return Eligible(
        Candidates(rank.holder for _, rank in left),
        skipped,
        [each for each, reason in skipped.items() if reason == NOT_LISTED],
        any(case.catalog.lists(each, case.need.name) for each, _ in left),
        not {_OUTSIDE, _ANOTHER_MODEL, ANSWERS_ANY}.isdisjoint(skipped.values()),
        is_fit,
    )


def _is_in(endpoint: Endpoint, subset: frozenset[str] | None) -> bool:
    return subset is None or endpoint.target in subset or endpoint.address in subset
