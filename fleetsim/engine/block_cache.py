"""vLLM's pool of KV blocks. It shares no code with the scorer's index, so that it can prove it wrong.

A block is held by running jobs, or idle. An idle block with a hash can still be hit, until its room is
needed. Blocks with no hash (unused, or partly filled) are all alike, so they are only counted.
Every operation costs O(blocks named).
"""

from collections import OrderedDict
from collections.abc import Sequence

from xxhash import xxh3_64

from scorer.request import TokenIds


def block_hashes(
    tokens: TokenIds,
    block_size: int,
    seed: int = 0,
    adapter: str | None = None,
    salt: str | None = None,
    media: Sequence[tuple[str, int, int]] = (),
) -> list[int]:
    """One unsigned 64-bit hash for each full block, chained so that it covers all that came before.

    Blocks that end together have one hash, whatever their size. `media` is as in `Job`.
    """
    chain = xxh3_64(repr((seed, adapter, salt)).encode())
    data, hashes = tokens.data, []
    for end in range(block_size, len(tokens) + 1, block_size):
        chain.update(data[end - block_size : end])
        whole = chain
        if media:
            whole = chain.copy()
            for identifier, start, _ in media:
                whole.update(repr((identifier, start)).encode() if start < end else b"")
        hashes.append(whole.intdigest())
    return hashes


class Block:
    """One physical copy of a full block. vLLM never merges equal copies."""

    __slots__ = ("hash", "users")

    def __init__(self, block_hash: int) -> None:
        self.hash = block_hash
        self.users = 1


class BlockCache:
    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1  # vLLM reserves one.
        self._blank = self.capacity
        self._idle: OrderedDict[Block, None] = OrderedDict()
        self._copies: dict[int, list[Block]] = {}

    @property
    def free(self) -> int:
        """Blocks that no job holds."""
        return self._blank + len(self._idle)

    def count_cached(self) -> int:
        """Full blocks, each copy on its own. O(cache)."""
        return sum(map(len, self._copies.values()))

    def find(self, hashes: Sequence[int]) -> list[Block]:
        """The oldest copy of each of the leading hashes, up to the first miss."""
        found = []
        for block_hash in hashes:
            copies = self._copies.get(block_hash)
            if copies is None:
                break
            found.append(copies[0])
        return found

    def hold(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            if not block.users:
                del self._idle[block]
            block.users += 1

    def take(self, count: int) -> list[int]:
        """Hold `count` of the free blocks, blank ones first, and return the hashes evicted for them."""
        blank = min(count, self._blank)
        self._blank -= blank
        evicted = []
        for _ in range(count - blank):
            block, _ = self._idle.popitem(last=False)
            copies = self._copies[block.hash]
            if len(copies) == 1:
                del self._copies[block.hash]
            else:
                copies.remove(block)
            evicted.append(block.hash)
        return evicted

    def seal(self, hashes: Sequence[int]) -> list[Block]:
        """Give hashes to blocks from `take` that are now full."""
        blocks = [Block(block_hash) for block_hash in hashes]
        for block in blocks:
            self._copies.setdefault(block.hash, []).append(block)
        return blocks

    def release(self, blocks: Sequence[Block], unsealed: int) -> None:
        """Last block first, so that a chain is evicted from its tail."""
        self._blank += unsealed
        for block in reversed(blocks):
            block.users -= 1
            if not block.users:
                self._idle[block] = None

    def reset(self) -> bool:
        """Forget every hash. Refused while a job holds a block."""
        if self.free < self.capacity:
            return False
        self._blank = self.capacity
        self._idle.clear()
        self._copies.clear()
        return True
