"""A pick, and the holders among which it was made."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scorer import sessions
from scorer.cache_view import CacheView
from scorer.index.holder import Holder
from scorer.match import Column, Match
from scorer.request import Request


class Candidates:
    """The holders that a request may go to. Build it once and keep it until they change."""

    def __init__(
        self,
        holders: Iterable[Holder],
        prefillers: "Mapping[Holder, Candidates] | None" = None,
        must_split: Iterable[Holder] = (),
    ) -> None:
        """`prefillers` may compute a holder's prompts. Those that `must_split` cannot serve alone."""
        self.prefillers = prefillers or {}
        self.must_split = frozenset(must_split)
        self.holders = list(holders)
        self.slots = np.array([holder.slot for holder in self.holders], np.intp)
        self.mask = sum(1 << holder.slot for holder in self.holders)


class Decision(NamedTuple):
    """A pick, with the figures behind it. It keeps the token ids alive, so drop it after `Router.book`."""

    request: Request | None
    candidates: Candidates
    position: int
    """The picked holder's place among the candidates."""
    prompt_tokens: int
    view: CacheView
    costs: Column
    """The seconds that it would add on each candidate, for itself and for others."""
    prefix: int | None
    """A name for the longest prefix that any candidate is expected to hold."""
    kv_tokens: int
    """The KV cache that it takes, beyond what running requests already hold."""
    rank: float
    """Its place in the queue's order. Lower goes first."""
    held_seconds: Column
    """For each candidate, the prefill of the held requests that go before it."""
    conversation: int | None = None
    session: sessions.Session | None = None
    """The paused turn that it goes on from."""
    due: float = math.inf
    """When it should have its first token, if that can still be met."""

    @property
    def holder(self) -> Holder:
        return self.candidates.holders[self.position]

    @property
    def matches(self) -> list[Match]:
        return self.view.matches

    @property
    def expected(self) -> Column:
        """Tokens that each candidate need not compute: confirmed in any tier, booked or estimated."""
        return self.view.expected

    @property
    def new_tokens(self) -> float:
        """What the picked holder must compute."""
        return float(self.prompt_tokens - self.view.expected[self.position])

    @property
    def is_cold(self) -> bool:
        """Whether it brings its session to the picked holder."""
        return sessions.is_cold(self.session, self.prompt_tokens, self.view.expected[self.position])

    def tokens_to_load(self, position: int) -> float:
        return 0.0 if self.view.to_load is None else float(self.view.to_load[position])

    @property
    def estimated_tokens(self) -> int:
        """On the picked holder."""
        return 0 if self.view.estimated is None else int(self.view.estimated[self.position])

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

    def among(self, flags: NDArray[np.bool_]) -> "Decision":
        """The same decision, for the cheapest of the flagged candidates."""
        return (
            self
            if flags[self.position]
            else self._replace(position=int(np.where(flags, self.costs, np.inf).argmin()))
        )

    def as_read_by(self, holder: Holder) -> "Decision":
        """The same decision, with the request as that holder's engine reads it, and its matches last."""
        if self.request is None or not self.request.readings or (self.matches and not self.view.masks):
            return self
        request = self.request.as_read_by(holder.slot)
        return self._replace(
            request=request,
            prompt_tokens=request.prompt_tokens if request else self.prompt_tokens,
            view=self.view._replace(matches=self.view.matches_as_read_by(holder.slot), masks=()),
        )
