"""Turns the outcomes of requests into signals about their engines' health."""

from extproc.fleet.fleet import Fleet
from extproc.fleet.health import signals
from extproc.pipeline.outcomes import Ended, Ending, Moved, Responded, Sent, Unannounced

# The proxy does not say which answer made it retry.
_RETRIED = 503


class HealthSignals:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def on_sent(self, sent: Sent) -> None:
        leg = sent.leg
        signal = signals.Sent(leg.api, leg.prompt, leg.prompt_tokens - leg.cached_tokens)
        self._fleet.sent(leg.endpoint, leg.holder, signal, leg.sent_at)

    def on_moved(self, moved: Moved) -> None:
        leg = moved.before
        leg.endpoint.observe(signals.Answered(leg.api, leg.prompt, _RETRIED), moved.now, leg.holder)

    def on_responded(self, responded: Responded) -> None:
        leg, status, now = responded
        leg.endpoint.observe(signals.Answered(leg.api, leg.prompt, status), now, leg.holder)
        if status in (401, 403, 404) and leg.adapter is not None:
            self._fleet.refresh_names()

    def on_ended(self, ended: Ended) -> None:
        leg, ending, status, now = ended
        if ending is Ending.SEEN and leg.api:
            leg.endpoint.observe(signals.Ended(now - leg.sent_at if status else None), now, leg.holder)

    def on_unannounced(self, unannounced: Unannounced) -> None:
        leg, now = unannounced
        if not leg.holder.is_removed:
            leg.endpoint.ranks[leg.holder.rank].stream.expect_events(now)
            leg.endpoint.observe(signals.Unannounced(), now, leg.holder)
