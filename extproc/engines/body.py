"""Reads and edits the top-level members of a JSON body. Every other byte stays.

Encoding a body anew could reorder a tool's schema or respell a number, and so change the prompt's tokens.
The engines parse with Python's `json`, which takes more than strict JSON: NaN, a byte order mark, UTF-16.
A body that the quick, strict parser refuses is therefore read with `json` too, and encoded anew if cut.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache

import msgspec
from msgspec import UNSET, Raw

from scorer.prompts.apis.body import has_too_many_keys, has_too_many_values

Members = Mapping[str, Raw]
Changes = Mapping[str, object]
"""The new value of each member, or None to leave it out."""

_OBJECT = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff|[\s\0])*+\{")
_NAME = re.compile(rb'(\s*[{,]\s*)("(?:[^"\\]++|\\.)*+")\s*:\s*')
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
    """New values go at the end. Returns None unless the body is a JSON object that we can take apart."""
    found = None if has_too_many_keys(data) else members(data)
    if found is None:
        return None
    added = {name: value for name, value in changes.items() if value is not None}
    names = changes.keys()
    parts, end = _cut_out(data, found, names) or _uncut(data, found, names) or _rebuild(found, names)
    if added:
        parts += (b"," if len(parts) > 1 else b"", msgspec.json.encode(added)[1:-1])
    return b"".join((*parts, end))


_Pieces = tuple[list[bytes | memoryview | Raw], bytes]
"""The opening brace with the members that stay, and what follows the last member."""


def _uncut(data: bytes, found: Members, names: Collection[str]) -> _Pieces | None:
    """A body in UTF-8 that only gains members stays as it is, strict JSON or not."""
    if not found or not found.keys().isdisjoint(names) or 0 in data[:4]:
        return None
    end = data.rindex(b"}")
    return [data[:1], memoryview(data)[1:end]], data[end:]


def _cut_out(data: bytes, found: Members, names: Collection[str]) -> _Pieces | None:
    """Returns None for a body that repeats a name, or is not strict JSON."""
    parts: list[bytes | memoryview | Raw] = []
    view, at = memoryview(data), 0
    for name, value in found.items():
        before = _NAME.match(data, at)
        if not before or not data.startswith(value, before.end()):
            return None
        parts = parts or [before[1]]
        at = before.end() + len(value)
        if name not in names:
            parts.append(view[before.start(1 if len(parts) > 1 else 2) : at])
    return (parts, data[at:]) if parts and _END.fullmatch(data, at) else None


def _rebuild(found: Members, names: Collection[str]) -> _Pieces:
    parts: list[bytes | memoryview | Raw] = []
    for name, value in found.items():
        if name not in names:
            parts += (b",", json.dumps(name).encode(), b":", value)
    return [b"{", *parts[1:]], b"}"
