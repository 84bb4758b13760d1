"""Block hashing. Every key in the index, for a request or for an event, is made here.

A block's key is a hash of its token ids, seeded with its parent's key, so one key stands for a whole prefix.
The engine's own hashes are never recomputed, so its seed and algorithm do not matter.

Two things change what is hashed, in the same way for requests and events:

- All images of one size have the same ids. So the first two ids of a media item are mixed with a hash of the
  engine's identifier for it, its mark. From there on the item is plain tokens to the index.
- With speculative decoding, a block is reused only if the next few tokens are equal too. So every block is
  shifted by that lookahead, and the prompt's first tokens go into the root.
"""

import secrets
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from scorer.events import Stored
from scorer.request import Request, TokenIds

TOKEN_BYTES = 4
# With its length, this many last tokens identify a prefix well enough to count its requests.
_PREFIX_NAME_TOKENS = 256
_MOST_CUT_AT_ONCE = 256
_COMPARED_AT_ONCE = 32
# The seed is secret, so that a client cannot craft a salt or a block that collides with another client's.
_SEED = secrets.randbits(64)

key_of = xxh3_64_intdigest
"""`key_of(tokens, parent)` is the key of the tokens after `parent`. A wrapper would double its cost."""

Announcement = tuple[Stored, int, list[int]]
"""A GPU event that found its place, with the key before its range and the keys of its range."""


class Keying(NamedTuple):
    """How a holder's prompts are cut into keys. Holders that agree on it share their keys."""

    block_size: int
    lookahead: int = 0

    def first_parent(self, root: int, tokens: TokenIds) -> int:
        """What the key of block 0 is chained to."""
        return key_of(tokens[: self.lookahead].data, root) if self.lookahead else root

    def keys_before(self, root: int, tokens: TokenIds, end: int) -> list[int]:
        """The keys of a prompt's blocks before token `end`."""
        shifted = tokens[self.lookahead : end + self.lookahead]
        return chain(self.first_parent(root, tokens), shifted.tobytes(), self.block_size)


def root_key(adapter: str | None, salt: str | None) -> int:
    """The parent of block 0. An adapter and a salt of the same name give different keys."""
    if adapter is None and salt is None:
        return _SEED
    return key_of(ascii((adapter, salt)).encode(), _SEED)


def chain(
    parent: int, tokens: bytes | memoryview, block_size: int, opaque: Mapping[int, bytes] | None = None
) -> list[int]:
    """One key for each full block of `tokens`."""
    key = parent
    if not opaque:
        return [key := key_of(block, key) for block in _blocks_of(tokens, block_size)]
    blocks = enumerate(_blocks_of(tokens, block_size))
    return [key := key_of(block + opaque.get(at, b""), key) for at, block in blocks]


def event_keys(event: Stored, parent: int, block_size: int) -> list[int]:
    """The keys of the event's whole range. For an event that starts a prompt, `parent` is the root key."""
    if not event.media and not event.lookahead:
        return chain(parent, event.tokens, block_size, event.opaque)
    tokens = event_tokens(event)
    keying = Keying(block_size, len(event.lookahead) // TOKEN_BYTES)
    if event.parent is None:
        parent = keying.first_parent(parent, tokens)
    return chain(parent, tokens[keying.lookahead :].tobytes(), block_size, event.opaque)


def event_tokens(event: Stored) -> TokenIds:
    """The event's ids with their lookahead, and with its media marked."""
    tokens = np.frombuffer(event.tokens + event.lookahead, np.uint32)
    return marked(tokens, [(each.start, mark_of(each.identifier)) for each in event.media])


def mark_of(identifier: str) -> int:
    return key_of(ascii(identifier).encode(), _SEED)


def marked(tokens: TokenIds, marks: Iterable[tuple[int, int]]) -> TokenIds:
    """A copy of the tokens in which each (start, mark) is mixed into the two ids from `start` on."""
    tokens = tokens.copy()
    for start, mark in marks:
        for at, half in enumerate(divmod(mark, 1 << 32), start):
            if 0 <= at < len(tokens):
                tokens[at] ^= half
    return tokens


def count_equal(parent: int, tokens: memoryview, block_size: int, keys: Sequence[int]) -> int:
    """How many leading blocks of `tokens` have these keys. It stops hashing soon after one differs."""
    step = block_size * TOKEN_BYTES
    tokens = tokens.cast("B")
    total, equal, count = min(len(tokens) // step, len(keys)), 0, 4
    while count := min(count, total - equal):
        blocks, key = _cutter(step, count)(tokens, equal * step), parent
        for block in blocks:
            key = key_of(block, key)
        # Keys are chained: where the last ones are equal, so are all before them.
        if key != keys[equal + count - 1]:
            for block in blocks:
                if (parent := key_of(block, parent)) != keys[equal]:
                    return equal
                equal += 1
            break
        parent, equal, count = key, equal + count, _COMPARED_AT_ONCE
    return equal


def key_at(tokens: memoryview, start: int, block_size: int, parent: int) -> int | None:
    """The key of the ids from `start` on, or None if they do not fill a block. `tokens` is a view of ids."""
    end = start + block_size
    return key_of(tokens[start:end], parent) if end <= len(tokens) else None


def prefix_name(request: Request, length: int) -> int:
    """A cheap identifier for the first `length` tokens of the request, whatever the block size."""
    end = request.prompts[-1].tokens[max(0, length - _PREFIX_NAME_TOKENS) : length]
    return key_of(end.data, root_key(request.adapter, request.salt) ^ length)


def _blocks_of(tokens: bytes | memoryview, block_size: int) -> Sequence[bytes]:
    """The full blocks. `struct` cuts them faster than slicing does."""
    step = block_size * TOKEN_BYTES
    count = len(tokens) // step
    if count <= _MOST_CUT_AT_ONCE:
        return _cutter(step, count)(tokens)
    most = _MOST_CUT_AT_ONCE * step
    blocks: list[bytes] = []
    for start in range(0, len(tokens), most):
        blocks += _blocks_of(memoryview(tokens)[start : start + most], block_size)
    return blocks


@lru_cache(maxsize=1024)
def _cutter(step: int, count: int) -> Callable[..., tuple[bytes, ...]]:
    return struct.Struct(f"{step}s" * count).unpack_from
