"""A memory of past prompts that has a fixed size and holds no token ids.

It keeps fingerprints in tables where a new entry simply overwrites the one in its cell. They are not block
keys: they never meet an event, and numpy computes all of a prompt's at once.
"""

import secrets

import numpy as np
from numpy.typing import NDArray

from scorer.request import TokenIds

Prints = NDArray[np.uint64]

STEP = 16
"""A prefix has a fingerprint after every this many tokens."""
_WEIGHTS = np.array([secrets.randbits(64) | 1 for _ in range(STEP)], np.uint64)
_PAIR_WEIGHTS = _WEIGHTS[: STEP // 2]
_HALF = np.uint64(32)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_WINDOW = np.arange(STEP)
# About one token in 32 starts a passage. The choice depends on the tokens alone, so it survives a shift.
_ANCHOR_FACTORS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA77)
_ANCHOR_BELOW = np.uint32(1 << 27)
_MAX_ANCHORS = 4096


def prefix_prints(tokens: TokenIds, seed: int) -> Prints:
    """Returns a fingerprint for each prefix of `STEP`, 2 x `STEP`, ... tokens."""
    steps = len(tokens) // STEP
    prints = tokens[: steps * STEP].view(np.uint64).reshape(steps, STEP // 2).dot(_PAIR_WEIGHTS)
    prints += np.arange(seed >> 2, (seed >> 2) + steps, dtype=np.uint64)
    prints ^= prints >> _HALF
    prints *= _ODD
    prints ^= prints >> _HALF
    return np.add.accumulate(prints)


def passage_prints(tokens: TokenIds, seed: int) -> tuple[NDArray[np.intp], Prints]:
    """Returns where short passages start, and for each a fingerprint that does not depend on its position."""
    first, second = _ANCHOR_FACTORS
    starts = (tokens[:-STEP] * first + tokens[1 : 1 - STEP] * second < _ANCHOR_BELOW).nonzero()[0]
    if len(starts) > _MAX_ANCHORS:
        starts = starts[:: 1 + len(starts) // _MAX_ANCHORS]
    return starts, tokens.take(starts[:, None] + _WINDOW).dot(_WEIGHTS) + np.uint64(seed)


def token_prints(tokens: TokenIds) -> Prints:
    """Returns a fingerprint for each prefix of up to `STEP` tokens."""
    head = tokens[:STEP]
    return np.cumsum(head * _WEIGHTS[: len(head)])


class PrintTable:
    def __init__(self, bits: int) -> None:
        self._shift = np.uint64(64 - bits)
        self._checks = np.zeros(1 << bits, np.uint32)

    def swap(self, prints: Prints) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Stores the fingerprints. Returns the cell of each, and whether it was already there."""
        cells, checks = (prints >> self._shift).view(np.int64), prints.astype(np.uint32)
        were_there: NDArray[np.bool_] = self._checks.take(cells) == checks
        self._checks.put(cells, checks)
        return cells, were_there
