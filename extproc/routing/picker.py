"""The request path after tokenizing: candidates, pick, booking, and the counts that follow."""

import logging
import time
from dataclasses import dataclass

from extproc.config.schema import Config
from extproc.fleet.audits import Prediction
from extproc.fleet.counters import SCORED
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.logs import fields, log
from extproc.metrics import Metrics
from extproc.routing.prepare import Prepared
from scorer import Candidates, Holder, cached_tokens, score
from scorer.bookings import Booking
from scorer.router import Decision

# What an unscored body is taken to weigh.
_BYTES_PER_TOKEN = 4
_MAX_UNSCORED_TOKENS = 32_000


class Refused(Exception):
    """We answer the client ourselves."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


@dataclass(slots=True)
class Pick:
    endpoint: Endpoint
    booking: Booking
    decision: Decision | None
    """Dropped, with its token ids, once the proxy can no longer report another endpoint."""
    outcome: str
    cached_tokens: int


class Picker:
    def __init__(self, config: Config, fleet: Fleet, metrics: Metrics) -> None:
        self._config = config
        self._fleet = fleet
        self._router = fleet.router
        self._metrics = metrics

    def decide(self, prepared: Prepared, body_bytes: int, subset: frozenset[str] | None = None) -> Decision:
        """Books nothing."""
        candidates = self._fleet.catalog.candidates(prepared.name, subset)
        if not candidates.holders:
            raise Refused(503, "no_endpoint", "No endpoint is ready to serve this model. Try again shortly.")
        if self._config.max_waiting is not None:
            candidates = self._with_room(candidates, self._config.max_waiting)
        unscored_tokens = min(body_bytes // _BYTES_PER_TOKEN, _MAX_UNSCORED_TOKENS)
        return self._router.decide(prepared.request, candidates, time.monotonic(), unscored_tokens)

    def book(self, prepared: Prepared, decision: Decision) -> Pick:
        holder = decision.holder
        return Pick(
            self._fleet.catalog.endpoint_of[holder],
            self._router.book(decision, time.monotonic()),
            decision,
            prepared.problem.reason.value if prepared.problem else SCORED,
            decision.cached_tokens(holder),
        )

    def targets(self, decision: Decision, fallbacks: int) -> tuple[str, int | None]:
        """The picked endpoint and its fallbacks, and the rank header, which a retry would carry along."""
        endpoint_of = self._fleet.catalog.endpoint_of
        picked = endpoint_of[decision.holder]
        rank = picked.rank_header(decision.holder)
        targets = [picked.target]
        for holder in decision.runners_up() if fallbacks else ():
            endpoint = endpoint_of[holder]
            if endpoint.target not in targets and (not rank or endpoint.rank_header(holder) == rank):
                targets.append(endpoint.target)
                if len(targets) > fallbacks:
                    break
        return ",".join(targets), rank

    def scores(self, decision: Decision) -> dict[str, float]:
        """By target; the best of its ranks."""
        endpoint_of = self._fleet.catalog.endpoint_of
        by_target: dict[str, float] = {}
        scores = score(self._router.index, decision.request, decision.candidates.holders, self._config.score)
        for holder, value in scores.items():
            target = endpoint_of[holder].target
            by_target[target] = max(value, by_target.get(target, 0.0))
        return by_target

    def predict(self, pick: Pick, decision: Decision) -> Prediction | None:
        """What the engine's usage should say, where we can know."""
        request, holder = decision.request, pick.booking.holder
        if not request or not request.reports_usage or any(each.unknown_tokens for each in request.prompts):
            return None
        cached = cached_tokens(self._router.index, request, [holder])[holder]
        booked = int(decision.expected[decision.position]) if holder is decision.holder else 0
        return Prediction(request.prompt_tokens, cached, max(cached, booked))

    def count(
        self, pick: Pick, decision: Decision, prepared: Prepared, seconds: float, request_id: str | None
    ) -> None:
        counters = pick.endpoint.counters
        counters.requests[pick.outcome] = counters.requests.get(pick.outcome, 0) + 1
        self._metrics.decision_seconds.observe(seconds)
        if prepared.request:
            counters.prompt_tokens += decision.prompt_tokens
            counters.cached_tokens += pick.cached_tokens
            counters.best_cached_tokens += decision.best_cached_tokens()
            self._metrics.tokenize_seconds[prepared.request.model].observe(prepared.seconds)
        else:
            self._metrics.unscored.labels(pick.outcome).inc()
        if log.isEnabledFor(logging.DEBUG):
            details = fields(
                request_id=request_id,
                endpoint=pick.endpoint.address,
                reason=pick.outcome,
                prompt_tokens=decision.prompt_tokens if prepared.request else None,
                cached_tokens=pick.cached_tokens,
            )
            log.debug("routed", extra=details)

    def move(self, pick: Pick, served: str) -> bool:
        """Follows a request that the proxy retried elsewhere. True if it moved."""
        if served == pick.endpoint.target or pick.decision is None:
            return False
        endpoint = next((each for each in self._fleet.endpoints.values() if each.target == served), None)
        if endpoint is None:
            return False
        holders = sorted(endpoint.holders, key=lambda holder: holder.rank)
        rank = (
            pick.endpoint.rank_header(pick.booking.holder)
            if pick.booking.holder in pick.endpoint.holders
            else 0
        )
        holder: Holder = holders[(rank or 0) % len(holders)]
        self._router.release(pick.booking)
        pick.endpoint, pick.booking = endpoint, self._router.book(pick.decision, time.monotonic(), holder)
        pick.cached_tokens = pick.decision.cached_tokens(holder)
        self._metrics.moved.inc()
        return True

    def release(self, pick: Pick) -> None:
        booking = pick.booking
        if booking.request is not None and (rank := pick.endpoint.ranks.get(booking.holder.rank)):
            pick.endpoint.counters.unannounced += 1
            rank.stream.expect_events()
        self._router.release(booking)

    def _with_room(self, candidates: Candidates, max_waiting: int) -> Candidates:
        endpoint_of = self._fleet.catalog.endpoint_of
        with_room = [
            holder
            for holder in candidates.holders
            if (endpoint_of[holder].ranks[holder.rank].waiting or 0) <= max_waiting
        ]
        if not with_room:
            raise Refused(429, "overloaded", "Every endpoint's queue is full. Try again shortly.")
        return candidates if len(with_room) == len(candidates.holders) else Candidates(with_room)
