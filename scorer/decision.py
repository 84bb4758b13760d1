"""A pick, and the holders among which it was made."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from scorer.index.holder import Holder
from scorer.match import Column, Match
from scorer.request import Request


class Candidates:
    """The holders that a request may go to. Build it once and keep it until they change."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self.holders = list(holders)
        self.slots = np.array([holder.slot for holder in self.holders], np.intp)
        self.mask = sum(1 << holder.slot for holder in self.holders)


@dataclass(slots=True)
class Decision:
    """A pick, with the figures behind it. It keeps the token ids alive, so drop it after `Router.book`."""

    request: Request | None
    candidates: Candidates
    position: int
    """The picked holder's place among the candidates."""
    prompt_tokens: int
    matches: list[Match]
    expected: Column
    """Tokens that each candidate need not compute: confirmed, booked or estimated, weighted by tier."""
    costs: Column
    prefix: int | None
    """A name for the longest prefix that any candidate is expected to hold."""
    adapter_costs: Column | None = None
    """The part of `costs` that is for loading the request's adapter, if it has one."""
    estimated: Column | None = None
    """Tokens that each candidate probably holds, because we sent them there. None if nothing is estimated."""
    unestimated: Column | None = None
    """What `expected` would be without `estimated`."""
    conversation: int | None = None
    matches_by_kind: dict[int, list[Match]] | None = None
    """For a request with several readings, `matches` by the mask of the holders that they are about."""

    @property
    def holder(self) -> Holder:
        return self.candidates.holders[self.position]

    @property
    def confirmed_or_booked(self) -> Column:
        return self.expected if self.unestimated is None else self.unestimated

    @property
    def estimated_tokens(self) -> int:
        """On the picked holder."""
        return 0 if self.estimated is None else int(self.estimated[self.position])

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

    def as_read_by(self, holder: Holder) -> "Decision":
        """The same decision, with the request as that holder's engine reads it, and its matches last."""
        if self.request is None or self.matches_by_kind is None:
            return self
        request = self.request.as_read_by(holder.slot)
        kinds = sorted(self.matches_by_kind.items(), key=lambda kind: kind[0] >> holder.slot & 1)
        return replace(
            self,
            request=request,
            prompt_tokens=request.prompt_tokens if request else self.prompt_tokens,
            matches=[match for _, matches in kinds for match in matches],
        )
