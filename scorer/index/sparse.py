"""Finds which blocks an event's hashes stand for, in a model that has no full-attention group.

Theory of operation

A window or Mamba group announces all the tokens of a step, but lists only the hashes that it keeps. Usually
a full-attention group tells what those hashes are. Without one we rely on vLLM's rule: it keeps the blocks
that a repeat of the prompt would need, which end with the last block before the prompt's last token.

For a request that this router sent, the prompt's length gives that block. For any other we guess that it is
the event's last. That is one block too far if the prompt ends exactly at a block edge, and only the
request's next event shows it: its parent is then not the last hash listed. So a guess moves back one block
when an event with an unknown parent follows it, and is confirmed when an event names its last hash as
parent. Until then, a window's hit that ends there counts one block less. A Mamba block is so long that no
such event usually comes, and that the guess is rarely wrong, so it counts in full.

The parent of a later chunk of a prefill is usually a hash that was never listed. vLLM schedules the
unfinished prefill last among its running requests, so the last such event of a batch continues the batch
before.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from scorer.events import Attention, Stored
from scorer.index.keys import event_keys
from scorer.index.layout import Group
from scorer.index.segments import Segments
from scorer.index.tier_blocks import TierBlocks

_MAX_GUESSES = 32
_MAX_UNLISTED_BLOCKS = 1 << 16


@dataclass(slots=True)
class Span:
    """Consecutive blocks that need not be in the tree: the position before them, and their keys."""

    parent: int | None
    keys: list[int]


@dataclass(slots=True)
class _Guess:
    span: Span
    hashes: Sequence[int]
    blocks_after: int | None
    """How far before the span's end the hashes are placed now, or None if they are not placed."""


class SparsePlacer:
    """Places the hashes of one group of one holder."""

    def __init__(self, segments: Segments, tier_blocks: TierBlocks, group: Group) -> None:
        self._segments = segments
        self._tier_blocks = tier_blocks
        self._needed = group.needed_blocks
        self._is_window = group.attention is Attention.WINDOW
        self.unconfirmed = TierBlocks(segments, tier_blocks.slot)
        """The last blocks of the guesses at which a hit counts one block less."""
        self._guesses: dict[int, _Guess] = {}
        self._last_span: Span | None = None
        self._last_guess: _Guess | None = None

    def confirm(self, event: Stored) -> None:
        """Settles the guess whose last hash the event names as its parent."""
        if event.parent is None:
            return
        if guess := self._guesses.pop(event.parent, None):
            # A later request that hits the block before computes the span's last block again.
            *_, before, last = guess.span.keys
            is_last_again = event_keys(event, before, event.block_size)[0] == last
            self._move(guess, 1 if is_last_again else 0)
            if guess is self._last_guess:
                self._last_guess = None
        self.unconfirmed.remove([event.parent])

    def continue_last(self) -> Span | None:
        """The span of the last event, for an event that is taken to follow it."""
        guess, span = self._last_guess, self._last_span
        self.break_off()
        if guess and guess.blocks_after == 0:
            self._move(guess, 1)
        return span if span and self._is_attached(span) and len(span.keys) < _MAX_UNLISTED_BLOCKS else None

    def break_off(self) -> None:
        """The last event could not be placed, so the next one continues nothing that we know."""
        self._last_span = self._last_guess = None

    def place(self, hashes: Sequence[int], span: Span, blocks: int, reusable_blocks: int | None) -> None:
        """Stores the hashes of an event whose range is the last `blocks` blocks of `span`."""
        self._last_span, self._last_guess = span, None
        if not hashes:
            return
        if found := self._locate(hashes, span, blocks, reusable_blocks):
            count, blocks_after = found
            self._add(hashes[-count:], span, blocks_after)
            return
        # More hashes than one hit needs include periodic checkpoints, and the last need not end the range.
        guess = self._last_guess = _Guess(span, hashes[-self._needed :], None)
        if len(hashes) <= self._needed and (reusable_blocks is None or not self._is_window):
            self._move(guess, 0)
            if self._is_window and (position := self._tier_blocks.position_of(hashes[-1])):
                self.unconfirmed.add((hashes[-1],), *self._segments.locate(position), count_copies=False)
        self._guesses[hashes[-1]] = guess
        if len(self._guesses) > _MAX_GUESSES:
            del self._guesses[next(iter(self._guesses))]

    def _locate(
        self, hashes: Sequence[int], span: Span, blocks: int, reusable_blocks: int | None
    ) -> tuple[int, int] | None:
        """How many of the last hashes are known to be adjacent, and how many blocks follow them."""
        count = len(hashes)
        if count == blocks:
            return count, 0
        if reusable_blocks is not None:
            end = min(blocks, reusable_blocks)
            kept = end - max(0, reusable_blocks - self._needed)
            # With more hashes than that, the range's last block can be a periodic checkpoint.
            if kept == count or (0 < kept < count and end == blocks):
                return kept, blocks - end
        if count == blocks - 1 and count < self._needed:
            return count, 1
        position = self._tier_blocks.position_of(hashes[-1])
        if position and (key := self._segments.key_at(position)) in span.keys:
            before = span.keys.index(key)
            return min(count, self._needed, before + 1), len(span.keys) - 1 - before
        return None

    def _add(self, hashes: Sequence[int], span: Span, blocks_after: int) -> None:
        with self._segments.extended(span.parent, span.keys) as positions:
            self._add_before(hashes, positions[: len(positions) - blocks_after])

    def _move(self, guess: _Guess, blocks_after: int) -> None:
        is_placed = guess.blocks_after is not None
        if guess.blocks_after == blocks_after or not self._is_attached(guess.span):
            return
        with self._segments.extended(guess.span.parent, guess.span.keys) as positions:
            hashes = [each for each in guess.hashes if not is_placed or self._tier_blocks.position_of(each)]
            if is_placed:
                self._tier_blocks.remove(hashes)
                self.unconfirmed.remove(guess.hashes[-1:])
            # Once part of a window is evicted, the rest is of no use.
            if len(hashes) == len(guess.hashes):
                self._add_before(hashes, positions[: len(positions) - blocks_after])
        guess.blocks_after = blocks_after

    def _add_before(self, hashes: Sequence[int], positions: list[int]) -> None:
        for block_hash, position in zip(reversed(hashes), reversed(positions), strict=False):
            self._tier_blocks.add_at(block_hash, position)

    def _is_attached(self, span: Span) -> bool:
        return span.parent is None or self._segments.exists(span.parent)
