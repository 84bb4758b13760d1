"""Encodes the parts of a rendered prompt: its text, its special tokens and its media items."""

import sys
from collections.abc import Sequence

import numpy as np

from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import MAX_MEDIA_ITEMS, Media, Part
from scorer.prompts.tokenizer.encoder import CHARS_PER_TOKEN, Encoder
from scorer.request import MediaItem, Prompt

TOKENS_PER_MEDIA_ITEM = 500
"""A guess that only weighs on load. Models use from dozens to thousands."""


def encode_parts(
    parts: Sequence[Part],
    encoder: Encoder,
    add_special_tokens: bool,
    salt: str | None,
    budget: Budget,
    max_chars: int,
) -> Prompt:
    """Only the first `max_chars` characters are encoded. The length of the rest is estimated."""
    if len(parts) == 1 and isinstance(text := parts[0], str):
        known = max_chars if len(text) > max_chars else None
        return encoder.encode(text, add_special_tokens, salt, budget, known)
    items = [part for part in parts if isinstance(part, Media)]
    fingerprints = [item.fingerprint for item in items if item.fingerprint is not None]
    follows_media = len(fingerprints) == len(items) <= MAX_MEDIA_ITEMS
    # The ids before the first item, and then those after each item.
    runs = [[encoder.ids_before if add_special_tokens else b""]]
    unknown = 0
    for at, part in enumerate(parts):
        if isinstance(part, int):
            runs[-1].append(part.to_bytes(4, sys.byteorder))
        elif isinstance(part, str):
            known = max_chars if len(part) > max_chars else None
            if known is None and items and not follows_media and not encoder.is_plain:
                known = len(part)  # The text that follows is uncertain, and could change the last word's ids.
            max_chars = max(max_chars - len(part), 0)
            ids, unknown = encoder.encode_part(part, salt, budget, known, at > 0)
            runs[-1].append(ids)
        elif follows_media:
            runs.append([])
        else:
            unknown = 1
        if unknown:
            unknown += sum(_estimated_tokens(part) for part in parts[at + 1 :])
            break
    if add_special_tokens and not unknown:
        runs[-1].append(encoder.ids_after)
    first, *following = (np.frombuffer(b"".join(run), np.uint32) for run in runs)
    media = () if unknown else tuple(map(MediaItem, fingerprints, following))
    return Prompt(first, unknown + sum(map(len, following)) + len(items) * TOKENS_PER_MEDIA_ITEM, media)


def _estimated_tokens(part: Part) -> int:
    return len(part) // CHARS_PER_TOKEN if isinstance(part, str) else 1
