"""From a request to a pick: match, add what is booked, ask the policy, book.

The caller passes the time in. Not thread-safe: one event loop owns it.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from scorer import detached, sessions
from scorer.adapters import adapter_cost
from scorer.booked_blocks import BookedBlocks
from scorer.booking import Booking, BookingState
from scorer.cache_view import view_of
from scorer.conversations import Conversations, Turn
from scorer.decision import Candidates, Decision
from scorer.estimates.sent import SentPrompts, marks_of
from scorer.events import GPU, Cleared, Event, Removed, Stored
from scorer.index import Applied, BlockIndex
from scorer.index.block_index import Watcher
from scorer.index.holder import Holder
from scorer.index.keys import prefix_name
from scorer.index.tokens.cache import TOKENS_A_BLOCK
from scorer.load import EngineReport, Loads
from scorer.match import Column, Match
from scorer.plan import Decide, Plan, SplitRule, costs_less, plan_for, settled
from scorer.policy import costs
from scorer.request import Request

_EXPIRY_CHECK_SECONDS = 0.5
# This many open requests with the same leading messages are not one conversation, and go by load.
_CROWD = 4
# In the queue, a request is passed by smaller ones for at most this many times the time of its own prefill.
_AGING = 10.0
# A request that can meet its TTFT target ranks this far ahead, and so before all that have none.
TARGET_LEAD_SECONDS = 1e6
# It goes where its TTFT is predicted to take at most this share of the time that it has left.
_TARGET_SHARE = 0.7
_MOST_TRIED_FOR_TARGET = 32


class Router:
    """Picks a holder for each request, from the index, its own open bookings and the engines' reports.

    A method that is given a removed holder changes nothing.
    """

    def __init__(self, index: BlockIndex | None = None, splits: SplitRule = costs_less) -> None:
        self.index = index or BlockIndex()
        self.loads = Loads()
        self.conversations = Conversations()
        self.before_apply: Callable[[Holder, Sequence[Event]], None] | None = None
        """May book the requests that a batch shows to be on a holder, where we did not send them."""
        self._splits = splits
        self._booked = BookedBlocks(self.index)
        self._sent = SentPrompts()
        self._expired_at = -math.inf
        self.index.watch(Watcher(self._open_holder, self._reset_holder, self._drop_holder))

    def add_holder(self, endpoint: str, model: str | None, rank: int = 0) -> Holder:
        return self.index.add_holder(endpoint, model, rank)

    def remove_holder(self, holder: Holder) -> None:
        self.index.remove_holder(holder)

    def set_model(self, holder: Holder, model: str | None) -> None:
        """Names the holder's model. A change from one model to another forgets its blocks."""
        self.index.set_model(holder, model)
        if not holder.is_removed:
            self.loads.set_model(holder.slot, model)

    def clear(self, holder: Holder) -> None:
        """Forgets the holder's blocks, as after a restart or lost events. Its bookings stay open."""
        self.index.clear(holder)

    def set_estimated(self, holder: Holder, is_estimated: bool) -> None:
        """For a holder that publishes no events: the prompts that we sent it count as probably cached."""
        if not holder.is_removed and is_estimated != self.is_estimated(holder):
            self._sent.mask ^= 1 << holder.slot
            self.loads.set_estimated(holder.slot, is_estimated)

    def is_estimated(self, holder: Holder) -> bool:
        return not holder.is_removed and bool(self._sent.mask >> holder.slot & 1)

    def correct_estimates(self, holder: Holder, estimated_share: float, cached_share: float) -> None:
        """Takes an audit: the share of a prompt that we took to be cached, and the share that was."""
        self._sent.correct(holder, estimated_share, cached_share)

    def running(self, holder: Holder) -> int:
        """Requests booked on the holder that have not ended."""
        return 0 if holder.is_removed else int(self.loads.running[holder.slot])

    def apply(self, holder: Holder, events: Sequence[Event], now: float) -> Applied:
        """Applies one batch of a holder's events, and confirms the bookings that it announces."""
        if self.before_apply:
            self.before_apply(holder, events)
        applied, progress = self._booked.apply(holder, events, now)
        if not (holder.is_plain or holder.is_removed):
            self._note_tiers(holder, events)
        # They come in the order of secret hashes, and the engine starts them in the order of booking.
        progress.sort(key=lambda each: each[0].number)
        computed = [
            (booking.prompt_tokens - booking.queued_tokens, booking.prompt_tokens - left, booking.sent_at)
            for booking, left in progress
            if left is not None and left < booking.queued_tokens
        ]
        stored = sum([len(each.tokens) for each in events if type(each) is Stored and each.tier == GPU]) // 4
        if stored and not holder.is_removed:
            self._time_step(holder, computed, stored, now)
        for booking, tokens_left in progress:
            if tokens_left is None:
                self.loads.dequeue(booking)
            else:
                self.loads.prefilled(booking, tokens_left, now)
                if booking.is_timed:
                    booking.tell_prefilled()
        return applied

    def report(self, holder: Holder, report: EngineReport, now: float) -> None:
        """Takes in the engine's own metrics, which also show the work that others sent."""
        if not holder.is_removed and (state := self.loads.holders[holder.slot]).open.detached:
            excess = self.running(holder) - report.running - report.waiting
            self._end_detached(detached.ended_by_report(state, excess, now))
        if not holder.is_removed:
            self.loads.report(holder.slot, report, now)
            if report.kv_capacity_tokens:
                self._sent.set_size(holder, report.kv_capacity_tokens)
        self.expire(now)

    def expire(self, now: float) -> None:
        """Drops stale reports, and ends what is overdue. `decide` and `report` call it themselves."""
        if now >= self._expired_at + _EXPIRY_CHECK_SECONDS:
            self._expired_at = now
            self.loads.drop_stale_reports(now)
            for state in self.loads.holders:
                if state.open.detached:
                    self._end_detached(detached.ended_by_time(state, now))

    def last_report(self, holder: Holder, now: float) -> EngineReport | None:
        """The engine's last report, or None once it is stale."""
        return None if holder.is_removed else self.loads.last_report(holder.slot, now)

    def decide(
        self,
        request: Request | None,
        candidates: Candidates,
        now: float,
        unscored_tokens: int = 0,
        conversation: int | None = None,
        rank: float | None = None,
        due: float = math.inf,
    ) -> Decision:
        """Picks one of at least one candidate. Books nothing.

        With no request it goes by load, and by where the last turn of the same `conversation` went. `rank` is
        that of a request that is held already. `due` is the time by which it should have its first token.
        """
        self.expire(now)
        request, slots = request and self.index.media.spliced(request), candidates.slots
        estimated = self._estimate(request, candidates, unscored_tokens, conversation)
        view = view_of(request, slots, len(self.index.holders), self._booked.expect, estimated)
        prompt_tokens = request.prompt_tokens if request else unscored_tokens

        warmest = view.expected.argmax()
        longest = int(view.expected[warmest])
        prefix = (prefix_name(request, longest) if longest else None) if request else conversation
        prefix_requests = self._booked.requests_on(prefix)
        kv_tokens = prompt_tokens - (longest if prefix_requests else 0)
        if prefix_requests and longest > sum([match.longest_tokens for match in view.matches]):
            # Requests that arrive together with a new prefix go to one engine, which then computes it once.
            is_sent = view.estimated is not None and view.estimated[warmest]
            if not is_sent or self.loads.queued_tokens[slots[warmest]] >= longest:
                prefix_requests = 0
        loads, traffic = self.loads, self.loads.traffic(slots[0])
        least_seconds = traffic.speed.prefill_seconds(prompt_tokens - longest, longest)
        is_urgent = now + least_seconds < due < math.inf
        if rank is None:
            rank = due - least_seconds - TARGET_LEAD_SECONDS if is_urgent else now + _AGING * least_seconds
        output = min(traffic.usual_output_tokens, (request and request.max_output_tokens) or math.inf)
        held_seconds = loads.held.seconds_before(rank, slots)
        session = sessions.last_turn_of(request, self.conversations) if request else None
        is_cold = sessions.is_cold(session, prompt_tokens, longest)
        cost = costs(loads, slots, prompt_tokens, output, view.saved, held_seconds, prefix_requests, is_cold)
        if view.to_load is not None:
            cost += traffic.per_loaded * view.to_load
        if request and (adapter := request.adapter) is not None:
            cost += [adapter_cost(loads, slot, adapter, now) for slot in slots]
        # The size of an unscored request is a guess, so it is not worth telling idle holders apart.
        position = loads.cheapest(slots, cost, idle_ones_tie=not (request or longest))
        decision = Decision(
            request,
            candidates,
            position,
            prompt_tokens,
            view,
            cost,
            prefix,
            kv_tokens,
            rank,
            held_seconds,
            conversation,
            session,
            due if is_urgent else math.inf,
        )
        return self._in_time(decision, due - now) if is_urgent else decision

    def ttft_seconds(self, decision: Decision, position: int) -> float:
        """When the request's first token would come on that candidate, with its wait in the queue."""
        loads, slot, held = self.loads, decision.candidates.slots[position], decision.held_seconds[position]
        wait = max(
            loads.wait_seconds(slot), decision.tokens_to_load(position) * loads.traffic(slot).per_loaded
        )
        return float(
            held + wait + loads.prefill_seconds(slot, decision.prompt_tokens, decision.expected[position])
        )

    def plan(self, decision: Decision, now: float) -> Plan:
        """Adds a prefiller to a decision, if its candidates have any and splitting pays."""
        if not decision.candidates.prefillers:
            return Plan(decision)
        return plan_for(decision, self._again(decision, now), self.loads, self._splits)

    def settle(self, plan: Plan, lead: Decision, now: float) -> Plan:
        """The plan to book, with `lead` in the place of its own."""
        if not lead.candidates.prefillers and not plan.prefill:
            return Plan(lead)
        return settled(plan, lead, self._again(lead, now), self.loads, self._splits)

    def book_plan(self, plan: Plan, now: float) -> tuple[Booking, Booking | None]:
        """Books the decoder and any prefiller. Each is released, detached or moved on its own."""
        prefill = self.book(plan.prefill, now, is_prefill=True) if plan.prefill else None
        decode = self.book(plan.decode, now)
        if prefill:
            self.pulls(decode)
        return decode, prefill

    def pulls(self, booking: Booking) -> None:
        """Notes that a decoder pulls this prompt, which is then no backlog there and shows no speed."""
        if booking.is_open and not booking.holder.is_removed:
            self.loads.dequeue(booking)

    def book(
        self, decision: Decision, now: float, holder: Holder | None = None, is_prefill: bool = False
    ) -> Booking:
        """Call it with no `await` after `decide`. `holder` is for a request that went elsewhere.

        A conversation or a session goes on at its decoder, so a booking that `is_prefill` is no turn of it.
        """
        if holder is None:
            holder, expected = decision.holder, int(decision.expected[decision.position])
        else:
            expected = decision.cached_tokens(holder)
        decision = decision.as_read_by(holder)
        request = decision.request
        booking = Booking(
            holder, decision.prompt_tokens, now, decision.prefix, request.adapter if request else None
        )
        # A request to count tokens has the messages of a turn, but leaves nothing in the cache.
        is_turn = decision.prompt_tokens and not is_prefill
        if request and is_turn:
            booking.session = sessions.next_turn_of(request, decision.session, expected)
        booking.tokens_to_load = (
            decision.tokens_to_load(decision.position) if holder is decision.holder else 0
        )
        self._open(
            booking, request, decision.matches[-1] if decision.matches else None, expected, decision.kv_tokens
        )
        if not holder.is_removed:
            if request and self._sent.remembers(holder):
                booking.use = self._sent.use(holder, marks_of(request))
            if decision.session and is_turn:
                self.conversations.by_name.pop(decision.session.name, None)
                decision.session.resume(self.loads.traffic(holder.slot).pauses, now)
            if decision.conversation is not None and is_turn:
                booking.turn = Turn(holder, holder.resets, booking.prompt_tokens, now)
                self.conversations.add(decision.conversation, booking.turn)
        return booking

    def move(self, booking: Booking, holder: Holder, now: float) -> Booking:
        """Ends an open booking and returns its successor on `holder`, for a request that was retried there.

        If the booking no longer has its token ids, the whole prompt counts as uncached on `holder`.
        """
        if not booking.is_open:
            return booking
        request, turn, use = booking.request, booking.turn, booking.use
        request = request and self.index.media.spliced(request)
        match = self.index.match(request) if request else None
        cached = match.cached_tokens(holder) if request and match and request.reads_cache else 0
        moved = Booking(holder, booking.prompt_tokens, now, booking.prefix, booking.adapter)
        if use:
            self._sent.release(booking.holder, use, was_served=False)
        moved.on_prefilled, moved.session = booking.on_prefilled, booking.session
        booking.turn = booking.use = booking.on_prefilled = None
        self._booked.hand_over(booking, moved)
        self.release(booking, pauses=False)
        self._open(moved, request, match, cached, booking.prompt_tokens)
        if not holder.is_removed:
            if use and self._sent.remembers(holder):
                moved.use = self._sent.use(holder, use.marks)
            if turn:
                moved.turn, turn.holder, turn.resets = turn, holder, holder.resets
        return moved

    def release(self, booking: Booking, pauses: bool = True) -> None:
        """Ends a booking. Harmless a second time, and after its holder is gone. Its session then `pauses`."""
        if not booking.is_open:
            return
        booking.tell_prefilled()
        self._booked.end(booking)
        if booking.use:
            self._sent.release(booking.holder, booking.use, was_served=True)
        booking.turn = booking.use = booking.on_end = None
        if not booking.holder.is_removed:
            if (session := booking.session) and pauses and not booking.watched_tokens:
                # The time is that of the last report or pick, which is exact enough for a pause.
                self.loads.pause(booking.holder.slot, session, self._expired_at)
                self.conversations.by_name[session.name] = session
            self.loads.release(booking)

    def detach(self, booking: Booking, now: float, on_end: Callable[[bool], None] | None = None) -> None:
        """Takes the place of `release` for a request whose end the caller will not see.

        The booking then ends by itself, inside a later `report`, `decide` or `expire`, which calls `on_end`
        with whether the prompt's blocks were announced. `release` and the holder's removal do not call it.
        """
        if booking.holder.is_removed:
            self.release(booking)
        elif booking.state in (BookingState.QUEUED, BookingState.PREFILLED):
            booking.detached_at, booking.on_end = now, on_end
            self.loads.holders[booking.holder.slot].open.detached[booking] = None

    def _in_time(self, decision: Decision, seconds: float) -> Decision:
        """Picks the cheapest candidate that should meet a target with time and room to spare.

        If there is none, it picks the one that lacks the least KV cache, and then the soonest.
        """
        slots, best = decision.candidates.slots, (math.inf, math.inf, decision.position)
        for position in map(int, decision.costs.argsort(kind="stable")[:_MOST_TRIED_FOR_TARGET]):
            state, ttft = self.loads.holders[slots[position]], self.ttft_seconds(decision, position)
            if ttft < seconds:
                lacking = max(0, decision.kv_tokens - state.room_tokens)
                best = min(best, (lacking, ttft, position))
                if not lacking and ttft < _TARGET_SHARE * seconds:
                    break
        return decision._replace(position=best[2])

    def _note_tiers(self, holder: Holder, events: Sequence[Event]) -> None:
        """No engine reports the size of a slower tier. It is full when it evicts."""
        state = self.loads.holders[holder.slot]
        for event in events:
            if not isinstance(event, Cleared) and event.tier != GPU:
                size = TOKENS_A_BLOCK if holder.token_cache else holder.block_size
                is_full = isinstance(event, Removed)
                state.tiered_tokens = holder.blocks * size if is_full else state.tiered_tokens or math.inf

    def _again(self, decision: Decision, now: float) -> Decide:
        request, tokens, conversation = decision.request, decision.prompt_tokens, decision.conversation
        return lambda among: self.decide(
            request, among, now, tokens, conversation, decision.rank, decision.due
        )

    def _open(
        self, booking: Booking, request: Request | None, match: Match | None, cached: int, kv_tokens: int
    ) -> None:
        holder = booking.holder
        self._booked.open(booking, request, match)
        if holder.is_removed:
            booking.first_token_at = booking.sent_at
            return
        unknown = request.prompts[-1].unknown_tokens if request else 0
        expects_events = bool(request and holder.block_size) and not self._sent.mask >> holder.slot & 1
        self.loads.add(booking, booking.prompt_tokens - cached, kv_tokens, expects_events, unknown)
        # A prompt whose blocks are all cached brings no event, so nothing must wait for one.
        if request and not booking.is_unannounced:
            if booking.queued_tokens <= holder.block_size:
                self.loads.dequeue(booking)
            else:
                self.loads.unwatch(booking)

    def _time_step(
        self, holder: Holder, computed: list[tuple[int, int, float]], stored: int, now: float
    ) -> None:
        """`computed` has the start, the end and the time of sending of each prompt's part in a batch."""
        tokens = sum([end - start for start, end, _ in computed])
        # Each decoding request may have filled a block. Any more tokens are another client's prompt.
        decoded = self.loads.requests[holder.slot] * holder.block_size
        if tokens and stored / 2 - decoded <= tokens <= 2 * stored + holder.block_size * len(computed):
            attended = sum([(end - start) * (start + end) / 2 for start, end, _ in computed])
            self.loads.stepped(holder, tokens, attended, computed[0][2], now)
        else:
            self.loads.stepped(holder, 0, 0, now, now)

    def _end_detached(self, ended: list[Booking]) -> None:
        for booking in ended:
            # A callback may have released a later booking, or removed the holder.
            on_end, was_announced = booking.on_end, not booking.is_unannounced
            self.release(booking)
            if on_end:
                on_end(was_announced)

    def _estimate(
        self, request: Request | None, candidates: Candidates, tokens: int, conversation: int | None
    ) -> Column | None:
        """By slot, the tokens that each holder probably has, where events cannot tell."""
        slots = len(self.index.holders)
        if request:
            is_estimated = self._sent.mask & candidates.mask
            return self._sent.estimate(request, candidates.mask, slots) if is_estimated else None
        turn = None if conversation is None else self.conversations.last_turn(conversation)
        if turn is None or self._booked.requests_on(conversation) >= _CROWD:
            return None
        estimated = np.zeros(slots)
        estimated[turn.holder.slot] = min(turn.prompt_tokens, tokens)
        return estimated

    def _open_holder(self, holder: Holder) -> None:
        self.loads.open(holder.slot, holder.model)

    def _reset_holder(self, holder: Holder) -> None:
        """Every way to empty a cache ends here: `clear`, a `Cleared` event, a new model, and removal."""
        self._sent.forget(holder)
        self.loads.reset(holder.slot)

    def _drop_holder(self, holder: Holder) -> None:
        self._sent.mask &= ~(1 << holder.slot)
        for booking in list(self.loads.holders[holder.slot].open.detached):
            self.release(booking)
        self._booked.drop_holder(holder)
        self.loads.open(holder.slot)
