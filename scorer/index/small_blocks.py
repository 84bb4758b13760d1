"""What one holder has in a cache group whose blocks are smaller than the holder's own.

Theory of operation

Each of the holder's blocks is divided into parts, one for each small block. A hit ends at the edge of a
holder's block, so a window needs some of those blocks whole and the last few parts of one more. Those two
facts are kept as bitmaps, which is all that a match reads.

Invariants

- A small block's hash can fill a part of several blocks: prompts that diverge inside a block share its start.
- A part is present while at least one copy of its hash is cached.
- A block remembers its parts' hashes while any part is present, since another prompt can store one again.
"""

from collections.abc import Iterable, Sequence

from cachetools import FIFOCache

from scorer.index.segments import HeldSegments, Segments
from scorer.index.shared_parts import MAX_BLOCKS_A_PART, Part, PartKeys, SharedParts

_MAX_OPEN_RUNS = 32


class SmallBlocks:
    def __init__(self, segments: Segments, slot: int, parts: int, tail_parts: int) -> None:
        self._segments = segments
        self.whole = HeldSegments(segments, slot)
        self.tails = HeldSegments(segments, slot)
        self.parts = parts
        self._all_parts = (1 << parts) - 1
        self._tail_parts = self._all_parts ^ (self._all_parts >> tail_parts)
        self._copies: dict[int, int] = {}
        # The garbage collector does not walk plain tuples and dicts of numbers.
        self._parts_by_hash: dict[int, tuple[tuple[int, int], ...]] = {}
        self._hashes_by_block: dict[int, dict[int, None]] = {}
        self._present: dict[int, int] = {}
        """By position, a bit for each part."""
        self._has_lined_up = False
        self._shared = SharedParts()
        self._open_runs: FIFOCache[int, list[int]] = FIFOCache(_MAX_OPEN_RUNS)
        """By its last hash, the end of an event that no known hash has followed yet."""

    @property
    def blocks(self) -> int:
        return len(self._copies)

    @property
    def cannot_be_checked(self) -> bool:
        """Whether none of its hashes has ever been one of the holder's. vLLM's groups all share theirs."""
        return bool(self._copies) and not self._has_lined_up

    def parts_of(self, block_hash: int) -> list[Part]:
        return [
            Part(*each) for each in self._parts_by_hash.get(block_hash, ()) if self._segments.exists(each[0])
        ]

    def take_open_run(self, last_hash: int | None) -> list[int]:
        """The unplaced hashes that end with this one. A prefill's chunk can end inside a window."""
        return [] if last_hash is None else self._open_runs.pop(last_hash, [])

    def keep_open_run(self, hashes: list[int]) -> None:
        self._open_runs[hashes[-1]] = hashes

    def add(
        self, hashes: Sequence[int], placed: list[tuple[int, Part]], part_keys: PartKeys | None = None
    ) -> None:
        """Stores a copy of each of `hashes`, and notes the parts that some hashes are known to fill."""
        if part_keys:
            placed = placed + self._shared.implied_by(
                placed, lambda position: part_keys.of(self._segments.key_at(position))
            )
        changed: set[int] = set()
        for block_hash in hashes:
            self._copies[block_hash] = self._copies.get(block_hash, 0) + 1
            if self._copies[block_hash] == 1:
                self._set_parts(self._parts_by_hash.get(block_hash, ()), True, changed)
        for block_hash, (position, number) in placed:
            known = self._parts_by_hash.get(block_hash, ())
            if (position, number) not in known:
                self._set_parts(known[: 1 - MAX_BLOCKS_A_PART], False, changed)
                self._parts_by_hash[block_hash] = (*known[1 - MAX_BLOCKS_A_PART :], (position, number))
                self._hashes_by_block.setdefault(position, {})[block_hash] = None
            self._set_parts([(position, number)], block_hash in self._copies, changed)
            self._has_lined_up = True
        self._update(changed)

    def remove(self, hashes: Sequence[int]) -> None:
        changed: set[int] = set()
        for block_hash in hashes:
            if (copies := self._copies.pop(block_hash, 0)) > 1:
                self._copies[block_hash] = copies - 1
            elif copies:
                self._set_parts(self._parts_by_hash.get(block_hash, ()), False, changed)
        self._update(changed)

    def _set_parts(self, parts: Iterable[tuple[int, int]], is_present: bool, changed: set[int]) -> None:
        for position, number in parts:
            self._present[position] = self._present.get(position, 0) & ~(1 << number) | is_present << number
            changed.add(position)

    def _update(self, positions: set[int]) -> None:
        for position in positions:
            present = self._present[position]
            for held, needed in ((self.whole, self._all_parts), (self.tails, self._tail_parts)):
                if needed and self._segments.exists(position):
                    held.set(position, present & needed == needed)
            if not present:
                self._forget(position)

    def _forget(self, position: int) -> None:
        del self._present[position]
        self._shared.forget(position)
        for block_hash in self._hashes_by_block.pop(position, ()):
            if others := tuple(
                [each for each in self._parts_by_hash.pop(block_hash, ()) if each[0] != position]
            ):
                self._parts_by_hash[block_hash] = others
