"""Finds which blocks an event's hashes stand for, in a model that has no full-attention group.

Theory of operation

A window or Mamba group announces all the tokens of a step, but lists only the hashes that it keeps. Usually
a full-attention group tells what those hashes are. Without one we rely on vLLM's rule: it keeps the blocks
that a repeat of the prompt would need, which end with the last block before the prompt's last token.

For a request that this router sent, the prompt's length gives that block. For any other we guess that it is
the event's last. That is one block too far if the prompt ends exactly at a block edge, and only the
request's next event shows it: its parent is then not the last hash listed. So a guess moves back one block
when an event with an unknown parent follows it, and is confirmed when an event names its last hash as
parent. Until then, a hit that ends there counts one block less. Only in a model with no window does it count
in full: a Mamba block is so long that no such event usually comes, and that the guess is rarely wrong.

The parent of a later chunk of a prefill is usually a hash that was never listed. vLLM schedules the
unfinished prefill last among its running requests, so the last such event of a batch continues the batch
before.

With a retention interval, a window also keeps periodic checkpoints, and no event says where. A chunk's
hashes can then lie anywhere in its range. So a guess is withdrawn if more prefill follows it under an
unlisted parent. And once an event has listed more hashes than one hit needs, guesses earn nothing until the
request's output shows that the range ended its prompt. Even then a hit counts one block less.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cachetools import FIFOCache

from scorer.events import Attention, Stored
from scorer.index.keys import TOKEN_BYTES, event_keys
from scorer.index.layout import Group, Layout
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
    needs_proof: bool
    """Whether the hashes may be those of periodic checkpoints."""
    has_sender: bool
    """Whether we sent its request, which then also places the events that follow."""


def is_output(event: Stored) -> bool:
    """Whether the event looks like one block of a request's output, which the group does not keep."""
    is_one_block = len(event.tokens) == event.block_size * TOKEN_BYTES
    return is_one_block and not event.hashes and event.parent is not None


class SparsePlacer:
    """Places the hashes of one group of one holder."""

    def __init__(self, segments: Segments, tier_blocks: TierBlocks, group: Group, layout: Layout) -> None:
        self._layout = layout
        self._segments = segments
        self._tier_blocks = tier_blocks
        self._needed = group.needed_blocks
        self._is_window = group.attention is Attention.WINDOW
        self.unconfirmed = TierBlocks(segments, tier_blocks.slot)
        """The last blocks of the guesses at which a hit counts one block less."""
        self._keeps_checkpoints = False
        self._guesses: FIFOCache[int | None, _Guess] = FIFOCache(_MAX_GUESSES)
        self._last_span: Span | None = None
        self._last_guess: _Guess | None = None

    def confirm(self, event: Stored) -> None:
        """Settles the guess whose last hash the event names as its parent."""
        if event.parent is None:
            return
        if guess := self._guesses.pop(event.parent, None):
            is_last = guess is self._last_guess
            if is_last:
                self._last_guess = None
            # A later request that hits the block before computes the span's last block again.
            *_, before, last = guess.span.keys
            is_last_again = event_keys(event, before, event.block_size)[0] == last
            if is_last_again:
                self._move(guess, 1)
            elif not guess.needs_proof:
                self._move(guess, 0)
            else:
                # The event may be of a later prompt that parts in the last block, so that block stays unsure.
                if is_last and is_output(event):
                    self._place_unconfirmed(guess)
                elif self._needed > 1 and not guess.has_sender:
                    # One block of a window earns nothing, but gives the event a parent.
                    self._place_unconfirmed(replace(guess, hashes=guess.hashes[-1:]))
                return
        if not self._keeps_checkpoints:
            self.unconfirmed.remove([event.parent])

    def continue_last(self, event: Stored) -> Span | None:
        """The span of the last event, for an event that is taken to follow it."""
        guess, span = self._last_guess, self._last_span
        self.break_off()
        if guess and not is_output(event):
            self._withdraw(guess)
        elif guess and guess.blocks_after == 0:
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
        groups = self._layout.groups.values()
        # Beside another group, more hashes prove nothing: vLLM also keeps a window where their hits differ.
        is_lone_window = self._is_window and len(groups) == 1
        if is_lone_window and self._needed < len(hashes) < blocks:
            self._keeps_checkpoints = True
        if found := self._locate(hashes, span, blocks, reusable_blocks):
            count, blocks_after = found
            self._add(hashes[-count:], span, blocks_after)
            return
        # More hashes than one hit needs include periodic checkpoints, and the last need not end the range.
        has_sender = reusable_blocks is not None
        needs_proof = self._keeps_checkpoints or (is_lone_window and has_sender)
        guess = self._last_guess = _Guess(span, hashes[-self._needed :], None, needs_proof, has_sender)
        is_likely = len(hashes) <= self._needed and not (has_sender and self._is_window)
        if is_likely and not needs_proof:
            if any(each.attention is Attention.WINDOW for each in groups):
                self._place_unconfirmed(guess)
            else:
                self._move(guess, 0)
        self._guesses[hashes[-1]] = guess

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
        if self._keeps_checkpoints:
            return None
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

    def _place_unconfirmed(self, guess: _Guess) -> None:
        self._move(guess, 0)
        if position := self._tier_blocks.position_of(guess.hashes[-1]):
            self.unconfirmed.add(guess.hashes[-1:], *self._segments.locate(position), count_copies=False)

    def _withdraw(self, guess: _Guess) -> None:
        if guess.blocks_after is not None:
            self._tier_blocks.remove(guess.hashes)
            self.unconfirmed.remove(guess.hashes[-1:])
        self._guesses.pop(guess.hashes[-1], None)

    def _add_before(self, hashes: Sequence[int], positions: list[int]) -> None:
        for block_hash, position in zip(reversed(hashes), reversed(positions), strict=False):
            self._tier_blocks.add_at(block_hash, position)

    def _is_attached(self, span: Span) -> bool:
        return span.parent is None or self._segments.exists(span.parent)
