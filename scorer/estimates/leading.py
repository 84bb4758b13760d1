"""Names a conversation by its leading messages, which all its turns share. It needs no tokenizer.

The name only steers a request, so it is made from samples of the text, and costs the same for any length.
"""

from collections.abc import Mapping
from itertools import islice, takewhile
from typing import Any

import msgspec

_LISTS = ("messages", "input")
_TEXTS = ("prompt", "text", "input")
# Requests that differ in one of these share no cache, or no prefix.
_SETTINGS = ("model", "cache_salt", "extra_key", "lora_path")
_PREAMBLES = ("system", "instructions")
_OPENING_ROLES = ("system", "developer", "user")
_MAX_MESSAGES = _MAX_PARTS = 8
_MAX_DEPTH = 4
_SAMPLED_CHARS = 256
# A bare prompt has no messages, so its start stands for them.
_PROMPT_CHARS = 1024
_MAX_SKIMMED_BYTES = 4 << 20

# It checks that the body is JSON, but builds none of its values.
_skim_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


def conversation_of(fields: Mapping[str, Any]) -> int | None:
    """Hashes the messages before the first answer. Returns None for a body that has no prompt."""
    start: object = None
    for name in _LISTS:
        if type(messages := fields.get(name)) is list:
            start = start or tuple(map(_sample, takewhile(_opens, messages[:_MAX_MESSAGES])))
    for name in () if start else _TEXTS:
        if type(text := fields.get(name)) is str:
            start = start or text[:_PROMPT_CHARS]
    if not start:
        return None
    settings = [value if type(value := fields.get(name)) is str else None for name in _SETTINGS]
    return hash((start, *settings, *[_sample(fields[name]) for name in _PREAMBLES if name in fields]))


def conversation_in(members: Mapping[str, msgspec.Raw]) -> int | None:
    """The same for a body that we had no time to parse."""
    names = members.keys() & {*_LISTS, *_TEXTS, *_SETTINGS, *_PREAMBLES}
    if sum(len(members[name]) for name in names) > _MAX_SKIMMED_BYTES:
        return None
    try:
        return conversation_of({name: _leading(members[name]) for name in names})
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None


def _leading(value: msgspec.Raw) -> object:
    if memoryview(value)[0] == ord("["):
        return [msgspec.json.decode(each) for each in _skim_list(value)[:_MAX_MESSAGES]]
    return msgspec.json.decode(value)


def _opens(message: object) -> bool:
    return type(message) is dict and message.get("role") in _OPENING_ROLES


def _sample(value: object, depth: int = _MAX_DEPTH) -> object:
    if type(value) is str:
        return len(value), value[:_SAMPLED_CHARS], value[-_SAMPLED_CHARS:]
    if depth and type(value) is list:
        return tuple([_sample(each, depth - 1) for each in value[:_MAX_PARTS]])
    if depth and type(value) is dict:
        # Anthropic's clients move their `cache_control` marks from turn to turn.
        parts = (each for name, each in value.items() if name != "cache_control")
        return tuple([_sample(each, depth - 1) for each in islice(parts, _MAX_PARTS)])
    return None
