"""Picks an endpoint for a prepared request, and books the request there."""

import secrets
import time
from contextlib import suppress

from extproc.config.schema import Config
from extproc.fleet.audits import Prediction
from extproc.fleet.eligibility import ANSWERS_ANY, NOT_ALONE, ONLY_PREFILLS, Eligible, Need
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from extproc.routing.adapter_spread import AdapterSpread
from extproc.routing.insight.ledger import Ledger
from extproc.routing.insight.observer import Recording
from extproc.routing.prepare import Prepared
from extproc.routing.reading import KINDS_WITHOUT
from extproc.routing.request import MAX_RETRIES_HEADER, Incoming, Refused, RequestHead
from extproc.routing.routed import Route, RouteContext
from scorer import Candidates, Decision, Holder, Reason, Request, Unscorable, cached_tokens, score
from scorer.prompts import api_of

# The load of a request that has no token ids is estimated from the size of its body.
_BYTES_PER_TOKEN = 4
_MAX_UNSCORED_TOKENS = 32_000


class Picker:
    def __init__(self, config: Config, fleet: Fleet, metrics: Metrics, ledger: Ledger) -> None:
        self._config = config
        self._fleet = fleet
        self._router = fleet.router
        self._decide = fleet.router.decide
        self._ledger = ledger
        self._context = RouteContext(fleet, metrics)
        self._spread = AdapterSpread(fleet)

    def eligible(self, head: RequestHead, prepared: Prepared, now: float) -> Eligible:
        return self._fleet.eligibility.of(need_of(head, prepared), now)

    def decide(self, head: RequestHead, prepared: Prepared) -> Decision:
        """Finds the cheapest eligible endpoint. It books nothing."""
        self._fleet.sockets.turns.catch_up()
        decision = self._cheapest(head, prepared)
        catalog = self._fleet.catalog
        if catalog.has_weights:
            prepared.over_weight = self._fleet.shares.over_their_share(decision, catalog.endpoint_of)
            if prepared.over_weight:
                with suppress(Refused):
                    return self._cheapest(head, prepared)
                prepared.over_weight = frozenset()
        return decision

    def book(self, incoming: Incoming, prepared: Prepared, decision: Decision) -> Route:
        head, now = incoming.head, time.monotonic()
        endpoint = self._fleet.catalog.endpoint_of[decision.holder]
        position = endpoint.rank_position(decision.holder)
        wants_scores = self._config.score_metadata
        scores = (
            self._scores(decision.request, decision.candidates) if wants_scores and decision.request else None
        )
        decision = as_read_by(endpoint, prepared, decision)
        request = prepared.request
        targets = self._targets(decision, position, head.fallbacks)
        if request and request.adapter:
            unlisted = self.eligible(head, prepared, now).unlisted
            # A model list may be stale, so the base model's other engines may have the adapter too.
            targets += [each.target for each in unlisted[: head.fallbacks + 1 - len(targets)]]
            self._spread.consider(request.adapter, endpoint, unlisted, now)
        headers = {**endpoint.engine.rank_headers(position), **self._retry_limit(head, prepared, targets)}
        if request and (session_id := tag_media(request, head)):
            headers = {**headers, **endpoint.engine.session_headers(session_id)}
        self._fleet.pick_checks.watch(endpoint, decision, now)
        self._count(incoming, prepared, decision, endpoint)
        recording = self._count_tokens(incoming, prepared, decision, endpoint)
        return Route(
            self._context,
            head,
            decision,
            prepared.outcome,
            now,
            targets=targets,
            headers=headers,
            scores=scores,
            prediction=self._predict(decision) if incoming.is_audited else None,
            recording=recording,
        )

    def _cheapest(self, head: RequestHead, prepared: Prepared) -> Decision:
        now = time.monotonic()
        eligible = self.eligible(head, prepared, now)
        candidates = eligible.candidates
        if not candidates.holders:
            raise self._refusal(prepared, eligible)
        if self._config.max_waiting is not None and not self._fleet.is_shadow:
            candidates = self._with_room(candidates, self._config.max_waiting, now)
        tokens = unscored_tokens(prepared)
        return self._decide(prepared.request, candidates, now, tokens, prepared.conversation)

    def _refusal(self, prepared: Prepared, eligible: Eligible) -> Refused:
        reasons = set(eligible.skipped.values()) - {ONLY_PREFILLS}
        if reasons == {ANSWERS_ANY} and prepared.name and not self._fleet.catalog.knows(prepared.name):
            return Refused(404, "model_not_found", "No endpoint serves this model.")
        if NOT_ALONE in reasons:
            return Refused(400, "unsplittable", "These engines cannot return a prompt's log-probabilities.")
        return no_endpoint()

    def _retry_limit(self, head: RequestHead, prepared: Prepared, targets: list[str]) -> dict[str, str]:
        """Once Envoy has tried our list, it would go on to any engine."""
        is_confined = self.eligible(head, prepared, time.monotonic()).is_confined
        return {MAX_RETRIES_HEADER: str(len(targets) - 1)} if is_confined else {}

    def _with_room(self, candidates: Candidates, max_waiting: int, now: float) -> Candidates:
        def waiting(holder: Holder) -> int:
            report = self._router.last_report(holder, now)
            return (report.waiting if report else 0) + self._fleet.queue.held_for(holder)

        with_room = [holder for holder in candidates.holders if waiting(holder) <= max_waiting]
        if not with_room:
            raise Refused(429, "overloaded", "Every endpoint's queue is full. Try again shortly.")
        return candidates if len(with_room) == len(candidates.holders) else Candidates(with_room)

    def _targets(self, decision: Decision, position: int | None, fallbacks: int) -> list[str]:
        """A retry carries the rank header along, so a fallback must have a rank at the same position."""
        endpoint_of = self._fleet.catalog.endpoint_of
        targets = [endpoint_of[decision.holder].target]
        for holder in decision.runners_up() if fallbacks else ():
            endpoint = endpoint_of[holder]
            if endpoint.target not in targets and (
                not position or endpoint.rank_position(holder) == position
            ):
                targets.append(endpoint.target)
                if len(targets) > fallbacks:
                    break
        return targets

    def _scores(self, request: Request, candidates: Candidates) -> dict[str, float]:
        """Gives each target the best score of its ranks."""
        endpoint_of = self._fleet.catalog.endpoint_of
        by_target: dict[str, float] = {}
        for mask, reading in request.by_mask(candidates.mask):
            alike = [holder for holder in candidates.holders if mask >> holder.slot & 1]
            for holder, value in score(self._router.index, reading, alike, self._config.score).items():
                target = endpoint_of[holder].target
                by_target[target] = max(value, by_target.get(target, 0.0))
        return by_target

    def _predict(self, decision: Decision) -> Prediction | None:
        """Says what the engine's usage should be, where we can know."""
        request, holder = decision.request, decision.holder
        if not request or not request.reports_usage or any(each.unknown_tokens for each in request.prompts):
            return None
        cached = cached_tokens(self._router.index, request, [holder])[holder]
        if self._router.is_estimated(holder):
            return Prediction(request.prompt_tokens, decision.estimated_tokens, 0, is_estimate=True)
        booked = int(decision.expected[decision.position])
        media = tuple(each.fingerprint for each in request.prompts[-1].media)
        return Prediction(request.prompt_tokens, cached, max(cached, booked), media)

    def _count(self, incoming: Incoming, prepared: Prepared, decision: Decision, endpoint: Endpoint) -> None:
        requests, outcome = endpoint.counters.requests, prepared.outcome
        requests[outcome] = requests.get(outcome, 0) + 1
        self._ledger.decided(incoming, prepared, decision, endpoint)
        if prepared.request and self._fleet.catalog.has_weights:
            self._fleet.shares.count(decision.holder, endpoint.spec.weight)

    def _count_tokens(
        self, incoming: Incoming, prepared: Prepared, decision: Decision, endpoint: Endpoint
    ) -> Recording | None:
        """`endpoint` is the one that computes the prompt."""
        counters, holder = endpoint.counters, decision.holder
        if decision.estimated is not None:
            counters.estimated_tokens["sent" if prepared.request else "conversation"] += (
                decision.estimated_tokens
            )
        if prepared.request is None:
            return None
        cached, best_cached = decision.cached_tokens(holder), decision.best_cached_tokens()
        known = decision.confirmed_or_booked
        expected, best = (
            max(cached, int(known[decision.position])),
            max(best_cached, int(known[known.argmax()])),
        )
        counters.add_scored(decision.prompt_tokens, cached, best_cached, expected, best, requests=0)
        if decision.estimated is not None:
            expected, best = (
                max(expected, decision.estimated_tokens),
                max(best, int(decision.estimated.max())),
            )
        return self._ledger.observe(incoming, prepared, endpoint, holder, expected, best)


def need_of(head: RequestHead, prepared: Prepared) -> Need:
    if request := prepared.request:
        context = max([prompt.length for prompt in request.prompts]) + (request.max_output_tokens or 1)
    else:
        context = unscored_tokens(prepared)
    return Need(
        prepared.name,
        head.subset,
        context,
        prepared.over_weight,
        KINDS_WITHOUT.get(api_of(head.path), prepared.refusing_kinds),
        bool(prepared.name) or prepared.is_model_unread,
        prepared.must_stay_whole,
    )


def as_read_by(endpoint: Endpoint, prepared: Prepared, decision: Decision) -> Decision:
    """From here on, the request is as the picked endpoint's engine reads it."""
    if decision.matches_by_kind is not None:
        decision = decision.as_read_by(decision.holder)
        prepared.request = decision.request
        if decision.request is None:
            unknown = Unscorable(Reason.UNKNOWN_MODEL, "the endpoint changed while the request waited")
            prepared.problem = prepared.problem_by_kind.get(endpoint.engine.kind, unknown)
    return decision


def no_endpoint() -> Refused:
    return Refused(503, "no_endpoint", "No endpoint is ready to serve this model. Try again shortly.")


def unscored_tokens(prepared: Prepared) -> int:
    return min(prepared.body_bytes // _BYTES_PER_TOKEN, _MAX_UNSCORED_TOKENS)


def tag_media(request: Request, head: RequestHead) -> str | None:
    """Gives a request with an unknown image a session id, which tells its events from those of others.

    Returns the id if we made it up, and so must tell the engine.
    """
    if not request.prompts[-1].media or request.session_id is not None:
        return None
    request.session_id = head.session_id or secrets.token_hex(8)
    return None if head.session_id else request.session_id
