"""What one holder has in one cache group and tier, by engine hash and by place."""

from collections.abc import Sequence

from preshed.maps import PreshMap

from scorer.runs import OFFSET_BITS, OFFSET_MASK, RUN_BLOCKS, Run, Runs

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
        tables, more_copies, more_hashes = self._places, self._more_copies, self._more_hashes
        number = gone = 0
        for block_hash in hashes:
            if more_copies and _count_down(more_copies, block_hash):
                continue
            place = tables[block_hash % _TABLES].pop(block_hash)
            if place is None:
                continue
            if more_hashes and _count_down(more_hashes, place):
                self.blocks -= 1
                continue
            if place >> OFFSET_BITS != number:
                self._take(number, gone)
                number, gone = place >> OFFSET_BITS, 0
            gone |= _BIT[place & OFFSET_MASK]
        self._take(number, gone)

    def _take(self, number: int, gone: int) -> None:
        if gone:
            run = self._runs.by_number[number]
            self.blocks -= gone.bit_count()
            self._hold(run, self.held[run] & ~gone)


def _count_down(counts: dict[int, int], item: int) -> bool:
    count = counts.pop(item, 0)
    if count > 1:
        counts[item] = count - 1
    return count > 0
