"""Names the part of a request that a place in its prompt came from, such as "the system message"."""

import json
from collections.abc import Iterator, Mapping

_NEEDLE_CHARS = (32, 20, 10)
_MAX_MESSAGES = 64
_MAX_CHARS = 200_000
_ROLES = ("user", "assistant", "tool")


def name_part(fields: Mapping[str, object], before: str, after: str) -> str | None:
    """`before` and `after` are the prompt's text on both sides of the place. The name holds none of it."""
    parts = [(name, _squeeze(_as_text(value))) for name, value in _parts(fields) if value]
    before, after = _squeeze(before), _squeeze(after)
    for length in _NEEDLE_CHARS:
        for needle in (after[:length], before[-length:]):
            for name, text in parts:
                if len(needle) == length and needle in text:
                    return name
    return None


def _parts(fields: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    yield "the tool list", fields.get("tools")
    yield "the system message", fields.get("system") or fields.get("instructions")
    yield "the documents", fields.get("documents")
    messages = fields.get("messages") or fields.get("input")
    if not isinstance(messages, list):
        yield "the prompt", messages or fields.get("prompt")
        return
    for number, message in enumerate(messages[:_MAX_MESSAGES], 1):
        role = message.get("role") if isinstance(message, dict) else None
        if role in ("system", "developer"):
            yield "the system message", message.get("content")
        else:
            yield f"message {number}" + (f" ({role})" if role in _ROLES else ""), message


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:_MAX_CHARS].replace("\\n", "").replace('\\"', '"')


def _squeeze(text: str) -> str:
    """Templates indent JSON in their own ways, so white space does not count."""
    return "".join(text.split())
