"""The `tojson` of chat templates: Python's `json.dumps`, within the request's budget."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from scorer.prompts.budget import Budget
from scorer.prompts.chat import size_limits

_PLAIN = json.JSONEncoder(ensure_ascii=False)
_MAX_SPACING = 100
_MAX_QUICK_CHARS = 4_000_000


def to_json(
    budget: Budget,
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    if not ensure_ascii and separators is None and not sort_keys:
        text = _PLAIN.encode(value)
        if indent is None:
            return text
        # Python's encoder is slow when it indents, and tool lists are long, so msgspec does the indenting.
        if type(indent) is int and indent > 0:
            containers = text.count("{") + text.count("[")
            if (text.count(",") + 2 * containers) * containers * indent < _MAX_QUICK_CHARS:
                with suppress(ValueError, msgspec.DecodeError):  # NaN, or a lone surrogate
                    return msgspec.json.format(text, indent=indent)
    spacing = [*(separators or ()), indent or 0]
    if any((each if isinstance(each, int) else len(each)) > _MAX_SPACING for each in spacing):
        size_limits.refuse()
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        return encoder.encode(value)
    # Indenting multiplies the size of deeply nested input by its depth.
    chunks = []
    size = 0
    for chunk in encoder.iterencode(value):
        budget.step()
        size += len(chunk)
        if size > size_limits.MAX_CHARS:
            size_limits.refuse()
        chunks.append(chunk)
    return "".join(chunks)
