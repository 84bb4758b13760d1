"""Checks before the template operations that can make a huge value in one step."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
from jinja2 import pass_context
from jinja2.filters import FILTERS as JINJA_FILTERS
from jinja2.runtime import Context

from scorer.prompts.budget import Budget
from scorer.request import Reason, Unscorable

MAX_CHARS = 40_000_000
"""This is more than any text that a 32 MiB body can hold."""
FILTERS = ("center", "indent", "replace", "join", "format", "batch", "slice")
_MAX_WIDTH = 100_000
_MAX_INTEGER_BITS = 100_000
_ITEM_CHARS = 8
_PADS = frozenset(("center", "ljust", "rjust", "zfill", "batch", "slice"))
_WIDE_FIELD = re.compile(r"%[-+ #0.]*(\d{6}|\*)")
_PLAIN = json.JSONEncoder(ensure_ascii=False)
_MAX_SPACING = 100
_MAX_QUICK_CHARS = 4_000_000


def refuse() -> NoReturn:
    raise Unscorable(Reason.TOO_LARGE, "the chat template builds too much text")


def size_of(value: str | list[Any] | tuple[Any, ...]) -> int:
    size = len(value) if isinstance(value, str) else len(value) * _ITEM_CHARS
    if size > MAX_CHARS:
        refuse()
    return size


def check_operator(operator: str, left: Any, right: Any) -> None:
    if operator == "%":
        if isinstance(left, str):
            check("format", left, ())
    elif isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        if bits > _MAX_INTEGER_BITS:
            refuse()
    else:
        value, times = (right, left) if isinstance(left, int) else (left, right)
        if isinstance(value, str | list | tuple) and isinstance(times, int):
            items = 0 if isinstance(value, str) else sum(len(item) for item in value if isinstance(item, str))
            if (size_of(value) + items) * times > MAX_CHARS:
                refuse()


def check(name: str, text: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Check a string method, or the filter of that name. Returns the arguments to call it with."""
    first = args[0] if args else None
    size = 0
    if name in _PADS:
        if isinstance(first, int) and first > _MAX_WIDTH:
            refuse()
    elif not isinstance(text, str):
        pass
    elif name == "replace" and len(args) > 1:
        size = text.count(str(first)) * len(str(args[1]))
    elif name in ("indent", "expandtabs") and isinstance(first, int | str):
        width = first if isinstance(first, int) else len(first)
        size = width * (text.count("\n" if name == "indent" else "\t") + 1)
    elif name == "join" and isinstance(first, Iterable):
        args = (list(first), *args[1:])
        size = _joined_size(args[0], text)
    elif name == "format" and _WIDE_FIELD.search(text):
        refuse()
    if size > MAX_CHARS:
        refuse()
    return args


def checked_filter(name: str) -> Callable[..., Any]:
    original: Callable[..., Any] = JINJA_FILTERS[name]

    @pass_context
    def checked(context: Context, value: Any, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if name == "join":
            value = list(value)
            if _joined_size(value, str(given[0]) if given else "") > MAX_CHARS:
                refuse()
        else:
            check(name, value, given)
        leading = (context.eval_ctx,) if name in ("join", "replace", "slice") else ()
        return original(*leading, value, *args, **kwargs)

    return checked


def _joined_size(items: list[Any], separator: str) -> int:
    return len(items) * len(separator) + sum(len(item) for item in items if isinstance(item, str))


def to_json(
    budget: Budget,
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` of chat templates: Python's `json.dumps`, within the request's budget."""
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
        refuse()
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
        if size > MAX_CHARS:
            refuse()
        chunks.append(chunk)
    return "".join(chunks)
