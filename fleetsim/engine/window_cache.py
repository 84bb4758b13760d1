"""The sliding-window cache group of a hybrid model, whose blocks are smaller than the full-attention group's.

As in vLLM, it keeps only the window before two places in a prompt: the last block edge that a repeat could
hit, and the edge up to which the full-attention group held the prompt. Unlike vLLM's, it has a pool of its
own, and a running job does not pin its blocks.
"""

from collections import OrderedDict
from collections.abc import Sequence


class WindowCache:
    def __init__(self, window: int, block_size: int, full_block_size: int, capacity: int) -> None:
        self._needed = -(-(window - 1) // block_size)
        self._per_full_block = full_block_size // block_size
        self._capacity = capacity
        self._copies: OrderedDict[int, int] = OrderedDict()
        """By hash, the least recently used first."""
        self.count = 0

    def longest_hit(self, hashes: Sequence[int], full_blocks: int) -> int:
        """The most of `full_blocks` leading blocks whose last window is all here."""
        for blocks in range(full_blocks, 0, -1):
            window = [hashes[at] for at in self._window_before(blocks)]
            if all(each in self._copies for each in window):
                for each in reversed(window):
                    self._copies.move_to_end(each)
                return blocks
        return 0

    def kept(self, first: int, end: int, edges: Sequence[int]) -> list[int]:
        """Which of its blocks it keeps of the full blocks `first` to `end`, for hits that end at `edges`."""
        wanted = {at for edge in edges for at in self._window_before(edge)}
        return sorted(wanted.intersection(range(first * self._per_full_block, end * self._per_full_block)))

    def store(self, hashes: Sequence[int]) -> list[int]:
        """Adds a copy of each, and returns the hashes that were evicted to make room."""
        evicted: list[int] = []
        while self._copies and self.count - len(evicted) + len(hashes) > self._capacity:
            block_hash, copies = self._copies.popitem(last=False)
            evicted += [block_hash] * copies
        for each in reversed(hashes):
            self._copies[each] = self._copies.pop(each, 0) + 1
        self.count += len(hashes) - len(evicted)
        return evicted

    def reset(self) -> None:
        self._copies.clear()
        self.count = 0

    def _window_before(self, full_blocks: int) -> range:
        end = full_blocks * self._per_full_block
        return range(max(0, end - self._needed), end)
