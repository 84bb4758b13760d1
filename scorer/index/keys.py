"""Our own block keys: a hash chained over token ids, the same for requests and for events.

The engine's hashes are never recomputed, so its seed and algorithm do not matter.
"""

import secrets
import struct
from collections.abc import Iterator, Mapping

from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4
digest = xxh3_64_intdigest

# Secret, so that a client cannot craft a salt or a block that collides with another client's.
_SEED = secrets.randbits(64)


def root_key(adapter: str | None, salt: str | None) -> int:
    """The parent of block 0. An adapter and a salt of the same name are different cache lines."""
    if adapter is None and salt is None:
        return _SEED
    return digest(ascii((adapter, salt)).encode(), _SEED)


def blocks_of(tokens: bytes | memoryview, block_size: int) -> Iterator[tuple[bytes]]:
    """The full blocks, faster than slices give them."""
    step = block_size * TOKEN_BYTES
    return struct.iter_unpack(f"{step}s", tokens[: len(tokens) - len(tokens) % step])


def chain(
    parent: int, tokens: bytes | memoryview, block_size: int, opaque: Mapping[int, bytes] | None = None
) -> list[int]:
    """One key for each full block of `tokens`."""
    blocks = blocks_of(tokens, block_size)
    key = parent
    if not opaque:
        return [key := digest(block, key) for (block,) in blocks]
    return [key := digest(block + opaque.get(at, b""), key) for at, (block,) in enumerate(blocks)]
