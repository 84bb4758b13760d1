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
from scorer.held_work import HeldWork
from scorer.index.holder import Holder
from scorer.match import Column, Slots
from scorer.saturation import Intake, Pressure
from scorer.sessions import Paused, Session
from scorer.speed import OwnFactor, Prefill, Speed, Traffic

# A report counts for three of its holder's report intervals, within these bounds.
_LEAST_FRESH_SECONDS = 2.0
_MOST_FRESH_SECONDS = 30.0
# A request that no event mentions for this long after it was due, and that is not waiting, is prefilled.
_UNANNOUNCED_SECONDS = 5.0
# Running requests grow. An engine whose KV cache fills up preempts them, and computes them again.
_FULL_KV_USE = 0.995
# While a favoured tenant or priority is about, the others leave it more KV cache.
_CONTESTED_KV_USE = 0.97
# The share of its time that an engine spends on prefill is taken over about this long.
_BUSY_SECONDS, _MOST_BUSY = 60.0, 0.75
_LONGEST_STEP_TOKENS = 16_384
_LEAST_TIMED_STEPS = 8
_LEAST_FULL_STEP_TOKENS = 256
_USUAL_STEP_TOKENS, _MOST_UNSEEN_STEPS = 8192, 9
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
    output_tokens: int | None = None
    """This and the next are running totals. None if the engine does not tell."""
    finished_requests: int | None = None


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
    session_tokens: int = 0


@dataclass(slots=True)
class HolderState:
    """All that we know of one holder, apart from its blocks and the columns. A reset replaces it."""

    traffic: Traffic
    open: OpenBookings = field(default_factory=OpenBookings)
    recent_adapters: dict[str, None] = field(default_factory=dict)
    """Oldest first. vLLM reports only the adapters in use, but keeps the last ones loaded."""
    stepped_at: float = -math.inf
    """The engine cannot have begun its present work on our prompts before this."""
    announced: tuple[Prefill, float] | None = None
    """The prefill in its last batch of blocks, and when that came, if it may only have started then."""
    guessed_done_at: float = -math.inf
    """When it should have computed the prompts for which no events will come."""
    prefill_factor: OwnFactor = field(default_factory=OwnFactor)
    step_factor: OwnFactor = field(default_factory=OwnFactor)
    busy_seconds: float = 0.0
    """The prefill that we have lately sent it, as of `busy_at`."""
    busy_at: float = 0.0
    room_tokens: float = math.inf
    """The KV cache that no running request holds, and that no request of ours is about to take."""
    paused: Paused = field(default_factory=Paused)
    spare_tokens: float = math.inf
    """The cache, in any tier, that neither running requests nor protected sessions need."""
    cache_tokens: float = math.inf
    """The size of its largest tier."""
    tiered_tokens: float = 0.0
    """What all its tiers together held when a slower one last evicted. Infinite until then, if it has one."""
    decoding_since: tuple[float, EngineReport] | None = None
    """A report since which it has done nothing but decode."""
    intake: Intake = field(default_factory=Intake)
    others: _Others = field(default_factory=_Others)
    report: EngineReport | None = None
    reported_at: float = -math.inf
    stale_at: float = math.inf

    @property
    def speed(self) -> Speed:
        return self.traffic.speed.times(self.prefill_factor.value, self.step_factor.value)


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
        self.kv_full = 0
        """A bit for each holder that had no KV cache for the request whose turn it was. The queue sets it."""
        self.cache_full = 0
        """The same for a session that would have evicted protected ones."""
        self.is_contested = False
        """The queue sets it while favoured requests are about. The others then leave them more KV cache."""
        self.running = np.zeros(0, np.int64)
        """The requests that this router has open."""
        self.held = HeldWork()
        self._last_turn = np.zeros(0, np.int64)
        self.table = np.zeros((9, 0))
        """The columns below as the rows of one array, so that one call gathers them."""
        self._name_rows()

    def _name_rows(self) -> None:
        self.requests = self.table[0]
        """Running or waiting, whoever sent them."""
        self.context_tokens = self.table[1]
        """Their prompt tokens."""
        self.queued_tokens = self.table[2]
        """Those of them that are neither cached nor announced yet."""
        self.queued_attended = self.table[3]
        """The sum of their positions."""
        self.prefill_factor, self.step_factor = self.table[4], self.table[5]
        """Its times over those of its model's holders. They are 1 while we have no request there, since a
        holder that got no more picks could never show that it has recovered."""
        self.stretch = self.table[6]
        """How much longer an answer takes there because prefills stall it."""
        self.followers = self.table[7]
        """How many requests a second come to it for what it has cached. Each counts by its cached share."""
        self.fill = self.table[8]
        """The share of its cache that is in use, or is likely to be used again."""
        # A view reads and writes one number in a fraction of the time that an array takes.
        rows = (cast("memoryview[float]", row.data) for row in self.table)
        self._requests, self._context, self._queued, self._attended, *rest = rows
        self._prefill_factor, self._step_factor, self._stretch, self._followers, self._fill = rest
        self._running, self._turns = self.running.data, self._last_turn.data

    def open(self, slot: int, model: str | None = None) -> None:
        """Starts a holder with no load. Bookings of the slot's last holder must not be released here."""
        if (more := slot + 1 - len(self.holders)) > 0:
            self.table = np.pad(self.table, ((0, 0), (0, more)))
            self.running = np.pad(self.running, (0, more))
            self._last_turn = np.pad(self._last_turn, (0, more))
            self._name_rows()
            self.holders += (HolderState(Traffic()) for _ in range(more))
        self.table[:, slot] = 0
        self._running[slot] = self._turns[slot] = 0
        self.holders[slot] = HolderState(self._traffic.setdefault(model, Traffic()))
        self.reset(slot)

    def reset(self, slot: int) -> None:
        """Forgets what was learned of the holder. Its open bookings stay, and its report until the next one.

        Their events may be lost, so the holder counts as having room until it announces one of our prompts.
        """
        old = self.holders[slot]
        for booking in old.open.queue:
            self.unwatch(booking)
        self.holders[slot] = HolderState(
            old.traffic,
            old.open,
            dict.fromkeys(old.open.adapters),
            intake=Intake(has_reports=old.intake.has_reports, is_estimated=old.intake.is_estimated),
            others=old.others,
            report=old.report,
            reported_at=old.reported_at,
            stale_at=old.stale_at,
        )
        self._prefill_factor[slot] = self._step_factor[slot] = self._stretch[slot] = 1
        self._followers[slot] = 0
        self._set_room(slot, old.reported_at)
        self._judge(slot)

    def set_estimated(self, slot: int, is_estimated: bool) -> None:
        self.holders[slot].intake.is_estimated = is_estimated
        self._judge(slot)

    def set_model(self, slot: int, model: str | None) -> None:
        self.holders[slot].traffic = self._traffic.setdefault(model, Traffic())

    def traffic(self, slot: int) -> Traffic:
        """The traffic of the holder's model."""
        return self.holders[slot].traffic

    def own_queued_tokens(self, slot: int) -> int:
        return int(self._queued[slot]) - self.holders[slot].others.queued_tokens

    def next_in_turn(self, slots: Slots) -> int:
        """The position in `slots` with the fewest of our requests, and then the longest wait for one."""
        return int(np.lexsort((self._last_turn[slots], self.running[slots]))[0])

    def cheapest(self, slots: Slots, costs: Column, idle_ones_tie: bool = False) -> int:
        """The position in `slots` with the least cost, or of several the next in turn."""
        first = costs.argmin()
        is_tied = costs == costs[first]
        tied = (is_tied | (self.requests[slots] == 0) if idle_ones_tie else is_tied).nonzero()[0]
        return int(first if len(tied) == 1 else tied[self.next_in_turn(slots[tied])])

    def queued_seconds(self, slot: int) -> float:
        speed = self.holders[slot].traffic.speed
        seconds = speed.per_token * self._queued[slot] + speed.per_attended * self._attended[slot]
        return seconds * self._prefill_factor[slot]

    def prefill_seconds(self, slot: int, prompt_tokens: float, cached_tokens: float) -> float:
        return self.holders[slot].speed.prefill_seconds(prompt_tokens - cached_tokens, cached_tokens)

    def wait_seconds(self, slot: int) -> float:
        """What a new request's TTFT has beside its own prefill: the prompts ahead of it, and decode steps."""
        step = self.holders[slot].traffic.speed.step_seconds(self._context[slot]) * self._step_factor[slot]
        # On average, half of the step in progress is left.
        return self.queued_seconds(slot) + step * (1.5 if self._requests[slot] else 1)

    def seconds_per_token(self, slot: int) -> float | None:
        """For the prompts that it has before it, or a usual one. None until this holder has been timed."""
        load = self.holders[slot]
        tokens = self._queued[slot]
        position = self._attended[slot] / tokens if tokens else load.traffic.usual_prompt_tokens / 2
        return load.speed.prefill_seconds(1, position) if load.prefill_factor.samples else None

    def is_full(self, slot: int) -> bool:
        """Whether a request waits there for another to end, as it is out of KV cache or of batch slots."""
        return (
            bool(self.kv_full >> slot & 1) or self._running[slot] >= self.holders[slot].intake.request_limit
        )

    def has_room(self, slot: int, tokens: float) -> bool:
        """Whether the holder's KV cache can take a request now, or we cannot tell that it cannot."""
        load = self.holders[slot]
        is_limited = self._running[slot] and load.intake.can_be_judged and not load.intake.is_on_trial
        return tokens <= load.room_tokens or not is_limited

    def has_spare(self, slot: int, tokens: float) -> bool:
        """Whether its tiers can take a session and evict no protected one. An idle engine always can."""
        load = self.holders[slot]
        return tokens <= load.spare_tokens or not (self._running[slot] and load.intake.can_be_judged)

    def pause(self, slot: int, session: Session, now: float) -> None:
        load = self.holders[slot]
        if load.cache_tokens < math.inf:
            per_token = load.traffic.speed.prefill_seconds(1, session.shared_tokens + session.tokens / 2)
            load.traffic.pauses.add_pause(session.tokens, load.cache_tokens * per_token)
            load.paused.add(session, now)

    def add(
        self, booking: Booking, new_tokens: int, kv_tokens: int, expects_events: bool, unknown_tokens: int = 0
    ) -> None:
        """`unknown_tokens` are those at the prompt's end whose ids we lack."""
        slot, prompt_tokens, now = booking.holder.slot, booking.prompt_tokens, booking.sent_at
        load = self.holders[slot]
        self._prefill_factor[slot], self._step_factor[slot] = (
            load.prefill_factor.value,
            load.step_factor.value,
        )
        seconds = (
            load.traffic.speed.prefill_seconds(new_tokens, prompt_tokens - new_tokens)
            * load.prefill_factor.value
        )
        booking.cached_tokens = prompt_tokens - new_tokens
        wait = max(self.wait_seconds(slot), booking.tokens_to_load * load.traffic.per_loaded)
        booking.first_token_at = now + wait + seconds
        # A load is timed only where it outweighs the rest, and no other prompt comes before or during it.
        if load.open.queue or load.announced or booking.tokens_to_load < new_tokens:
            booking.tokens_to_load = 0
        if expects_events:
            booking.done_by = booking.first_token_at + _UNANNOUNCED_SECONDS
        else:
            booking.done_by = load.guessed_done_at = (
                max(now, load.guessed_done_at if load.open.queue else now) + seconds
            )
        self._set_queued(booking, new_tokens)
        booking.unwatched_tokens = unknown_tokens if expects_events else new_tokens
        if (adapter := booking.adapter) is not None:
            load.open.adapters[adapter] += 1
            load.recent_adapters.pop(adapter, None)
            load.recent_adapters[adapter] = None
            if len(load.recent_adapters) > MAX_ADAPTERS:
                del load.recent_adapters[next(iter(load.recent_adapters))]
        load.intake.sent(booking)
        load.open.queue[booking], load.decoding_since = None, None
        self._running[slot] += 1
        self._requests[slot] += 1
        self._context[slot] += prompt_tokens
        load.room_tokens -= kv_tokens
        load.open.session_tokens += booking.session.tokens if booking.session else 0
        load.spare_tokens -= new_tokens
        self._fill[slot] += new_tokens / load.cache_tokens
        self._turns[slot] = booking.number = self._booked = self._booked + 1
        load.traffic.add_request(prompt_tokens, new_tokens)
        self._add_busy(slot, seconds, now)
        self._followers[slot] += (prompt_tokens - new_tokens) / max(prompt_tokens, 1) / _BUSY_SECONDS
        self._judge(slot)

    def unwatch(self, booking: Booking) -> None:
        """The engine will announce nothing more of this prompt."""
        self.holders[booking.holder.slot].intake.backlog_tokens -= booking.watched_tokens
        booking.unwatched_tokens = booking.queued_tokens
        self._judge(booking.holder.slot)

    def prefilled(self, booking: Booking, tokens_left: int, now: float) -> None:
        """The request's blocks were announced, but for `tokens_left`."""
        slot = booking.holder.slot
        load, watched = self.holders[slot], booking.watched_tokens
        if booking.tokens_to_load and booking.number == self._turns[slot]:
            self._learn_loading(booking, tokens_left, now)
        if tokens_left < booking.queued_tokens:
            self._set_queued(booking, tokens_left)
            booking.done_by = now + _UNANNOUNCED_SECONDS
            if not tokens_left:
                del load.open.queue[booking]
        if not booking.is_unannounced:
            # The first token follows the rest of the prompt, and any step that was announced at its start.
            early = load.announced[0] if load.announced and load.traffic.announces_early else None
            booking.first_token_at, booking.is_timed = now, True
            if tokens_left:
                booking.first_token_at += load.speed.prefill_seconds(tokens_left, booking.confirmed_tokens)
            if early:
                booking.first_token_at += load.speed.busy_step_seconds(early)
        load.intake.announced(watched - booking.watched_tokens, now)
        self._started(booking)
        self._judge(slot)

    def stepped(self, holder: Holder, tokens: int, attended: float, sent_at: float, now: float) -> None:
        """Takes a batch of blocks with `tokens` of our prompts, of which the first was sent at `sent_at`.

        It times that prefill up to now, and the one before it from its announcement. Waiting is not compute.
        """
        slot, load = holder.slot, self.holders[holder.slot]
        decoding = self._requests[slot] - len(load.open.queue)
        if load.announced:
            prefill, since = load.announced
            # If no prompt was waiting, decode steps have passed until some request filled a block.
            steps = 1 if sent_at < since else max(1, 0.5 + holder.block_size / (decoding + 1))
            if steps <= _MOST_UNSEEN_STEPS:
                self._learn_prefill(load, prefill, now - since, True, steps)
        load.announced = None
        # A short step while others wait shows a lack of batch slots. We cannot tell when one came free.
        if tokens >= _LEAST_FULL_STEP_TOKENS or (tokens and not (load.report and load.report.waiting)):
            prefill = Prefill(tokens, attended, self._decoded_context(slot))
            seconds = now - max(sent_at, load.stepped_at)
            self._learn_prefill(load, prefill, seconds)
            if decoding or sent_at < load.stepped_at:
                load.announced = prefill, now
            elif tokens <= _USUAL_STEP_TOKENS:
                # An idle engine announces its first step on time, but any second one together with it.
                self._learn_prefill(load, prefill, seconds, True)
        load.stepped_at = now

    def _learn_loading(self, booking: Booking, tokens_left: int, now: float) -> None:
        """The first step of a prompt follows its load, so the load took what that step does not explain."""
        slot, traffic = booking.holder.slot, self.traffic(booking.holder.slot)
        rest = traffic.speed.step_seconds(self._context[slot])
        if not traffic.announces_early:
            rest += self.prefill_seconds(slot, booking.prompt_tokens - tokens_left, booking.cached_tokens)
        ratio = (now - booking.sent_at - rest) / (booking.tokens_to_load * traffic.per_loaded)
        traffic.load_factor.add(max(ratio, 0.5) * traffic.load_factor.value)
        booking.tokens_to_load = 0

    def _learn_prefill(
        self, load: HolderState, prefill: Prefill, seconds: float, is_early: bool = False, steps: float = 1
    ) -> None:
        if seconds > 0:
            ratio = load.traffic.add_prefill(prefill, seconds, is_early, steps)
            if is_early == load.traffic.announces_early:
                load.prefill_factor.add(ratio)

    def dequeue(self, booking: Booking) -> None:
        """Takes the request's prefill to be over, and learns nothing of the holder's speed from it."""
        self.holders[booking.holder.slot].open.queue.pop(booking, None)
        if booking.queued_tokens:
            self.unwatch(booking)
            self._set_queued(booking, 0)

    def release(self, booking: Booking) -> None:
        slot = booking.holder.slot
        load = self.holders[slot]
        if booking.watched_tokens:
            # It has ended without a start, so it has passed no other request.
            load.intake.unstarted.pop(booking, None)
        self._started(booking)
        self.dequeue(booking)
        load.open.detached.pop(booking, None)
        load.open.session_tokens -= booking.session.tokens if booking.session else 0
        if booking.adapter is not None:
            load.open.adapters -= Counter([booking.adapter])
        self._running[slot] = running = self._running[slot] - 1
        if not running:
            self._prefill_factor[slot] = self._step_factor[slot] = 1
            self.kv_full &= ~(1 << slot)
            self.cache_full &= ~(1 << slot)
            load.announced = None
        self._requests[slot] -= 1
        self._context[slot] -= booking.prompt_tokens
        if self.saturated >> slot & 1:
            self._judge(slot)

    def last_report(self, slot: int, now: float) -> EngineReport | None:
        load = self.holders[slot]
        return load.report if now <= load.stale_at else None

    def report(self, slot: int, report: EngineReport, now: float) -> None:
        load, ours = self.holders[slot], self._running[slot]
        intake, traffic = load.intake, load.traffic
        intake.reported(
            report.running, report.waiting, ours, report.kv_use > _CONTESTED_KV_USE, report.kv_use, now
        )
        waiting = 0 if intake.waiting.is_stuck else report.waiting
        if (
            waiting
            and waiting >= len(load.open.queue)
            and next(iter(load.open.queue), None) in intake.unstarted
        ):
            load.stepped_at = now
        self._dequeue_overdue(load, waiting, now)
        requests = max(0, report.running + waiting - ours)
        others_waiting = min(requests, max(0, waiting - len(load.open.queue)))
        if requests or load.others.requests:
            context = requests * round(traffic.usual_prompt_tokens)
            if requests and not intake.kv_use.is_stuck:
                own_context = self._context[slot] - load.others.context_tokens
                context = max(context, round(report.kv_use * (report.kv_capacity_tokens or 0) - own_context))
            self._set_others(
                slot, _Others(requests, context, others_waiting * round(traffic.usual_new_tokens))
            )
        before, interval = load.report, now - load.reported_at if load.reported_at > -math.inf else 0
        load.report, load.reported_at = report, now
        load.stale_at = now + min(max(3 * interval, _LEAST_FRESH_SECONDS), _MOST_FRESH_SECONDS)
        self._learn_decoding(slot, before, report, now)

        step_seconds = self._backlog_seconds(slot, _LONGEST_STEP_TOKENS)
        if intake.has_lost_events(report.running, waiting, step_seconds, self._backlog_seconds(slot), now):
            for booking in load.open.queue:
                self.unwatch(booking)
        intake.check_contention(
            others_waiting, len(report.adapters or ()) > (report.max_adapters or math.inf)
        )
        if (self.saturated | self.kv_full) >> slot & 1:
            intake.consider_trial(step_seconds, now)
        self._add_busy(slot, 0, now)
        self._set_room(slot, now)
        self._judge(slot)

    def drop_stale_reports(self, now: float) -> None:
        """Also ends the overdue prefills of the holders that have no report to go by."""
        for slot, load in enumerate(self.holders):
            if load.stale_at < now:
                load.report, load.stale_at, load.intake.has_reports = None, math.inf, False
                self._set_others(slot, _Others())
                self._set_room(slot, now)
                self._judge(slot)
            if load.report is None:
                self._add_busy(slot, 0, now)
                self._dequeue_overdue(load, 0, now)

    def _judge(self, slot: int) -> None:
        """Brings the holder's bits in `saturated` and `reserved` up to date."""
        load, bit = self.holders[slot], 1 << slot
        step_seconds = load.traffic.speed.step_seconds(self._context[slot])
        pressure = load.intake.pressure(self._running[slot], self._backlog_seconds(slot), step_seconds)
        if pressure or self.saturated & bit:
            self.saturated = self.saturated | bit if pressure else self.saturated & ~bit
            self.reserved = self.reserved | bit if pressure is Pressure.RESERVED else self.reserved & ~bit

    def _backlog_seconds(self, slot: int, most_tokens: float = math.inf) -> float:
        tokens = min(self.holders[slot].intake.backlog_tokens, most_tokens)
        return self.queued_seconds(slot) * tokens / self._queued[slot] if tokens else 0.0

    def _set_queued(self, booking: Booking, tokens: int) -> None:
        slot, before, length = booking.holder.slot, booking.queued_tokens, booking.prompt_tokens
        booking.queued_tokens = tokens
        self._queued[slot] += tokens - before
        self._attended[slot] += tokens * (length - tokens / 2) - before * (length - before / 2)

    def _started(self, booking: Booking) -> None:
        """The requests that it has passed wait for something else than their turn, so they are no backlog."""
        for passed in self.holders[booking.holder.slot].intake.started(booking):
            if passed.watched_tokens:
                self.unwatch(passed)

    def _set_room(self, slot: int, now: float) -> None:
        load = self.holders[slot]
        load.room_tokens = load.spare_tokens = load.cache_tokens = math.inf
        self._fill[slot] = 0
        self.kv_full &= ~(1 << slot)
        self.cache_full &= ~(1 << slot)
        if not (report := load.report) or load.intake.kv_use.is_stuck:
            return
        free = (_CONTESTED_KV_USE if self.is_contested else _FULL_KV_USE) - report.kv_use
        if not (on_gpu := report.kv_capacity_tokens):
            load.room_tokens = math.inf if free > 0 else 0
            return
        load.room_tokens = free * on_gpu - self._queued[slot]
        # A slower tier keeps a copy of what is on the GPU, so their sizes do not add up.
        load.cache_tokens = size = max(on_gpu, load.tiered_tokens - on_gpu)
        # A session that has returned is not in the report until the engine starts it.
        in_use = max(report.kv_use * on_gpu + self._queued[slot], load.open.session_tokens)
        protected, likely = load.paused.weigh(load.traffic.pauses, size - in_use, now)
        self._fill[slot] = (in_use + likely) / size
        if protected:
            load.spare_tokens = size - in_use - protected

    def _add_busy(self, slot: int, seconds: float, now: float) -> None:
        load = self.holders[slot]
        kept = math.exp(min(0, load.busy_at - now) / _BUSY_SECONDS)
        load.busy_seconds, load.busy_at = load.busy_seconds * kept + seconds, max(now, load.busy_at)
        self._stretch[slot] = 1 / (1 - min(load.busy_seconds / _BUSY_SECONDS, _MOST_BUSY))
        self._followers[slot] *= kept

    def _decoded_context(self, slot: int) -> float:
        """The tokens that a decode step attends to. Of others' requests we know only their KV cache."""
        load = self.holders[slot]
        if load.others.requests and (report := load.report) and report.kv_capacity_tokens:
            return report.kv_use * report.kv_capacity_tokens
        decoding = self._running[slot] - len(load.open.queue)
        prefilling = sum([each.prompt_tokens for each in load.open.queue])
        return self._context[slot] - prefilling + decoding * load.traffic.usual_output_tokens / 2

    def _learn_decoding(
        self, slot: int, before: EngineReport | None, report: EngineReport, now: float
    ) -> None:
        """Times the steps between two reports that have no prefill between them."""
        load = self.holders[slot]
        if before is None or before.output_tokens is None or report.output_tokens is None:
            return
        tokens = report.output_tokens - before.output_tokens
        answers = (report.finished_requests or 0) - (before.finished_requests or 0)
        if report.finished_requests is not None and min(tokens, answers) >= 0 and report != before:
            more_running = report.running - before.running
            load.traffic.add_output(tokens, answers, more_running, int(self.requests.sum()))
        is_prefilling = load.open.queue or (load.announced and load.traffic.announces_early)
        if is_prefilling or not 0 < report.running <= before.running or tokens < 0:
            load.decoding_since = None
            return
        since, first = load.decoding_since or (now, report)
        steps = 2 * (report.output_tokens - (first.output_tokens or 0)) / (report.running + first.running)
        if steps >= _LEAST_TIMED_STEPS and now > since:
            load.step_factor.add(load.traffic.add_step(self._decoded_context(slot), (now - since) / steps))
            since, first = now, report
        load.decoding_since = since, first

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
