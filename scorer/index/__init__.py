"""The block index: which KV cache holds which prompt blocks."""

from scorer.index.block_index import MAX_BLOCKS, TIER_WEIGHTS, BlockIndex
from scorer.index.writer import Applied

__all__ = ["MAX_BLOCKS", "TIER_WEIGHTS", "Applied", "BlockIndex"]
