"""The work on each holder, in columns by slot, so that a pick costs the same for any fleet.

Our own bookings are exact and immediate. The engines' reports add what others sent.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from scorer.pace import Pace, observe

# A report counts for three of its holder's report intervals, within these bounds.
_LEAST_FRESH_SECONDS = 2.0
_MOST_FRESH_SECONDS = 30.0
_EXPIRY_CHECK_SECONDS = 0.5
# A request that no event mentions for so long, on an engine with no queue, is past its prefill.
_UNANNOUNCED_SECONDS = 5.0
# Where no event will come, its prefill is guessed to go at so many tokens a second.
_GUESSED_RATE = 10_000
_RECENT_REQUESTS = 128
# Steering away must start well before an engine is full: running requests grow, and reports lag.
_KV_RESERVE = 0.35
_UNKNOWN_ROOM = 1e15


@dataclass(frozen=True, slots=True)
class EngineReport:
    """What an engine's own metrics say."""

    running: int
    waiting: int
    kv_use: float
    kv_capacity_tokens: int | None = None


@dataclass(slots=True, eq=False)
class Charge:
    """What one booking adds to a holder's load."""

    slot: int
    prompt_tokens: int
    queued_tokens: int
    done_by: float
    """When it is taken to be prefilled, if the engine then has no queue."""


@dataclass(slots=True)
class _Others:
    """An estimate of the work that another replica, or no router at all, placed on a holder."""

    requests: int = 0
    context_tokens: int = 0
    queued_tokens: int = 0


@dataclass(slots=True)
class _Books:
    """One holder's."""

    running: int = 0
    queue: dict[Charge, None] = field(default_factory=dict)
    busy_since: float = 0.0
    pace: Pace = field(default_factory=Pace)
    slowness: float = 1.0
    others: _Others = field(default_factory=_Others)
    reported_at: float = -math.inf
    stale_at: float = math.inf


class Loads:
    def __init__(self) -> None:
        self._books: list[_Books] = []
        self._pace = Pace()
        self._charges = 0
        self._check_at = -math.inf
        self.usual_new_tokens = 0.0
        self.usual_prompt_tokens = 0.0
        self.table = np.zeros((5, 0))
        """The columns below as the rows of one array, so that one call gathers them."""
        self._name_rows()

    def _name_rows(self) -> None:
        self.requests = self.table[0]
        """Running or waiting, whoever sent them."""
        self.context_tokens = self.table[1]
        """Their prompt tokens."""
        self.queued_tokens = self.table[2]
        """Those of them that are neither cached nor announced yet."""
        self.room_tokens = self.table[3]
        """KV cache that no running request holds, less a reserve."""
        self.slowness = self.table[4]
        """Time for a prompt token, over the fleet's. 1 while we have no request there: one that got
        no more picks could never show that it has recovered."""

    def open(self, slot: int) -> None:
        """Starts a holder with no load. Charges of the slot's last holder are never released."""
        if (more := slot + 1 - len(self._books)) > 0:
            self.table = np.pad(self.table, ((0, 0), (0, more)))
            self._name_rows()
            self._books += (_Books() for _ in range(more))
        self.table[:, slot] = 0, 0, 0, _UNKNOWN_ROOM, 1
        self._books[slot] = _Books()

    def own_queued_tokens(self, slot: int) -> int:
        return int(self.queued_tokens[slot]) - self._books[slot].others.queued_tokens

    def charge(
        self, slot: int, prompt_tokens: int, new_tokens: int, expects_events: bool, now: float
    ) -> Charge:
        seconds = _UNANNOUNCED_SECONDS if expects_events else new_tokens / _GUESSED_RATE
        charge = Charge(slot, prompt_tokens, new_tokens, now + seconds)
        books = self._books[slot]
        books.running += 1
        if books.running == 1:
            self.slowness[slot] = books.slowness
        if not books.queue:
            books.busy_since = now
        books.queue[charge] = None
        self.requests[slot] += 1
        self.context_tokens[slot] += prompt_tokens
        self.queued_tokens[slot] += new_tokens
        if self._charges < _RECENT_REQUESTS:
            self._charges += 1
        self.usual_new_tokens += (new_tokens - self.usual_new_tokens) / self._charges
        self.usual_prompt_tokens += (prompt_tokens - self.usual_prompt_tokens) / self._charges
        return charge

    def prefilled(self, charge: Charge, tokens_left: int, now: float) -> None:
        """The request's blocks were announced, but for `tokens_left`."""
        if (done := charge.queued_tokens - tokens_left) <= 0:
            return
        slot, books = charge.slot, self._books[charge.slot]
        self.queued_tokens[slot] -= done
        self.room_tokens[slot] -= done
        self.slowness[slot] = books.slowness = observe(books.pace, self._pace, done, now - books.busy_since)
        charge.queued_tokens = tokens_left
        charge.done_by, books.busy_since = now + _UNANNOUNCED_SECONDS, now
        if not tokens_left:
            del books.queue[charge]

    def release(self, charge: Charge) -> None:
        self._dequeue(charge)
        books = self._books[charge.slot]
        books.running -= 1
        if not books.running:
            self.slowness[charge.slot] = 1
        self.requests[charge.slot] -= 1
        self.context_tokens[charge.slot] -= charge.prompt_tokens

    def report(self, slot: int, report: EngineReport, now: float) -> None:
        books = self._books[slot]
        if not report.waiting:
            for charge in [each for each in books.queue if each.done_by < now]:
                self._dequeue(charge)
        requests = max(0, report.running + report.waiting - books.running)
        waiting = min(requests, max(0, report.waiting - len(books.queue)))
        context, queued = requests * round(self.usual_prompt_tokens), waiting * round(self.usual_new_tokens)
        self._set_others(slot, _Others(requests, context, queued))
        capacity = report.kv_capacity_tokens
        self.room_tokens[slot] = (1 - _KV_RESERVE - report.kv_use) * capacity if capacity else _UNKNOWN_ROOM
        interval = now - books.reported_at if books.reported_at > -math.inf else 0
        books.reported_at = now
        books.stale_at = now + min(max(3 * interval, _LEAST_FRESH_SECONDS), _MOST_FRESH_SECONDS)

    def drop_stale_reports(self, now: float) -> None:
        if now < self._check_at:
            return
        self._check_at = now + _EXPIRY_CHECK_SECONDS
        for slot, books in enumerate(self._books):
            if books.stale_at < now:
                books.stale_at = math.inf
                self._set_others(slot, _Others())
                self.room_tokens[slot] = _UNKNOWN_ROOM

    def _dequeue(self, charge: Charge) -> None:
        self._books[charge.slot].queue.pop(charge, None)
        if charge.queued_tokens:
            self.queued_tokens[charge.slot] -= charge.queued_tokens
            charge.queued_tokens = 0

    def _set_others(self, slot: int, others: _Others) -> None:
        books = self._books[slot]
        if others != books.others:
            self.requests[slot] += others.requests - books.others.requests
            self.context_tokens[slot] += others.context_tokens - books.others.context_tokens
            self.queued_tokens[slot] += others.queued_tokens - books.others.queued_tokens
            books.others = others
