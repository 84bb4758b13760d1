"""A holder's KV cache groups, and which hits they allow.

Theory of operation

A hybrid model keeps one cache group for each kind of layer, and the groups can differ in block size. The
holder's own block size is that of its full-attention group, or else the largest. Every other group is read in
those blocks, as a bitmap over the prompt:

    equal size   one bit for each block that the group holds
    larger       its hash is that of the last of our blocks in it, so that bit stands for them all
    smaller      one bitmap for our blocks that it holds whole, and one for those whose last parts it holds

Each group then rules out some hit lengths, and the hit is the longest that none rules out. In all bitmaps of
lengths here, bit k stands for a hit of k + 1 blocks.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from scorer.events import GPU, Attention, Stored
from scorer.index.keys import TOKEN_BYTES, Keying

MAX_GROUPS = 256
_MAX_WINDOW_TOKENS = 1 << 24


@dataclass(frozen=True, slots=True)
class Group:
    """One KV cache group, as its events describe it."""

    attention: Attention
    block_size: int
    window: int
    on_gpu: bool

    @property
    def authority(self) -> tuple[bool, bool, int]:
        """The highest sets the holder's block size. Within a group, a smaller size is a partial block."""
        return self.on_gpu, self.attention is Attention.FULL, self.block_size

    @property
    def needed_blocks(self) -> int:
        """How many of its own blocks a window or Mamba group must hold at the end of a hit."""
        if self.attention is not Attention.WINDOW:
            return 1
        return max(1, -(-(min(self.window, _MAX_WINDOW_TOKENS) - 1) // self.block_size))

    def ruled_out(self, block_size: int, whole: int, tails: int, depth: int, drops_block: bool) -> int:
        """The hit lengths that a window or Mamba group cannot serve, given its two bitmaps."""
        if self.block_size < block_size:
            if block_size % self.block_size:
                return -1
            blocks, parts = divmod(self.needed_blocks, block_size // self.block_size)
            return _smear(~whole, min(blocks, depth)) | (~tails << blocks if parts else 0)
        if self.attention is Attention.STATE:
            return ~whole
        ratio, rest = divmod(self.block_size, block_size)
        if rest:
            return -1
        missing = ~whole_chunks(whole, ratio)
        lengths = _smear(missing, min(self.needed_blocks * ratio, depth))
        if ratio > 1:
            lengths |= ~_chunk_ends(ratio, depth)
        # The block that speculative decoding drops must be there, too.
        return lengths | missing >> ratio if drops_block else lengths


class Layout:
    """The groups that a holder's events have shown."""

    def __init__(self) -> None:
        self.groups: dict[int, Group] = {}
        self.keying = Keying(0)
        self.has_full_group = False
        self.is_radix = False
        self.spare_tokens = 0
        """How many of a prompt's last tokens a hit cannot look ahead to."""
        self.alignment = 0
        """The engine stores a prompt up to a multiple of this many tokens."""

    def is_new(self, event: Stored) -> bool:
        """Whether the event tells more of its group than is known."""
        known = self.groups.get(event.group)
        if event.is_radix != self.is_radix and event.block_size:
            return True
        if known and known.on_gpu and known.block_size >= event.block_size and not event.lookahead:
            return False
        if not event.block_size or event.attention is Attention.UNRELATED:
            return False
        if not known:
            return len(self.groups) < MAX_GROUPS
        return (
            _group_of(event).authority > known.authority
            or len(event.lookahead) > self.keying.lookahead * TOKEN_BYTES
        )

    def learn(self, event: Stored) -> bool:
        """Notes a new group. Returns whether the blocks that were indexed under the old layout still hold."""
        if event.is_radix != self.is_radix:
            self.groups, self.keying, self.is_radix = {}, Keying(0), event.is_radix
        known, group, before = self.groups.get(event.group), _group_of(event), self.keying
        if not known or group.authority > known.authority:
            self.groups[event.group] = group
        leader = max(self.groups.values(), key=lambda each: each.authority)
        self.keying = Keying(leader.block_size, max(before.lookahead, len(event.lookahead) // TOKEN_BYTES))
        self.has_full_group = leader.attention is Attention.FULL
        # SGLang takes the last token off a prompt before it pairs each token with the next.
        self.spare_tokens = int(self.is_radix and self.keying.lookahead > 0)
        self.alignment = math.lcm(
            *(each.block_size for each in self.groups.values() if each.on_gpu is leader.on_gpu)
        )
        return self.keying == before and (
            not known or known.block_size == self.groups[event.group].block_size
        )


def whole_chunks(bitmap: int, chunk_blocks: int) -> int:
    """All the blocks of each chunk whose last block is in the bitmap."""
    if chunk_blocks <= 1:
        return bitmap
    ends = bitmap & _chunk_ends(chunk_blocks, bitmap.bit_length())
    return ends and (ends << 1) - (ends >> (chunk_blocks - 1))


def _chunk_ends(chunk_blocks: int, blocks: int) -> int:
    """A bit for the last block of each chunk, over at least `blocks` blocks."""
    return _repeated_bit(chunk_blocks, 1 << (blocks // chunk_blocks).bit_length())


@lru_cache(maxsize=64)
def _repeated_bit(period: int, count: int) -> int:
    return int(("1" + "0" * (period - 1)) * count, 2)


def _smear(bitmap: int, width: int) -> int:
    """Sets each set bit's next `width - 1` bits too. A width of 0 gives no bits."""
    done = 1
    while done < width:
        step = min(done, width - done)
        bitmap |= bitmap << step
        done += step
    return bitmap if width else 0


def _group_of(event: Stored) -> Group:
    return Group(event.attention, event.block_size, event.window, event.tier == GPU)
