"""The tree of block keys that all holders share, cut into segments of up to 256 consecutive blocks.

Theory of operation

Only a segment's first key is in a table. Keys are chained, so a branch in the middle of a segment is just
another segment, and no segment is ever split. A block's position is `segment.number * 256 + offset`; it is
one integer so that it fits a C hash table. What a holder has of a segment is a bitmap, bit 0 first.

    walk     one look-up and one hash for each segment that was walked before, else one hash for each block
    extend   one look-up for each segment

Invariants

- A position never changes its key, and a segment's number is never used again.
- A segment exists exactly while somebody holds a block of it or of a segment after it. So a walk from the
  root reaches every held block, even where a window group has kept only the end of a prompt.
- `segment.held_by` lists exactly the `HeldSegments` that have a bitmap for the segment, and no bitmap is 0.
- `segment.held_prefixes` and `segment.alike` are None or current: every change of a bitmap resets them.
"""

import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import msgspec

from scorer.index.keys import TOKEN_BYTES, count_equal, key_of

OFFSET_BITS = 8
SEGMENT_BLOCKS = 1 << OFFSET_BITS
OFFSET_MASK = SEGMENT_BLOCKS - 1
_KEY_BYTES = 8
_pack_key = struct.Struct("Q").pack
_unpack_key = struct.Struct("Q").unpack_from


def leading_blocks(bitmap: int) -> int:
    """How many blocks from block 0 on are present without a hole."""
    return (~bitmap & (bitmap + 1)).bit_length() - 1


class Segment(msgspec.Struct, eq=False, gc=False):
    """The keys of consecutive blocks. It holds only numbers and bytes, so the garbage collector skips it."""

    number: int
    packed: bytes
    parent: int | None
    """The position of the block before its first."""
    pins: int = 0
    """How many segments branch from it, plus the callers that need it to stay for a moment."""
    held_by: tuple[int, ...] = ()
    """Keys of `Segments.held_by_id`."""
    held_prefixes: tuple[tuple[int, int], ...] | None = None
    alike: tuple[int, tuple[int, ...]] | None = None
    """The number of a census, and masks of the holders that have the same blocks here in every table."""
    # One hash over the leading blocks that the last walk matched lets the next walk skip them.
    checked_blocks: int = 0
    checked_digest: int = 0

    def keys(self) -> memoryview:
        return memoryview(self.packed).cast("Q")

    def key(self, offset: int) -> int:
        key: int = _unpack_key(self.packed, offset * _KEY_BYTES)[0]
        return key

    def first_key(self) -> int:
        """What the tree files it under."""
        return self.key(0)

    def position(self, offset: int) -> int:
        return (self.number << OFFSET_BITS) + offset


Path = list[tuple[Segment, int]]
"""The segments that a prompt passes from block 0, each with the number of its leading blocks passed."""


_Node = TypeVar("_Node", bound=Segment)


class SegmentTree(Generic[_Node]):
    """Segments and who holds them. They do not know under which engine hashes."""

    offset_bits = OFFSET_BITS

    def __init__(self) -> None:
        self._by_first_key: dict[int, _Node] = {}
        self.by_number: dict[int, _Node] = {}
        self.held_by_id: dict[int, HeldSegments] = {}
        """Every `HeldSegments` that holds a block, by its `id`."""
        self._last_number = 0

    def __len__(self) -> int:
        return len(self.by_number)

    def held_prefixes(self, segment: Segment) -> tuple[tuple[int, int], ...]:
        """Pairs of (leading blocks, mask of the holders that have just so many), longest first."""
        if segment.held_prefixes is None:
            bitmaps: dict[int, int] = {}
            for held in self.held_by(segment):
                bitmaps[held.slot] = bitmaps.get(held.slot, 0) | held.bitmaps[segment]
            masks: dict[int, int] = {}
            for slot, bitmap in bitmaps.items():
                if blocks := leading_blocks(bitmap):
                    masks[blocks] = masks.get(blocks, 0) | 1 << slot
            segment.held_prefixes = tuple(sorted(masks.items(), reverse=True))
        return segment.held_prefixes

    def held_by(self, segment: Segment) -> Iterator["HeldSegments"]:
        return map(self.held_by_id.__getitem__, segment.held_by)

    def release(self, segment: Segment) -> None:
        """Drops the segment if nothing needs it, and then those before it that only it needed."""
        while not segment.held_by and not segment.pins and segment.number in self.by_number:
            del self._by_first_key[segment.first_key()], self.by_number[segment.number]
            if segment.parent is None:
                return
            segment = self.by_number[segment.parent >> self.offset_bits]
            segment.pins -= 1


class Segments(SegmentTree[Segment]):
    """The tree of keys."""

    def locate(self, position: int) -> tuple[Segment, int]:
        """The position's segment, and its offset there."""
        return self.by_number[position >> OFFSET_BITS], position & OFFSET_MASK

    def key_at(self, position: int) -> int:
        return self.by_number[position >> OFFSET_BITS].key(position & OFFSET_MASK)

    def before(self, position: int) -> int | None:
        """The position of the block's parent."""
        return position - 1 if position & OFFSET_MASK else self.by_number[position >> OFFSET_BITS].parent

    def exists(self, position: int) -> bool:
        return position >> OFFSET_BITS in self.by_number

    def walk(self, root: int, tokens: memoryview, block_size: int) -> Path:
        """Follows the tokens from `root` for as long as the tree has their keys."""
        step = block_size * TOKEN_BYTES
        left = len(tokens) // step
        path: Path = []
        start = 0
        key = root
        while left and (segment := self._by_first_key.get(key_of(tokens[start : start + step], key))):
            keys = segment.keys()
            passed = segment.checked_blocks
            if not 0 < passed <= left or (
                key_of(tokens[start : start + passed * step], key) != segment.checked_digest
            ):
                passed = 1
                segment.checked_blocks = 0
            if passed < (limit := min(left, len(keys))):
                rest = tokens[start + passed * step : start + limit * step]
                passed += count_equal(keys[passed - 1], rest, block_size, keys[passed:])
            end = start + passed * step
            if passed != segment.checked_blocks:
                segment.checked_blocks = passed
                segment.checked_digest = key_of(tokens[start:end], key)
            path.append((segment, passed))
            key = keys[passed - 1]
            left -= passed
            start = end
        return path

    def append(self, segment: Segment, offset: int, tokens: bytes) -> tuple[int, int] | None:
        """Adds a new block at `offset`, if the segment ends there. Returns its parent's key and its own."""
        packed = segment.packed
        if len(packed) != offset * _KEY_BYTES or offset == SEGMENT_BLOCKS:
            return None
        (parent,) = _unpack_key(packed, -_KEY_BYTES)
        if (key := key_of(tokens, parent)) in self._by_first_key:
            return None
        segment.packed = packed + _pack_key(key)
        return parent, key

    def extend(self, parent: int | None, keys: list[int]) -> list[tuple[Segment, int, int]]:
        """Gives `keys` their positions after the position `parent`, as (segment, first offset, count).

        The caller must hold something in the last segment, or `release` it.
        """
        segment, offset = None, 0
        if parent is not None:
            segment, offset = self.by_number[parent >> OFFSET_BITS], (parent & OFFSET_MASK) + 1
            # Most events add a few blocks of output to the end of a segment.
            is_at_end = offset * _KEY_BYTES == len(segment.packed)
            if (
                is_at_end
                and keys
                and offset + len(keys) <= SEGMENT_BLOCKS
                and keys[0] not in self._by_first_key
            ):
                segment.packed += _pack(keys)
                return [(segment, offset, len(keys))]
        placed = segment.keys() if segment else ()
        pieces = []
        done = 0
        while done < len(keys):
            if segment is None or offset == len(placed) or placed[offset] != keys[done]:
                if known := self._by_first_key.get(keys[done]):
                    segment, offset = known, 0
                elif segment is not None and offset == len(placed) < SEGMENT_BLOCKS:
                    segment.packed += _pack(keys[done : done + SEGMENT_BLOCKS - offset])
                else:
                    segment, offset = self._open(segment, offset, keys[done : done + SEGMENT_BLOCKS]), 0
                placed = segment.keys()
            count = min(len(placed) - offset, len(keys) - done)
            # Keys are chained: where the last ones are equal, so are all before them.
            while placed[offset + count - 1] != keys[done + count - 1]:
                count -= 1
            pieces.append((segment, offset, count))
            offset += count
            done += count
        return pieces

    @contextmanager
    def extended(self, parent: int | None, keys: list[int]) -> Iterator[list[int]]:
        """Like `extend`, but gives one position for each key, and afterwards drops what nobody holds."""
        pieces = self.extend(parent, keys)
        last = pieces[-1][0]
        last.pins += 1
        starts = [(each.position(offset), count) for each, offset, count in pieces]
        yield [at for start, count in starts for at in range(start, start + count)]
        last.pins -= 1
        self.release(last)

    def _open(self, previous: Segment | None, offset: int, keys: list[int]) -> Segment:
        """Starts a segment that follows the first `offset` blocks of `previous`."""
        self._last_number += 1
        segment = Segment(self._last_number, _pack(keys), None)
        if previous:
            segment.parent = previous.position(offset - 1)
            previous.pins += 1
        self._by_first_key[keys[0]] = self.by_number[segment.number] = segment
        return segment


class HeldSegments:
    """Blocks that count for the holder in `slot`, as one bitmap for each segment."""

    def __init__(self, tree: SegmentTree[Any], slot: int) -> None:
        self._tree = tree
        self.slot = slot
        self.bitmaps: dict[Segment, int] = {}
        # Most segments have one holder, and all of those share this tuple as their `held_by`.
        self._alone = (id(self),)

    def set(self, position: int, is_held: bool) -> None:
        segment, offset = self._tree.by_number[position >> OFFSET_BITS], position & OFFSET_MASK
        self._hold(segment, self.bitmaps.get(segment, 0) & ~(1 << offset) | is_held << offset)

    def drop(self) -> None:
        for segment in list(self.bitmaps):
            self._hold(segment, 0)

    def _hold(self, segment: Segment, bitmap: int) -> None:
        segment.held_prefixes = segment.alike = None
        if bitmap:
            if segment not in self.bitmaps:
                segment.held_by += self._alone
                self._tree.held_by_id[id(self)] = self
            self.bitmaps[segment] = bitmap
        elif self.bitmaps.pop(segment, 0):
            at = segment.held_by.index(id(self))
            segment.held_by = segment.held_by[:at] + segment.held_by[at + 1 :]
            self._tree.release(segment)
            if not self.bitmaps:
                del self._tree.held_by_id[id(self)]


def _pack(keys: list[int]) -> bytes:
    return array("Q", keys).tobytes()
