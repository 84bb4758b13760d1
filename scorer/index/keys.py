"""Block hashing. Every key in the index, for a request or for an event, is made here.

A block's key is a hash of its token ids, seeded with its parent's key, so one key stands for a whole prefix.
The engine's own hashes are never recomputed, so its seed and algorithm do not matter.
"""

import secrets
import struct
from collections.abc import Iterator, Mapping, Sequence

from xxhash import xxh3_64_intdigest

from scorer.request import Request, TokenIds

TOKEN_BYTES = 4
# With its length, this many last tokens identify a prefix well enough to count its requests.
_PREFIX_NAME_TOKENS = 256
# The seed is secret, so that a client cannot craft a salt or a block that collides with another client's.
_SEED = secrets.randbits(64)

key_of = xxh3_64_intdigest
"""`key_of(tokens, parent)` is the key of the tokens after `parent`. A wrapper would double its cost."""


def root_key(adapter: str | None, salt: str | None) -> int:
    """The parent of block 0. An adapter and a salt of the same name give different keys."""
    if adapter is None and salt is None:
        return _SEED
    return key_of(ascii((adapter, salt)).encode(), _SEED)


def chain(
    parent: int, tokens: bytes | memoryview, block_size: int, opaque: Mapping[int, bytes] | None = None
) -> list[int]:
    """One key for each full block of `tokens`."""
    blocks = _blocks_of(tokens, block_size)
    key = parent
    if not opaque:
        return [key := key_of(block, key) for (block,) in blocks]
    return [key := key_of(block + opaque.get(at, b""), key) for at, (block,) in enumerate(blocks)]


def count_equal(parent: int, tokens: memoryview, block_size: int, keys: Sequence[int]) -> int:
    """How many leading blocks of `tokens` have these keys. It stops hashing at the first that differs."""
    equal = 0
    for (block,), known in zip(_blocks_of(tokens, block_size), keys, strict=False):
        if (parent := key_of(block, parent)) != known:
            break
        equal += 1
    return equal


def key_at(tokens: TokenIds, start: int, block_size: int, parent: int) -> int | None:
    """The key of the block that begins at token `start`, or None if the tokens do not fill it."""
    if start + block_size > len(tokens):
        return None
    return key_of(tokens.data.cast("B")[start * TOKEN_BYTES : (start + block_size) * TOKEN_BYTES], parent)


def prefix_name(request: Request, length: int) -> int:
    """A cheap identifier for the first `length` tokens of the request, whatever the block size."""
    end = request.prompts[-1].tokens[max(0, length - _PREFIX_NAME_TOKENS) : length]
    return key_of(end.data, root_key(request.adapter, request.salt) ^ length)


def _blocks_of(tokens: bytes | memoryview, block_size: int) -> Iterator[tuple[bytes]]:
    """The full blocks. `struct` cuts them faster than slicing does."""
    step = block_size * TOKEN_BYTES
    return struct.iter_unpack(f"{step}s", tokens[: len(tokens) - len(tokens) % step])
