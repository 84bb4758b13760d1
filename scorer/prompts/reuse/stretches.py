"""The results of recent stretches of passes, for all templates of the process."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 700  # the table's share, object headers and a salt

StretchKey = tuple[Hashable, bytes]
"""What came before the stretch, and its own items."""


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


class StretchCache:
    """A cache that evicts the least recently used entry. It is safe to use from several threads."""

    def __init__(self) -> None:
        self.max_bytes = CACHE_BYTES
        self.bytes = 0
        self._entries: OrderedDict[StretchKey, tuple[StretchKey, Stretch]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: StretchKey) -> Stretch | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            # The stored key is found by identity, which spares a second comparison of the items.
            self._entries.move_to_end(entry[0])
            return entry[1]

    def keep(self, key: StretchKey, stretch: Stretch) -> None:
        if (size := _size(key, stretch)) > self.max_bytes // 8:
            return
        with self._lock:
            if replaced := self._entries.pop(key, None):
                self.bytes -= _size(*replaced)
            self._entries[key] = key, stretch
            self.bytes += size
            while self.bytes > self.max_bytes:
                self.bytes -= _size(*self._entries.popitem(last=False)[1])


def _size(key: StretchKey, stretch: Stretch) -> int:
    # Python stores a character of other text in up to four bytes.
    text = len(stretch.text) * (1 if stretch.text.isascii() else 4)
    return len(key[1]) + text + len(stretch.changes) + len(stretch.ahead) + _ENTRY_BYTES


CACHE = StretchCache()
