"""The images, sounds and videos of a chat. They are recognised by a hash, and never opened or fetched."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import xxhash

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.settings import Json

MODALITIES = {
    **dict.fromkeys(("image_url", "input_image", "image_pil", "image_embeds"), "image"),
    **dict.fromkeys(("audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video_url", "video_embeds"), "video"),
    "prompt_embeds": "embeds",
}
STAND_INS = {"image": "\U0010fff0", "audio": "\U0010fff1", "video": "\U0010fff2", "embeds": "\U0010fff3"}
"""Private-use characters that take the place of a marker which only the engine knows."""
MAX_MEDIA_ITEMS = 64
"""In a prompt with more, the known ids end at the first."""
# With a secret seed, a client cannot make an item that has the fingerprint of another client's item.
_SEED = secrets.randbits(64)


@dataclass(slots=True)
class Media:
    """The place of an item in a rendered prompt."""

    fingerprint: int | None
    """None if the item cannot be recognised or its place is uncertain. The known ids then end here."""


Part = str | int | Media
"""A rendered prompt is a list of these: text to encode, the id of a special token, or an item."""


def modality_of(part: Json) -> str | None:
    kind = part.get("type")
    if kind is None or part.get("uuid") is not None:
        kind = next((key for key in MODALITIES if key in part), kind)
    return MODALITIES.get(kind)  # type: ignore[arg-type]


def count_media(message: Json) -> int:
    """Count the items in a message as the client sent it. A part of any type counts if it has a media key."""
    content = message.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    items = sum(part.get("type") in MODALITIES or not MODALITIES.keys().isdisjoint(part) for part in parts)
    return items + isinstance(message.get("reasoning") or message.get("reasoning_content"), dict)


def media_of(part: Json, chat: ChatRequest) -> Media:
    """Hash all that decides how the engine processes the item. The API that carried it does not count."""
    modality = modality_of(part)
    if modality == "embeds":
        return Media(None)
    uuid = part.get("uuid")
    source = next((part[key] for key in MODALITIES if key in part), None) if uuid is None else uuid
    if isinstance(source, dict):
        source = source.get("url", source)
    setup = [modality, uuid is None, chat.mm_processor_kwargs, chat.media_io_kwargs]
    return Media(fingerprint_of(setup, source))


def fingerprint_of(setup: object, source: object) -> int:
    digest = xxhash.xxh3_64(json.dumps(setup).encode(), _SEED)
    digest.update((source if isinstance(source, str) else json.dumps(source)).encode(errors="surrogatepass"))
    return digest.intdigest()


def split_at_markers(
    text: str, markers: Mapping[str, str], items: Sequence[Json], chat: ChatRequest
) -> list[Part] | None:
    """Put each item in the place of its modality's next marker, as vLLM does.

    Returns None unless the text has exactly one marker for each item.
    """
    waiting: dict[str, list[Json]] = {}
    for item in reversed(items):
        waiting.setdefault(markers.get(modality_of(item) or "", ""), []).append(item)
    if not all(marker and text.count(marker) == len(each) for marker, each in waiting.items()):
        return None
    pieces = re.split(f"({'|'.join(map(re.escape, waiting))})", text)
    if len(pieces) != 2 * len(items) + 1:
        return None
    return [media_of(waiting[piece].pop(), chat) if at % 2 else piece for at, piece in enumerate(pieces)]


def end_at_first_item(text: str, position: int, count: int) -> list[Part]:
    """The parts of a prompt with `count` items, whose text is certain only up to `position`."""
    return [text[:position], *[Media(None)] * count, text[position:]]
