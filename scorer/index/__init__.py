"""The block index: which KV cache holds which prompt blocks."""

from scorer.index.block_index import BlockIndex
from scorer.index.writer import Applied

__all__ = ["Applied", "BlockIndex"]
