"""Events whose parent we do not know, kept until we learn it.

Theory of operation

After a restart, vLLM's replay buffer may no longer have the batch that stored a system prompt, while it has
every conversation that follows it. Those events earn no credit, but we keep them and note their removals.
When the parent becomes known, they are applied as if they had just arrived.

Invariants

- Each hash is counted once for each group. A second copy counts as removed from the start, which errs low.
- An event is dropped once all its blocks are removed. Past the limit in bytes, the oldest events are dropped.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from sys import getsizeof

from scorer.events import Removed, Stored
from scorer.index.keys import TOKEN_BYTES

# These estimate what Python's objects take beside the token ids.
_BYTES_AN_EVENT = 800
_BYTES_A_HASH = 120


@dataclass(slots=True, eq=False)
class Orphan:
    event: Stored
    parent: int
    removed: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        event = self.event
        names = getsizeof(event.adapter) + getsizeof(event.salt) + getsizeof(event.session_id)
        return _BYTES_AN_EVENT + names + len(event.tokens) + _BYTES_A_HASH * len(event.hashes)


class Orphans:
    """The orphaned GPU events of one holder."""

    def __init__(self) -> None:
        self.size = 0
        """In bytes."""
        self._oldest_first: dict[Orphan, None] = {}
        self._by_parent: dict[int, dict[Orphan, None]] = {}
        self._by_group_and_hash: defaultdict[int, dict[int, Orphan]] = defaultdict(dict)

    def add(self, event: Stored, parent: int, max_bytes: int) -> None:
        orphan = Orphan(event, parent)
        by_hash = self._by_group_and_hash[event.group]
        for block_hash in event.hashes:
            if block_hash in by_hash:
                orphan.removed.append(block_hash)
            else:
                by_hash[block_hash] = orphan
        self._oldest_first[orphan] = None
        self._by_parent.setdefault(parent, {})[orphan] = None
        self.size += orphan.size
        while self.size > max_bytes and len(self._oldest_first) > 1:
            self._drop(next(iter(self._oldest_first)))

    def remove(self, event: Removed) -> None:
        by_hash = self._by_group_and_hash.get(event.group, {})
        for block_hash in event.hashes:
            if orphan := by_hash.pop(block_hash, None):
                orphan.removed.append(block_hash)
                if len(orphan.removed) == len(orphan.event.hashes):
                    self._drop(orphan)

    def has_children(self, hashes: Iterable[int]) -> bool:
        return not self._by_parent.keys().isdisjoint(hashes)

    def take_children(self, hashes: Iterable[int]) -> list[Orphan]:
        """Gives up the events that follow any of these blocks."""
        children = [each for parent in self._by_parent.keys() & hashes for each in self._by_parent[parent]]
        for orphan in children:
            self._drop(orphan)
        return children

    def ancestry(self, group: int, block_hash: int) -> tuple[Orphan, int] | None:
        """The first kept event on the way to this block, and the number of blocks from its start to here."""
        by_hash = self._by_group_and_hash[group]
        seen: set[Orphan] = set()
        found, blocks = None, 0
        while (orphan := by_hash.get(block_hash)) and orphan not in seen:
            seen.add(orphan)
            blocks += orphan.event.hashes.index(block_hash) + 1
            found, block_hash = (orphan, blocks), orphan.parent
        return found

    def with_parent_block(self, event: Stored, parent: int) -> Stored | None:
        """The event with its parent's tokens in front, so that even a block of output overlaps a prompt."""
        orphan = self._by_group_and_hash[event.group].get(parent)
        if (
            not orphan
            or not orphan.event.tokens
            or any(each.media or each.opaque for each in (event, orphan.event))
        ):
            return None
        step = event.block_size * TOKEN_BYTES
        start = orphan.event.hashes.index(parent) * step
        return replace(event, tokens=orphan.event.tokens[start : start + step] + event.tokens)

    def _drop(self, orphan: Orphan) -> None:
        self.size -= orphan.size
        del self._oldest_first[orphan]
        siblings = self._by_parent[orphan.parent]
        del siblings[orphan]
        if not siblings:
            del self._by_parent[orphan.parent]
        by_hash = self._by_group_and_hash[orphan.event.group]
        for block_hash in orphan.event.hashes:
            if by_hash.get(block_hash) is orphan:
                del by_hash[block_hash]
