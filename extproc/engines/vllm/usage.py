"""Finds the usage in vLLM's responses."""

import re

from extproc.engines.adapter import Usage

# Inside a JSON string every quote is escaped, so generated text cannot look like this.
_COUNT = re.compile(
    rb'"((?:prompt|input|cached|completion|output|cache_read_input|cache_creation_input)_tokens)"'
    rb"\s{0,8}:\s{0,8}(\d{1,12})\D"
)
# A count may be cut in two between chunks. This is longer than any match.
_OVERLAP = 80


class VllmUsageReader:
    """Reads a JSON or SSE response of any API, however it is cut into chunks, without keeping it."""

    def __init__(self, unstated_cached: int | None = None) -> None:
        """`unstated_cached` is what it means if a usage has no count of cached tokens."""
        self._unstated_cached = unstated_cached
        self._tail = b""
        self._counts: dict[bytes, int] = {}

    def feed(self, chunk: bytes) -> None:
        text = self._tail + chunk
        if b'_tokens"' in text:
            self._counts.update((name, int(count)) for name, count in _COUNT.findall(text))
        self._tail = text[-_OVERLAP:]

    def usage(self) -> Usage | None:
        counts = self._counts
        prompt = counts.get(b"prompt_tokens", counts.get(b"input_tokens"))
        if prompt is None:
            return None
        if (read := counts.get(b"cache_read_input_tokens")) is not None:
            return Usage(prompt + read + counts.get(b"cache_creation_input_tokens", 0), read)
        cached = counts.get(b"cached_tokens", self._unstated_cached)
        return None if cached is None else Usage(prompt, cached)

    def output_tokens(self) -> int | None:
        return self._counts.get(b"completion_tokens", self._counts.get(b"output_tokens"))
