"""What one holder has in one cache group and tier, by engine hash and by position."""

from bisect import bisect_right
from collections.abc import Sequence

from preshed.maps import PreshMap

from scorer.index.segments import OFFSET_BITS, OFFSET_MASK, SEGMENT_BLOCKS, HeldSegments, Segment, Segments

# A table stalls the event loop while it grows, so each is kept small. A hash's high bits choose the table,
# and its low bits the cell.
_TABLES, _TABLE_SHIFT = 32, 59
_BIT = [1 << offset for offset in range(SEGMENT_BLOCKS)]


class TierBlocks(HeldSegments):
    """Maps each engine hash to its position. vLLM announces and removes every copy, so copies are counted."""

    def __init__(self, segments: Segments, slot: int) -> None:
        super().__init__(segments, slot)
        self._segments = segments
        self.blocks = 0
        self.chunk_blocks = 0
        """The length of an offload tier's chunks, which it loads only whole. Their last blocks count."""
        self.blocks_a_hash = 1
        """How many of the holder's blocks each hash stands for, where a chunk has only one."""
        self.has_had_removal = False
        self.has_placeholders = False
        """Whether events with no tokens stored blocks here."""
        self._positions = [PreshMap() for _ in range(_TABLES)]
        self._more_copies: dict[int, int] = {}
        # An engine's hash can cover more than our key does, so one position can have several hashes.
        self._more_hashes: dict[int, int] = {}

    def position_of(self, block_hash: int) -> int | None:
        position: int | None = self._positions[block_hash >> _TABLE_SHIFT][block_hash]
        return position

    def add(self, hashes: Sequence[int], segment: Segment, offset: int, count_copies: bool = True) -> None:
        """Puts `hashes` in consecutive positions of `segment`."""
        tables = self._positions
        first = segment.number << OFFSET_BITS
        added = ((1 << len(hashes)) - 1) << offset
        for position, block_hash in enumerate(hashes, first + offset):
            table = tables[block_hash >> _TABLE_SHIFT]
            if block_hash in table:
                added ^= _BIT[position & OFFSET_MASK]
                if count_copies:
                    self._more_copies[block_hash] = self._more_copies.get(block_hash, 0) + 1
            else:
                table[block_hash] = position
        before = self.bitmaps.get(segment, 0)
        shared = added & before
        while shared:
            at = shared.bit_length() - 1
            self._more_hashes[first + at] = self._more_hashes.get(first + at, 0) + 1
            shared ^= _BIT[at]
        if added:
            self.blocks += added.bit_count()
            self._hold(segment, before | added)

    def append(self, parent: int, block_hash: int, tokens: bytes) -> tuple[int, int] | None:
        """Does for one block of output what `Segments.extend` and `add` do, at a fraction of their cost.

        Returns the keys of its parent and itself, or None unless it is new and lengthens a segment of ours.
        """
        segments, table = self._segments, self._positions[block_hash >> _TABLE_SHIFT]
        segment, offset = segments.by_number[parent >> OFFSET_BITS], (parent & OFFSET_MASK) + 1
        if block_hash in table or not (keys := segments.append(segment, offset, tokens)):
            return None
        table[block_hash] = parent + 1
        self.bitmaps[segment] |= _BIT[offset]
        segment.held_prefixes = segment.alike = None
        self.blocks += 1
        return keys

    def add_at(self, block_hash: int, position: int) -> None:
        self.add((block_hash,), *self._segments.locate(position))

    def add_known(self, hashes: Sequence[int], positions: Sequence[int | None]) -> int:
        """Adds each hash that has a position. Returns how many have none."""
        for block_hash, position in zip(hashes, positions, strict=True):
            if position:
                self.add_at(block_hash, position)
        return positions.count(None)

    def remove(self, hashes: Sequence[int]) -> None:
        """Takes one copy of each away. Unknown hashes are passed over."""
        self.has_had_removal = True
        tables = self._positions
        if self._more_copies:
            hashes = [each for each in hashes if not _count_down(self._more_copies, each)]
        positions: list[int] = [at for each in hashes if (at := tables[each >> _TABLE_SHIFT].pop(each))]
        positions.sort()
        self.blocks -= len(positions)
        if self._more_hashes:
            positions = [each for each in positions if not _count_down(self._more_hashes, each)]
        start, count = 0, len(positions)
        while start < count:
            first = positions[start]
            end = (
                count
                if positions[-1] ^ first <= OFFSET_MASK
                else bisect_right(positions, first | OFFSET_MASK)
            )
            # An engine evicts a chain from its end, so most removals leave no block out.
            if positions[end - 1] - first == end - 1 - start:
                gone = ((1 << (end - start)) - 1) << (first & OFFSET_MASK)
            else:
                gone = sum([_BIT[position & OFFSET_MASK] for position in positions[start:end]])
            segment = self._segments.by_number[first >> OFFSET_BITS]
            if left := self.bitmaps[segment] & ~gone:
                self.bitmaps[segment] = left
                segment.held_prefixes = segment.alike = None
            else:
                self._hold(segment, 0)
            start = end


def _count_down(counts: dict[int, int], item: int) -> bool:
    count = counts.pop(item, 0)
    if count > 1:
        counts[item] = count - 1
    return count > 0
