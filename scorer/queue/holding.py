"""The queue: which requests wait, and when they leave.

It does no I/O and reads no clock. The caller passes the time in, and calls `dispatch` whenever an engine may
have gained room. A request is scored when it arrives and again when its turn comes, so the work for one
release does not grow with the number held. Not thread-safe: one event loop owns it and its router.
"""

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from heapq import nsmallest
from operator import attrgetter

import numpy as np

from scorer.decision import Candidates, Decision
from scorer.index.holder import Holder
from scorer.plan import Plan
from scorer.queue.demand import Demand
from scorer.queue.order import Held, Kind, Lane, OpenMasks, Order
from scorer.queue.ticket import Exit, QueueLimits, Ticket
from scorer.router import TARGET_LEAD_SECONDS, Router

# A request of up to this share of a KV cache fits in the room that the cache is never asked to fill.
# While favoured requests are about, that room is theirs.
_SMALL_SHARE = 0.005
# An overdue request that is not favoured keeps off this part of the fleet, while favoured requests are about.
_SHARE_FOR_FAVOURED = 1 / 8
# Even a fully cached request takes a batch slot, so it counts as this many tokens against its tenant.
_LEAST_TOKENS = 64
# No cost foresees a wait for a batch slot or for KV cache. A holder with under this share of the pick's
# requests may therefore take its place.
_SPARE_LOAD = 0.25
# So may any holder, once the wait for a full pick is this many times what the pick saves. Neither does before
# the wait exceeds the prefill that the pick's cache saves, and up to this many times more in a crowded cache.
_PATIENCE = 4
_MAX_SCORED_PER_CALL = 16
# The first request of a lane looks this often for room outside it, and only a few look at a time.
_LOOK_AGAIN_SECONDS = 0.25
_LOOK_ROUND_SECONDS = 0.05
_LOOKS_PER_ROUND = 4
_ALL_OPEN = (-1,) * len(Kind)
_STRANDED = Lane(0, Kind.STRANDED)
_DEADLINE = attrgetter("deadline")


class Queue:
    def __init__(self, router: Router, limits: QueueLimits | None = None) -> None:
        self.limits = limits or QueueLimits()
        self.bytes = 0
        """The bodies of the held requests."""
        self._router = router
        self._loads = router.loads
        self._held: dict[Ticket, Held] = {}
        """Oldest first."""
        self._by_deadline: list[Held] = []
        self._order = Order()
        self._demand = Demand()
        self._numbers = itertools.count()
        self._stuck_at: OpenMasks | None = None
        """With just these holders open, no lane can move."""
        self._next_look_at = self._next_wake_at = -math.inf
        self._looked_with: OpenMasks | None = None

    def __len__(self) -> int:
        return len(self._held)

    def held_for(self, holder: Holder) -> int:
        """The held requests that wait for the holder."""
        return self._loads.held.requests(holder.slot)

    def saturation(self, holders: Iterable[Holder], now: float) -> float:
        """The share of the holders that have no room for an uncached request."""
        self._router.expire(now)
        open_mask = self._open_masks()[Kind.USUAL]
        is_closed = [not open_mask >> holder.slot & 1 for holder in holders]
        return sum(is_closed) / len(is_closed) if is_closed else 0.0

    def admit(self, ticket: Ticket, plan: Plan, now: float) -> Plan | None:
        """Returns the plan to book at once, or None if the request will leave through `on_exit`.

        In that case `on_exit` may already have been called, for this request and for others.
        """
        ticket.arrived_at, decision = now, plan.lead
        if self.limits.longest_wait_s <= 0 or not decision.prompt_tokens:
            return self._router.settle(plan, decision, now)
        owed, has_target = _tokens_owed(ticket, decision), decision.due < math.inf
        is_favoured = self._demand.add(hash(ticket.tenant), ticket.priority, owed, has_target, now)
        self._loads.is_contested = self._demand.is_contested(now)
        kind = self._kind_of(decision, is_favoured)
        # Held requests that can move come first, if the caller has not dispatched them yet.
        is_behind = bool(self._held) and self._first_movable() is not None
        if ticket.longest_wait_s <= 0 or (not is_behind and self._has_room(decision, kind)):
            return self._router.settle(plan, decision, now)

        held = self._enter(ticket, decision.holder.model or "", decision.prompt_tokens, decision.rank)
        held.request, held.conversation = decision.request, decision.conversation
        held.is_favoured = is_favoured
        self._file(held, plan, now)
        if is_behind:
            self.dispatch(now)
        self._keep_within_limits(ticket, now)
        return None

    def await_holder(self, ticket: Ticket, model: str, prompt_tokens: int, now: float) -> bool:
        """Holds a request that has no candidate yet, as `admit` does. Returns False if it may not wait."""
        ticket.arrived_at = now
        if min(self.limits.longest_wait_s, ticket.longest_wait_s, ticket.time_to_live_s, prompt_tokens) <= 0:
            return False
        held = self._enter(ticket, model, prompt_tokens, min(now, ticket.due - TARGET_LEAD_SECONDS))
        self._file_under(held, _STRANDED)
        self._keep_within_limits(ticket, now)
        return True

    def dispatch(self, now: float) -> bool:
        """Lets a few requests leave, if they can or must. Returns whether there may be more."""
        if not self._held:
            return False
        self._router.expire(now)
        if now >= self._next_wake_at:
            self._wake(now)
        for _ in range(_MAX_SCORED_PER_CALL):
            if not self._held:
                return False
            if held := self._first_movable():
                self._retry(held, now)
            elif (held := self._by_deadline[0]).deadline[0] <= now:
                if held.ticket.arrived_at + held.ticket.time_to_live_s <= held.deadline[0]:
                    self._turn_away(held, Exit.EXPIRED)
                else:
                    self._put_out(held, Exit.OVERDUE, Exit.REFUSED_OVERDUE, now)
            elif not self._look_elsewhere(now):
                return False
        return bool(self._held)

    def drop(self, ticket: Ticket) -> None:
        """Forgets a request whose client has left. Does nothing if it is not held."""
        if held := self._held.get(ticket):
            self._remove(held, 0)

    def flush(self, now: float) -> None:
        """Sends every held request on, in the order in which they would have left."""
        while held := self._order.first(_ALL_OPEN):
            if plan := self._score(held, now):
                self._send(held, Exit.FLUSHED, plan, plan.lead, now)
            else:
                self._turn_away(held, Exit.NO_ENDPOINT)

    def _enter(self, ticket: Ticket, model: str, prompt_tokens: int, rank: float) -> Held:
        # Only the name's hash is kept, so a long name takes no memory.
        flow, number = self._order.join(ticket.priority, model, hash(ticket.tenant)), next(self._numbers)
        seconds = min(self.limits.longest_wait_s, ticket.longest_wait_s, ticket.time_to_live_s)
        held = Held(ticket, prompt_tokens, flow, (ticket.arrived_at + seconds, number), (rank, number))
        self._held[ticket] = held
        self.bytes += ticket.body_bytes
        insort(self._by_deadline, held, key=_DEADLINE)
        return held

    def _wake(self, now: float) -> None:
        """Files stranded requests under a holder that has come, so that they leave in the usual order.

        That takes a second look, by which time the proxy has heard of the engine too.
        """
        self._next_wake_at = now + _LOOK_AGAIN_SECONDS
        for first in [each for each in self._order.heads() if each.lane == _STRANDED]:
            candidates = first.ticket.candidates()
            if candidates and candidates.mask & first.candidates_mask:
                for held in first.flow.lanes[_STRANDED][:]:
                    self._unfile(held)
                    self._file_under(held, Lane(candidates.holders[0].slot, Kind.USUAL))
            first.candidates_mask = candidates.mask if candidates else 0

    def _open_masks(self) -> OpenMasks:
        loads = self._loads
        usual = ~(loads.saturated | loads.kv_full)
        return ~loads.saturated | loads.reserved, ~loads.saturated, usual, usual & ~loads.cache_full, 0

    def _first_movable(self) -> Held | None:
        open_masks = self._open_masks()
        if open_masks == self._stuck_at:
            return None
        held = self._order.first(open_masks)
        self._stuck_at = None if held else open_masks
        return held

    def _score(self, held: Held, now: float, candidates: Candidates | None = None) -> Plan | None:
        candidates = candidates or held.ticket.candidates()
        if candidates is None or not candidates.holders:
            return None
        rank = -math.inf if held.is_favoured else held.rank[0]
        decision = self._router.decide(
            held.request, candidates, now, held.prompt_tokens, held.conversation, rank, held.ticket.due
        )
        return self._router.plan(decision, now)

    def _kind_of(self, decision: Decision, is_favoured: bool) -> Kind:
        if is_favoured:
            return Kind.FAVOURED
        report = self._loads.holders[decision.holder.slot].report
        capacity = (report and report.kv_capacity_tokens) or 0
        if decision.kv_tokens <= _SMALL_SHARE * capacity and not self._loads.is_contested:
            return Kind.SMALL
        return Kind.COLD if decision.is_cold else Kind.USUAL

    def _has_room(self, decision: Decision, kind: Kind) -> bool:
        """A request that finds too little KV cache closes its holder until that reports again."""
        loads, slot = self._loads, decision.holder.slot
        if kind >= Kind.USUAL and not loads.has_room(slot, decision.kv_tokens):
            loads.kv_full |= 1 << slot
        if kind is Kind.COLD and not loads.has_spare(slot, decision.new_tokens):
            loads.cache_full |= 1 << slot
        return bool(self._open_masks()[kind] >> slot & 1)

    def _retry(self, held: Held, now: float, candidates: Candidates | None = None) -> bool:
        """Scores a request again. It leaves, or is filed under the holder that it now waits for."""
        if (plan := self._score(held, now, candidates)) is None:
            if held.ticket.expects_holder():
                self._unfile(held)
                self._file_under(held, _STRANDED)
                return False
            self._turn_away(held, Exit.NO_ENDPOINT)
            return True
        for lead in self._choices(plan.lead, now - held.ticket.arrived_at):
            if self._has_room(lead, self._kind_of(lead, held.is_favoured)):
                self._send(held, Exit.ROOM, plan, lead, now)
                return True
        self._unfile(held)
        self._file(held, plan, now)
        return False

    def _choices(self, pick: Decision, waited_seconds: float) -> Iterator[Decision]:
        """The pick, and then another holder, once the wait has cost more than the pick saves."""
        yield pick
        loads, slot, slots, cached = self._loads, pick.holder.slot, pick.candidates.slots, pick.expected
        warm = cached[pick.position]
        lost_seconds = (warm - cached) * loads.holders[slot].speed.prefill_seconds(1, warm / 2)
        is_spare = loads.requests[slots] < _SPARE_LOAD * loads.requests[slot]
        if loads.is_full(slot) or loads.cache_full >> slot & 1:
            is_spare |= _PATIENCE * (pick.costs - pick.costs[pick.position]) < waited_seconds
        is_spare &= (1 + _PATIENCE * loads.fill[slots]) * lost_seconds < waited_seconds
        for position in is_spare.nonzero()[0]:
            other = int(slots[position])
            is_spare[position] = (
                loads.has_room(other, pick.prompt_tokens) and not loads.saturated >> other & 1
            )
        if is_spare.any():
            yield pick.among(is_spare)

    def _look_elsewhere(self, now: float) -> bool:
        """Offers room that no lane waits for to the first requests of the lanes. True if one has left.

        This is also how held requests learn that their candidates have changed.
        """
        open_masks = self._open_masks()
        if now < self._next_look_at and open_masks == self._looked_with:
            return False
        due = (
            held
            for held in self._order.heads()
            if (held.looked_at + _LOOK_AGAIN_SECONDS <= now and held.lane != _STRANDED)
            or held.candidates_mask & open_masks[held.lane.kind] & ~held.open_mask
        )
        for held in nsmallest(
            _LOOKS_PER_ROUND, due, key=lambda held: (-held.ticket.priority, held.looked_at)
        ):
            held.looked_at = now
            candidates = held.ticket.candidates()
            mask = candidates.mask if candidates else 0
            has_news = mask != held.candidates_mask or mask & open_masks[held.lane.kind]
            if has_news and self._retry(held, now, candidates):
                return True
        self._next_look_at, self._looked_with = now + _LOOK_ROUND_SECONDS, open_masks
        return False

    def _keep_within_limits(self, newest: Ticket, now: float) -> None:
        limits = self.limits
        if newest.body_bytes > limits.max_bytes and newest in self._held:
            self._put_out(self._held[newest], Exit.FULL, Exit.REFUSED_FULL, now)
        while len(self._held) > limits.max_requests or self.bytes > limits.max_bytes:
            oldest = next(iter(self._held.values()))
            held = self._order.last() if limits.refuses or oldest.lane == _STRANDED else oldest
            self._put_out(held, Exit.FULL, Exit.REFUSED_FULL, now)

    def _put_out(self, held: Held, if_sent: Exit, if_refused: Exit, now: float) -> None:
        if self.limits.refuses:
            self._turn_away(held, if_refused)
        elif plan := self._score(held, now):
            lead, slots = plan.lead, plan.lead.candidates.slots
            if not held.is_favoured and self._demand.is_contested(now):
                # An engine serves its own queue in order, so favoured requests need engines that have none.
                kept = math.ceil(len(slots) * _SHARE_FOR_FAVOURED)
                lead = lead.among(slots >= np.sort(slots)[min(kept, len(slots) - 1)])
            self._send(held, if_sent, plan, lead, now)
        else:
            self._turn_away(held, Exit.NO_ENDPOINT)

    def _send(self, held: Held, reason: Exit, plan: Plan, lead: Decision, now: float) -> None:
        self._remove(held, _tokens_owed(held.ticket, lead))
        held.ticket.on_exit(reason, self._router.settle(plan, lead, now))

    def _turn_away(self, held: Held, reason: Exit) -> None:
        self._remove(held, 0)
        held.ticket.on_exit(Exit.NO_ENDPOINT if held.lane == _STRANDED else reason, None)

    def _file(self, held: Held, plan: Plan, now: float) -> None:
        decision = plan.lead
        slot, kind = decision.holder.slot, self._kind_of(decision, held.is_favoured)
        cached = decision.expected[decision.position]
        seconds = self._loads.prefill_seconds(slot, decision.prompt_tokens, cached)
        self._file_under(held, Lane(slot, kind), held.rank[0], seconds)
        held.candidates_mask, held.looked_at = decision.candidates.mask, now
        held.open_mask = self._open_masks()[kind]
        if decision.session:
            decision.session.wait(decision.prompt_tokens, int(decision.expected.max()), now)

    def _file_under(self, held: Held, lane: Lane, rank: float = math.inf, seconds: float = 0.0) -> None:
        """Without a `rank`, it is not yet work for the lane's holder."""
        held.lane, held.candidates_mask, held.work = lane, 0, self._loads.held.add(lane.slot, rank, seconds)
        self._order.file(held)
        if self._stuck_at and self._stuck_at[lane.kind] >> lane.slot & 1:
            self._stuck_at = None

    def _unfile(self, held: Held) -> None:
        self._order.unfile(held)
        self._loads.held.remove(held.work)

    def _remove(self, held: Held, served_tokens: float) -> None:
        self._unfile(held)
        self._order.leave(held.flow, served_tokens)
        del self._held[held.ticket]
        del self._by_deadline[bisect_left(self._by_deadline, held.deadline, key=_DEADLINE)]
        self.bytes -= held.ticket.body_bytes


def _tokens_owed(ticket: Ticket, decision: Decision) -> float:
    return max(_LEAST_TOKENS, decision.new_tokens) / ticket.weight
