"""Names a conversation by its leading messages, which all its turns share. It needs no tokenizer.

The name only steers a request, so it is made from samples of the text, and costs the same for any length.
It is the same in every process, so that replicas choose the same version of a model for it.
"""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

_LISTS = ("messages", "input")
_TEXTS = ("prompt", "text")
# Requests that differ in one of these share no cache, or no prefix.
_SETTINGS = ("model", "cache_salt", "extra_key", "lora_path", "system", "instructions")
_OPENING_ROLES = ("system", "developer", "user")
# From turn to turn, clients move their cache marks, and wrap a text in a part or in a message.
_WRAPPING = frozenset(("cache_control", "type", "role"))
_MAX_MESSAGES = _MAX_PARTS = 8
_MAX_DEPTH = 5
_SAMPLED_CHARS = 256
# A bare prompt has no messages, so its start stands for them.
_PROMPT_CHARS = 1024
_MAX_SKIMMED_BYTES = 4 << 20

# It checks that the body is JSON, but builds none of its values.
_skim_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


def conversation_of(fields: Mapping[str, Any]) -> int | None:
    """Hashes the messages before the first answer. Returns None for a body that has no prompt."""
    texts = _sampled(_cut_at_answer(fields)[0], [])
    texts = texts or [text[:_PROMPT_CHARS] for name in _TEXTS if type(text := fields.get(name)) is str]
    if not texts:
        return None
    for name in _SETTINGS:
        if name in fields:
            texts += _sampled(fields[name], [name])
    return xxh3_64_intdigest("\0".join(texts).encode(errors="surrogatepass"))


def first_answer_of(fields: Mapping[str, Any]) -> int | None:
    """A hash that tells apart conversations which open alike. It is None for a first turn."""
    answer = _cut_at_answer(fields)[1]
    return None if answer is None else hash(tuple(_sampled(answer, [])))


def leading_fields(members: Mapping[str, msgspec.Raw]) -> dict[str, object]:
    """As much as those two need of a body that we had no time to parse."""
    names = members.keys() & {*_LISTS, *_TEXTS, *_SETTINGS}
    if sum(len(members[name]) for name in names) > _MAX_SKIMMED_BYTES:
        return {}
    try:
        return {name: _leading(members[name]) for name in names}
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return {}


def _leading(value: msgspec.Raw) -> object:
    if memoryview(value)[0] == ord("["):
        return [msgspec.json.decode(each) for each in _skim_list(value)[:_MAX_MESSAGES]]
    return msgspec.json.decode(value)


def _cut_at_answer(fields: Mapping[str, Any]) -> tuple[object, object]:
    """Returns the opening, and the first answer or None. A greeting before any question is no answer."""
    messages, is_asked = fields.get("messages") or fields.get("input"), False
    if type(messages) is not list:
        return messages, None
    for at, message in enumerate(messages[:_MAX_MESSAGES]):
        if type(message) is not dict or (is_asked and message.get("role") not in _OPENING_ROLES):
            return messages[:at], message
        is_asked |= message.get("role") == "user"
    return messages, None


def _sampled(value: object, texts: list[str], depth: int = _MAX_DEPTH) -> list[str]:
    """Adds a sample of each text in the value to `texts`, and returns that list."""
    if type(value) is str:
        texts.append(f"{len(value)}:{value[:_SAMPLED_CHARS]}{value[-_SAMPLED_CHARS:]}")
    elif depth and type(value) is list:
        for each in value[:_MAX_PARTS]:
            _sampled(each, texts, depth - 1)
    elif depth and type(value) is dict:
        for name, each in islice(value.items(), _MAX_PARTS):
            if name not in _WRAPPING:
                _sampled(each, texts, depth - 1)
    return texts
