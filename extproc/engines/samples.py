"""Picks a few series out of Prometheus text. A full parser would take milliseconds at every scrape."""

import math
import re
from collections.abc import Iterator

_LABEL = re.compile(rb'(\w+)="([^"]*)"')

Labels = dict[bytes, bytes]


class Series:
    """`names` is a regular expression for what follows `prefix` in the wanted names."""

    def __init__(self, prefix: bytes, names: bytes) -> None:
        self._line = re.compile(rb"\n%b(%b)(?:\{([^\n]*)\})? (\S+)" % (prefix, names))

    def samples(self, text: bytes) -> Iterator[tuple[bytes, Labels, float]]:
        """Yields each sample's name, labels and value. It skips a value that cannot be a count."""
        for name, labels, value_text in self._line.findall(b"\n" + text):
            try:
                value = float(value_text)
            except ValueError:
                continue
            if math.isfinite(value) and 0 <= value < 2**63:
                yield name, dict(_LABEL.findall(labels)), value
