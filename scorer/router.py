"""From a request to a pick: match, add what is booked, ask the policy, book.

The caller passes the time in. Not thread-safe: one event loop owns it.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from scorer.adapters import Adapters
from scorer.bookings import Booking, Bookings
from scorer.conversations import Conversations
from scorer.decision import Candidates, Decision
from scorer.detached import DetachedBookings
from scorer.estimates.estimator import Estimator
from scorer.events import Event
from scorer.index import Applied, BlockIndex
from scorer.index.block_index import Watcher
from scorer.index.holder import Holder
from scorer.index.keys import prefix_name
from scorer.load import Charge, EngineReport, Loads
from scorer.match import Column, Match, slots_of
from scorer.policy import costs
from scorer.readings import expect_each
from scorer.request import Request

_EXPIRY_CHECK_SECONDS = 0.5
# This many open requests with the same leading messages are not one conversation, and go by load.
_CROWD = 4


class Router:
    """Picks a holder for each request, from the index, its own open bookings and the engines' reports.

    A method that is given a removed holder changes nothing.
    """

    def __init__(self, index: BlockIndex | None = None) -> None:
        self.index = index or BlockIndex()
        self.loads = Loads()
        self._bookings = Bookings(self.index)
        self._adapters = Adapters(self.loads)
        self._detached = DetachedBookings(self.loads, self.release)
        self._conversations = Conversations()
        self._estimator = Estimator()
        self._expired_at = self._reported_at = -math.inf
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
            self._estimator.set_estimated(holder, is_estimated)
            self.loads.set_estimated(holder.slot, is_estimated)

    def is_estimated(self, holder: Holder) -> bool:
        return not holder.is_removed and bool(self._estimator.mask >> holder.slot & 1)

    def correct_estimates(self, holder: Holder, estimated_share: float, cached_share: float) -> None:
        """Takes an audit: the share of a prompt that we took to be cached, and the share that was."""
        self._estimator.correct(holder, estimated_share, cached_share)

    def running(self, holder: Holder) -> int:
        """Requests booked on the holder that have not ended."""
        return 0 if holder.is_removed else int(self.loads.running[holder.slot])

    def apply(self, holder: Holder, events: Sequence[Event], now: float) -> Applied:
        """Applies one batch of a holder's events, and confirms the bookings that it announces."""
        applied, progress = self._bookings.apply(holder, events)
        if len(progress) > 1:
            # They come in the order of secret hashes. The pace that we learn must not depend on that.
            progress.sort(key=lambda each: each[0].number)
        for charge, tokens_left in progress:
            if tokens_left is None:
                self.loads.dequeue(charge)
            else:
                self.loads.prefilled(charge, tokens_left, now)
        return applied

    def report(self, holder: Holder, report: EngineReport, now: float) -> None:
        """Takes in the engine's own metrics, which also show the work that others sent."""
        self._reported_at = now
        self._detached.match_report(holder, report, now)
        if not holder.is_removed:
            protected = self._conversations.protected_tokens(
                holder, self.loads.traffic(holder.slot).prefill_rate
            )
            self.loads.report(holder.slot, report, now, protected)
            self._estimator.report(holder, report)
        self.expire(now)

    def expire(self, now: float) -> None:
        """Drops stale reports, and ends what is overdue. `decide` and `report` call it themselves."""
        if now >= self._expired_at + _EXPIRY_CHECK_SECONDS:
            self._expired_at = now
            self._conversations.expire(now)
            self.loads.drop_stale_reports(now)
            self._detached.expire(now)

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
    ) -> Decision:
        """Picks one of at least one candidate. Books nothing.

        With no request it goes by load, and by where the last turn of the same `conversation` went.
        """
        self.expire(now)
        slots, by_kind, more_tokens = candidates.slots, None, None
        if request and request.readings:
            by_kind, known, more_tokens = expect_each(request, len(self.index.holders), self._expect)
            matches = [match for each in by_kind.values() for match in each]
        else:
            matches, known = self._expect(request)
        expected = known = known[slots]
        prompt_tokens = request.prompt_tokens if request else unscored_tokens
        if (estimated := self._estimate(request, candidates, prompt_tokens, conversation)) is not None:
            expected = np.maximum(known, estimated)

        warmest = expected.argmax()
        longest = int(expected[warmest])
        prefix = (prefix_name(request, longest) if longest else None) if request else conversation
        prefix_requests = self._bookings.requests_on(prefix)
        if prefix_requests and longest > sum([match.longest_tokens for match in matches]):
            # Requests that arrive together with a new prefix go to one engine, which then computes it once.
            is_sent = estimated is not None and estimated[warmest]
            if not is_sent or self.loads.queued_tokens[slots[warmest]] >= longest:
                prefix_requests = 0
        saved = expected if more_tokens is None else expected - more_tokens[slots]
        cost = costs(self.loads, slots, prompt_tokens, saved, prefix_requests)
        adapter_costs = None
        if request and request.adapter is not None:
            adapter_costs = self._adapters.costs(request.adapter, candidates.holders, now)
            cost += adapter_costs
        return Decision(
            request,
            candidates,
            self.loads.cheapest(slots, cost),
            prompt_tokens,
            matches,
            expected,
            cost,
            prefix,
            adapter_costs,
            estimated,
            known,
            conversation,
            by_kind,
        )

    def book(self, decision: Decision, now: float, holder: Holder | None = None) -> Booking:
        """Call it with no `await` after `decide`. `holder` is for a request that went elsewhere."""
        if holder is None:
            holder, expected = decision.holder, int(decision.expected[decision.position])
        else:
            expected = decision.cached_tokens(holder)
        decision = decision.as_read_by(holder)
        request = decision.request
        charge = self._charge(holder, request, decision.prompt_tokens, expected, now)
        booking = Booking(holder, charge, decision.prefix)
        self._bookings.open(booking, request, decision.matches[-1] if decision.matches else None)
        if holder.is_removed:
            return booking
        self._estimator.open(charge, holder, request, decision.conversation)
        if request:
            if request.adapter is not None:
                self._adapters.open(charge, request.adapter)
            self._conversations.open(charge, holder, request, expected, now)
            self._check_for_events(booking, charge)
        return booking

    def move(self, booking: Booking, holder: Holder, now: float) -> Booking:
        """Ends an open booking and returns its successor on `holder`, for a request that was retried there.

        If the booking no longer has its token ids, the whole prompt counts as uncached on `holder`.
        """
        if booking.charge is None:
            return booking
        request, tokens = booking.request, booking.charge.prompt_tokens
        match = self.index.match(request) if request else None
        cached = match.cached_tokens(holder) if request and match and request.reads_cache else 0
        charge = self._charge(holder, request, tokens, cached, now)
        if (adapter := self._adapters.end(booking.charge)) is not None and not holder.is_removed:
            self._adapters.open(charge, adapter)
        moved = Booking(holder, charge, booking.prefix)
        self._conversations.move(booking.charge, charge, holder)
        self._estimator.move(booking.charge, booking.holder, charge, holder)
        self._bookings.hand_over(booking, moved)
        self.release(booking)
        self._bookings.open(moved, request, match)
        if request and not holder.is_removed:
            self._check_for_events(moved, charge)
        return moved

    def release(self, booking: Booking) -> None:
        """Ends a booking. Harmless a second time, and after its holder is gone."""
        if charge := booking.charge:
            self._bookings.end(booking)
            self._adapters.end(charge)
            self._estimator.end(charge, booking.holder)
            # `release` is not told the time, and the last that we were told is near enough.
            self._conversations.end(charge, max(self._expired_at, self._reported_at))
            self._detached.discard(booking)
            if not booking.holder.is_removed:
                self.loads.release(charge)

    def detach(self, booking: Booking, now: float, on_end: Callable[[bool], None] | None = None) -> None:
        """Takes the place of `release` for a request whose end the caller will not see.

        The booking then ends by itself, inside a later `report`, `decide` or `expire`, which calls `on_end`
        with whether the prompt's blocks were announced. `release` and the holder's removal do not call it.
        """
        if booking.holder.is_removed:
            self.release(booking)
        elif booking.is_open:
            self._detached.add(booking, now, on_end)

    def _expect(self, request: Request | None) -> tuple[list[Match], Column]:
        return self._bookings.expect(None if request and request.has_hidden_key else request)

    def _estimate(
        self, request: Request | None, candidates: Candidates, tokens: int, conversation: int | None
    ) -> Column | None:
        """The tokens that each candidate probably holds, where events cannot tell."""
        estimator, estimated = self._estimator, None
        if request and estimator.mask & candidates.mask:
            estimated = estimator.of_prompt(request, candidates.mask, len(self.index.holders))
        elif not request and conversation is not None and self._bookings.requests_on(conversation) < _CROWD:
            estimated = estimator.of_conversation(conversation, tokens, len(self.index.holders))
        if request and (request.has_hidden_key or request.readings):
            for mask, reading in request.by_mask(candidates.mask):
                if reading.has_hidden_key:
                    own, matched = slots_of(mask), self._bookings.expect(reading)[1]
                    estimated = np.zeros_like(matched) if estimated is None else estimated
                    estimated[own] = np.maximum(estimated[own], matched[own])
        return None if estimated is None else estimated[candidates.slots]

    def _open_holder(self, holder: Holder) -> None:
        self.loads.open(holder.slot, holder.model)

    def _reset_holder(self, holder: Holder) -> None:
        """Every way to empty a cache ends here: `clear`, a `Cleared` event, a new model, and removal."""
        self._estimator.forget(holder)
        self._conversations.reset(holder)
        self._adapters.reset(holder)
        self.loads.reset(holder.slot)

    def _drop_holder(self, holder: Holder) -> None:
        self._estimator.set_estimated(holder, False)
        self._detached.drop_holder(holder)
        self._adapters.drop_holder(holder)
        self._bookings.drop_holder(holder)
        self.loads.open(holder.slot)

    def _check_for_events(self, booking: Booking, charge: Charge) -> None:
        """A prompt whose blocks are all cached brings no event, so nothing must wait for one."""
        if booking.is_unannounced:
            return
        if charge.queued_tokens <= booking.holder.block_size:
            self.loads.dequeue(charge)
        else:
            self.loads.unwatch(charge)

    def _charge(
        self, holder: Holder, request: Request | None, tokens: int, cached: int, now: float
    ) -> Charge:
        if holder.is_removed:
            return Charge(holder.slot, tokens, 0, now)
        unknown = request.prompts[-1].unknown_tokens if request else 0
        expects_events = bool(request and holder.block_size) and not self._estimator.mask >> holder.slot & 1
        return self.loads.charge(holder.slot, tokens, tokens - cached, expects_events, now, unknown)
