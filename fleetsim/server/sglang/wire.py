"""KV events in SGLang's wire format."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from fleetsim.server.settings import FakeSettings
from scorer.events import Event, Removed, Stored


def encode_pages(events: Sequence[Event], settings: FakeSettings, rank: int = 0) -> bytes:
    maps = [_fields(event, settings) for event in events]
    encoded = [list(fields.values()) for fields in maps] if settings.old_release else maps
    return msgspec.msgpack.encode([time.time(), encoded, rank])


def _signed(page_hash: int) -> int:
    """Only the low 64 bits go out. The others tell the request's `extra_key`, which events do not show."""
    return (page_hash + 2**63) % 2**64 - 2**63


def _fields(event: Event, settings: FakeSettings) -> dict[str, Any]:
    """Keys are in the order of the array encoding."""
    if isinstance(event, Removed):
        return {"type": "BlockRemoved", "block_hashes": [*map(_signed, event.hashes)], "medium": "GPU"}
    if not isinstance(event, Stored):
        return {"type": "AllBlocksCleared"}
    fields = {
        "type": "BlockStored",
        "block_hashes": [*map(_signed, event.hashes)],
        "parent_block_hash": None if event.parent is None else _signed(event.parent),
        "token_ids": memoryview(event.tokens).cast("I").tolist(),
        "block_size": event.block_size,
        "lora_id": None,
        "medium": "GPU",
    }
    named = {"cache_salt": event.salt, "session_id": event.session_id, "lora_name": event.adapter}
    return fields | {key: value for key, value in named.items() if value and not settings.old_release}
