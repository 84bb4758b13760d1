"""The work on each holder, in columns by slot, so that a pick costs the same for any fleet.

Our own bookings are exact and immediate. The engines' reports add what others sent.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import cast

import numpy as np

from scorer.booking import Booking
from scorer.conversations import Residents
from scorer.match import Column, Slots
from scorer.pace import Pace, Traffic
from scorer.saturation import Intake, Pressure

# A report counts for three of its holder's report intervals, within these bounds.
_LEAST_FRESH_SECONDS = 2.0
_MOST_FRESH_SECONDS = 30.0
# A request that no event mentions for this long after it was due, and that is not waiting, is prefilled.
_UNANNOUNCED_SECONDS = 5.0
# A KV cache is crowded when running requests and paused conversations need this much of it, and at least
# this much is for the paused ones.
_CROWDED = 0.92
_LEAST_PROTECTED = 0.05
MAX_ADAPTERS = 64


@dataclass(frozen=True, slots=True)
class EngineReport:
    """What an engine's own metrics say."""

    running: int
    waiting: int
    kv_use: float
    kv_capacity_tokens: int | None = None
    adapters: frozenset[str] | None = None
    """The LoRA adapters of its running and waiting requests. None if the engine does not tell."""
    max_adapters: int | None = None
    """How many adapters it can run at once."""


@dataclass(slots=True)
class _Others:
    """An estimate of the work that another replica, or no router at all, placed on a holder."""

    requests: int = 0
    context_tokens: int = 0
    queued_tokens: int = 0


@dataclass(slots=True)
class OpenBookings:
    """A holder's open bookings. They outlast a reset, since the engine may still be serving them."""

    queue: dict[Booking, None] = field(default_factory=dict)
    """Those whose prefill is not over."""
    detached: dict[Booking, None] = field(default_factory=dict)
    """Oldest first."""
    adapters: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class HolderState:
    """All that we know of one holder, apart from its blocks and the columns. A reset replaces it."""

    traffic: Traffic
    residents: Residents
    open: OpenBookings = field(default_factory=OpenBookings)
    recent_adapters: dict[str, None] = field(default_factory=dict)
    """Oldest first. vLLM reports only the adapters in use, but keeps the last ones loaded."""
    announced_at: float = -math.inf
    """When it last announced a part of one of our prompts."""
    guessed_done_at: float = -math.inf
    """When it should have computed the prompts for which no events will come."""
    pace: Pace = field(default_factory=Pace)
    slowness: float = 1.0
    intake: Intake = field(default_factory=Intake)
    others: _Others = field(default_factory=_Others)
    protected: float = 0.0
    """The share of its cache that paused conversations are expected to use again."""
    report: EngineReport | None = None
    reported_at: float = -math.inf
    stale_at: float = math.inf


class Loads:
    """The load of every holder, by slot."""

    def __init__(self) -> None:
        self.holders: list[HolderState] = []
        self._traffic: dict[str | None, Traffic] = {}
        self._booked = 0
        self.saturated = 0
        """A bit for the slot of each holder that cannot start another request soon."""
        self.reserved = 0
        """Those of them that still have room for a favoured request."""
        self.unjudged = 0
        """A bit for each holder whose signals cannot show whether it is saturated."""
        self.crowded = 0
        """A bit for each holder where a new conversation would evict one that is about to return."""
        self.is_contested = False
        """The queue sets it while favoured requests are about. Holders then saturate sooner."""
        self.running = np.zeros(0, np.int64)
        """The requests that this router has open."""
        self.held = np.zeros(0)
        """The requests that wait for it in the queue. One that waits for several is shared among them."""
        self._last_turn = np.zeros(0, np.int64)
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
        self.slowness = self.table[3]
        """Its time for a prompt token, over that of its model's holders. It is 1 while we have no request
        there, since a holder that got no more picks could never show that it has recovered."""
        self.cache_use = self.table[4]
        """The share of its KV cache that running requests and paused conversations need."""
        # A view reads and writes one number in a fraction of the time that an array takes.
        self._requests, self._context, self._queued, self._slowness, self._cache_use = (
            cast("memoryview[float]", row.data) for row in self.table
        )
        self._running, self._turns = self.running.data, self._last_turn.data

    def open(self, slot: int, model: str | None = None) -> None:
        """Starts a holder with no load. Bookings of the slot's last holder must not be released here."""
        if (more := slot + 1 - len(self.holders)) > 0:
            self.table = np.pad(self.table, ((0, 0), (0, more)))
            self.running = np.pad(self.running, (0, more))
            self.held = np.pad(self.held, (0, more))
            self._last_turn = np.pad(self._last_turn, (0, more))
            self._name_rows()
            self.holders += (HolderState(Traffic(), Residents(slot)) for _ in range(more))
        self.table[:, slot] = 0, 0, 0, 1, 0
        self._running[slot] = self._turns[slot] = 0
        self.holders[slot] = HolderState(self._traffic.setdefault(model, Traffic()), Residents(slot, model))
        self.reset(slot)

    def reset(self, slot: int) -> None:
        """Forgets what was learned of the holder. Its open bookings stay, and its report until the next one.

        Their events may be lost, so the holder counts as having room until it announces one of our prompts.
        """
        old = self.holders[slot]
        for booking in old.open.queue:
            self.unwatch(booking)
        old.residents.is_lost = True
        self.holders[slot] = HolderState(
            old.traffic,
            Residents(slot, old.residents.model),
            old.open,
            dict.fromkeys(old.open.adapters),
            intake=Intake(has_reports=old.intake.has_reports, is_estimated=old.intake.is_estimated),
            others=old.others,
            report=old.report,
            reported_at=old.reported_at,
            stale_at=old.stale_at,
        )
        self._slowness[slot], self._cache_use[slot] = 1, old.report.kv_use if old.report else 0
        self.crowded &= ~(1 << slot)
        self._judge(slot)

    def set_estimated(self, slot: int, is_estimated: bool) -> None:
        self.holders[slot].intake.is_estimated = is_estimated
        self._judge(slot)

    def set_model(self, slot: int, model: str | None) -> None:
        load = self.holders[slot]
        load.traffic, load.residents.model = self._traffic.setdefault(model, Traffic()), model

    def traffic(self, slot: int) -> Traffic:
        """The traffic of the holder's model."""
        return self.holders[slot].traffic

    def measured_rate(self, slot: int) -> float | None:
        """The holder's own prefill speed in tokens a second, or None until it has announced a prompt."""
        pace = self.holders[slot].pace
        return pace.tokens / pace.seconds if pace.seconds > 0 else None

    def own_queued_tokens(self, slot: int) -> int:
        return int(self._queued[slot]) - self.holders[slot].others.queued_tokens

    def next_in_turn(self, slots: Slots) -> int:
        """The position in `slots` with the fewest of our requests, and then the longest wait for one."""
        return int(np.lexsort((self._last_turn[slots], self.running[slots]))[0])

    def cheapest(self, slots: Slots, costs: Column) -> int:
        """The position in `slots` with the least cost, or of several the next in turn."""
        first = costs.argmin()
        tied = (costs == costs[first]).nonzero()[0]
        return int(first if len(tied) == 1 else tied[self.next_in_turn(slots[tied])])

    def add(self, booking: Booking, new_tokens: int, expects_events: bool, unknown_tokens: int = 0) -> None:
        """`unknown_tokens` are those at the prompt's end whose ids we lack."""
        slot, prompt_tokens, now = booking.holder.slot, booking.prompt_tokens, booking.sent_at
        load = self.holders[slot]
        rate = load.traffic.prefill_rate
        if expects_events:
            done_by = now + (self.own_queued_tokens(slot) + new_tokens) / rate + _UNANNOUNCED_SECONDS
        else:
            done_by = load.guessed_done_at = (
                max(now, load.guessed_done_at if load.open.queue else now) + new_tokens / rate
            )
        booking.queued_tokens, booking.done_by = new_tokens, done_by
        booking.unwatched_tokens = unknown_tokens if expects_events else new_tokens
        if (adapter := booking.adapter) is not None:
            load.open.adapters[adapter] += 1
            load.recent_adapters.pop(adapter, None)
            load.recent_adapters[adapter] = None
            if len(load.recent_adapters) > MAX_ADAPTERS:
                del load.recent_adapters[next(iter(load.recent_adapters))]
        load.intake.sent(booking.watched_tokens, now)
        self._running[slot] += 1
        self._slowness[slot] = load.slowness
        load.open.queue[booking] = None
        self._requests[slot] += 1
        self._context[slot] += prompt_tokens
        self._queued[slot] += new_tokens
        self._turns[slot] = booking.number = self._booked = self._booked + 1
        load.traffic.add_request(prompt_tokens, new_tokens)
        if load.intake.is_estimated:
            self._judge_crowding(slot)
        self._judge(slot)

    def unwatch(self, booking: Booking) -> None:
        """The engine will announce nothing more of this prompt."""
        self.holders[booking.holder.slot].intake.backlog_tokens -= booking.watched_tokens
        booking.unwatched_tokens = booking.queued_tokens
        self._judge(booking.holder.slot)

    def prefilled(self, booking: Booking, tokens_left: int, now: float) -> None:
        """The request's blocks were announced, but for `tokens_left`."""
        slot = booking.holder.slot
        load = self.holders[slot]
        if (done := booking.queued_tokens - tokens_left) <= 0:
            load.intake.announced(0)
            return
        self._queued[slot] -= done
        # The work began when the request was sent or when the work before it ended, whichever was later.
        seconds = now - max(booking.sent_at, load.announced_at)
        self._slowness[slot] = load.slowness = load.traffic.add_prefill(load.pace, done, seconds)
        watched, booking.queued_tokens = booking.watched_tokens, tokens_left
        load.intake.announced(watched - booking.watched_tokens)
        booking.done_by, load.announced_at = now + _UNANNOUNCED_SECONDS, now
        if not tokens_left:
            del load.open.queue[booking]
        self._judge(slot)

    def dequeue(self, booking: Booking) -> None:
        """Takes the request's prefill to be over, and learns nothing of the holder's pace from it."""
        slot = booking.holder.slot
        self.holders[slot].open.queue.pop(booking, None)
        if booking.queued_tokens:
            self.unwatch(booking)
            self._queued[slot] -= booking.queued_tokens
            booking.queued_tokens = 0

    def release(self, booking: Booking) -> None:
        self.dequeue(booking)
        slot = booking.holder.slot
        opened = self.holders[slot].open
        opened.detached.pop(booking, None)
        if booking.adapter is not None:
            opened.adapters -= Counter([booking.adapter])
        self._running[slot] = running = self._running[slot] - 1
        if not running:
            self._slowness[slot] = 1
        self._requests[slot] -= 1
        self._context[slot] -= booking.prompt_tokens
        if self.saturated >> slot & 1:
            self._judge(slot)

    def last_report(self, slot: int, now: float) -> EngineReport | None:
        load = self.holders[slot]
        return load.report if now <= load.stale_at else None

    def report(self, slot: int, report: EngineReport, now: float, protected_tokens: float = 0) -> None:
        """`protected_tokens` are those that paused conversations are expected to use again."""
        load = self.holders[slot]
        self._dequeue_overdue(load, report.waiting, now)
        requests = max(0, report.running + report.waiting - self._running[slot])
        waiting = min(requests, max(0, report.waiting - len(load.open.queue)))
        if requests or load.others.requests:
            context = requests * round(load.traffic.usual_prompt_tokens)
            self._set_others(slot, _Others(requests, context, waiting * round(load.traffic.usual_new_tokens)))
        interval = now - load.reported_at if load.reported_at > -math.inf else 0
        load.report, load.reported_at = report, now
        load.stale_at = now + min(max(3 * interval, _LEAST_FRESH_SECONDS), _MOST_FRESH_SECONDS)

        intake = load.intake
        intake.reported(report.running, report.waiting, report.kv_use, self.is_contested, now)
        if intake.has_lost_events(report.running, report.waiting, load.traffic, now):
            for booking in load.open.queue:
                self.unwatch(booking)
        intake.check_contention(waiting, len(report.adapters or ()) > (report.max_adapters or math.inf))
        capacity = report.kv_capacity_tokens
        load.protected = protected_tokens / capacity if capacity else 0.0
        self._cache_use[slot] = report.kv_use + load.protected
        self._judge_crowding(slot)
        self._judge(slot)

    def drop_stale_reports(self, now: float) -> None:
        """Also ends the overdue prefills of the holders that have no report to go by."""
        for slot, load in enumerate(self.holders):
            if load.stale_at < now:
                load.report, load.stale_at = None, math.inf
                self._set_others(slot, _Others())
                self._cache_use[slot] = 0
                load.intake.has_reports = False
                self.crowded &= ~(1 << slot)
                self._judge(slot)
            if load.report is None:
                self._dequeue_overdue(load, 0, now)

    def _judge(self, slot: int) -> None:
        """Brings the holder's bits in `saturated`, `reserved` and `unjudged` up to date."""
        load, bit = self.holders[slot], 1 << slot
        self.unjudged = self.unjudged & ~bit if load.intake.can_be_judged else self.unjudged | bit
        pressure = load.intake.pressure(self._requests[slot], load.traffic, self.is_contested)
        if pressure or self.saturated & bit:
            self.saturated = self.saturated | bit if pressure else self.saturated & ~bit
            self.reserved = self.reserved | bit if pressure is Pressure.RESERVED else self.reserved & ~bit

    def _judge_crowding(self, slot: int) -> None:
        load, use = self.holders[slot], self._cache_use[slot]
        report, intake = load.report, load.intake
        if intake.is_estimated and report and report.kv_capacity_tokens:
            # No backlog limit holds requests back from this holder, so those on their way must count.
            use += self.own_queued_tokens(slot) / report.kv_capacity_tokens
        is_followed = report and report.running and (intake.has_events or intake.is_estimated)
        is_crowded = is_followed and load.protected > _LEAST_PROTECTED and use > _CROWDED
        self.crowded = self.crowded | 1 << slot if is_crowded else self.crowded & ~(1 << slot)

    def _dequeue_overdue(self, load: HolderState, waiting: int, now: float) -> None:
        """An engine starts requests in order, so only the newest `waiting` of ours can still be waiting."""
        if (started := len(load.open.queue) - waiting) > 0:
            for booking in [each for each in islice(load.open.queue, started) if each.done_by < now]:
                self.dequeue(booking)

    def _set_others(self, slot: int, others: _Others) -> None:
        load = self.holders[slot]
        if others != load.others:
            self._requests[slot] += others.requests - load.others.requests
            self._context[slot] += others.context_tokens - load.others.context_tokens
            self._queued[slot] += others.queued_tokens - load.others.queued_tokens
            load.others = others
