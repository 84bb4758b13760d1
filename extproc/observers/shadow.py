"""Shadow mode: the router scores and counts, and the proxy routes by itself."""

import itertools
import time
from dataclasses import dataclass
from functools import partial

from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from extproc.observers.locator import Locator
from extproc.pipeline.outcomes import Ending, Observers, Passed, Previewed
from extproc.pipeline.request import Request, Summary
from scorer import Decision, Holder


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
        number, locator = next(self._numbers), self._locator
        if decision is None:
            return _Watched(Summary("", 0, "no_endpoint"), number, locator, self._observers)
        holder, tokens, best = decision.holder, decision.request, 0
        endpoint = self._fleet.catalog.endpoint_of[holder]
        if tokens:
            best = locator.best_tokens(tokens, decision.best_cached_tokens())
            found = partial(
                self._count, decision, tokens.model, best, request.tenant, request.head.request_id
            )
            locator.seek(number, decision, tokens, found, time.monotonic())
        outcome = request.outcome_on(endpoint.engine.kind, tokens is not None)
        self._observers.emit(Previewed(number, request, outcome, decision, best))
        summary = Summary(
            endpoint.address, decision.cached_tokens(holder), outcome, endpoint.rank_shown(holder)
        )
        return _Watched(summary, number, locator, self._observers)

    def _count(
        self,
        decision: Decision,
        model: str,
        best: int,
        tenant: str,
        request_id: str | None,
        holder: Holder | None,
    ) -> None:
        endpoint = self._fleet.catalog.endpoint_of.get(holder) if holder else None
        if holder and endpoint:
            cached = decision.cached_tokens(holder)
            endpoint.counters.add_scored(
                decision.prompt_tokens, cached, decision.best_cached_tokens(), cached, best
            )
            self._fleet.misses.add_elsewhere(model, best - cached, time.monotonic(), tenant, request_id)
