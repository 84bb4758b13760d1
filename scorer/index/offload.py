"""Finds which blocks the event of an offload tier stands for.

Theory of operation

An offload tier stores chunks of one or more blocks. vLLM's own connector names them by the hashes that the
GPU has announced. LMCache has hashes of its own, so its chunks are found by their tokens, as are any chunks
that we never saw on the GPU.

No offload event shows a salt. A prompt is offloaded from the GPU, so its first chunk takes the salt of the
one prompt there that has its tokens. If several fit, it earns nothing. If none does, `assume_unsalted`
decides.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from scorer.events import GPU, Attention, Stored
from scorer.index.holder import Holder
from scorer.index.keys import TOKEN_BYTES, event_keys, root_key
from scorer.index.segments import Segments
from scorer.index.small_blocks import SmallBlocks
from scorer.index.tier_blocks import TierBlocks


@dataclass(slots=True)
class OffloadWriter:
    """Stores the offload events of one holder."""

    segments: Segments
    holder: Holder
    assume_unsalted: Callable[[Stored], int | None]
    """Gives the root key for a start of a prompt whose salt is unknown, or None if it earns nothing."""

    def store(self, held: TierBlocks | SmallBlocks, event: Stored) -> int:
        """Stores the event's chunks. Returns how many of its hashes are orphaned."""
        if isinstance(held, SmallBlocks):
            on_gpu = self.holder.small_tiers.get((event.group, GPU))
            placed = [(each, part) for each in event.hashes if on_gpu for part in on_gpu.parts_of(each)]
            held.add(event.hashes, placed)
            return 0
        if not self._learn_chunk(held, event):
            return 0
        positions = list(map(self.holder.position_of, event.hashes))
        if event.tokens and not all(positions) and self._store_by_tokens(held, event):
            return 0
        return held.add_known(event.hashes, positions)

    def _learn_chunk(self, tier_blocks: TierBlocks, event: Stored) -> bool:
        """Notes the size of an offload tier's chunks. Returns False for a chunk that does not fill one."""
        if not event.tokens:
            tier_blocks.has_placeholders = True
            return True
        if self.holder.layout.groups[event.group].attention is not Attention.FULL:
            return True
        blocks, rest = divmod(event.block_size, self.holder.block_size)
        if rest or not blocks:
            return False
        if blocks > 1:
            tier_blocks.chunk_blocks = tier_blocks.blocks_a_hash = max(tier_blocks.blocks_a_hash, blocks)
        elif event.is_chunk and (len(event.hashes) > 1 or not tier_blocks.chunk_blocks):
            tier_blocks.chunk_blocks = math.gcd(tier_blocks.chunk_blocks, len(event.hashes))
        return True

    def _store_by_tokens(self, tier_blocks: TierBlocks, event: Stored) -> bool:
        """Stores chunks by their tokens, as for LMCache, which has hashes of its own."""
        size = self.holder.block_size
        blocks = event.block_size // size
        if not blocks or len(event.tokens) != len(event.hashes) * blocks * size * TOKEN_BYTES:
            return False
        if event.parent is None:
            parent, parent_key = None, self._root_on_gpu(event)
        else:
            parent = self.holder.position_of(event.parent)
            parent_key = parent and self.segments.key_at(parent)
        if parent_key is None:
            return False
        with self.segments.extended(parent, event_keys(event, parent_key, size)) as positions:
            for block_hash, position in zip(event.hashes, positions[blocks - 1 :: blocks], strict=False):
                tier_blocks.add_at(block_hash, position)
        return True

    def _root_on_gpu(self, event: Stored) -> int | None:
        """The root key of an offloaded first chunk, which was on the GPU just before."""
        told = root_key(event.adapter, event.salt)
        if event.salt is not None:
            return told
        size, on_gpu = self.holder.block_size, self.holder.tiers.get((event.group, GPU))
        blocks = len(event.tokens) // (size * TOKEN_BYTES)
        roots = []
        for root in {told, *self.holder.salted_roots} if on_gpu else ():
            path = self.segments.walk(root, memoryview(event.tokens), size)
            if on_gpu and sum(passed for _, passed in path) == blocks:
                segment, passed = path[-1]
                if on_gpu.bitmaps.get(segment, 0) >> (passed - 1) & 1:
                    roots.append(root)
        if roots:
            return roots[0] if len(roots) == 1 else None
        return self.assume_unsalted(event)
