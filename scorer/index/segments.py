"""The tree of block keys, cut into runs of up to 256 consecutive blocks.

Only a run's first key is in a table. Keys are chained, so a branch in the middle of a run is just another
run, and no run is ever split. Every key has one place: `run.number * RUN_BLOCKS + offset`.

    walk     one table look-up and one hash per run that was walked before; else one hash per block
    extend   one table look-up per block
"""

from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from scorer.index.keys import TOKEN_BYTES, blocks_of, digest

if TYPE_CHECKING:
    from scorer.index.tier_blocks import Holding

OFFSET_BITS = 8
RUN_BLOCKS = 1 << OFFSET_BITS
OFFSET_MASK = RUN_BLOCKS - 1


def leading_blocks(bitmap: int) -> int:
    """How many blocks from block 0 on are present without a hole."""
    return (~bitmap & (bitmap + 1)).bit_length() - 1


class Run(msgspec.Struct, eq=False, gc=False):
    """Holds only numbers and bytes, so that the garbage collector never walks the index."""

    number: int
    packed_keys: bytes
    holdings: tuple[int, ...] = ()
    """Their keys in `Runs.holdings`."""
    reach: tuple[tuple[int, int], ...] | None = None
    # One digest over the leading blocks that the last walk matched, to skip them next time.
    checked_blocks: int = 0
    checked_digest: int = 0

    def keys(self) -> memoryview:
        return memoryview(self.packed_keys).cast("Q")


Path = list[tuple[Run, int]]
"""The runs that a prompt passes from block 0, each with the number of its leading blocks passed."""


class Runs:
    def __init__(self) -> None:
        self._by_first_key: dict[int, Run] = {}
        self.by_number: dict[int, Run] = {}
        self.holdings: dict[int, Holding] = {}
        """Those that hold any block, by `id`."""
        self._last_number = 0

    def __len__(self) -> int:
        return len(self.by_number)

    def key_at(self, place: int) -> int:
        return self.by_number[place >> OFFSET_BITS].keys()[place & OFFSET_MASK]

    def holders_by_reach(self, run: Run) -> tuple[tuple[int, int], ...]:
        """(leading blocks held, mask of the holders that hold just so many), longest first."""
        if run.reach is None:
            bitmaps: dict[int, int] = {}
            for holding in self.holdings_of(run):
                bitmaps[holding.slot] = bitmaps.get(holding.slot, 0) | holding.held[run]
            masks: dict[int, int] = {}
            for slot, bitmap in bitmaps.items():
                if blocks := leading_blocks(bitmap):
                    masks[blocks] = masks.get(blocks, 0) | 1 << slot
            run.reach = tuple(sorted(masks.items(), reverse=True))
        return run.reach

    def holdings_of(self, run: Run) -> Iterator["Holding"]:
        return map(self.holdings.__getitem__, run.holdings)

    def walk(self, root: int, tokens: memoryview, block_size: int) -> Path:
        step = block_size * TOKEN_BYTES
        left = len(tokens) // step
        path: Path = []
        start = 0
        key = root
        while left and (run := self._by_first_key.get(digest(tokens[start : start + step], key))):
            keys = run.keys()
            passed = run.checked_blocks
            if not 0 < passed <= left or (
                digest(tokens[start : start + passed * step], key) != run.checked_digest
            ):
                passed = 1
                run.checked_blocks = 0
            if passed < (limit := min(left, len(keys))):
                last = keys[passed - 1]
                rest = blocks_of(tokens[start + passed * step : start + limit * step], block_size)
                for (block,), known in zip(rest, keys[passed:], strict=False):
                    if (last := digest(block, last)) != known:
                        break
                    passed += 1
            at = start + passed * step
            if passed != run.checked_blocks:
                run.checked_blocks = passed
                run.checked_digest = digest(tokens[start:at], key)
            path.append((run, passed))
            key = keys[passed - 1]
            left -= passed
            start = at
        return path

    def extend(self, parent: int | None, keys: list[int]) -> Iterator[tuple[Run, int, int]]:
        """Gives `keys` their places after the place `parent`, as (run, first offset, count) in order.

        The caller must hold something in each run, or `release` it.
        """
        run = None if parent is None else self.by_number[parent >> OFFSET_BITS]
        offset = 0 if parent is None else (parent & OFFSET_MASK) + 1
        placed = run.keys() if run else ()
        done = 0
        while done < len(keys):
            if run is None or offset == len(placed) or placed[offset] != keys[done]:
                if known := self._by_first_key.get(keys[done]):
                    run, offset = known, 0
                elif run is not None and offset == len(placed) < RUN_BLOCKS:
                    run.packed_keys += _pack(self._unplaced(keys[done : done + RUN_BLOCKS - offset]))
                else:
                    run, offset = self._open(self._unplaced(keys[done : done + RUN_BLOCKS])), 0
                placed = run.keys()
            count = min(len(placed) - offset, len(keys) - done)
            # Keys are chained: where the last ones are equal, so are all before them.
            while placed[offset + count - 1] != keys[done + count - 1]:
                count -= 1
            yield run, offset, count
            offset += count
            done += count

    def release(self, run: Run) -> None:
        """Drops the run if nobody holds any of it."""
        if not run.holdings and run.number in self.by_number:
            del self._by_first_key[run.keys()[0]], self.by_number[run.number]

    def _unplaced(self, keys: list[int]) -> list[int]:
        """`keys` up to the first that starts a run, which can outlive the run before it."""
        if self._by_first_key.keys().isdisjoint(keys):
            return keys
        return keys[: next(at for at, key in enumerate(keys) if key in self._by_first_key)]

    def _open(self, keys: list[int]) -> Run:
        self._last_number += 1
        run = Run(self._last_number, _pack(keys))
        self._by_first_key[keys[0]] = self.by_number[run.number] = run
        return run


def _pack(keys: list[int]) -> bytes:
    return array("Q", keys).tobytes()
