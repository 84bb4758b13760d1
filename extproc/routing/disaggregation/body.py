"""Takes a client's transfer parameters out of a JSON body, and splices ours in. Every other byte stays.

Encoding a body anew could reorder a tool's schema or respell a number, and so change the prompt's tokens.
The engines parse with Python's `json`, which takes more than strict JSON: NaN, a byte order mark, UTF-16.
A body that the quick, strict parser refuses is therefore read with `json` too.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from extproc.routing.request import Refused

TRANSFER_FIELDS = frozenset(
    (
        *("kv_transfer_params", "ec_transfer_params"),
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"),
        "disagg_prefill_dp_rank",
    )
)
# An engine also finds transfer parameters inside these. Anywhere else, as in a tool's schema, they are text.
_CONTAINERS = frozenset(("sampling_params", "extra_args", "vllm_xargs", "parameters"))
_MAX_DEPTH = 2
_MAX_FIELDS = 1024
_MAY_NAME_ONE = re.compile(rb"_transfer_params|bootstrap_|\\u00[4-7]")
_SPACE = r"[ \t\n\r]*"
_OPENING = re.compile(rf"(?:\xef\xbb\xbf)?{_SPACE}\{{{_SPACE}")
_COLON = re.compile(rf"{_SPACE}:{_SPACE}")
_AFTER_VALUE = re.compile(rf"{_SPACE}(?:\}}|(,){_SPACE})")

_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_value = json.JSONDecoder().raw_decode


@dataclass(frozen=True, slots=True)
class ClientBody:
    """A request's body, with no transfer parameters."""

    data: bytes
    fields: Mapping[str, msgspec.Raw] | None
    """The bytes of each top-level value. None if the body is not a JSON object."""
    is_changed: bool = False

    def spliced(self, added: Mapping[str, object]) -> bytes:
        """The body with more fields at its end."""
        end, view = self.data.rindex(b"}"), memoryview(self.data)
        comma = b"," if self.fields else b""
        return b"".join((view[:end], comma, msgspec.json.encode(added)[1:-1], view[end:]))

    def rebuilt(self, changes: Mapping[str, object]) -> bytes:
        """The body with some fields set, or left out where the change is None. No other value changes."""
        parts: list[bytes | msgspec.Raw] = []
        for name, value in {**(self.fields or {}), **changes}.items():
            if value is not None:
                encoded = value if isinstance(value, msgspec.Raw) else msgspec.json.encode(value)
                parts += (b",", json.dumps(name).encode(), b":", encoded)
        return b"".join((b"{", *parts[1:], b"}"))


def without_transfer_fields(data: bytes) -> ClientBody:
    """Raises `Refused` for a body that may have such fields, and that we cannot read."""
    with suppress(ValueError, RecursionError, msgspec.MsgspecError):
        fields = _top_level(data)
        if len(fields) > _MAX_FIELDS:
            raise _too_many_fields()
        names = set(map(str.lower, fields))
        is_nested = not names.isdisjoint(_CONTAINERS) and _MAY_NAME_ONE.search(data)
        if names.isdisjoint(TRANSFER_FIELDS) and not is_nested:
            return ClientBody(data, fields)
    utf8 = data
    try:
        if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
            utf8 = data.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
        # In Latin-1 each byte is a character. No byte of a longer UTF-8 character means anything to JSON.
        text = utf8.decode("latin-1")
        if not _OPENING.match(text):
            return ClientBody(data, None)
        kept, values = _cleaned(text, 0)
    except (ValueError, RecursionError):
        if _MAY_NAME_ONE.search(utf8):
            raise Refused(400, "unreadable_body", "The request body is not valid JSON.") from None
        return ClientBody(data, None)
    fields = {name: msgspec.Raw(value.encode("latin-1")) for name, value in values.items()}
    return ClientBody(kept.encode("latin-1"), fields, len(kept) != len(text))


class _Member(NamedTuple):
    name: str
    start: int
    value_start: int
    end: int


def _cleaned(text: str, depth: int) -> tuple[str, dict[str, str]]:
    """Returns the text of an object without its transfer fields, and the text of each value that is left."""
    members = list(_members(text))
    if not members:
        return text, {}
    parts, values = [text[: members[0].start]], {}
    for member, following in zip(members, [*members[1:], None], strict=True):
        if member.name.lower() in TRANSFER_FIELDS:
            continue
        value = text[member.value_start : member.end]
        if member.name.lower() in _CONTAINERS and value.startswith("{") and depth < _MAX_DEPTH:
            value, _ = _cleaned(value, depth + 1)
        values[member.name] = value
        separator = text[member.end : following.start] if following else ""
        parts += (text[member.start : member.value_start], value, separator)
    if values:
        del parts[-1]
    return "".join((*parts, text[members[-1].end :])), values


def _members(text: str) -> Iterator[_Member]:
    """Raises `ValueError` unless the text is one JSON object."""
    at = _expect(_OPENING, text, 0).end()
    if text[at:].rstrip(" \t\n\r") == "}":
        return
    for _ in range(_MAX_FIELDS):
        name, name_end = _read_value(text, at)
        if not isinstance(name, str):
            raise ValueError("a name is not a string")
        value_start = _expect(_COLON, text, name_end).end()
        end = _read_value(text, value_start)[1]
        yield _Member(json.loads(text[at:name_end].encode("latin-1")), at, value_start, end)
        after = _expect(_AFTER_VALUE, text, end)
        at = after.end()
        if not after[1]:
            if text[at:].strip(" \t\n\r"):
                raise ValueError("text follows the object")
            return
    raise _too_many_fields()


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if found := pattern.match(text, at):
        return found
    raise ValueError("not JSON")


def _too_many_fields() -> Refused:
    return Refused(400, "unreadable_body", f"The request body has more than {_MAX_FIELDS} fields.")
