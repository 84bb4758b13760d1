"""A request from its booking until its end. It does no I/O, and takes the time as an argument."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from extproc.engines.adapter import UsageReader
from extproc.fleet.fleet import Fleet
from extproc.pipeline.outcomes import (
    Ended,
    Ending,
    FirstToken,
    Leg,
    Moved,
    Prefilled,
    Responded,
    Unannounced,
    UsageRead,
)
from extproc.pipeline.request import Arrival, Refused, Summary
from scorer import Booking, Match
from scorer.prompts import Api

# A short reply can overtake the answer of the prefiller that ran beside its decoder.
_LATE_ANSWER_SECONDS = 1.0
_STREAMS_TOKENS = (Api.CHAT, Api.COMPLETIONS)


@dataclass(slots=True, eq=False)
class Flight:
    """The one writer of a request's bookings. It tells the observers what becomes of each leg."""

    _fleet: Fleet
    _emit: Callable[[object], None]
    leg: Leg
    """The leg that answers the client."""
    _booking: Booking
    _outcome: str
    _matches: list[Match]
    _arrival: Arrival
    prefill: Leg | None = None
    """The leg whose KV the decoder pulls, also after that leg has ended."""
    failure: Refused | None = None
    stop_prefill: Callable[[float], object] | None = None
    """While we call a prefiller beside the decoder, this stops the call after so many seconds."""
    interrupt: Callable[[], object] | None = None
    """Makes the proxy's stream look at `failure`."""
    _prefill_booking: Booking | None = None
    """Only while the prefill's leg is open."""
    _pulled: Booking | None = None
    _has_chunks: bool = False
    _status: int | None = None
    _usage: UsageReader | None = None

    def __post_init__(self) -> None:
        self._booking.on_prefilled = self._prefilled

    @property
    def summary(self) -> Summary:
        leg, prefill = self.leg, self.prefill
        rank, prefiller = leg.endpoint.rank_shown(leg.holder), prefill.endpoint.address if prefill else None
        cached = (prefill or leg).cached_tokens
        first_token_at = (self._pulled or self._booking).first_token_at
        details = self._arrival, leg.prompt_tokens if leg.is_scored else 0, leg.sent_at, first_token_at
        return Summary(leg.endpoint.address, cached, self._outcome, rank, prefiller, *details)

    @property
    def reads_response(self) -> bool:
        return self._usage is not None

    def pull_from(self, prefill: Leg, booking: Booking) -> None:
        self.prefill, self._prefill_booking, self._pulled = prefill, booking, booking

    def hand_prefill_to_sidecar(self, now: float) -> None:
        """The engine's events and reports must then tell when the prefill has ended."""
        if self._prefill_booking:
            self._fleet.router.detach(self._prefill_booking, now)

    def end_prefill(self, status: int | None, now: float, ending: Ending = Ending.SEEN) -> None:
        """Only the first call for a prefiller counts."""
        booking, self._prefill_booking = self._prefill_booking, None
        if booking and self.prefill:
            if status:
                self._emit(Responded(self.prefill, status, now))
            self._end_leg(self.prefill, booking, ending, status, now)

    def compute_alone(self, now: float) -> None:
        """The decoder must compute the prompt after all."""
        self.end_prefill(None, now, Ending.CANCELLED)
        self.prefill, self._pulled, self.leg = None, None, self.leg._replace(role="whole")
        self._booking = self._fleet.router.move(self._booking, self._booking.holder, now)

    def fail(self, failure: Refused) -> None:
        """Gives up on a request that we have sent on, unless its response has begun."""
        if self.interrupt and self._status is None:
            self.failure = failure
            self.interrupt()

    def served_by(self, target: str, now: float) -> bool:
        before = self.leg
        if target == before.endpoint.target:
            return False
        if (endpoint := self._fleet.endpoint_at(target)) is None:
            self.leg = before._replace(prediction=None)
            self._emit(Moved(before, None, now))
            return False
        # The retry carried the same rank header.
        position = 0 if before.holder.is_removed else before.endpoint.rank_position(before.holder) or 0
        holders = sorted(endpoint.holders, key=lambda holder: holder.rank)
        holder, router = holders[position % len(holders)], self._fleet.router
        self._booking = router.move(self._booking, holder, now)
        if self.prefill:
            router.pulls(self._booking)
        cached = sum(match.cached_tokens(holder) for match in self._matches)
        self.leg = before._replace(
            endpoint=endpoint, holder=holder, sent_at=now, cached_tokens=cached, prediction=None
        )
        self._emit(Moved(before, self.leg, now))
        return True

    def responded(self, status: int, now: float) -> None:
        self._status = status
        self._emit(Responded(self.leg, status, now))
        if self.stop_prefill is None:
            # A sidecar does not say which engine failed, so its status is that of both.
            self.end_prefill(status, now)
        elif status >= 400:
            self.stop_prefill(0)
        # A decoder's reply reports its prefiller's hit.
        if status == 200 and (computes := self.prefill or self.leg).prediction:
            self._usage = computes.endpoint.engine.usage_reader()

    def read_response(self, chunk: bytes, is_last: bool) -> None:
        if self._usage:
            # The streams of other APIs may begin before the first token.
            if not self._has_chunks and chunk.startswith(b"data:") and self.leg.api in _STREAMS_TOKENS:
                self._emit(FirstToken(self.leg, self._booking))
            self._has_chunks = True
            self._usage.feed(chunk)
            if is_last:
                self._finish_reading(is_whole=True)

    def end(self, now: float, is_detached: bool = False) -> None:
        self.interrupt = None
        self._finish_reading(is_whole=False)
        ending = Ending.CANCELLED if self.failure else Ending.DETACHED if is_detached else Ending.SEEN
        if self.stop_prefill is None:
            self.end_prefill(None, now, ending)
        elif not is_detached:
            self.stop_prefill(_LATE_ANSWER_SECONDS if self._status == 200 else 0)
        self._end_leg(self.leg, self._booking, ending, self._status, now)

    def cancel(self, now: float) -> None:
        """The request was never sent."""
        self.end_prefill(None, now, Ending.CANCELLED)
        self._end_leg(self.leg, self._booking, Ending.CANCELLED, None, now)

    def _end_leg(self, leg: Leg, booking: Booking, ending: Ending, status: int | None, now: float) -> None:
        if ending is Ending.CANCELLED or (status or 0) >= 400:
            booking.on_prefilled = None
        if ending is Ending.DETACHED:
            self._fleet.router.detach(booking, now, partial(_detached_ended, self._emit, leg, now))
        else:
            if ending is Ending.SEEN and booking.is_unannounced and status and status < 400:
                self._emit(Unannounced(leg, now))
            self._fleet.router.release(booking)
        self._emit(Ended(leg, ending, status, now))

    def _prefilled(self, booking: Booking) -> None:
        if (leg := self.prefill or self.leg).api:
            cached = leg.cached_tokens
            bounds = (cached, max(cached, leg.expected_tokens)) if leg.is_scored else None
            computes = self._pulled or booking
            is_unseen = computes.detached_at is not None
            self._emit(Prefilled(self._arrival, leg.endpoint, computes, booking, bounds, is_unseen))

    def _finish_reading(self, is_whole: bool) -> None:
        reader, self._usage = self._usage, None
        if reader:
            leg, booking = self.prefill or self.leg, self._pulled or self._booking
            usage, output_tokens = reader.usage(), reader.output_tokens()
            self._emit(UsageRead(leg, usage, output_tokens, is_whole, booking))


def _detached_ended(emit: Callable[[object], None], leg: Leg, since: float, is_announced: bool) -> None:
    if not is_announced:
        emit(Unannounced(leg, since))
