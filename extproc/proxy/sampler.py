"""Chooses the responses to audit."""

import math
import random

# At the default share of 1%, audits may read one chunk for each request routed.
_CHUNKS_PER_AUDIT = 100
_MOST_SAVED_CHUNKS = 20_000


class Sampler:
    """Each chunk that is read costs an ext_proc message, so fewer responses are taken when they are long."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._earned = _CHUNKS_PER_AUDIT * share / (1 - share) if share < 1 else math.inf
        self._allowance: float = _MOST_SAVED_CHUNKS

    def takes_next(self) -> bool:
        self._allowance = min(self._allowance + self._earned, _MOST_SAVED_CHUNKS)
        return self._allowance > 0 and random.random() < self._share

    def count_chunk(self) -> None:
        self._allowance -= 1
