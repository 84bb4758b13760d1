"""Shadow mode: the router scores and counts, and the proxy routes by itself."""

import time
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from extproc.routing.insight.ledger import Ledger
from extproc.routing.insight.locator import Locator
from extproc.routing.insight.observer import Recording
from extproc.routing.prepare import Prepared
from extproc.routing.request import Incoming, Summary
from extproc.routing.tenants import Tenants
from scorer import Decision, Holder, Request


class ShadowRoute:
    """Stands in for a `Route` where we steer nothing. Its summary is what we would have picked."""

    targets: tuple[str, ...] = ()
    headers: Mapping[str, str] = MappingProxyType({})
    rewrite = scores = None
    reads_response = is_screened = False

    def __init__(self, summary: Summary, locator: Locator, number: int, recording: Recording | None) -> None:
        self.summary = summary
        self._locator = locator
        self._number = number
        self._recording = recording

    def served_by(self, target: str, now: float) -> bool:
        self._locator.served_by(self._number, target)
        return False

    def responded(self, status: int, now: float) -> None:
        if status >= 400:
            self._locator.failed(self._number)
            self._recording = None

    def read_response(self, chunk: bytes, is_last: bool) -> None:
        """We read no response, since we predicted nothing about the engine that gives it."""

    def detach(self, now: float) -> None:
        self._end_recording(None)

    def end(self, now: float) -> None:
        self._end_recording(now)

    def _end_recording(self, now: float | None) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.end(now)


class Shadow:
    def __init__(self, fleet: Fleet, metrics: Metrics, ledger: Ledger, tenants: Tenants) -> None:
        self._fleet = fleet
        self._ledger = ledger
        self._tenants = tenants
        self._locator = Locator(fleet, metrics)

    def watch(self, incoming: Incoming, prepared: Prepared, decision: Decision | None) -> ShadowRoute:
        """`decision` is None if we would have refused the request."""
        if decision is None:
            return ShadowRoute(Summary("", 0, "no_endpoint"), self._locator, 0, None)
        holder, number, recording = decision.holder, 0, None
        endpoint = self._fleet.catalog.endpoint_of[holder]
        self._ledger.decided(incoming, prepared, decision, endpoint)
        if request := prepared.request:
            best = self._locator.best_tokens(request, decision.best_cached_tokens())
            # What it misses by going elsewhere is counted once we know where it went.
            recording = self._ledger.observe(incoming, prepared, endpoint, holder, best, best)
            tenant, request_id = self._tenants.tenant_of(incoming.head), incoming.head.request_id
            found = partial(self._count, decision, request, best, tenant, request_id)
            number = self._locator.seek(decision, request, found, time.monotonic())
        summary = Summary(
            endpoint.address, decision.cached_tokens(holder), prepared.outcome, endpoint.rank_shown(holder)
        )
        return ShadowRoute(summary, self._locator, number, recording)

    def _count(
        self,
        decision: Decision,
        request: Request,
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
            self._fleet.misses.add_elsewhere(
                request.model, best - cached, time.monotonic(), tenant, request_id
            )
