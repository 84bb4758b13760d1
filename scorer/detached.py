"""Bookings whose end the router will not see, because it left the request once that was sent.

An engine reports how many requests it has. If we have more than that open on it, the oldest detached ones
must have ended. A booking also ends by time, so none stays open on an engine that reports nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass

from scorer.bookings import Booking
from scorer.index.holder import Holder
from scorer.load import EngineReport, Loads

# A request may still be on its way to the engine, or its event on the way to us, for this long.
_IN_TRANSIT_SECONDS = 1.0
# An engine that was not expected to send events gets this long to send its first.
_FIRST_EVENT_SECONDS = 5.0
# With no report to go by, a request is taken to end this long after its prefill.
_GUESSED_DECODE_SECONDS = 10.0
# After this long, a request that still runs is counted only through the engine's reports.
_LONGEST_SECONDS = 600.0

OnEnd = Callable[[bool], None]


@dataclass(slots=True)
class _Detached:
    since: float
    on_end: OnEnd | None


class DetachedBookings:
    def __init__(self, loads: Loads, release: Callable[[Booking], None]) -> None:
        self._loads = loads
        self._release = release
        self._by_holder: dict[Holder, dict[Booking, _Detached]] = {}
        """Each holder's bookings, oldest first."""

    def add(self, booking: Booking, now: float, on_end: OnEnd | None) -> None:
        self._by_holder.setdefault(booking.holder, {}).setdefault(booking, _Detached(now, on_end))

    def discard(self, booking: Booking) -> None:
        if bookings := self._by_holder.get(booking.holder):
            bookings.pop(booking, None)

    def drop_holder(self, holder: Holder) -> None:
        for booking in self._by_holder.pop(holder, ()):
            self._release(booking)

    def match_report(self, holder: Holder, report: EngineReport, now: float) -> None:
        """Ends as many bookings as the engine has fewer requests than we have open."""
        if not (bookings := self._by_holder.get(holder)):
            return
        excess = int(self._loads.running[holder.slot]) - report.running - report.waiting
        ended: list[Booking] = []
        unannounced: list[Booking] = []
        for booking, detached in bookings.items():
            if len(ended) >= excess:
                break
            if not booking.is_unannounced:
                ended.append(booking)
            elif now - detached.since > _IN_TRANSIT_SECONDS:
                unannounced.append(booking)
        self._end(bookings, [*ended, *unannounced][: max(excess, 0)])

    def expire(self, now: float) -> None:
        for holder, bookings in list(self._by_holder.items()):
            is_reported = self._loads.last_report(holder.slot, now) is not None
            self._end(
                bookings,
                [each for each, its in bookings.items() if _is_over(each, now - its.since, is_reported, now)],
            )

    def _end(self, bookings: dict[Booking, _Detached], ended: list[Booking]) -> None:
        for booking in ended:
            # A callback may have released a later booking, or removed the holder.
            if booking.is_open and (detached := bookings.pop(booking, None)):
                was_announced = not booking.is_unannounced
                self._release(booking)
                if detached.on_end:
                    detached.on_end(was_announced)


def _is_over(booking: Booking, age_s: float, is_reported: bool, now: float) -> bool:
    charge = booking.charge
    if charge is None or age_s > _LONGEST_SECONDS:
        return True
    if booking.is_unannounced:
        return not charge.queued_tokens and charge.done_by < now and age_s > _FIRST_EVENT_SECONDS
    return not is_reported and now > charge.done_by + _GUESSED_DECODE_SECONDS
