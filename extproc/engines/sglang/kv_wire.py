"""SGLang's KV event payloads, in every encoding from 0.5.9 on, turned into the scorer's events.

SGLang's default page is one token, so it sends 16 times as many hashes as vLLM does. They are copied from the
payload into an array, and never become Python numbers.
"""

import struct
import sys
from array import array
from collections.abc import Sequence
from typing import Any

import msgspec

from extproc.engines import kv_batch
from extproc.engines.kv_batch import BAD_INPUT, MAX_BLOCK_SIZE, UINT64, AllBlocksCleared, Batch, id_packer
from scorer.events import GPU, Cleared, Removed, Stored
from scorer.index.keys import TOKEN_BYTES

_TIERS = {None: GPU, "GPU": GPU, "CPU_PINNED": "cpu", "DISK": "storage", "EXTERNAL": "storage"}
# In msgpack, each of these tags is followed by a number of eight bytes.
_WIDE_TAGS = b"\xcf\xd3"
_ARRAY_HEAD_BYTES = {0xDC: 3, 0xDD: 5, **dict.fromkeys(range(0x90, 0xA0), 1)}
# No vocabulary reaches this id.
_NOT_TEXT = 1 << 31


class _SaltField(msgspec.Struct, gc=False):
    """Release 0.5.19 names the salt so."""

    cache_salt: str | None = None


# Field order is that of the array encoding.
class BlockStored(msgspec.Struct, tag=True, gc=False):
    block_hashes: msgspec.Raw
    parent_block_hash: int | None = None
    token_ids: tuple[int | tuple[int, int], ...] = ()
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    cache_salt: str | _SaltField | None = None
    session_id: str | None = None
    lora_name: str | None = None
    ownership: str | None = None


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    block_hashes: msgspec.Raw
    medium: str | None = None
    ownership: str | None = None


_read = kv_batch.WireReader(BlockStored | BlockRemoved | AllBlocksCleared).read
_decode_numbers = msgspec.msgpack.Decoder(list[int]).decode


def decode_batch(payload: bytes) -> Batch:
    batch, wires = _read(payload)
    chains: list[list[Stored]] = []
    for wire in wires:
        try:
            if isinstance(wire, AllBlocksCleared):
                batch.events.append(Cleared())
                batch.count("cleared")
            elif wire.ownership is not None:
                batch.count("unknown")  # SGLang asks that we skip a storage backend that we do not know.
            elif isinstance(wire, BlockRemoved):
                batch.events.append(Removed(_hashes(wire.block_hashes), _tier(wire.medium)))
                batch.count("removed")
            else:
                event = _stored(wire)
                batch.stored_tokens += len(event.hashes) * event.block_size
                batch.count("stored")
                # Up to 0.5.17 each page has an event of its own.
                if chains and batch.events[-1] is chains[-1][0] and _continues(event, chains[-1][-1]):
                    chains[-1].append(event)
                else:
                    chains.append([event])
                    batch.events.append(event)
        except BAD_INPUT:
            batch.lost_removal |= isinstance(wire, BlockRemoved)
            batch.count("malformed")
    for first, *rest in chains:
        if rest:
            first.hashes = array("Q", [each for event in (first, *rest) for each in event.hashes])
            first.tokens += b"".join([event.tokens for event in rest])
            first.lookahead = rest[-1].lookahead
    return batch


def _stored(wire: BlockStored) -> Stored:
    hashes, salt = _hashes(wire.block_hashes), wire.cache_salt
    ids: Sequence[Any] = wire.token_ids
    if not 0 < wire.block_size <= MAX_BLOCK_SIZE or not 0 < len(ids) == len(hashes) * wire.block_size:
        raise ValueError("the ids do not fill the pages")
    lookahead = b""
    if isinstance(ids[0], tuple):
        # With EAGLE, a page depends on the token after it too, and each id comes paired with the next.
        ids, lookahead = [first for first, _ in ids], _packed(ids[-1][1:])
    return Stored(
        hashes,
        None if wire.parent_block_hash is None else wire.parent_block_hash & UINT64,
        _packed(ids),
        wire.block_size,
        wire.lora_name,
        salt.cache_salt if isinstance(salt, _SaltField) else salt,
        tier=_tier(wire.medium),
        session_id=wire.session_id,
        lookahead=lookahead,
        is_radix=True,
    )


def _continues(event: Stored, last: Stored) -> bool:
    return (
        event.parent == last.hashes[-1]
        and (event.tier, event.block_size, event.session_id) == (last.tier, last.block_size, last.session_id)
        and last.lookahead == event.tokens[: TOKEN_BYTES * bool(event.lookahead)]
    )


def _hashes(raw: msgspec.Raw) -> "array[int]":
    """Signed or not, a hash has the same eight bytes on the wire. Only one in 2³¹ is written shorter."""
    packed = bytearray(raw)
    if head := _ARRAY_HEAD_BYTES.get(packed[0]):
        del packed[:head]
        if not packed[::9].strip(_WIDE_TAGS):
            del packed[::9]
            hashes = array("Q", packed)
            if sys.byteorder == "little":
                hashes.byteswap()
            return hashes
    return array("Q", [each & UINT64 for each in _decode_numbers(raw)])


def _packed(ids: Sequence[int]) -> bytes:
    try:
        return id_packer(len(ids))(*ids)
    except struct.error:
        # An image's ids come from its content and have up to 63 bits. No request can match them.
        return id_packer(len(ids))(
            *[each if each < _NOT_TEXT else each % _NOT_TEXT | _NOT_TEXT for each in ids]
        )


def _tier(medium: str | None) -> str:
    return _TIERS.get(medium) or (medium or GPU).lower()[:32]
