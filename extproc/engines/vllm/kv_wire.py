"""vLLM's KV event payloads, in every encoding from 0.9 on, turned into the scorer's events."""

import struct
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, ClassVar

import msgspec

from scorer.events import GPU, Attention, Cleared, Event, MediaRange, Removed, Stored

_Hash = int | bytes
_UINT64 = (1 << 64) - 1
_MAX_BLOCK_SIZE = 1 << 20

_ATTENTION = {
    "sliding_window": Attention.WINDOW,
    "sliding_window_mla": Attention.WINDOW,
    "mamba": Attention.STATE,
    # Its events do not give the chunk size. To demand every block errs low.
    "chunked_local_attention": Attention.FULL,
    # These hold no prompt blocks.
    "encoder_only_attention": Attention.UNRELATED,
    "cross_attention": Attention.UNRELATED,
}


# Field order is that of the array encoding.
class BlockStored(msgspec.Struct, tag=True, gc=False):
    kind: ClassVar[str] = "stored"
    block_hashes: list[_Hash]
    parent_block_hash: _Hash | None = None
    token_ids: tuple[int, ...] | None = None
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: Any = None
    session_id: str | None = None
    lookahead_token_ids: list[tuple[int, ...]] | None = None


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    kind: ClassVar[str] = "removed"
    block_hashes: list[_Hash]
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None


class AllBlocksCleared(msgspec.Struct, tag=True, gc=False):
    kind: ClassVar[str] = "cleared"
    medium: ClassVar[None] = None
    locality: ClassVar[None] = None
    group_idx: ClassVar[None] = None


class _StoredArray(BlockStored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(BlockRemoved, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(AllBlocksCleared, tag="AllBlocksCleared", array_like=True):
    pass


class _Envelope(msgspec.Struct, array_like=True):
    ts: float
    events: list[msgspec.Raw]
    rank: int | None = None


class _MapBatch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    rank: int | None = None


_decode_map_batch = msgspec.msgpack.Decoder(_MapBatch).decode
_decode_envelope = msgspec.msgpack.Decoder(_Envelope).decode
_decode_map = msgspec.msgpack.Decoder(BlockStored | BlockRemoved | AllBlocksCleared).decode
_decode_array = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray).decode
_kind_and_tier = attrgetter("kind", "medium", "locality", "group_idx")
_block_hashes = attrgetter("block_hashes")
_KNOWN_TYPES = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
_BAD_INPUT = (msgspec.MsgspecError, struct.error, ValueError, TypeError, OverflowError, RecursionError)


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


def decode_batch(payload: bytes) -> Batch:
    counts: dict[str, int] = {}
    try:
        whole = _decode_map_batch(payload)
        return Batch(whole.ts, whole.rank, _events(whole.events, counts), counts)
    except _BAD_INPUT:
        pass  # The older encoding, or an event that we must skip.
    try:
        envelope = _decode_envelope(payload)
    except _BAD_INPUT as error:
        raise MalformedBatch from error
    wires = []
    lost_removal = False
    for raw in envelope.events:
        try:
            first_byte = memoryview(raw)[0]
            is_array = first_byte >> 4 == 0x9 or first_byte in (0xDC, 0xDD)
            wires.append(_decode_array(raw) if is_array else _decode_map(raw))
        except _BAD_INPUT:
            name = _type_of(raw)
            kind = "malformed" if name is None or name in _KNOWN_TYPES else "unknown"
            lost_removal |= kind == "malformed" and name != "BlockStored"
            counts[kind] = counts.get(kind, 0) + 1
    return Batch(envelope.ts, envelope.rank, _events(wires, counts), counts, lost_removal)


def _events(
    wires: list[BlockStored | BlockRemoved | AllBlocksCleared], counts: dict[str, int]
) -> list[Event]:
    events: list[Event] = []
    # vLLM sends one hash a removal; the index is faster with many.
    for (kind, medium, locality, group), alike in groupby(wires, _kind_and_tier):
        members: list[Any] = list(alike)
        if kind == "removed":
            hashes = list(chain.from_iterable(map(_block_hashes, members)))
            events.append(Removed(_hashes(hashes), _tier(medium, locality), group or 0))
            counts[kind] = counts.get(kind, 0) + len(members)
            continue
        for wire in members:
            try:
                events.append(_stored(wire) if kind == "stored" else Cleared())
                counts[kind] = counts.get(kind, 0) + 1
            except _BAD_INPUT:
                counts["malformed"] = counts.get("malformed", 0) + 1
    return events


def _stored(wire: BlockStored) -> Stored:
    if not 0 <= wire.block_size <= _MAX_BLOCK_SIZE:
        raise ValueError("block size")
    tokens = wire.token_ids or ()
    adapter = wire.lora_name
    if adapter is None and wire.lora_id is not None:
        # Before vLLM 0.14 an adapter has only a number, which no request can name.
        adapter = f"\0{wire.lora_id}"
    event = Stored(
        _hashes(wire.block_hashes),
        None if wire.parent_block_hash is None else _hash(wire.parent_block_hash),
        _packer(len(tokens)).pack(*tokens),
        wire.block_size,
        adapter,
        tier=_tier(wire.medium, wire.locality),
        group=wire.group_idx or 0,
        attention=_ATTENTION.get(wire.kv_cache_spec_kind or "", Attention.FULL),
        window=wire.kv_cache_spec_sliding_window or 0,
        session_id=wire.session_id,
    )
    if event.tier != GPU:
        event.is_chunk = True  # Every offload connector sends one event for each chunk.
    if wire.lookahead_token_ids:
        last = wire.lookahead_token_ids[-1]
        event.lookahead = _packer(len(last)).pack(*last)
    if wire.extra_keys and any(wire.extra_keys):
        _read_extra_keys(wire.extra_keys, wire.lora_name, event)
    return event


def _read_extra_keys(extra_keys: list[list[Any] | None], adapter: str | None, event: Stored) -> None:
    """The items carry no tags: the adapter is first, a pair is media, a string in block 0 the salt."""
    opaque = {}
    ends: dict[tuple[str, int], int] = {}
    size = event.block_size
    # Where only some blocks are listed, an offset in one of them locates nothing.
    lists_all = len(event.tokens) == len(extra_keys) * size * 4
    for position, items in enumerate(extra_keys):
        if items and adapter is not None and items[0] == adapter:
            items = items[1:]
        if items and position == 0 and event.parent is None:
            salts = [item for item in items if isinstance(item, str)]
            if salts:
                event.salt = salts[-1]
                items.remove(event.salt)
        others = []
        for item in items or ():
            match item:
                case [str(identifier), int(offset)] if lists_all:
                    ends[identifier, position * size + offset] = (position + 1) * size
                case _:
                    others.append(item)
        if others:
            opaque[position] = msgspec.msgpack.encode(others)
    event.opaque = opaque
    event.media = [MediaRange(*item, end) for item, end in ends.items()]


def _hashes(hashes: list[Any]) -> list[int]:
    try:
        if not hashes or min(hashes) >= 0:
            return hashes
    except TypeError:
        pass
    return [_hash(each) for each in hashes]


def _hash(value: _Hash) -> int:
    """vLLM's integer form is the last 8 bytes of the digest. Release 0.9 sent signed numbers."""
    return int.from_bytes(value[-8:]) if isinstance(value, bytes) else value & _UINT64


@lru_cache(maxsize=64)
def _tier(medium: str | None, locality: str | None) -> str:
    tier = (medium or GPU).lower()[:32]
    return f"remote {tier}" if locality == "REMOTE" else tier


@lru_cache(maxsize=256)
def _packer(count: int) -> struct.Struct:
    return struct.Struct(f"={count}I")


def _type_of(raw: msgspec.Raw) -> str | None:
    try:
        event = msgspec.msgpack.decode(raw)
        name = event["type" if isinstance(event, dict) else 0]
    except (*_BAD_INPUT, LookupError):
        return None
    return name if isinstance(event, dict | list) and isinstance(name, str) else None


def rank_of(payload: bytes | memoryview) -> int:
    """The batch's data-parallel rank, or -1 if it cannot be read."""
    try:
        return _decode_envelope(payload).rank or 0
    except _BAD_INPUT:
        return -1
