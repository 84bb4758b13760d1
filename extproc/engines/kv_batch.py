"""A batch of KV events as vLLM and SGLang both send it: `[time, events, rank]` in msgpack."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import or_
from typing import Any, Generic, TypeVar, get_args

import msgspec
from msgspec.msgpack import Decoder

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


Decode = Callable[[bytes], Batch]
"""Turns one kind of engine's payload into a batch. It may raise `MalformedBatch`."""


class Envelope(msgspec.Struct, Generic[_Wire], array_like=True, gc=False):
    ts: float
    events: list[_Wire]
    rank: int | None = None


class AllBlocksCleared(msgspec.Struct, tag=True, gc=False):
    pass


_decode_envelope = Decoder(Envelope[msgspec.Raw]).decode


class WireReader:
    """Reads the events of a union of structs. Older releases send each as an array of the same fields."""

    def __init__(self, kinds: Any) -> None:
        arrays = [msgspec.defstruct(k.__name__, [], bases=(k,), array_like=True) for k in get_args(kinds)]
        self._whole = Decoder(Envelope[kinds]).decode
        self._from_map, self._from_array = Decoder(kinds).decode, Decoder(reduce(or_, arrays)).decode

    def read(self, payload: bytes) -> tuple[Batch, list[Any]]:
        """The events that it cannot read are counted in the batch, which is still empty."""
        try:
            whole = self._whole(payload)
            return Batch(whole.ts, whole.rank, [], {}), whole.events
        except BAD_INPUT:
            return self._read_one_by_one(payload)

    def _read_one_by_one(self, payload: bytes) -> tuple[Batch, list[Any]]:
        try:
            envelope = _decode_envelope(payload)
        except BAD_INPUT as error:
            raise MalformedBatch from error
        batch, wires = Batch(envelope.ts, envelope.rank, [], {}), []
        for raw in envelope.events:
            try:
                first_byte = memoryview(raw)[0]
                is_array = first_byte >> 4 == 0x9 or first_byte in (0xDC, 0xDD)
                wires.append(self._from_array(raw) if is_array else self._from_map(raw))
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
