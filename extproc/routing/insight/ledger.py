"""Tells the metrics, the log, the tracer and the observer about each decision."""

import logging
import time

from extproc.fleet.endpoint import Endpoint
from extproc.logs import fields, log
from extproc.metrics import Metrics
from extproc.routing.insight.observer import Observer, Recording, Visit
from extproc.routing.prepare import Prepared
from extproc.routing.request import Incoming
from extproc.routing.spans import Spans
from extproc.routing.tenants import Tenants
from scorer import Decision, Holder


class Ledger:
    def __init__(self, metrics: Metrics, observer: Observer, tenants: Tenants, spans: Spans | None) -> None:
        self._metrics = metrics
        self._observer = observer
        self._tenants = tenants
        self._spans = spans

    def decided(self, incoming: Incoming, prepared: Prepared, decision: Decision, endpoint: Endpoint) -> None:
        """Counts what belongs to the router, wherever the request then goes."""
        seconds = time.monotonic() - incoming.arrived_at
        self._metrics.decision_seconds.observe(seconds - incoming.held_seconds)
        if prepared.request:
            self._metrics.tokenize_seconds(prepared.request.model).observe(prepared.seconds)
        else:
            self._metrics.unscored.labels(prepared.outcome).inc()
        if not (self._spans or log.isEnabledFor(logging.DEBUG)):
            return
        details = {
            "request_id": incoming.head.request_id,
            "endpoint": endpoint.address,
            "rank": endpoint.rank_shown(decision.holder),
            "prompt_tokens": decision.prompt_tokens if prepared.request else None,
            "cached_tokens": decision.cached_tokens(decision.holder),
        }
        log.debug("routed", extra=fields(**details, reason=prepared.outcome))
        best = decision.best_cached_tokens()
        self._span(incoming, prepared, prepared.outcome, {**details, "best_cached_tokens": best})

    def screened(self) -> None:
        self._metrics.removed_transfer_params.inc()

    def refused(self, incoming: Incoming, prepared: Prepared, code: str) -> None:
        self._span(incoming, prepared, code, {"request_id": incoming.head.request_id})

    def observe(
        self,
        incoming: Incoming,
        prepared: Prepared,
        endpoint: Endpoint,
        holder: Holder,
        cached: int,
        best: int,
    ) -> Recording | None:
        """Counts the request's misses. Returns its recording, which the caller must end."""
        if prepared.request is None:
            return None
        head = incoming.head
        tenant = self._tenants.tenant_of(head)
        visit = Visit(
            prepared,
            prepared.request,
            endpoint,
            holder,
            cached,
            best,
            tenant,
            head.request_id,
            incoming.arrived_at,
        )
        return self._observer.observe(visit, time.monotonic())

    def _span(
        self, incoming: Incoming, prepared: Prepared, outcome: str, details: dict[str, str | int | None]
    ) -> None:
        if self._spans:
            head = incoming.head
            own = {
                **details,
                "outcome": outcome,
                "queued_seconds": incoming.held_seconds,
                "shadow": 1 if incoming.is_shadow else None,
                "tenant": self._tenants.tenant_of(head) or None,
            }
            named = {f"prefixroute.{key}": value for key, value in own.items()}
            named["gen_ai.request.model"] = prepared.name or None
            attributes = {key: value for key, value in named.items() if value is not None}
            seconds = time.monotonic() - incoming.arrived_at
            self._spans.record(head.trace_context or head.others, seconds, attributes)
