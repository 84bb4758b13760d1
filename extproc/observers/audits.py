"""Compares predictions with the engines' usage, learns from it, and checks that picks are followed."""

import time

from extproc.fleet.audits import Prediction
from extproc.fleet.fleet import Fleet
from extproc.pipeline.outcomes import FirstToken, Prefilled, Sent, UsageRead
from scorer import Booking


class Auditor:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._router = fleet.router

    def on_sent(self, sent: Sent) -> None:
        leg, decision = sent
        if leg.role == "whole":
            self._fleet.pick_checks.watch(leg.endpoint, decision, leg.sent_at)

    def on_prefilled(self, prefilled: Prefilled) -> None:
        """The engine's counters stand in for a response that we will not see."""
        _, endpoint, booking, _, bounds, is_unseen = prefilled
        if is_unseen and bounds and not (booking.is_unannounced or self._router.is_estimated(booking.holder)):
            predicted = Prediction(booking.prompt_tokens, *bounds, evicted_tokens=_evicted(booking))
            endpoint.audits.add_unseen(predicted)

    def on_first_token(self, first: FirstToken) -> None:
        leg, booking = first
        has_event = booking.is_timed or (booking.is_unannounced and not self._router.is_estimated(leg.holder))
        if leg.role == "whole" and not has_event and (seconds := time.monotonic() - booking.sent_at) > 0:
            leg.endpoint.audits.ttft_factor.add(seconds / (booking.first_token_at - booking.sent_at))

    def on_usage_read(self, read: UsageRead) -> None:
        leg, usage, _, is_whole, booking = read
        predicted, holder, router, audits = leg.prediction, leg.holder, self._router, leg.endpoint.audits
        if predicted and (usage or is_whole):
            with_evictions = predicted._replace(evicted_tokens=_evicted(booking))
            audits.add(with_evictions, usage, leg.request_id, leg.sent_at, time.monotonic())
        if not (predicted and usage):
            return
        if leg.endpoint.totals is None:
            audits.add_sample(usage)
        if predicted.is_estimate:
            cached_share = usage.cached_tokens / max(usage.prompt_tokens, 1)
            router.correct_estimates(holder, predicted.cached_tokens / predicted.prompt_tokens, cached_share)
        elif usage.prompt_tokens != predicted.prompt_tokens:
            if holder.model:
                router.index.media.forget(holder.model, predicted.media)
        else:
            router.index.note_usage(holder, predicted.cached_tokens, usage.cached_tokens)


def _evicted(booking: Booking) -> int | None:
    return booking.evicted_tokens if booking.is_timed and booking.holder.shows_hits else None
