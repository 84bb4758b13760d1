"""Prefixes that were never announced to us, but that a later block proves to be cached.

Theory of operation

After a restart, an event can name a parent that we never saw. If exactly one of our own requests fits the
event, that request tells which tokens lead up to the parent. vLLM evicts a chain from its tail, so the prefix
stays cached at least as long as any block stored right after it. Those blocks are its proofs.

Invariants

- Between events, every inferred prefix has at least one proof, and each proof belongs to one prefix.
- A prefix goes when its last proof or its own last block is removed.
- The bitmap of a segment covers the longest claim that any prefix has on it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from scorer.index.segments import HeldSegments, Path, Segment, Segments
from scorer.index.tier_blocks import TierBlocks


@dataclass(slots=True)
class _InferredPrefix:
    path: Path
    proofs: set[int] = field(default_factory=set)


class InferredPrefixes(HeldSegments):
    """The inferred prefixes of one holder."""

    def __init__(self, segments: Segments, slot: int) -> None:
        super().__init__(segments, slot)
        self._segments = segments
        self.by_last_hash: dict[int, _InferredPrefix] = {}
        self._parent_of_proof: dict[int, int] = {}
        self._claims: dict[Segment, Counter[int]] = {}

    def position_of(self, block_hash: int) -> int | None:
        prefix = self.by_last_hash.get(block_hash)
        if prefix is None:
            return None
        segment, blocks = prefix.path[-1]
        return segment.position(blocks - 1)

    def add(self, last_hash: int, keys: list[int]) -> None:
        """Names the last of `keys`, which start at block 0. `drop_if_unproved` must follow."""
        path = [(segment, offset + count) for segment, offset, count in self._segments.extend(None, keys)]
        self.by_last_hash[last_hash] = _InferredPrefix(path)
        for segment, blocks in path:
            claims = self._claims.setdefault(segment, Counter())
            claims[blocks] += 1
            self._hold(segment, (1 << max(claims)) - 1)

    def prove(self, parent_hash: int, child_hash: int) -> None:
        prefix = self.by_last_hash[parent_hash]
        if self._parent_of_proof.setdefault(child_hash, parent_hash) == parent_hash:
            prefix.proofs.add(child_hash)

    def drop_if_unproved(self, last_hash: int) -> None:
        if (prefix := self.by_last_hash.get(last_hash)) and not prefix.proofs:
            self._forget(last_hash)

    def removed(self, hashes: Sequence[int], tier_blocks: TierBlocks) -> None:
        """Follows a removal that `tier_blocks` has already applied."""
        for last_hash in self.by_last_hash.keys() & hashes:
            self._forget(last_hash)
        for child_hash in self._parent_of_proof.keys() & hashes:
            if tier_blocks.position_of(child_hash) is None:
                parent_hash = self._parent_of_proof.pop(child_hash)
                self.by_last_hash[parent_hash].proofs.remove(child_hash)
                self.drop_if_unproved(parent_hash)

    def _forget(self, last_hash: int) -> None:
        prefix = self.by_last_hash.pop(last_hash)
        for child_hash in prefix.proofs:
            del self._parent_of_proof[child_hash]
        for segment, blocks in prefix.path:
            claims = self._claims[segment]
            claims -= Counter([blocks])
            self._hold(segment, (1 << max(claims, default=0)) - 1)
            if not claims:
                del self._claims[segment]
