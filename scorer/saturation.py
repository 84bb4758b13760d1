"""Whether an engine can start another request soon. No figure here depends on the hardware.

An engine is saturated in two cases:

- The prompts that we sent it, and that it has not announced yet, would take it more than a moment.
- Requests of ours wait there for a batch slot. It then gets a new one for each that ends.

A limit is believed only while the engine confirms it. An engine starts requests in order, so those that a
later one has passed are waiting for something else, and do not count. When a saturated engine has started
nothing for a while, it gets one request more, which shows whether it could. Without fresh reports and events
nothing can be told, and the engine never counts as saturated.
"""

import math
from dataclasses import dataclass, field
from enum import IntEnum

from scorer.booking import Booking

# With a shorter backlog, the engine would run dry before we hear that it has room.
_BACKLOG_SECONDS, _LEAST_BACKLOG_STEPS = 0.15, 2
# An engine that is out of batch slots gets this many more requests, so that a free slot is filled at once.
_SPARE_REQUESTS = 3
_MOST_GROWTH = 1024
# A request that the engine reports as waiting is only between steps if we sent it this recently.
_JUST_SENT_SECONDS = 0.25
# An engine lists a request only once it has tokenized it, which takes up to this share of its prefill's time.
_READING_SHARE = 0.1
# Events count as missing when they are this much later than twice the time that the backlog should take.
_LATE_EVENT_SECONDS = 1.0
# More such prompts may follow, and each would stall the queue, so nothing is held for this long after one.
_DOUBT_SECONDS = 10.0
_FIRST_TRIAL_SECONDS = 0.5
# If other clients have more requests waiting than this, holding ours back would only give their turns away.
_MOST_OTHERS_WAITING = 8
_STUCK_SECONDS = 1.0


class Pressure(IntEnum):
    OPEN = 0
    RESERVED = 1
    """Saturated, but for a little room that is kept for favoured requests."""
    SATURATED = 2


@dataclass(slots=True)
class Gauge:
    """A gauge that says "full". It is stuck if a request has come and started without changing it."""

    is_stuck: bool = False
    _value: float = 0.0
    _since: float = math.inf

    def read(self, value: float, is_full: bool, started_sent_at: float, now: float) -> None:
        """`started_sent_at` is when we sent the newest request that the engine has started."""
        if value != self._value or not is_full:
            self._value, self._since = value, now
        self.is_stuck = started_sent_at > self._since and now - self._since > _STUCK_SECONDS


@dataclass(slots=True)
class Intake:
    """Follows how one engine takes in the requests that we send it."""

    backlog_tokens: int = 0
    """Tokens that we sent and expect to be announced."""
    has_events: bool = False
    has_reports: bool = False
    is_estimated: bool = False
    """It is known to publish no events."""
    unstarted: dict[Booking, None] = field(default_factory=dict)
    """The open requests that came after the newest one that we have seen start or end."""
    waiting: Gauge = field(default_factory=Gauge)
    kv_use: Gauge = field(default_factory=Gauge)
    is_on_trial: bool = False
    """It gets the next request, whatever its limits."""
    _started_sent_at: float = -math.inf
    _moved_at: float = -math.inf
    _trial_seconds: float = _FIRST_TRIAL_SECONDS
    request_limit: float = math.inf
    _growth: int = 1
    _is_out_of_our_hands: bool = False
    _is_doubted: bool = False
    _doubted_until: float = -math.inf
    _awaited_since: float | None = None

    def sent(self, booking: Booking) -> None:
        self.unstarted[booking] = None
        self.backlog_tokens += booking.watched_tokens
        self._moved_at, self.is_on_trial = booking.sent_at, False

    def started(self, booking: Booking) -> list[Booking]:
        """The engine has begun or ended the request. Returns the earlier ones that had shown no start."""
        if booking not in self.unstarted:
            return []
        earlier = []
        while (first := next(iter(self.unstarted))) is not booking:
            earlier.append(first)
            del self.unstarted[first]
        del self.unstarted[booking]
        self._started_sent_at = booking.sent_at
        if not self.unstarted:
            # While others still wait behind the one that has started, trials only get rarer.
            self._trial_seconds = _FIRST_TRIAL_SECONDS
        return earlier

    def announced(self, tokens: int, now: float) -> None:
        self.backlog_tokens -= tokens
        self.has_events, self._awaited_since, self._moved_at = True, None, now

    def reported(
        self, running: int, waiting: int, ours: int, is_kv_full: bool, kv_use: float, now: float
    ) -> None:
        """`ours` is how many requests we have open there."""
        self.has_reports = True
        self.waiting.read(waiting, waiting > 0, self._started_sent_at, now)
        self.kv_use.read(kv_use, is_kv_full, self._started_sent_at, now)
        blocked = min(waiting, len(self.unstarted))
        for booking in reversed(self.unstarted):
            if not blocked or booking.sent_at < now - _JUST_SENT_SECONDS:
                break
            blocked -= 1
        if blocked:
            self.request_limit, self._growth = ours - min(waiting, len(self.unstarted)) + _SPARE_REQUESTS, 1
        elif self._growth > _MOST_GROWTH:
            self.request_limit = math.inf
        else:
            self._growth *= 2
            self.request_limit = max(self.request_limit, ours) + self._growth

    def consider_trial(self, step_seconds: float, now: float) -> None:
        """Call it while a limit holds. `step_seconds` is how long the engine's present step may take."""
        if not self.is_on_trial and now - self._moved_at > self._trial_seconds + 2 * step_seconds:
            self.is_on_trial, self._trial_seconds = True, 2 * self._trial_seconds

    def check_contention(self, others_waiting: int, lacks_adapter_slots: bool) -> None:
        """Holding is useless if other clients fill the engine, or if its requests only wait for adapters."""
        self._is_out_of_our_hands = others_waiting > _MOST_OTHERS_WAITING or lacks_adapter_slots

    def has_lost_events(
        self, running: int, waiting: int, step_seconds: float, backlog_seconds: float, now: float
    ) -> bool:
        """Whether the backlog will not be announced: the engine has started or dropped it, and is silent."""
        is_lost = False
        if waiting or not self.backlog_tokens:
            self._awaited_since = None
        elif self._awaited_since is None:
            self._awaited_since = now
        else:
            is_idle = (
                not running and now - self._moved_at > _JUST_SENT_SECONDS + _READING_SHARE * backlog_seconds
            )
            is_lost = is_idle or now - self._awaited_since > _LATE_EVENT_SECONDS + 2 * step_seconds
        if is_lost:
            self.has_events, self._doubted_until = False, now + _DOUBT_SECONDS
        self._is_doubted = now < self._doubted_until
        return is_lost

    @property
    def can_be_judged(self) -> bool:
        is_followed = self.is_estimated or (self.has_events and not self._is_doubted)
        return is_followed and self.has_reports and not self._is_out_of_our_hands

    def pressure(self, ours: int, backlog_seconds: float, step_seconds: float) -> Pressure:
        """`step_seconds` is the time of a decode step."""
        if self.is_on_trial or not (ours and self.can_be_judged):
            return Pressure.OPEN
        if backlog_seconds > max(_BACKLOG_SECONDS, _LEAST_BACKLOG_STEPS * step_seconds):
            return Pressure.SATURATED
        if ours < self.request_limit:
            return Pressure.OPEN
        return Pressure.RESERVED if ours < self.request_limit + _SPARE_REQUESTS else Pressure.SATURATED
