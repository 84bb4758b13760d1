"""Runs a template's top-level loops, and skips each stretch of passes whose result is known."""

import marshal
import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile
from sys import getsizeof
from typing import Any

from jinja2 import Undefined, pass_context
from jinja2.runtime import Context, Macro
from jinja2.sandbox import MAX_RANGE, safe_range
from jinja2.utils import Namespace, missing

from scorer.prompts.byte_cache import ByteCache

# No template or request can spell these names.
PASSES = " passes"
RESUME, POSITION, ITEM, SCAN, WHOLE = " resume", " position", " item", " scan", " whole"
POSITIONS = frozenset(
    ("index0", "index", "first", "last", "length", "revindex", "revindex0", "previtem", "nextitem")
)
"""The attributes of `loop` that a resumed loop can have."""
STRETCH_PASSES = 8
_MAX_AHEAD_ITEMS = 64  # Each stretch keeps a copy of the items that it looked ahead to.
REUSED = "reused"
"""Most passes of the template's loops were known."""
RENDERED = "rendered"
"""Most passes were new, and are now kept."""
UNSUPPORTED = "unsupported"
"""The template reads its input in a way that keeps its passes from being reused."""

_counts: Counter[tuple[str, str]] = Counter()
_lock = threading.Lock()


@dataclass(slots=True)
class Stretch:
    text: str = ""
    changes: bytes = b""
    """What the passes wrote to each namespace."""
    reach: int = 0
    """How many of the list's items the passes depend on. One more than it had means that they saw its end."""
    ahead: bytes = b""
    """Those of these items that come after the stretch's own."""
    link: object = field(default_factory=object)
    """Stands for this stretch and all before it, in the key of the next."""

    @property
    def size(self) -> int:
        return getsizeof(self.text) + len(self.changes) + len(self.ahead)


CACHE = ByteCache[Stretch]()
"""All templates of the process share it. A key is what came before the stretch, and its own items."""


class CannotResume(Exception):
    """The variables need the plain form of the template."""


class Passes:
    """The state of one render. Top-level loops do not nest, so it follows one list at a time."""

    def __init__(self, owner: Hashable, pure_functions: Mapping[int, str]) -> None:
        """Only renders of the same `owner` share results."""
        self.chunks: list[str] = []
        """The output so far. The caller adds to it whatever the template yields."""
        self.items: list[Any] = []
        self.at = 0
        self.reach = 0
        """As `Stretch.reach`, for the stretch that is being rendered."""
        self._owner = owner
        self._pure_functions = pure_functions
        self._skipped = self._kept = self._unkept = 0
        self._longest_written = 0
        """The length of the longest list for which some text was reused or kept."""

    def outcome(self, messages: int) -> str:
        # A loop over the tools, or one that only searches, must not hide that the main loop ran in full.
        if self._unkept > STRETCH_PASSES or self._longest_written < messages / 2:
            return UNSUPPORTED
        return REUSED if self._skipped > self._kept else RENDERED

    def run(
        self, source: Any, number: int, macros: tuple[str | None, ...], outer: tuple[Any, ...]
    ) -> Iterator[Any]:
        """Yield the items whose passes must run."""
        if type(source) not in (list, tuple, dict, str, Undefined):
            raise CannotResume  # A lazy sequence must be read at the template's own pace.
        items = self.items = source if type(source) is list else list(source)
        namespaces = [attributes_of(value) for value in outer if type(value) is Namespace]
        link = None
        if items is source and len(items) <= MAX_RANGE and len(set(map(id, namespaces))) == len(namespaces):
            link = self._first_link(number, macros, outer)
        for start in range(0, len(items), STRETCH_PASSES):
            end = min(start + STRETCH_PASSES, len(items))
            own = _exact(items[start:end]) if link else None
            known = CACHE.get((link, own)) if own else None
            if known and (known.reach <= end or known.ahead == _exact(items[end : known.reach])):
                self.chunks.append(known.text)
                for attributes, values in zip(namespaces, marshal.loads(known.changes), strict=True):
                    attributes.update(values)
                link = known.link
                self._skipped += end - start
                self._note_text(known)
                continue
            first_chunk, self.reach = len(self.chunks), end
            before = [dict(attributes) for attributes in namespaces]
            for self.at in range(start, end):
                yield items[self.at]
            stretch = self._result(first_chunk, end, list(map(_changes, before, namespaces))) if own else None
            if own and stretch:
                CACHE.keep((link, own), stretch, len(own) + stretch.size)
                self._kept += end - start
                self._note_text(stretch)
            else:
                self._unkept += end - start
            link = stretch and stretch.link

    def look_at(self, index: int) -> bool:
        """Note that the pass depends on this item. Returns whether the list has it."""
        if index >= self.reach:
            self.reach = min(index, len(self.items)) + 1
        return index < len(self.items)

    def look_at_all(self) -> int:
        self.reach = len(self.items) + 1
        return len(self.items)

    def _note_text(self, stretch: Stretch) -> None:
        if stretch.text and len(self.items) > self._longest_written:
            self._longest_written = len(self.items)

    def _first_link(self, number: int, macros: tuple[str | None, ...], outer: tuple[Any, ...]) -> object:
        """Stands for the loop and its outer variables. It is None if one of those is more than data."""
        described: list[object] = []
        for macro, value in zip(macros, outer, strict=True):
            if value is missing or type(value) is Undefined:
                described.append(None)
            elif type(value) is Namespace:
                described.append(("namespace", attributes_of(value)))
            elif type(value) is Macro and macro and value.name == macro:
                described.append("macro")
            else:
                described.append(self._pure_functions.get(id(value)) or ("data", value))
        if (variables := _exact(described)) is None:
            return None
        key = (self._owner, number), variables
        if (opening := CACHE.get(key)) is None:
            CACHE.keep(key, opening := Stretch(), len(variables))
        return opening.link

    def _result(self, first_chunk: int, end: int, changes: list[dict[str, Any]]) -> Stretch | None:
        if self.reach > end + _MAX_AHEAD_ITEMS:
            return None
        state, ahead = _exact(changes), _exact(self.items[end : self.reach])
        # A NaN equals only the very same object, so a copy cannot stand for it.
        if state is None or ahead is None or marshal.loads(state) != changes:
            return None
        return Stretch("".join(self.chunks[first_chunk:]), state, self.reach, ahead)


def _exact(value: Any) -> bytes | None:
    """Bytes that only the same data gives. Unlike `==`, they tell 1 from 1.0, and see the order of keys."""
    try:
        return marshal.dumps(value, 2)  # Later versions also record which objects are shared.
    except ValueError:
        return None


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in after.items() if before.get(name, missing) is not value}


def attributes_of(namespace: Namespace) -> dict[str, Any]:
    # A namespace answers each look-up in Python, which this goes around.
    return object.__getattribute__(namespace, "_Namespace__attrs")  # type: ignore[no-any-return]


@pass_context
def _resume(context: Context, source: Any, number: int, macros: tuple[str | None, ...], *outer: Any) -> Any:
    return context.parent[PASSES].run(source, number, macros, outer)


@pass_context
def _position(context: Context, name: str) -> Any:
    run: Passes = context.parent[PASSES]
    at = run.at
    match name:
        case "index0":
            return at
        case "index":
            return at + 1
        case "first":
            return at == 0
        case "last":
            return not run.look_at(at + 1)
        case "previtem":
            return run.items[at - 1] if at else Undefined("there is no previous item")
        case "nextitem":
            return run.items[at + 1] if run.look_at(at + 1) else Undefined("there is no next item")
        case "length":
            return run.look_at_all()
    return run.look_at_all() - at - (name == "revindex0")


@pass_context
def _item(context: Context, value: Any, index: Any) -> Any:
    run: Passes = context.parent[PASSES]
    if value is run.items:
        if type(index) is not int or index < 0:
            run.look_at_all()
        elif run.look_at(index):
            return value[index]
    return context.environment.getitem(value, index)


@pass_context
def _scan(context: Context, value: Any, start: Any) -> Iterable[int]:
    """`range(start, value | length)`."""
    run: Passes = context.parent[PASSES]
    if value is not run.items or type(start) is not int or start < 0 or len(value) > MAX_RANGE:
        return safe_range(start, len(_whole(context, value)))
    return takewhile(run.look_at, count(start))


@pass_context
def _whole(context: Context, value: Any) -> Any:
    run: Passes = context.parent[PASSES]
    if value is run.items:
        run.look_at_all()
    return value


FILTERS: dict[str, Any] = {RESUME: _resume, POSITION: _position, ITEM: _item, SCAN: _scan, WHOLE: _whole}


def count_render(model: str, outcome: str) -> None:
    """Count how a long chat was rendered, so that a template that allows no reuse shows."""
    with _lock:
        _counts[model, outcome] += 1


def render_counts(model: str) -> dict[str, int]:
    with _lock:
        return {outcome: _counts[model, outcome] for outcome in (REUSED, RENDERED, UNSUPPORTED)}
