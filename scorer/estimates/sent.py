"""Remembers the prompts that we sent to holders that publish no events.

Theory of operation

A prompt leaves a mark at each point of a fixed grid of lengths. A mark is a hash of all the tokens before it,
and of the model, the adapter and the salt. A holder keeps marks as its engine keeps blocks. Those of open
requests are in use, and stay. The others are dropped, the longest unused first, once all the marks stand for
more tokens than the cache holds.

A prompt's marks are released from last to first, so a holder that has a mark has all those before it.

A holder that has sent no event yet may never send one, so its prompts are remembered from the start. They
earn credit only while the holder is in `mask`.
"""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, repeat
from typing import NamedTuple

import numpy as np

from scorer.index.holder import Holder
from scorer.index.keys import key_of, root_key
from scorer.match import Column, slots_of
from scorer.request import Request

# The grid is fine where prompts are short, and has about 4,000 points up to a million tokens.
_STEPS = [*repeat(16, 16), *repeat(32, 8), *repeat(64, 8), *repeat(128, 8), *repeat(256, 4096)]
_LENGTHS = [0, *accumulate(_STEPS)]
# The holders share this equally. A mark takes about 200 bytes.
_MAX_MARKS = 1_000_000
# This stands in for the size of a cache that its engine does not report.
_GUESSED_CACHE_TOKENS = 1_000_000
# An audit that finds much less than we estimated shrinks the memory, and one that agrees lets it grow back.
_SHRINK, _GROW = 0.75, 1.05
_LEAST_TOKENS = 4096
_TOLERATED_SHARE = 0.25

Marks = list[int]


def marks_of(request: Request) -> Marks:
    """The marks of the request's last prompt. The engine always computes its last token."""
    tokens = request.prompts[-1].tokens.data
    lengths = _LENGTHS[: bisect_left(_LENGTHS, len(tokens))]
    mark = key_of(ascii(request.model).encode(), root_key(request.adapter, request.salt))
    return [mark := key_of(tokens[start:end], mark) for start, end in pairwise(lengths)]


@dataclass(slots=True)
class _Cache:
    """Our picture of one holder's cache."""

    in_use: dict[int, int] = field(default_factory=dict)
    """How many open requests use each mark."""
    unused: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """The tokens that each of the other marks stands for. The longest unused comes first."""
    tokens: int = 0
    size: int = _GUESSED_CACHE_TOKENS
    trusted_share: float = 1.0
    """The part of `size` that we fill. Output and other clients' prompts take the rest."""


class Use(NamedTuple):
    """An open request's marks in one cache."""

    cache: _Cache
    marks: Marks
    known: int
    """How many of them the cache had before."""


class SentPrompts:
    def __init__(self) -> None:
        self.mask = 0
        """A bit for the slot of each holder whose cache is estimated."""
        self._caches: dict[int, _Cache] = {}
        """By slot."""
        self._holders_of: dict[int, int] = {}
        """For each mark, a bit for each holder that has it."""

    def __len__(self) -> int:
        return len(self._holders_of)

    def estimate(self, request: Request, mask: int, slots: int) -> Column:
        """By slot, the tokens of the request that the estimated holders of `mask` were sent before."""
        estimated = np.zeros(slots)
        for holders, reading in request.by_mask(mask & self.mask):
            if reading.reads_cache:
                self._raise_expected(marks_of(reading), holders, estimated)
        return estimated

    def remembers(self, holder: Holder) -> bool:
        """Also drops the memory of a holder whose events have begun."""
        has_events = bool(holder.block_size) and not self.mask >> holder.slot & 1
        if has_events:
            self.forget(holder)
        return not has_events

    def _raise_expected(self, marks: Marks, mask: int, expected: Column) -> None:
        """Raises `expected`, in tokens by slot, to what each holder of `mask` was sent of the prompt."""
        held = self._holders_of
        count = 0
        while count < len(marks) and (mask := mask & held.get(marks[count], 0)):
            # The holders that are left stay together up to the first mark that one of them lacks.
            count = bisect_right(marks, False, count, key=lambda mark: held.get(mark, 0) & mask != mask)
            slots = slots_of(mask)
            expected[slots] = expected[slots].clip(_LENGTHS[count])

    def use(self, holder: Holder, marks: Marks) -> Use | None:
        """Returns None if the holder has no room to remember them."""
        cache = self._caches.get(holder.slot) or self._caches.setdefault(holder.slot, _Cache())
        held, bit = self._holders_of, 1 << holder.slot
        in_use, known = cache.in_use, 0
        if len(in_use) + len(marks) > _MAX_MARKS // len(self._caches):
            return None
        for mark, step in zip(marks, _STEPS, strict=False):
            in_use[mark] = users = in_use.get(mark, 0) + 1
            if users > 1 or cache.unused.pop(mark, 0):
                known += 1
            else:
                cache.tokens += step
                held[mark] = held.get(mark, 0) | bit
        self._evict(holder)
        return Use(cache, marks, known)

    def release(self, holder: Holder, use: Use, was_served: bool) -> None:
        """A request that went elsewhere leaves only the marks that were there before it."""
        cache, marks, known = use
        if cache is not self._caches.get(holder.slot):
            return
        kept = len(marks) if was_served else known
        for at in reversed(range(len(marks))):
            if users := cache.in_use.pop(mark := marks[at]) - 1:
                cache.in_use[mark] = users
            elif at < kept:
                cache.unused[mark] = _STEPS[at]
            else:
                cache.tokens -= _STEPS[at]
                self._drop(mark, holder.slot)
        self._evict(holder)

    def set_size(self, holder: Holder, tokens: int) -> None:
        cache = self._caches.get(holder.slot)
        if cache and self.remembers(holder) and cache.size != tokens:
            cache.size = tokens
            self._evict(holder)

    def correct(self, holder: Holder, estimated_share: float, cached_share: float) -> None:
        """Takes an audit, as shares of the prompt, since the engine's token ids may not be ours."""
        if (cache := self._caches.get(holder.slot)) is None or estimated_share <= _TOLERATED_SHARE:
            return
        if estimated_share - cached_share > _TOLERATED_SHARE:
            kept = max(_SHRINK * min(cache.tokens, cache.trusted_share * cache.size), _LEAST_TOKENS)
            cache.trusted_share = min(1.0, kept / cache.size)
            self._evict(holder)
        else:
            cache.trusted_share = min(1.0, _GROW * cache.trusted_share)

    def forget(self, holder: Holder) -> None:
        if cache := self._caches.pop(holder.slot, None):
            for mark in (*cache.in_use, *cache.unused):
                self._drop(mark, holder.slot)

    def _evict(self, holder: Holder) -> None:
        cache = self._caches[holder.slot]
        most_tokens = cache.trusted_share * cache.size
        most_unused = _MAX_MARKS // len(self._caches) - len(cache.in_use)
        while cache.unused and (cache.tokens > most_tokens or len(cache.unused) > most_unused):
            mark, tokens = cache.unused.popitem(last=False)
            cache.tokens -= tokens
            self._drop(mark, holder.slot)

    def _drop(self, mark: int, slot: int) -> None:
        if others := self._holders_of.pop(mark) & ~(1 << slot):
            self._holders_of[mark] = others
