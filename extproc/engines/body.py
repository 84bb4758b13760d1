"""Reads and edits the top-level members of a JSON body. Every other byte stays.

Encoding a body anew could reorder a tool's schema or respell a number, and so change the prompt's tokens.
The engines parse with Python's `json`, which takes more than strict JSON: NaN, a byte order mark, UTF-16.
A body that the quick, strict parser refuses is therefore read with `json` too, and encoded anew if cut.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

import msgspec
from msgspec import UNSET, Raw

from scorer.prompts.apis.body import has_too_many_keys, has_too_many_values

Members = Mapping[str, Raw]
Changes = Mapping[str, object]
"""The new value of each member, or None to leave it out."""

_OBJECT = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff|[\s\0])*+\{")
_NAME = re.compile(rb'(\s*[{,]\s*)("(?:[^"\\]++|\\.)*+"\s*:\s*)')
_END = re.compile(rb"\s*\}\s*")
_decode = msgspec.json.Decoder(dict[str, Raw]).decode


def is_object(data: bytes) -> bool:
    """Whether it starts as a JSON object does, in any encoding."""
    return bool(_OBJECT.match(data))


def members(data: bytes, wanted: frozenset[str] = frozenset()) -> Members | None:
    """Returns None unless it is a JSON object. Of one that may have millions, it gives only the `wanted`."""
    if not is_object(data):
        return None
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        if not has_too_many_keys(data):
            return _decode(data)
        found = msgspec.structs.asdict(msgspec.json.decode(data, type=_struct_of(wanted)))
        return {name: value for name, value in found.items() if value is not UNSET}
    with suppress(ValueError, RecursionError):
        if not has_too_many_values(data):
            return {name: Raw(json.dumps(value)) for name, value in json.loads(data).items()}
    return None


@cache
def _struct_of(names: frozenset[str]) -> type[msgspec.Struct]:
    return msgspec.defstruct("Wanted", [(name, Raw, UNSET) for name in names])


def edited(data: bytes, changes: Changes) -> bytes | None:
    """New members go at the end. Returns None unless the body is a JSON object that we can take apart."""
    found = None if has_too_many_keys(data) else members(data)
    if found is None:
        return None
    values: dict[str, Raw | bytes] = {**found}
    for name, value in changes.items():
        if value is None:
            values.pop(name, None)
        else:
            values[name] = value if isinstance(value, Raw) else msgspec.json.encode(value)
    start, labels, end = _spelling(data, found) or (b"{", {}, b"}")
    if not labels and found and found.keys().isdisjoint(changes) and 0 not in data[:4]:
        # A body in UTF-8 that only gains members stays as it is, strict JSON or not.
        at, added = data.rindex(b"}"), {name: value for name, value in changes.items() if value is not None}
        return b"".join((data[:at], b"," * bool(added), msgspec.json.encode(added)[1:-1], data[at:]))
    parts: list[bytes | Raw] = []
    for name, value in values.items():
        comma, label = labels.get(name) or (b",", json.dumps(name).encode() + b":")
        parts += (comma, label, value)
    return b"".join((start, *parts[1:], end))


def _spelling(data: bytes, found: Members) -> tuple[bytes, dict[str, tuple[bytes, bytes]], bytes] | None:
    """The bytes around the values: the opening brace, each member's comma and name, and the closing brace.

    Returns None for a body that repeats a name, or is not strict JSON.
    """
    start, labels, at = b"", {}, 0
    for name, value in found.items():
        before = _NAME.match(data, at)
        if not before or not data.startswith(value, before.end()):
            return None
        labels[name] = before[1] if start else b",", before[2]
        start, at = start or before[1], before.end() + len(value)
    return (start, labels, data[at:]) if start and _END.fullmatch(data, at) else None
