"""A batch of KV events as vLLM and SGLang both send it: `[time, events, rank]` in msgpack."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import msgspec

from scorer.events import Event

MAX_BLOCK_SIZE = 1 << 20
UINT64 = (1 << 64) - 1
BAD_INPUT = (msgspec.MsgspecError, struct.error, ValueError, TypeError, OverflowError, RecursionError)
_KNOWN_TYPES = ("BlockStored", "BlockRemoved", "AllBlocksCleared")

_Wire = TypeVar("_Wire")


class MalformedBatch(Exception):
    """The payload cannot be read at all. It may have removed blocks, so treat it as a lost batch."""


@dataclass(slots=True)
class Batch:
    sent_at: float
    """Unix seconds on the engine's clock."""
    rank: int | None
    events: list[Event]
    counts: dict[str, int]
    """Events by type: stored, removed, cleared, unknown or malformed."""
    lost_removal: bool = False
    """Whether an unreadable event may have removed blocks. Treat such a batch as lost."""
    stored_tokens: int = 0

    def count(self, kind: str, events: int = 1) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + events


class _Envelope(msgspec.Struct, array_like=True):
    ts: float
    events: list[msgspec.Raw]
    rank: int | None = None


_decode_envelope = msgspec.msgpack.Decoder(_Envelope).decode


def read_one_by_one(
    payload: bytes, from_map: Callable[[msgspec.Raw], _Wire], from_array: Callable[[msgspec.Raw], _Wire]
) -> tuple[Batch, list[_Wire]]:
    """Reads events of either encoding. Those that it cannot read are counted in the batch, which is empty."""
    try:
        envelope = _decode_envelope(payload)
    except BAD_INPUT as error:
        raise MalformedBatch from error
    batch, wires = Batch(envelope.ts, envelope.rank, [], {}), []
    for raw in envelope.events:
        try:
            first_byte = memoryview(raw)[0]
            is_array = first_byte >> 4 == 0x9 or first_byte in (0xDC, 0xDD)
            wires.append(from_array(raw) if is_array else from_map(raw))
        except BAD_INPUT:
            name = _type_of(raw)
            kind = "malformed" if name is None or name in _KNOWN_TYPES else "unknown"
            batch.lost_removal |= kind == "malformed" and name != "BlockStored"
            batch.count(kind)
    return batch, wires


def rank_of(payload: bytes | memoryview) -> int:
    """The batch's data-parallel rank, or -1 if it cannot be read."""
    try:
        return _decode_envelope(payload).rank or 0
    except BAD_INPUT:
        return -1


@lru_cache(maxsize=256)
def id_packer(count: int) -> Callable[..., bytes]:
    """Packs so many token ids as `Stored.tokens` has them."""
    return struct.Struct(f"={count}I").pack


def _type_of(raw: msgspec.Raw) -> str | None:
    try:
        event = msgspec.msgpack.decode(raw)
        name = event["type" if isinstance(event, dict) else 0]
    except (*BAD_INPUT, LookupError):
        return None
    return name if isinstance(event, dict | list) and isinstance(name, str) else None
