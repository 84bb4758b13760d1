"""Picks a few series out of Prometheus text. A full parser would take milliseconds at every scrape."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

_LABEL = re.compile(rb'(\w+)="([^"]*)"')
_MOST_CACHED_BYTES = 2048

Labels = Mapping[bytes, bytes]


def labels_of(text: bytes) -> Labels:
    """The same few label sets come back at every scrape, so they are parsed once."""
    return _cached_labels(text) if len(text) <= _MOST_CACHED_BYTES else _parse_labels(text)


def _parse_labels(text: bytes) -> Labels:
    return dict(_LABEL.findall(text))


_cached_labels = lru_cache(maxsize=1024)(_parse_labels)


class Series:
    """`names` is a regular expression for what follows `prefix` in the wanted names."""

    def __init__(self, prefix: bytes, names: bytes) -> None:
        self._line = re.compile(rb"\n%b(%b)(?:\{([^\n]*)\})? (\S+)" % (prefix, names))

    def samples(self, text: bytes) -> Iterator[tuple[bytes, bytes, float]]:
        """Yields each sample's name, unparsed labels and value. It skips a value that cannot be a count."""
        for name, labels, value_text in self._line.findall(b"\n" + text):
            try:
                value = float(value_text)
            except ValueError:
                continue
            if 0 <= value < 2.0**63:
                yield name, labels, value
