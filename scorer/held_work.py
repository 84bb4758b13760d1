"""The prefill that waits in the queue for each holder. A pick counts the part that would go ahead of it."""

import numpy as np

from scorer.match import Column, Slots


class HeldWork:
    def __init__(self) -> None:
        self._slots = np.zeros(0, np.intp)
        self._ranks = self._seconds = np.zeros(0)
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._slots) - len(self._free)

    def add(self, slot: int, rank: float, seconds: float) -> int:
        """Returns a number for `remove`."""
        if not self._free:
            size, more = len(self._slots), len(self._slots) + 16
            self._slots, self._seconds = np.pad(self._slots, (0, more)), np.pad(self._seconds, (0, more))
            self._ranks = np.pad(self._ranks, (0, more), constant_values=np.inf)
            self._free += range(size, size + more)
        number = self._free.pop()
        self._slots[number], self._ranks[number], self._seconds[number] = slot, rank, seconds
        return number

    def remove(self, number: int) -> None:
        self._ranks[number] = np.inf
        self._free.append(number)

    def requests(self, slot: int) -> int:
        return int(np.count_nonzero((self._slots == slot) & (self._ranks < np.inf))) if self else 0

    def seconds_before(self, rank: float, slots: Slots) -> Column:
        """For each of `slots`, the prefill of the held requests of a lower rank."""
        if not self:
            return np.zeros(len(slots))
        ahead = self._seconds * (self._ranks < rank)
        seconds = np.bincount(self._slots, ahead, slots.max() + 1).astype(float, copy=False)
        return seconds[slots]
