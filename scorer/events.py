"""Changes to one engine's cache, free of any wire format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

GPU = "gpu"


class Attention(Enum):
    """Which of a prefix's blocks a cache group must hold for a hit."""

    FULL = "all of them"
    WINDOW = "those in the last window"
    STATE = "the last one"
    UNRELATED = "none"


class MediaRange(NamedTuple):
    """Where an image, a sound or a video lies, in tokens from the start of an event's range."""

    identifier: str
    start: int
    """Negative if the item began before this event."""
    listed_until: int
    """The end of the last block that lists the item. The engine does not send the item's own end."""


@dataclass(slots=True)
class Stored:
    """The engine cached these blocks. A window or Mamba group lists only the hashes that it keeps."""

    hashes: Sequence[int]
    """The engine's own handles, as unsigned 64-bit numbers."""
    parent: int | None
    tokens: bytes
    """Native uint32 ids of the whole range. Empty when the event names known hashes only."""
    block_size: int
    adapter: str | None = None
    salt: str | None = None
    opaque: Mapping[int, bytes] | None = None
    """By position in `hashes`: what a block depends on besides tokens and `media`. No request matches it."""
    tier: str = GPU
    group: int = 0
    attention: Attention = Attention.FULL
    window: int = 0
    media: Sequence[MediaRange] = ()
    session_id: str | None = None
    """That of the request which stored the blocks."""
    lookahead: bytes = b""
    """The ids after the range, where speculative decoding makes each hash cover that many more."""
    is_chunk: bool = False
    """Whether an offload tier can load these blocks only all together."""
    is_radix: bool = False
    """Whether the engine keeps a radix tree, as SGLang does. Every event of it names the salt."""


@dataclass(slots=True)
class Removed:
    """The engine evicted one copy of each of these blocks."""

    hashes: Sequence[int]
    tier: str = GPU
    group: int = 0


@dataclass(slots=True)
class Cleared:
    """The engine emptied its cache."""


Event = Stored | Removed | Cleared
