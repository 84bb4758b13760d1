"""The token ids of recent text, by piece and by span.

Finding a piece takes a cut, a copy and a hash of all its text. A span is a stretch of pieces that came twice.
It is found by its opening and confirmed by one comparison, which is several times faster.

Every entry belongs to one salt, so that the time taken tells a tenant nothing of another's prompts.
"""

import sys
import threading
from collections import OrderedDict
from contextlib import suppress

CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 500  # the table's share, object headers, a salt and a span's opening
_OPENING_CHARS = 48

_Key = tuple[str | None, bool, str]
"""The salt, whether the entry is a span, and the piece's text or the span's opening."""
Span = tuple[bytes, str, int]
"""The ids, the text that must be there for them to hold, and how many of its characters they stand for."""


class IdCache:
    """A cache that evicts the least recently used entry. It is safe to use from several threads."""

    def __init__(self) -> None:
        self.max_bytes = CACHE_BYTES
        self._entries: OrderedDict[_Key, Span] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def piece(self, salt: str | None, piece: str) -> bytes | None:
        key = salt, False, piece
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def span(self, salt: str | None, text: str, start: int, end: int) -> Span | None:
        """Returns a cached span with which `text[start:end]` begins."""
        key = salt, True, text[start : start + _OPENING_CHARS]
        span = self._entries.get(key)
        if span is None or not text.startswith(span[1], start, end):
            return None
        with suppress(KeyError):
            self._entries.move_to_end(key)
        return span

    def keep_piece(self, salt: str | None, piece: str, ids: bytes) -> None:
        self._keep((salt, False, piece), (ids, piece, len(piece)))

    def keep_span(self, salt: str | None, span: Span) -> None:
        """Of the spans with one opening, the first stays. Otherwise they would keep replacing each other."""
        self._keep((salt, True, span[1][:_OPENING_CHARS]), span)

    def _keep(self, key: _Key, entry: Span) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = entry
                self._bytes += _size(entry)
                while self._bytes > self.max_bytes:
                    self._bytes -= _size(self._entries.popitem(last=False)[1])


def _size(entry: Span) -> int:
    # `getsizeof` includes the UTF-8 copy that Python keeps once the tokenizer has asked for it.
    return sys.getsizeof(entry[1]) + len(entry[0]) + _ENTRY_BYTES
