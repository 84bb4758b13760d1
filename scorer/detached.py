"""Bookings whose end the router will not see, because it left the request once that was sent.

An engine reports how many requests it has. If we have more than that open on it, the oldest detached ones
must have ended. A booking also ends by time, so none stays open on an engine that reports nothing.
"""

from scorer.booking import Booking
from scorer.load import HolderState

# A request may still be on its way to the engine, or its event on the way to us, for this long.
_IN_TRANSIT_SECONDS = 1.0
# An engine updates its report only between steps, and a step computes at most about this many tokens.
_LONGEST_STEP_TOKENS = 16_384
# An engine that was not expected to send events gets this long to send its first.
_FIRST_EVENT_SECONDS = 5.0
# With no report to go by, a request is taken to end this long after its prefill.
_GUESSED_DECODE_SECONDS = 10.0
# After this long, a request that still runs is counted only through the engine's reports.
_LONGEST_SECONDS = 600.0


def ended_by_report(state: HolderState, excess: int, now: float) -> list[Booking]:
    """`excess` is how many more requests we have open than the engine has."""
    ended: list[Booking] = []
    unannounced: list[Booking] = []
    step = state.speed.prefill_seconds(_LONGEST_STEP_TOKENS) if excess > 0 else 0
    for booking in state.open.detached:
        if len(ended) >= excess:
            break
        if not booking.is_unannounced:
            ended.append(booking)
        elif _age(booking, now) > _IN_TRANSIT_SECONDS + 2 * min(
            booking.first_token_at - booking.sent_at, step
        ):
            unannounced.append(booking)
    return [*ended, *unannounced][: max(excess, 0)]


def ended_by_time(state: HolderState, now: float) -> list[Booking]:
    return [each for each in state.open.detached if _is_over(each, state, now)]


def _age(booking: Booking, now: float) -> float:
    return now - (booking.detached_at or 0.0)


def _is_over(booking: Booking, state: HolderState, now: float) -> bool:
    if (age_s := _age(booking, now)) > _LONGEST_SECONDS:
        return True
    if booking.is_unannounced:
        # While the engine announces other prompts, this one may only be later than predicted.
        is_silent = min(age_s, now - state.stepped_at) > _FIRST_EVENT_SECONDS
        return not booking.queued_tokens and booking.done_by < now and is_silent
    return not state.report and now > booking.done_by + _GUESSED_DECODE_SECONDS
