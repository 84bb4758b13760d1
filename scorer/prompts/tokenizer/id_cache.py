"""The token ids of recent text, by piece and by span.

Finding a piece takes a cut, a copy and a hash of all its text. A span is a stretch of pieces that came twice.
It is found by its opening and confirmed by one comparison, which is several times faster.

Every entry belongs to one salt, so that the time taken tells a tenant nothing of another's prompts.
"""

from sys import getsizeof

from scorer.prompts.byte_cache import ByteCache

_OPENING_CHARS = 48

Span = tuple[bytes, str, int]
"""The ids, the text that must be there for them to hold, and how many of its characters they stand for."""


class IdCache:
    def __init__(self, entries: ByteCache[Span] | None = None) -> None:
        """Caches that are given the same `entries` share its bound, but see only what they kept."""
        self.entries = entries or ByteCache()
        self._pieces, self._spans = object(), object()

    def piece(self, salt: str | None, piece: str) -> bytes | None:
        entry = self.entries.get((self._pieces, salt, piece))
        return entry[0] if entry else None

    def span(self, salt: str | None, text: str, start: int, end: int) -> Span | None:
        """Returns a cached span with which `text[start:end]` begins."""
        key = self._spans, salt, text[start : start + _OPENING_CHARS]
        # A span that does not fit must not count as used, or it would keep its opening for ever.
        return self.entries.get(key, lambda span: text.startswith(span[1], start, end))

    def keep_piece(self, salt: str | None, piece: str, ids: bytes) -> None:
        # `getsizeof` counts wide characters, and the UTF-8 copy that Python keeps for the tokenizer.
        size = len(ids) + getsizeof(piece) + getsizeof(salt)
        self.entries.keep((self._pieces, salt, piece), (ids, piece, len(piece)), size)

    def keep_span(self, salt: str | None, span: Span) -> None:
        """Of the spans with one opening, the first stays. Otherwise they would keep replacing each other."""
        key = self._spans, salt, span[1][:_OPENING_CHARS]
        if key not in self.entries:
            self.entries.keep(key, span, len(span[0]) + sum(map(getsizeof, (span[1], *key))))
