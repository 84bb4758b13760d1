"""From a request to its legs: a decoder, and a prefiller if splitting pays.

Theory of operation

The router's rule picks once among the decoders and once among the prefillers, and `costs` compares the two
ways. The queue holds a request for one set of engines at a time. So `decide` gives it the decision of the leg
that may have to wait: the decoder's while that has no room, and otherwise that of the engine which computes
the prompt. The queue may move that leg to another engine, and `legs_of` then puts the two together again.

It does no I/O and reads no clock. Not thread-safe: one event loop owns it, its router and its queue.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

from scorer.bookings import Booking
from scorer.decision import Candidates, Decision
from scorer.index.holder import Holder
from scorer.queue import Queue, placement
from scorer.queue.order import Kind
from scorer.request import Request
from scorer.router import Router
from scorer.split.costs import SplitCosts, compare


class Roles(Candidates):
    """Candidates of which some decode and some prefill. A holder may do both."""

    def __init__(
        self, decoders: Iterable[Holder], prefillers: Iterable[Holder], must_split: bool = False
    ) -> None:
        """`must_split` is for decoders that cannot serve alone, as SGLang's cannot."""
        super().__init__(decoders)
        self.prefillers = Candidates(prefillers)
        self.must_split = must_split


@dataclass(frozen=True, slots=True)
class Legs:
    decode: Decision
    prefill: Decision | None = None
    """None if the decoder computes the prompt. Its `runners_up` are the prefillers to try next."""
    costs: SplitCosts | None = None
    """None if there was no prefiller to compare the decoder with."""
    best_prefill: Decision | None = None
    """The prefiller that `costs` are for, whether it is used or not."""


@dataclass(slots=True, kw_only=True)
class _Leg(Decision):
    """The decision of one leg, as the queue sees it."""

    legs: Legs
    is_prefill: bool


def legs_of(decision: Decision) -> Legs:
    """The legs of what `Splitter.decide` returned, or of what the queue made of it."""
    if not isinstance(decision, _Leg):
        return Legs(decision)
    legs = decision.legs
    if decision.is_prefill and legs.prefill:
        legs = replace(legs, prefill=replace(legs.prefill, position=decision.position))
    else:
        legs = replace(legs, decode=replace(legs.decode, position=decision.position))
    is_one_engine = legs.prefill and legs.prefill.holder.endpoint == legs.decode.holder.endpoint
    return replace(legs, prefill=None) if is_one_engine else legs


class Splitter:
    def __init__(self, router: Router, queue: Queue) -> None:
        """From now on, the queue scores its held requests with `decide`."""
        self._router = router
        self._loads = router.loads
        self._queue = queue
        queue.decide = self.decide

    def decide(
        self,
        request: Request | None,
        candidates: Candidates,
        now: float,
        unscored_tokens: int = 0,
        conversation: int | None = None,
    ) -> Decision:
        """Takes the place of `Router.decide`, and is the same unless the candidates are `Roles`.

        The result is for the queue, and its holder may be a prefiller. Only `legs_of` tells where to send.
        """
        decode = self._router.decide(request, candidates, now, unscored_tokens, conversation)
        if not (isinstance(candidates, Roles) and candidates.prefillers.holders):
            return decode
        if not (decode.prompt_tokens or candidates.must_split):
            return decode
        prefill = self._router.decide(request, candidates.prefillers, now, unscored_tokens, conversation)
        if prefill.holder is decode.holder:
            prefill = placement.cheapest(prefill, prefill.candidates.slots != decode.holder.slot)
        also_decodes = bool(candidates.mask >> prefill.holder.slot & 1)
        costs = compare(self._loads, decode, prefill, self._queue.held_for(prefill.holder), also_decodes)
        if not (candidates.must_split or self.pays(decode, costs)):
            return _leg(decode, Legs(decode, None, costs, prefill), is_prefill=False)
        if with_room := self._with_room(decode):
            return _leg(prefill, Legs(with_room, prefill, costs, prefill), is_prefill=True)
        return _leg(decode, Legs(decode, prefill, costs, prefill), is_prefill=False)

    def book(self, legs: Legs, now: float) -> tuple[Booking, Booking | None]:
        """Books the decoder and the prefiller. The router releases, detaches or moves each on its own."""
        # A conversation is remembered where it was booked last, and its next turn needs the decoder's cache.
        prefill = self._router.book(legs.prefill, now) if legs.prefill else None
        decode = self._router.book(legs.decode, now)
        if prefill:
            self.pulls(decode)
        return decode, prefill

    def pulls(self, booking: Booking) -> None:
        """Notes that a decoder pulls this prompt. So it is no backlog there, and tells nothing of its speed.

        `book` calls it. Call it again after `Router.move`, unless the decoder must now compute the prompt.
        """
        if booking.charge and not booking.holder.is_removed:
            self._loads.dequeue(booking.charge)

    def pays(self, decode: Decision, costs: SplitCosts) -> bool:
        """Whether to split. The simulator's rival rules override it."""
        return costs.split.total < costs.local.total

    def _with_room(self, decode: Decision) -> Decision | None:
        """The cheapest decoder that has room and is as warm as the pick, if there is one."""
        loads = self._loads
        closed = loads.saturated
        if placement.kind_of(decode, is_favoured=False) is Kind.COLD:
            closed |= loads.crowded
        if not closed >> decode.holder.slot & 1:
            return decode
        suits = placement.as_warm(decode, loads) & placement.flags_of(decode, ~(closed | loads.unjudged))
        return placement.cheapest(decode, suits) if suits.any() else None


_DECISION_FIELDS = [each.name for each in fields(Decision)]


def _leg(decision: Decision, legs: Legs, is_prefill: bool) -> _Leg:
    copied = {name: getattr(decision, name) for name in _DECISION_FIELDS}
    return _Leg(**copied, legs=legs, is_prefill=is_prefill)
