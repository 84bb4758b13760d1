"""Counts requests, tokens and outcomes for the metrics, the shares of weights and the log."""

import logging
import time
from bisect import bisect_left

from extproc.fleet.fleet import Fleet
from extproc.fleet.tenant_counts import TTFT_BUCKETS, Row
from extproc.logs import at_most_every, fields, log
from extproc.metrics import Metrics
from extproc.pipeline.outcomes import (
    LEFT,
    Ended,
    Ending,
    LeftQueue,
    Moved,
    NotPlanned,
    Planned,
    Prefilled,
    Previewed,
    Responded,
    Split,
)
from extproc.pipeline.request import Request
from scorer import Decision

_NO_TIME = (
    "the proxy gives no time for a prefill, so nothing is split; "
    "run `envoy-config` again, or for a gateway set queue.proxy_hold_seconds"
)


class Counters:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet = fleet
        self._metrics = metrics

    def on_planned(self, planned: Planned) -> None:
        request, outcome, held_seconds, (leg, decision), computes = planned
        self._decided(request, outcome, held_seconds, decision)
        requests = leg.endpoint.counters.requests
        requests[outcome] = requests.get(outcome, 0) + 1
        if request.edits and request.edits.keys() != {"model"}:
            self._metrics.removed_transfer_params.inc()
        if leg.prompt_tokens and self._fleet.catalog.has_weights:
            self._fleet.shares.count(leg.holder, leg.endpoint.spec.weight)
        computes.leg.endpoint.counters.add_tokens(computes.decision, computes.leg.cached_tokens)
        caller = request.head.caller
        self._fleet.proxy_without_time = (
            "" if caller.hold_seconds else "envoy" if caller.is_shipped_envoy else "gateway"
        )

    def on_not_planned(self, refused: NotPlanned) -> None:
        request, fleet = refused.request, self._fleet
        model = fleet.models.get(request.tokens.model if request.tokens else request.name or "")
        row = fleet.tenants.row(model.name if model else "", request.tenant, request.priority)
        if refused.code == LEFT:
            # Otherwise a tenant whose every request times out in the queue would have no TTFT at all.
            _add_ttft(row, time.monotonic() - request.arrived_at)
        else:
            row["refused", refused.code] += 1
            fleet.tenants.refused_at[refused.code] = time.monotonic()

    def on_prefilled(self, prefilled: Prefilled) -> None:
        arrival, endpoint, booking, serves = prefilled[:4]
        holder, router, first_token_at = booking.holder, self._fleet.router, serves.first_token_at
        if not serves.is_timed:
            first_token_at = time.monotonic()
            # One that has ended while its event was due had no token before that.
            is_due = serves.queued_tokens and serves.is_unannounced and serves.detached_at is None
            if not is_due or router.is_estimated(holder):
                factor = 1 if booking.is_timed else endpoint.audits.ttft_factor.value
                predicted = booking.sent_at + (booking.first_token_at - booking.sent_at) * factor
                first_token_at = min(first_token_at, predicted)
        seconds, cached = first_token_at - arrival.at, max(booking.cached_tokens - booking.evicted_tokens, 0)
        row = self._fleet.tenants.row(holder.model or "", arrival.tenant, arrival.priority)
        _add_ttft(row, seconds)
        row["endpoint", endpoint.address] += first_token_at - booking.sent_at
        row["prompt_tokens"] += booking.prompt_tokens
        row["cached_tokens"] += cached
        speed = router.loads.traffic(holder.slot).speed
        row["prefill_seconds"] += speed.prefill_seconds(booking.prompt_tokens - cached, cached)

    def on_previewed(self, previewed: Previewed) -> None:
        self._decided(previewed.request, previewed.outcome, 0.0, previewed.decision)

    def on_left_queue(self, left: LeftQueue) -> None:
        self._metrics.queue_exits.labels(left.reason).inc()
        self._metrics.queue_wait_seconds.observe(left.seconds)

    def on_split(self, split: Split) -> None:
        self._metrics.splits.labels(split.outcome).inc()
        if split.prefill_seconds is not None:
            self._metrics.prefill_seconds.observe(split.prefill_seconds)
        if split.outcome == "no_time":
            log.warning(_NO_TIME, extra=at_most_every(10))

    def on_moved(self, moved: Moved) -> None:
        self._metrics.moved.inc(moved.after is not None)

    def on_responded(self, responded: Responded) -> None:
        if 200 <= responded.status < 600:
            responded.leg.endpoint.counters.responses[f"{responded.status // 100}xx"] += 1

    def on_ended(self, ended: Ended) -> None:
        if ended.leg.role == "prefill":
            unanswered = "unseen" if ended.ending is Ending.DETACHED else "cancelled"
            result = "ok" if ended.status == 200 else "failed" if ended.status else unanswered
            prefills = ended.leg.endpoint.counters.prefills
            prefills[result] = prefills.get(result, 0) + 1

    def _decided(self, request: Request, outcome: str, held_seconds: float, decision: Decision) -> None:
        """Counts what belongs to the router, wherever the request then goes."""
        self._metrics.decision_seconds.observe(time.monotonic() - request.arrived_at - held_seconds)
        if request.api:
            row = self._fleet.tenants.row(decision.holder.model or "", request.tenant, request.priority)
            row["requests"] += 1
            if held_seconds:
                row["held_requests"] += 1
                row["wait_seconds"] += held_seconds
        if decision.request:
            self._metrics.tokenize_seconds(decision.request.model).observe(request.read_seconds)
        else:
            self._metrics.unscored.labels(outcome).inc()
        if log.isEnabledFor(logging.DEBUG):
            log.debug("routed", extra=fields(**details_of(self._fleet, request, decision), reason=outcome))


def _add_ttft(row: Row, seconds: float) -> None:
    row[bisect_left(TTFT_BUCKETS, seconds)] += 1
    row["ttft_seconds"] += seconds


def details_of(fleet: Fleet, request: Request, decision: Decision) -> dict[str, str | int | None]:
    """A decision, as the log and the spans show it."""
    endpoint = fleet.catalog.endpoint_of[decision.holder]
    return {
        "request_id": request.head.request_id,
        "endpoint": endpoint.address,
        "rank": endpoint.rank_shown(decision.holder),
        "prompt_tokens": decision.prompt_tokens if decision.request else None,
        "cached_tokens": decision.cached_tokens(decision.holder),
    }
