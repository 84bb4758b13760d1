"""The block index: which KV cache holds which prompt blocks."""

from scorer.index.block_index import Applied, BlockIndex

__all__ = ["Applied", "BlockIndex"]
