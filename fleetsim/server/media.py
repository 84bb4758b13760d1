"""What the fake's processor makes of an image, a sound or a video. It opens and fetches nothing."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np

from fleetsim.engine.job import JobItem
from scorer.request import Prompt, TokenIds

_PART_TYPES = ("image_url", "input_image", "image", "audio_url", "input_audio", "video_url")
# No tokenizer has these ids. As in SmolVLM, a run is a few tiles with a separator before each.
_SEPARATOR, _PATCH = 900_001, 900_002
_TILE_TOKENS = 24


def identifiers(value: Any) -> Iterator[str]:
    """One for each media part in a body: its `uuid`, or else a digest of the part."""
    if isinstance(value, dict) and value.get("type") in _PART_TYPES:
        yield str(value.get("uuid") or sha256(msgspec.json.encode(value, order="sorted")).hexdigest())
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from identifiers(each)


def expand(prompt: Prompt, names: list[str]) -> tuple[TokenIds, tuple[JobItem, ...]]:
    """The prompt's ids with a run for each item, and where those runs lie."""
    pieces, items = [prompt.tokens], []
    for item, name in zip(prompt.media, names, strict=True):
        tiles = 1 + sha256(name.encode()).digest()[0] % 4
        run = np.array(([_SEPARATOR] + [_PATCH] * _TILE_TOKENS) * tiles, np.uint32)
        start = sum(map(len, pieces))
        items.append(JobItem(name, start, start + len(run)))
        pieces += run, item.following
    return np.concatenate(pieces), tuple(items)


def placed_items(features: dict[str, Any]) -> tuple[JobItem, ...]:
    """The items of a request whose ids are already expanded."""
    items = [
        JobItem(name, place["offset"], place["offset"] + place["length"])
        for modality, names in features["mm_hashes"].items()
        for name, place in zip(names, features["mm_placeholders"][modality], strict=True)
    ]
    return tuple(sorted(items, key=lambda item: item.start))
