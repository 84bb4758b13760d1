"""How much of one prompt each holder has."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from scorer.index.holder import Holder

Slots = NDArray[np.intp]
Column = NDArray[np.float64]


@lru_cache(maxsize=4096)
def slots_of(mask: int) -> Slots:
    packed = np.frombuffer(mask.to_bytes((mask.bit_length() + 7) // 8, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))


@dataclass(slots=True)
class Level:
    """The holders that match equally far."""

    mask: int
    """One bit for each holder, by slot."""
    block_size: int
    blocks: int
    weighted_blocks: float
    """Less than `blocks` where some are in a slower tier."""
    last_key: int
    """The key of the last matched block, or the root key."""
    lookahead: int = 0
    """How many tokens after its block each key also covers."""


@dataclass(slots=True)
class Match:
    """The answer of `BlockIndex.match`, for all holders at once."""

    prompt_tokens: int
    levels: list[Level] = field(default_factory=list)
    """Holders that match nothing are left out."""

    @property
    def longest_tokens(self) -> int:
        return max([level.blocks * level.block_size for level in self.levels], default=0)

    def level(self, holder: Holder) -> Level | None:
        for level in self.levels:
            if level.mask >> holder.slot & 1:
                # Another holder may have taken the slot of one that was removed.
                return None if holder.is_removed else level
        return None

    def blocks(self, holder: Holder) -> int:
        level = self.level(holder)
        return level.blocks if level else 0

    def weighted_blocks(self, holder: Holder) -> float:
        level = self.level(holder)
        return level.weighted_blocks if level else 0.0

    def cached_tokens(self, holder: Holder) -> int:
        """What the engine would report."""
        level = self.level(holder)
        return self.reusable(level.blocks, level.block_size) if level else 0

    def reusable(self, blocks: int, block_size: int) -> int:
        """The engine always computes the last token, so it never reuses the block that ends a prompt."""
        return min(blocks, (self.prompt_tokens - 1) // block_size) * block_size
