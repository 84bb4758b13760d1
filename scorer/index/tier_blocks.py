"""What one holder has in one cache group and tier, by engine hash and by place."""

from bisect import bisect_right
from collections.abc import Sequence

from preshed.maps import PreshMap

from scorer.index.segments import OFFSET_BITS, OFFSET_MASK, RUN_BLOCKS, Run, Runs

# A table stalls the event loop while it grows, so each is kept small. A prime count leaves the low bits
# of the hashes, which choose the cell inside a table, evenly spread.
_TABLES = 31
_BIT = [1 << offset for offset in range(RUN_BLOCKS)]


class Holding:
    """Blocks that count for the holder in `slot`, as one bitmap per run."""

    def __init__(self, runs: Runs, slot: int) -> None:
        self._runs = runs
        self.slot = slot
        self.held: dict[Run, int] = {}
        # Most runs have one holding, and so share this.
        self._alone = (id(self),)

    def drop(self) -> None:
        for run in list(self.held):
            self._hold(run, 0)

    def _hold(self, run: Run, bitmap: int) -> None:
        run.reach = None
        if bitmap:
            if run not in self.held:
                run.holdings += self._alone
                self._runs.holdings[id(self)] = self
            self.held[run] = bitmap
        elif self.held.pop(run, 0):
            at = run.holdings.index(id(self))
            run.holdings = run.holdings[:at] + run.holdings[at + 1 :]
            self._runs.release(run)
            if not self.held:
                del self._runs.holdings[id(self)]


class Shelf(Holding):
    def __init__(self, runs: Runs, slot: int) -> None:
        super().__init__(runs, slot)
        self.blocks = 0
        self._places = [PreshMap() for _ in range(_TABLES)]
        self._more_copies: dict[int, int] = {}
        # With drafting, a hash also covers tokens after its block, so one place can have several.
        self._more_hashes: dict[int, int] = {}

    def place_of(self, block_hash: int) -> int | None:
        place: int | None = self._places[block_hash % _TABLES][block_hash]
        return place

    def add(self, hashes: Sequence[int], run: Run, offset: int, count_copies: bool = True) -> None:
        """Puts `hashes` in consecutive places of `run`."""
        tables = self._places
        first = run.number << OFFSET_BITS
        added = ((1 << len(hashes)) - 1) << offset
        for place, block_hash in enumerate(hashes, first + offset):
            table = tables[block_hash % _TABLES]
            if block_hash in table:
                added ^= _BIT[place & OFFSET_MASK]
                if count_copies:
                    self._more_copies[block_hash] = self._more_copies.get(block_hash, 0) + 1
            else:
                table[block_hash] = place
        before = self.held.get(run, 0)
        shared = added & before
        while shared:
            at = shared.bit_length() - 1
            self._more_hashes[first + at] = self._more_hashes.get(first + at, 0) + 1
            shared ^= _BIT[at]
        if added:
            self.blocks += added.bit_count()
            self._hold(run, before | added)

    def remove(self, hashes: Sequence[int]) -> None:
        """Takes one copy of each away. Unknown hashes are passed over."""
        tables = self._places
        if self._more_copies:
            hashes = [each for each in hashes if not _count_down(self._more_copies, each)]
        places: list[int] = sorted(filter(None, [tables[each % _TABLES].pop(each) for each in hashes]))
        self.blocks -= len(places)
        if self._more_hashes:
            places = [each for each in places if not _count_down(self._more_hashes, each)]
        start = 0
        while start < len(places):
            first = places[start]
            end = bisect_right(places, first | OFFSET_MASK, start)
            # An engine evicts a chain from its end, so most removals leave no block out.
            if places[end - 1] - first == end - 1 - start:
                gone = ((1 << (end - start)) - 1) << (first & OFFSET_MASK)
            else:
                gone = sum([_BIT[place & OFFSET_MASK] for place in places[start:end]])
            run = self._runs.by_number[first >> OFFSET_BITS]
            self._hold(run, self.held[run] & ~gone)
            start = end


def _count_down(counts: dict[int, int], item: int) -> bool:
    count = counts.pop(item, 0)
    if count > 1:
        counts[item] = count - 1
    return count > 0
