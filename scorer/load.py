"""The work on each holder, in columns by slot, so that a pick costs the same for any fleet.

Our own bookings are exact and immediate. The engines' reports add what others sent.
"""

import math
from dataclasses import dataclass, field
from itertools import islice
from typing import cast

import numpy as np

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


@dataclass(slots=True, eq=False)
class Charge:
    """What one open booking adds to its holder's load."""

    slot: int
    prompt_tokens: int
    queued_tokens: int
    """The uncached tokens that the engine has not computed yet."""
    done_by: float
    """When its prefill is taken to be over, unless the engine then reports it as waiting."""
    sent_at: float = 0.0
    unwatched_tokens: int = 0
    """The last of the queued tokens, for which we will see no event."""
    number: int = 0
    """Its place in the order of booking."""

    @property
    def watched_tokens(self) -> int:
        return max(0, self.queued_tokens - self.unwatched_tokens)


@dataclass(slots=True)
class _Others:
    """An estimate of the work that another replica, or no router at all, placed on a holder."""

    requests: int = 0
    context_tokens: int = 0
    queued_tokens: int = 0


@dataclass(slots=True)
class _HolderLoad:
    """What we know of one holder's load, apart from the columns."""

    traffic: Traffic
    queue: dict[Charge, None] = field(default_factory=dict)
    """Our requests whose prefill is not over."""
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
        self._holders: list[_HolderLoad] = []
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
        """Starts a holder with no load. Charges of the slot's last holder must not be released here."""
        if (more := slot + 1 - len(self._holders)) > 0:
            self.table = np.pad(self.table, ((0, 0), (0, more)))
            self.running = np.pad(self.running, (0, more))
            self._last_turn = np.pad(self._last_turn, (0, more))
            self._name_rows()
            self._holders += (_HolderLoad(Traffic()) for _ in range(more))
        self.table[:, slot] = 0, 0, 0, 1, 0
        self._running[slot] = self._turns[slot] = 0
        self._holders[slot] = _HolderLoad(self._traffic.setdefault(model, Traffic()))
        self.reset(slot)

    def reset(self, slot: int) -> None:
        """Forgets what was learned of the holder. Its open charges stay, and its report until the next one.

        Their events may be lost, so the holder counts as having room until it announces one of our prompts.
        """
        old = self._holders[slot]
        for charge in old.queue:
            self.unwatch(charge)
        self._holders[slot] = _HolderLoad(
            old.traffic,
            old.queue,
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
        self._holders[slot].intake.is_estimated = is_estimated
        self._judge(slot)

    def set_model(self, slot: int, model: str | None) -> None:
        self._holders[slot].traffic = self._traffic.setdefault(model, Traffic())

    def traffic(self, slot: int) -> Traffic:
        """The traffic of the holder's model."""
        return self._holders[slot].traffic

    def own_queued_tokens(self, slot: int) -> int:
        return int(self._queued[slot]) - self._holders[slot].others.queued_tokens

    def next_in_turn(self, slots: Slots) -> int:
        """The position in `slots` with the fewest of our requests, and then the longest wait for one."""
        return int(np.lexsort((self._last_turn[slots], self.running[slots]))[0])

    def cheapest(self, slots: Slots, costs: Column) -> int:
        """The position in `slots` with the least cost, or of several the next in turn."""
        first = costs.argmin()
        tied = (costs == costs[first]).nonzero()[0]
        return int(first if len(tied) == 1 else tied[self.next_in_turn(slots[tied])])

    def charge(
        self,
        slot: int,
        prompt_tokens: int,
        new_tokens: int,
        expects_events: bool,
        now: float,
        unknown_tokens: int = 0,
    ) -> Charge:
        """`unknown_tokens` are those at the prompt's end whose ids we lack."""
        load = self._holders[slot]
        rate = load.traffic.prefill_rate
        if expects_events:
            done_by = now + (self.own_queued_tokens(slot) + new_tokens) / rate + _UNANNOUNCED_SECONDS
        else:
            done_by = load.guessed_done_at = (
                max(now, load.guessed_done_at if load.queue else now) + new_tokens / rate
            )
        charge = Charge(
            slot, prompt_tokens, new_tokens, done_by, now, unknown_tokens if expects_events else new_tokens
        )
        load.intake.sent(charge.watched_tokens, now)
        self._running[slot] += 1
        self._slowness[slot] = load.slowness
        load.queue[charge] = None
        self._requests[slot] += 1
        self._context[slot] += prompt_tokens
        self._queued[slot] += new_tokens
        self._turns[slot] = charge.number = self._booked = self._booked + 1
        load.traffic.add_request(prompt_tokens, new_tokens)
        if load.intake.is_estimated:
            self._judge_crowding(slot)
        self._judge(slot)
        return charge

    def unwatch(self, charge: Charge) -> None:
        """The engine will announce nothing more of this prompt."""
        self._holders[charge.slot].intake.backlog_tokens -= charge.watched_tokens
        charge.unwatched_tokens = charge.queued_tokens
        self._judge(charge.slot)

    def prefilled(self, charge: Charge, tokens_left: int, now: float) -> None:
        """The request's blocks were announced, but for `tokens_left`."""
        slot = charge.slot
        load = self._holders[slot]
        if (done := charge.queued_tokens - tokens_left) <= 0:
            load.intake.announced(0)
            return
        self._queued[slot] -= done
        # The work began when the request was sent or when the work before it ended, whichever was later.
        seconds = now - max(charge.sent_at, load.announced_at)
        self._slowness[slot] = load.slowness = load.traffic.add_prefill(load.pace, done, seconds)
        watched, charge.queued_tokens = charge.watched_tokens, tokens_left
        load.intake.announced(watched - charge.watched_tokens)
        charge.done_by, load.announced_at = now + _UNANNOUNCED_SECONDS, now
        if not tokens_left:
            del load.queue[charge]
        self._judge(slot)

    def dequeue(self, charge: Charge) -> None:
        """Takes the request's prefill to be over, and learns nothing of the holder's pace from it."""
        slot = charge.slot
        self._holders[slot].queue.pop(charge, None)
        if charge.queued_tokens:
            self.unwatch(charge)
            self._queued[slot] -= charge.queued_tokens
            charge.queued_tokens = 0

    def release(self, charge: Charge) -> None:
        self.dequeue(charge)
        slot = charge.slot
        self._running[slot] = running = self._running[slot] - 1
        if not running:
            self._slowness[slot] = 1
        self._requests[slot] -= 1
        self._context[slot] -= charge.prompt_tokens
        if self.saturated >> slot & 1:
            self._judge(slot)

    def last_report(self, slot: int, now: float) -> EngineReport | None:
        load = self._holders[slot]
        return load.report if now <= load.stale_at else None

    def report(self, slot: int, report: EngineReport, now: float, protected_tokens: float = 0) -> None:
        """`protected_tokens` are those that paused conversations are expected to use again."""
        load = self._holders[slot]
        self._dequeue_overdue(load, report.waiting, now)
        requests = max(0, report.running + report.waiting - self._running[slot])
        waiting = min(requests, max(0, report.waiting - len(load.queue)))
        if requests or load.others.requests:
            context = requests * round(load.traffic.usual_prompt_tokens)
            self._set_others(slot, _Others(requests, context, waiting * round(load.traffic.usual_new_tokens)))
        interval = now - load.reported_at if load.reported_at > -math.inf else 0
        load.report, load.reported_at = report, now
        load.stale_at = now + min(max(3 * interval, _LEAST_FRESH_SECONDS), _MOST_FRESH_SECONDS)

        intake = load.intake
        intake.reported(report.running, report.waiting, report.kv_use, self.is_contested, now)
        if intake.has_lost_events(report.running, report.waiting, load.traffic, now):
            for charge in load.queue:
                self.unwatch(charge)
        intake.check_contention(waiting, len(report.adapters or ()) > (report.max_adapters or math.inf))
        capacity = report.kv_capacity_tokens
        load.protected = protected_tokens / capacity if capacity else 0.0
        self._cache_use[slot] = report.kv_use + load.protected
        self._judge_crowding(slot)
        self._judge(slot)

    def drop_stale_reports(self, now: float) -> None:
        """Also ends the overdue prefills of the holders that have no report to go by."""
        for slot, load in enumerate(self._holders):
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
        load, bit = self._holders[slot], 1 << slot
        self.unjudged = self.unjudged & ~bit if load.intake.can_be_judged else self.unjudged | bit
        pressure = load.intake.pressure(self._requests[slot], load.traffic, self.is_contested)
        if pressure or self.saturated & bit:
            self.saturated = self.saturated | bit if pressure else self.saturated & ~bit
            self.reserved = self.reserved | bit if pressure is Pressure.RESERVED else self.reserved & ~bit

    def _judge_crowding(self, slot: int) -> None:
        load, use = self._holders[slot], self._cache_use[slot]
        report, intake = load.report, load.intake
        if intake.is_estimated and report and report.kv_capacity_tokens:
            # No backlog limit holds requests back from this holder, so those on their way must count.
            use += self.own_queued_tokens(slot) / report.kv_capacity_tokens
        is_followed = report and report.running and (intake.has_events or intake.is_estimated)
        is_crowded = is_followed and load.protected > _LEAST_PROTECTED and use > _CROWDED
        self.crowded = self.crowded | 1 << slot if is_crowded else self.crowded & ~(1 << slot)

    def _dequeue_overdue(self, load: _HolderLoad, waiting: int, now: float) -> None:
        """An engine starts requests in order, so only the newest `waiting` of ours can still be waiting."""
        if (started := len(load.queue) - waiting) > 0:
            for charge in [each for each in islice(load.queue, started) if each.done_by < now]:
                self.dequeue(charge)

    def _set_others(self, slot: int, others: _Others) -> None:
        load = self._holders[slot]
        if others != load.others:
            self._requests[slot] += others.requests - load.others.requests
            self._context[slot] += others.context_tokens - load.others.context_tokens
            self._queued[slot] += others.queued_tokens - load.others.queued_tokens
            load.others = others
