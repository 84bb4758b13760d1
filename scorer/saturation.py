"""Whether an engine can start another request soon. No figure here depends on the hardware.

An engine is saturated in two cases:

- The prompts that we sent it, and that it has not announced yet, would take it more than a moment at the
  prefill rate that its events have shown.
- It has as many requests as it had when it last ran out of KV cache or batch slots. That limit is raised
  again with each report that shows room.

Without fresh reports and events neither can be told, and the engine never counts as saturated.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum

from scorer.pace import Traffic

# The backlog must last for several steps, or the engine would run dry before we hear that it has room.
_BACKLOG_SECONDS = 0.4
_LEAST_BACKLOG_TOKENS = 1024
# Running requests grow. An engine whose KV cache fills up preempts them, and computes them again.
_FULL_KV_USE = 0.995
# While a favoured tenant or priority is about, the others leave it a shorter backlog and more KV cache.
_CONTESTED_BACKLOG_SECONDS = 0.1
_CONTESTED_KV_USE = 0.97
# An engine that is out of batch slots gets this many more requests, so that a free slot is filled at once.
_SPARE_REQUESTS = 3
# A request that the engine reports as waiting is only between steps if we sent it this recently.
_JUST_SENT_SECONDS = 0.25
_MAX_JUST_SENT = 1024
# Events count as missing when they are this much later than twice the time that the backlog should take.
_LATE_EVENT_SECONDS = 1.0
_LONGEST_STEP_TOKENS = 16_384
# More such prompts may follow, and each would stall the queue, so nothing is held for this long after one.
_DOUBT_SECONDS = 10.0
# If other clients have more requests waiting than this, holding ours back would only give their turns away.
_MOST_OTHERS_WAITING = 8


class Pressure(IntEnum):
    OPEN = 0
    RESERVED = 1
    """Saturated, but for a little room that is kept for favoured requests."""
    SATURATED = 2


def backlog_limit(traffic: Traffic, is_contested: bool = False) -> float:
    """The uncached tokens that an engine may have before it without being saturated."""
    tokens = max(_LEAST_BACKLOG_TOKENS, _BACKLOG_SECONDS * traffic.prefill_rate)
    if not is_contested:
        return tokens
    return min(tokens, max(_CONTESTED_BACKLOG_SECONDS * traffic.prefill_rate, traffic.usual_new_tokens))


@dataclass(slots=True)
class Intake:
    """Follows how one engine takes in the requests that we send it."""

    backlog_tokens: int = 0
    """Tokens that we sent and expect to be announced."""
    has_events: bool = False
    has_reports: bool = False
    is_estimated: bool = False
    """It is known to publish no events."""
    _request_limit: float = math.inf
    _growth: int = 1
    _is_out_of_our_hands: bool = False
    _is_doubted: bool = False
    _doubted_until: float = -math.inf
    _awaited_since: float | None = None
    _sent_at: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_JUST_SENT))

    def sent(self, tokens: int, now: float) -> None:
        self._sent_at.append(now)
        self.backlog_tokens += tokens

    def announced(self, tokens: int) -> None:
        self.backlog_tokens -= tokens
        self.has_events = True
        self._awaited_since = None

    def reported(self, running: int, waiting: int, kv_use: float, is_contested: bool, now: float) -> None:
        self.has_reports = True
        while self._sent_at and self._sent_at[0] < now - _JUST_SENT_SECONDS:
            self._sent_at.popleft()
        full = _CONTESTED_KV_USE if is_contested else _FULL_KV_USE
        if kv_use > full:
            self._request_limit, self._growth = int(running * full / kv_use), 1
        elif waiting > len(self._sent_at):
            self._request_limit, self._growth = running + _SPARE_REQUESTS, 1
        elif self._growth > _MAX_JUST_SENT:
            self._request_limit = math.inf
        else:
            self._growth *= 2
            self._request_limit = max(self._request_limit, running) + self._growth

    def check_contention(self, others_waiting: int, lacks_adapter_slots: bool) -> None:
        """Holding is useless if other clients fill the engine, or if its requests only wait for adapters."""
        self._is_out_of_our_hands = others_waiting > _MOST_OTHERS_WAITING or lacks_adapter_slots

    def has_lost_events(self, running: int, waiting: int, traffic: Traffic, now: float) -> bool:
        """Whether the backlog will not be announced: the engine has started or dropped it, and is silent."""
        is_lost = False
        if waiting or not self.backlog_tokens:
            self._awaited_since = None
        elif self._awaited_since is None:
            self._awaited_since = now
        else:
            step_s = min(self.backlog_tokens, _LONGEST_STEP_TOKENS) / traffic.prefill_rate
            is_idle = not running and not self._sent_at
            is_lost = is_idle or now - self._awaited_since > _LATE_EVENT_SECONDS + 2 * step_s
        if is_lost:
            self.has_events, self._doubted_until = False, now + _DOUBT_SECONDS
        self._is_doubted = now < self._doubted_until
        return is_lost

    @property
    def can_be_judged(self) -> bool:
        is_followed = self.is_estimated or (self.has_events and not self._is_doubted)
        return is_followed and self.has_reports and not self._is_out_of_our_hands

    def pressure(self, requests: float, traffic: Traffic, is_contested: bool) -> Pressure:
        if not (requests and self.can_be_judged):
            return Pressure.OPEN
        if self.backlog_tokens and self.backlog_tokens > backlog_limit(traffic, is_contested):
            return Pressure.SATURATED
        if requests < self._request_limit:
            return Pressure.OPEN
        return Pressure.RESERVED if requests < self._request_limit + _SPARE_REQUESTS else Pressure.SATURATED
