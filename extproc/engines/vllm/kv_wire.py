"""vLLM's KV event payloads, in every encoding from 0.9 on, turned into the scorer's events."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from extproc.engines import kv_batch
from extproc.engines.kv_batch import BAD_INPUT, MAX_BLOCK_SIZE, UINT64, AllBlocksCleared, Batch, id_packer
from scorer.events import GPU, Attention, Cleared, MediaRange, Removed, Stored

_Hash = int | bytes
_Unsigned = Annotated[int, msgspec.Meta(ge=0)]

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


# These take only the hashes that vLLM sends by default, which need no conversion.
class _UsualStored(BlockStored, tag="BlockStored"):
    block_hashes: list[_Unsigned]  # type: ignore[assignment]
    parent_block_hash: _Unsigned | None = None


class _UsualRemoved(BlockRemoved, tag="BlockRemoved"):
    block_hashes: tuple[_Unsigned, ...]  # type: ignore[assignment]


_decode_usual_batch = msgspec.msgpack.Decoder(kv_batch.Envelope[_UsualStored | _UsualRemoved]).decode
_read = kv_batch.WireReader(BlockStored | BlockRemoved | AllBlocksCleared).read


def decode_batch(payload: bytes) -> Batch:
    wires: Sequence[Any]
    try:
        usual = _decode_usual_batch(payload)
        batch, wires = Batch(usual.ts, usual.rank, [], {}), usual.events
    except BAD_INPUT:
        batch, wires = _read_any(payload)
    events = batch.events
    stores = stored_tokens = cleared = malformed = 0
    # vLLM sends an event for each block that it evicts. Those in a row become one.
    removed: list[int] | None = None
    medium = group = locality = None
    for wire in wires:
        if isinstance(wire, BlockRemoved):
            if (
                removed is None
                or wire.medium != medium
                or wire.group_idx != group
                or wire.locality != locality
            ):
                removed, medium, group, locality = [], wire.medium, wire.group_idx, wire.locality
                events.append(Removed(removed, _tier(medium, locality), group or 0))
            removed += wire.block_hashes  # type: ignore[arg-type]
        elif isinstance(wire, BlockStored):
            try:
                events.append(_stored(wire))
            except BAD_INPUT:
                malformed += 1
            else:
                removed = None
                stores += 1
                stored_tokens += len(wire.block_hashes) * wire.block_size
        else:
            events.append(Cleared())
            removed = None
            cleared += 1
    if stores:
        batch.counts["stored"], batch.stored_tokens = stores, stored_tokens
    if removals := len(wires) - stores - cleared - malformed:
        batch.counts["removed"] = removals
    if cleared:
        batch.count("cleared", cleared)
    if malformed:
        batch.count("malformed", malformed)
    return batch


def _read_any(payload: bytes) -> tuple[Batch, Sequence[Any]]:
    """Reads every encoding, and turns the hashes into unsigned numbers."""
    batch, wires = _read(payload)
    for wire in wires:
        if not isinstance(wire, AllBlocksCleared):
            wire.block_hashes = [_hash(each) for each in wire.block_hashes]
        if isinstance(wire, BlockStored) and wire.parent_block_hash is not None:
            wire.parent_block_hash = _hash(wire.parent_block_hash)
    return batch, wires


def _stored(wire: Any) -> Stored:
    """Takes a `BlockStored` whose hashes are unsigned numbers."""
    if not 0 <= wire.block_size <= MAX_BLOCK_SIZE:
        raise ValueError("block size")
    tokens = wire.token_ids or ()
    event = Stored(
        wire.block_hashes,
        wire.parent_block_hash,
        id_packer(len(tokens))(*tokens),
        wire.block_size,
        wire.lora_name,
    )
    event.session_id = wire.session_id
    if wire.lora_id is not None and wire.lora_name is None:
        # Before vLLM 0.14 an adapter has only a number, which no request can name.
        event.adapter = f"\0{wire.lora_id}"
    if wire.medium != "GPU" or wire.locality:
        event.tier = _tier(wire.medium, wire.locality)
        event.is_chunk = event.tier != GPU  # Every offload connector sends one event for each chunk.
    if wire.group_idx:
        event.group = wire.group_idx
    if wire.kv_cache_spec_kind in _ATTENTION:
        event.attention = _ATTENTION[wire.kv_cache_spec_kind]
    if wire.kv_cache_spec_sliding_window:
        event.window = wire.kv_cache_spec_sliding_window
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


def _hash(value: _Hash) -> int:
    """vLLM's integer form is the last 8 bytes of the digest. Release 0.9 sent signed numbers."""
    return int.from_bytes(value[-8:]) if isinstance(value, bytes) else value & UINT64


@lru_cache(maxsize=64)
def _tier(medium: str | None, locality: str | None) -> str:
    tier = (medium or GPU).lower()[:32]
    return f"remote {tier}" if locality == "REMOTE" else tier
