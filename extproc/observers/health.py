"""Turns the outcomes of requests into signals about their engines' health."""

from cachetools import FIFOCache

from extproc.fleet.fleet import Fleet
from extproc.pipeline.outcomes import Ended, Ending, Leg, Moved, Responded, Sent, Unannounced
from scorer.prompts import Api

_MAX_CREDENTIALS = 4096


class HealthSignals:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._accepted_by: FIFOCache[int, str] = FIFOCache(_MAX_CREDENTIALS)
        """For the hash of each recent `Authorization` header, the endpoint that last accepted it."""

    def on_sent(self, sent: Sent) -> None:
        leg = sent.leg
        if leg.prompt is not None:
            leg.endpoint.symptoms.gets_chats = leg.api in (Api.CHAT, Api.MESSAGES, Api.RESPONSES)
            leg.endpoint.symptoms.sent(leg.prompt, leg.prompt_tokens - leg.cached_tokens, leg.sent_at)
        leg.endpoint.standing.sent(leg.sent_at)

    def on_moved(self, moved: Moved) -> None:
        if moved.before.adapter is None and moved.before.prompt is not None:
            self._was_refused(moved.before, moved.now)

    def on_responded(self, responded: Responded) -> None:
        leg, status, now = responded
        endpoint = leg.endpoint
        is_accepted_elsewhere = self._accepted_by.get(leg.authorization, endpoint.address) != endpoint.address
        if status < 400:
            if leg.method != "GET":
                endpoint.symptoms.succeeded()
                self._accepted_by[leg.authorization] = endpoint.address
        elif status in (429, 503) and leg.open_before:
            self._was_refused(leg, now)
        elif status >= 500 and leg.role == "decode":
            endpoint.symptoms.is_in_doubt = True
            self._fleet.ejector.review(endpoint, now)
        elif (
            status >= 500 or status == 429 or (status in (401, 403) and leg.prompt and is_accepted_elsewhere)
        ):
            endpoint.symptoms.failed(leg.prompt or leg.prompt_tokens)
            self._fleet.ejector.review(endpoint, now)
        elif status in (401, 403, 404):
            if leg.adapter is not None:
                self._fleet.refresh_names()
        elif leg.prompt is not None:
            endpoint.symptoms.was_invalid(leg.prompt)

    def on_ended(self, ended: Ended) -> None:
        leg, ending, status, now = ended
        is_abandoned = ending is Ending.SEEN and status is None and leg.prompt is not None
        if is_abandoned:
            leg.endpoint.symptoms.abandoned()
        if is_abandoned or ending is Ending.DETACHED:
            leg.endpoint.symptoms.lost_sight(now)

    def on_unannounced(self, unannounced: Unannounced) -> None:
        leg, now = unannounced
        if rank := leg.endpoint.ranks.get(leg.holder.rank):
            leg.endpoint.counters.unannounced += 1
            rank.stream.expect_events(now)

    def _was_refused(self, leg: Leg, now: float) -> None:
        """The engine's queue may be full, or the engine may be sick."""
        if leg.open_before:
            leg.endpoint.standing.refused_at(leg.open_before, now)
        leg.endpoint.symptoms.is_in_doubt = True
        self._fleet.ejector.review(leg.endpoint, now)
