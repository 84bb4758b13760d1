"""From a request to a pick: match, add what is booked, ask the policy, book.

The caller passes the time in. Not thread-safe: one event loop owns it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scorer.bookings import Booking, Bookings
from scorer.events import Event
from scorer.index.block_index import Applied, BlockIndex
from scorer.index.holder import Holder
from scorer.index.keys import digest, root_key
from scorer.load import EngineReport, Loads
from scorer.match import Column, Match, slots_of
from scorer.policy import costs
from scorer.request import Request

# Bounds the pick's time. Earlier prompts of a longer list count as not cached.
_MAX_PROMPTS_MATCHED = 32
# In the tie-break, one running request outweighs any difference in turns.
_RUNNING = 1 << 40
# With its length, so many last tokens name a prefix well enough to count its users.
_PREFIX_NAME_TOKENS = 256


class Candidates:
    """The holders that a request may go to. Build it once and keep it until they change."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self.holders = list(holders)
        self.slots = np.array([holder.slot for holder in self.holders], np.intp)
        self.mask = sum(1 << holder.slot for holder in self.holders)


@dataclass(slots=True)
class Decision:
    request: Request | None
    candidates: Candidates
    position: int
    """Of the picked holder among the candidates."""
    prompt_tokens: int
    matches: list[Match]
    expected: Column
    """Tokens that each candidate need not compute: confirmed or booked, weighted by tier."""
    costs: Column
    prefix: int | None
    """A name for the longest prefix that any candidate is expected to hold."""

    @property
    def holder(self) -> Holder:
        return self.candidates.holders[self.position]

    def cached_tokens(self, holder: Holder) -> int:
        """From confirmed blocks, over all the prompts matched."""
        return sum([match.cached_tokens(holder) for match in self.matches])

    def best_cached_tokens(self) -> int:
        mask = self.candidates.mask
        if len(self.matches) != 1:
            return max(map(self.cached_tokens, self.candidates.holders)) if self.matches else 0
        match = self.matches[0]
        return max(
            [match.reusable(level.blocks, level.block_size) for level in match.levels if level.mask & mask],
            default=0,
        )

    def runners_up(self) -> Iterator[Holder]:
        """The other candidates, cheapest first."""
        holders = self.candidates.holders
        return (holders[position] for position in self.costs.argsort() if position != self.position)


class Router:
    def __init__(self, index: BlockIndex | None = None) -> None:
        self.index = index or BlockIndex()
        self.loads = Loads()
        self._heat: dict[int | None, int] = {}
        self._bookings = Bookings()
        self._block_sizes: set[int] = set()
        self._turn = 0
        self._tie_break = np.zeros(0, np.int64)

    def add_holder(self, endpoint: str, model: str | None, rank: int = 0) -> Holder:
        holder = self.index.add_holder(endpoint, model, rank)
        self.loads.open(holder.slot)
        if holder.slot >= len(self._tie_break):
            self._tie_break = np.pad(self._tie_break, (0, holder.slot + 1 - len(self._tie_break)))
        self._tie_break[holder.slot] = 0
        self._block_sizes.add(0)
        return holder

    def remove_holder(self, holder: Holder) -> None:
        self._bookings.drop_holder(holder)
        self.index.remove_holder(holder)

    def running(self, holder: Holder) -> int:
        """Requests booked on the holder that have not ended."""
        return int(self._tie_break[holder.slot]) // _RUNNING

    def apply(self, holder: Holder, events: Sequence[Event], now: float) -> Applied:
        """Applies one batch of a holder's events, and confirms the bookings that it announces."""
        block_size = holder.block_size
        applied = self.index.apply(holder, events, self._bookings)
        touched = self._bookings.touched
        if holder.block_size != block_size:
            self._block_sizes = {each.block_size for each in self.index.holders if each}
            touched.update(dict.fromkeys(self._bookings.unannounced(holder)))
        while touched:
            booking, _ = touched.popitem()
            request = booking.request
            if request is None or booking.charge is None:
                self._bookings.forget(booking)
                continue
            self._bookings.wait(booking, request, self.index.match(request))
            last = request.prompts[-1]
            left = last.length - booking.confirmed_tokens if booking.request else last.unknown_tokens
            self.loads.prefilled(booking.charge, left, now)
        return applied

    def report(self, holder: Holder, report: EngineReport, now: float) -> None:
        self.loads.report(holder.slot, report, now)

    def decide(
        self, request: Request | None, candidates: Candidates, now: float, unscored_tokens: int = 0
    ) -> Decision:
        """Picks one of at least one candidate, by load alone if there is no request. Books nothing."""
        self.loads.drop_stale_reports(now)
        expected = np.zeros(len(self._tie_break))
        matches = []
        if request and request.reads_cache:
            matches = [self.index.match(request, each) for each in request.prompts[-_MAX_PROMPTS_MATCHED:]]
            _add_confirmed(matches[-1], expected)
            self._bookings.add_expected(request, matches[-1], self._block_sizes, expected)
            for match in matches[:-1]:
                _add_confirmed(match, expected)
        slots = candidates.slots
        expected = expected[slots]
        prompt_tokens = request.prompt_tokens if request else unscored_tokens
        longest = int(expected[expected.argmax()])
        prefix = _prefix_name(request, longest) if request and longest else None
        heat = self._heat.get(prefix, 0)
        is_booked_only = heat > 0 and longest > sum([match.longest_tokens for match in matches])
        cost = costs(self.loads, slots, prompt_tokens, expected, heat, is_booked_only)
        cheapest = (cost == cost[cost.argmin()]).nonzero()[0]
        position = cheapest[self._tie_break[slots[cheapest]].argmin() if len(cheapest) > 1 else 0]
        return Decision(request, candidates, int(position), prompt_tokens, matches, expected, cost, prefix)

    def book(self, decision: Decision, now: float, holder: Holder | None = None) -> Booking:
        """Call it with no `await` after `decide`. `holder` is for a request that went elsewhere."""
        request = decision.request
        if holder is None:
            holder, expected = decision.holder, int(decision.expected[decision.position])
        else:
            expected = decision.cached_tokens(holder)
        tokens, expects_events = decision.prompt_tokens, bool(request and holder.block_size)
        charge = self.loads.charge(holder.slot, tokens, tokens - expected, expects_events, now)
        self._turn += 1
        self._tie_break[holder.slot] = (self.running(holder) + 1) * _RUNNING + self._turn
        booking = Booking(holder, charge, decision.prefix)
        if booking.prefix is not None:
            self._heat[booking.prefix] = self._heat.get(booking.prefix, 0) + 1
        if request:
            match = decision.matches[-1] if decision.matches else self.index.match(request)
            self._bookings.open(booking, request, match)
        return booking

    def release(self, booking: Booking) -> None:
        """Ends a booking. Harmless a second time, and after its holder is gone."""
        charge, booking.charge = booking.charge, None
        holder = booking.holder
        if charge is None:
            return
        if booking.prefix is not None and (heat := self._heat.pop(booking.prefix) - 1):
            self._heat[booking.prefix] = heat
        if self.index.holders[holder.slot] is holder:
            self._bookings.end(booking)
            self.loads.release(charge)
            self._tie_break[holder.slot] -= _RUNNING


def _prefix_name(request: Request, length: int) -> int:
    end = request.prompts[-1].tokens[max(0, length - _PREFIX_NAME_TOKENS) : length]
    return digest(end.data, root_key(request.adapter, request.salt) ^ length)


def _add_confirmed(match: Match, expected: Column) -> None:
    for level in match.levels:
        tokens = match.reusable(level.blocks, level.block_size) * level.weighted_blocks / level.blocks
        if level.mask & (level.mask - 1):
            expected[slots_of(level.mask)] += tokens
        else:
            expected[level.mask.bit_length() - 1] += tokens
