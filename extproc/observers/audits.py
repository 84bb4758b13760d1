"""Compares predictions with the engines' usage, learns from it, and checks that picks are followed."""

from extproc.fleet.audits import Prediction
from extproc.fleet.fleet import Fleet
from extproc.pipeline.outcomes import Ended, Ending, Sent, UsageRead


class Auditor:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._router = fleet.router

    def on_sent(self, sent: Sent) -> None:
        leg, decision = sent
        if leg.role == "whole":
            self._fleet.pick_checks.watch(leg.endpoint, decision, leg.sent_at)

    def on_ended(self, ended: Ended) -> None:
        """The engine's counters stand in for a response that we will not see."""
        leg = ended.leg
        if ended.ending is Ending.DETACHED and leg.is_scored and not self._router.is_estimated(leg.holder):
            booked = max(leg.cached_tokens, leg.expected_tokens)
            leg.endpoint.audits.add_unseen(Prediction(leg.prompt_tokens, leg.cached_tokens, booked))

    def on_usage_read(self, read: UsageRead) -> None:
        leg, usage, _, is_whole = read
        predicted, holder, router = leg.prediction, leg.holder, self._router
        if predicted and (usage or is_whole):
            leg.endpoint.audits.add(predicted, usage, leg.request_id)
        if not (predicted and usage):
            return
        if predicted.is_estimate:
            cached_share = usage.cached_tokens / max(usage.prompt_tokens, 1)
            router.correct_estimates(holder, predicted.cached_tokens / predicted.prompt_tokens, cached_share)
        elif usage.prompt_tokens == predicted.prompt_tokens:
            router.index.note_usage(holder, predicted.cached_tokens, usage.cached_tokens)
        elif holder.model:
            router.index.media.forget(holder.model, predicted.media)
