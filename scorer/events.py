"""Changes to one engine's cache, free of any wire format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

GPU = "gpu"


class Attention(Enum):
    """Which of a prefix's blocks a cache group must hold for a hit."""

    FULL = "all of them"
    WINDOW = "those in the last window"
    STATE = "the last one"
    UNRELATED = "none"


@dataclass(slots=True)
class Stored:
    hashes: Sequence[int]
    """The engine's own handles, as unsigned 64-bit numbers."""
    parent: int | None
    tokens: bytes
    """Native uint32 ids of the whole range. Empty when the event names known hashes only."""
    block_size: int
    adapter: str | None = None
    salt: str | None = None
    opaque: Mapping[int, bytes] | None = None
    """By position in `hashes`: what a block depends on besides tokens, such as an image."""
    tier: str = GPU
    group: int = 0
    attention: Attention = Attention.FULL
    window: int = 0


@dataclass(slots=True)
class Removed:
    hashes: Sequence[int]
    tier: str = GPU
    group: int = 0


@dataclass(slots=True)
class Cleared:
    pass


Event = Stored | Removed | Cleared
