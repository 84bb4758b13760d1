"""Finds the small blocks that two prompts share inside one of the holder's blocks.

Theory of operation

A window that is no multiple of the holder's block keeps only the last parts of its first block. Another
prompt, which diverges inside that block, may have stored the parts before them. The engine then holds the
block whole, though no event listed it so. To see that, each part gets a key from the block's tokens up to
the part's end. Parts with equal keys have the same engine hash.

Invariant: a key is kept exactly while a block that has it is kept.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from scorer.index.keys import TOKEN_BYTES, Announcement, Keying, event_tokens, key_of

MAX_BLOCKS_A_PART = 256


class Part(NamedTuple):
    """A small block's place: the position of the holder's block, and its number within that block."""

    position: int
    number: int


class PartKeys:
    """Gives the keys of the parts of the blocks that a batch has announced."""

    def __init__(self, announcements: Iterable[Announcement], keying: Keying, part_size: int) -> None:
        self._block_bytes = keying.block_size * TOKEN_BYTES
        self._part_bytes = part_size * TOKEN_BYTES
        self._blocks: dict[int, tuple[memoryview, int, int]] = {}
        for event, parent, keys in announcements:
            if not event.opaque:
                tokens = event_tokens(event)
                first = keying.first_parent(parent, tokens) if event.parent is None else parent
                shifted = memoryview(tokens[keying.lookahead :].tobytes())
                for at, (before, key) in enumerate(zip([first, *keys], keys, strict=False)):
                    self._blocks[key] = shifted, at * self._block_bytes, before

    def of(self, block_key: int) -> tuple[int, ...]:
        """A key for each part but the last, which has the block's hash. An unknown block has none."""
        if block_key not in self._blocks:
            return ()
        tokens, start, before = self._blocks[block_key]
        ends = range(start + self._part_bytes, start + self._block_bytes, self._part_bytes)
        return tuple([key_of(tokens[start:end], before) for end in ends])


class SharedParts:
    """The part keys of the blocks that one group holds some parts of."""

    def __init__(self) -> None:
        self._keys_by_block: dict[int, tuple[int, ...]] = {}
        self._blocks_by_key: dict[int, tuple[int, ...]] = {}
        self._hash_by_key: dict[int, int] = {}

    def implied_by(
        self, placed: Sequence[tuple[int, Part]], keys_at: Callable[[int], tuple[int, ...]]
    ) -> list[tuple[int, Part]]:
        """The other parts that these hashes fill, and the earlier hashes that fill parts of their blocks."""
        implied = []
        for position in {part.position for _, part in placed}:
            if position not in self._keys_by_block and (keys := keys_at(position)):
                self._keys_by_block[position] = keys
                for number, key in enumerate(keys):
                    others = self._blocks_by_key.get(key, ())
                    self._blocks_by_key[key] = (*others[1 - MAX_BLOCKS_A_PART :], position)
                    if key in self._hash_by_key:
                        implied.append((self._hash_by_key[key], Part(position, number)))
        for block_hash, (position, number) in placed:
            keys = self._keys_by_block.get(position, ())
            blocks = self._blocks_by_key.get(keys[number]) if number < len(keys) else None
            if blocks and self._hash_by_key.get(keys[number]) != block_hash:
                self._hash_by_key[keys[number]] = block_hash
                implied += [(block_hash, Part(each, number)) for each in blocks if each != position]
        return implied

    def forget(self, position: int) -> None:
        for key in self._keys_by_block.pop(position, ()):
            if others := tuple([each for each in self._blocks_by_key.pop(key, ()) if each != position]):
                self._blocks_by_key[key] = others
            else:
                self._hash_by_key.pop(key, None)
