"""The CPU tier of vLLM's `OffloadingConnector`, with its defaults.

It keeps a copy of every prompt block that the GPU computes or reuses, and none of an answer's. So it holds
what the GPU holds too, and adds little unless it is the larger. It evicts the least recently used prompt
first, from its end. Its events name blocks by the GPU's hashes and have no tokens.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from scorer.events import Event, Removed, Stored

HOST = "cpu"


class HostCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.blocks: OrderedDict[int, None] = OrderedDict()
        """The next to be evicted is first."""

    def count_leading(self, hashes: Sequence[int]) -> int:
        return len(list(takewhile(self.blocks.__contains__, hashes)))

    def touch(self, hashes: Sequence[int]) -> None:
        for block_hash in filter(self.blocks.__contains__, reversed(hashes)):
            self.blocks.move_to_end(block_hash)

    def store(self, hashes: Sequence[int]) -> list[Event]:
        """Takes the leading blocks of a prompt, and copies those that it lacks."""
        blocks, hashes = self.blocks, hashes[: self.capacity]
        new = [each for each in hashes if each not in blocks]
        if not new:
            return []
        blocks.update(dict.fromkeys(new))
        self.touch(hashes)
        evicted = [blocks.popitem(last=False)[0] for _ in range(len(blocks) - self.capacity)]
        stored = Stored(new, None, b"", 0, tier=HOST, is_chunk=True)
        return [Removed(evicted, HOST), stored] if evicted else [stored]
