"""Shadow mode: the router scores and counts, and the proxy routes by itself."""

import itertools
import time
from dataclasses import dataclass
from functools import partial

from extproc.fleet.counters import SCORED
from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from extproc.observers.locator import Locator
from extproc.pipeline.outcomes import Ending, Observers, Passed, Prefilled, Previewed
from extproc.pipeline.request import Arrival, Request, Summary
from scorer import Booking, Decision
from scorer.misses import Cause


@dataclass(slots=True)
class _Watched:
    """Follows a request that we do not steer. Its summary is what we would have picked."""

    summary: Summary
    number: int
    locator: Locator
    observers: Observers
    status: int | None = None
    failure = None
    reads_response = False

    def served_by(self, target: str, now: float) -> bool:
        self.locator.served_by(self.number, target)
        return False

    def responded(self, status: int, now: float) -> None:
        self.status = status
        if status >= 400:
            self.locator.failed(self.number)

    def read_response(self, chunk: bytes, is_last: bool) -> None:
        """We read no response, since we predicted nothing about the engine that gives it."""

    def end(self, now: float, is_detached: bool = False) -> None:
        self.observers.emit(
            Passed(self.number, Ending.DETACHED if is_detached else Ending.SEEN, self.status, now)
        )


class Shadow:
    def __init__(self, fleet: Fleet, metrics: Metrics, observers: Observers) -> None:
        self._fleet = fleet
        self._observers = observers
        self._locator = Locator(fleet, metrics)
        # The requests that we steer count upwards.
        self._numbers = itertools.count(-1, -1)

    def watch(self, request: Request, decision: Decision | None) -> _Watched:
        """`decision` is None if we would have refused the request."""
        number, locator, arrival, now = next(self._numbers), self._locator, request.arrival, time.monotonic()
        if decision is None:
            return _Watched(Summary("", 0, "no_endpoint", arrival=arrival), number, locator, self._observers)
        holder, tokens, best = decision.holder, decision.request, 0
        endpoint = self._fleet.catalog.endpoint_of[holder]
        outcome = request.outcome_on(endpoint.engine.kind, tokens is not None)
        first_token_at = now + self._fleet.router.ttft_seconds(decision, decision.position)
        details = None, arrival, decision.prompt_tokens if tokens else 0, arrival.at, first_token_at
        summary = Summary(
            endpoint.address, decision.cached_tokens(holder), outcome, endpoint.rank_shown(holder), *details
        )
        watched = _Watched(summary, number, locator, self._observers)
        if tokens:
            best = locator.best_tokens(tokens, decision.best_cached_tokens())
            locator.seek(
                number, decision, tokens, partial(self._count, watched, arrival, decision, best), now
            )
        self._observers.emit(Previewed(number, request, outcome, decision, best))
        return watched

    def _count(
        self, watched: _Watched, arrival: Arrival, decision: Decision, best: int, booking: Booking
    ) -> None:
        """Takes the request's booking on the engine where it really went."""
        holder, now = booking.holder, time.monotonic()
        endpoint, cached = self._fleet.catalog.endpoint_of[holder], decision.cached_tokens(holder)
        endpoint.counters.requests[SCORED] += 1
        endpoint.counters.add_tokens(decision, cached, holder, best)
        elsewhere = {Cause.ELSEWHERE: max(best - cached, 0)}
        self._fleet.misses.count(holder.model or "", elsewhere, now, arrival.tenant, arrival.request_id)
        # It is booked only now, so the index may have changed since it came.
        bounds, booking.evicted_tokens = (
            (cached, max(best, booking.cached_tokens)),
            max(cached - booking.cached_tokens, 0),
        )
        booking.cached_tokens = cached

        def prefilled(_: Booking) -> None:
            if (watched.status or 0) < 400:
                self._observers.emit(Prefilled(arrival, endpoint, booking, booking, bounds))

        booking.on_prefilled = prefilled
