"""vLLM's KV event payloads, in every encoding from 0.9 on, turned into the scorer's events."""

from functools import lru_cache
from typing import Any

import msgspec

from extproc.engines.kv_batch import BAD_INPUT, MAX_BLOCK_SIZE, UINT64, id_packer, read_one_by_one
from extproc.engines.kv_batch import Batch as Batch
from extproc.engines.kv_batch import MalformedBatch as MalformedBatch
from scorer.events import GPU, Attention, Cleared, MediaRange, Removed, Stored

_Hash = int | bytes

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
    block_hashes: list[_Hash]
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None


class AllBlocksCleared(msgspec.Struct, tag=True, gc=False):
    pass


class _StoredArray(BlockStored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(BlockRemoved, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(AllBlocksCleared, tag="AllBlocksCleared", array_like=True):
    pass


class _MapBatch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    rank: int | None = None


_decode_map_batch = msgspec.msgpack.Decoder(_MapBatch).decode
_decode_map = msgspec.msgpack.Decoder(BlockStored | BlockRemoved | AllBlocksCleared).decode
_decode_array = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray).decode


def decode_batch(payload: bytes) -> Batch:
    """Raises `MalformedBatch` if the payload cannot be read at all."""
    try:
        whole = _decode_map_batch(payload)
        batch, wires = Batch(whole.ts, whole.rank, [], {}), whole.events
    except BAD_INPUT:
        batch, wires = read_one_by_one(payload, _decode_map, _decode_array)
    for wire in wires:
        if isinstance(wire, BlockRemoved):
            tier, group = _tier(wire.medium, wire.locality), wire.group_idx or 0
            last = batch.events[-1] if batch.events else None
            if isinstance(last, Removed) and (last.tier, last.group) == (tier, group):
                last.hashes += _hashes(wire.block_hashes)
            else:
                batch.events.append(Removed(_hashes(wire.block_hashes), tier, group))
            batch.count("removed")
        elif isinstance(wire, BlockStored):
            try:
                batch.events.append(_stored(wire))
                batch.stored_tokens += len(wire.block_hashes) * wire.block_size
                batch.count("stored")
            except BAD_INPUT:
                batch.count("malformed")
        else:
            batch.events.append(Cleared())
            batch.count("cleared")
    return batch


def _stored(wire: BlockStored) -> Stored:
    if not 0 <= wire.block_size <= MAX_BLOCK_SIZE:
        raise ValueError("block size")
    tokens = wire.token_ids or ()
    adapter = wire.lora_name
    if adapter is None and wire.lora_id is not None:
        # Before vLLM 0.14 an adapter has only a number, which no request can name.
        adapter = f"\0{wire.lora_id}"
    event = Stored(
        _hashes(wire.block_hashes),
        None if wire.parent_block_hash is None else _hash(wire.parent_block_hash),
        id_packer(len(tokens))(*tokens),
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
        event.lookahead = id_packer(len(last))(*last)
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
    return int.from_bytes(value[-8:]) if isinstance(value, bytes) else value & UINT64


@lru_cache(maxsize=64)
def _tier(medium: str | None, locality: str | None) -> str:
    tier = (medium or GPU).lower()[:32]
    return f"remote {tier}" if locality == "REMOTE" else tier
