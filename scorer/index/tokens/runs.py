"""Finds a token by the engine's hash for it, without a table entry for each token.

Theory of operation

A *run* is the hashes of consecutive tokens, six bytes of each. Only its last hash is in a table. SGLang
stores and evicts whole nodes of its tree, so an event usually names the end of a run.

Any other hash is searched for, and its run is then split there, as SGLang has just split its node. To keep
that search short, runs are filed in *generations* of about 5,000 tokens, each with a Bloom filter.

Invariants

- Each run is in `_by_last_hash` and in one generation, whose filter has all its hashes.
- A generation with a filter has kept a third of its tokens. Otherwise its runs move to the newest.
- A run with no segment is an orphan, and is in `orphans` under its parent's hash.
"""

import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from scorer.index.keys import TOKEN_BYTES
from scorer.index.tokens.tree import TokenSegment

# Among a million tokens, one search in 300 million then finds a wrong one.
HASH_BYTES = 6
_GENERATION_TOKENS = 5000
# This estimates what Python's objects take beside a run's bytes.
_BYTES_A_RUN = 600


def short_hashes(hashes: Sequence[int]) -> bytes:
    """The low six bytes of each."""
    numbers = array("Q", hashes)
    if sys.byteorder == "big":
        numbers.byteswap()
    packed = bytearray(numbers)
    del packed[7::8]
    del packed[6::7]
    return bytes(packed)


class HashRun(msgspec.Struct, eq=False, gc=False):
    hashes: bytes
    segment: TokenSegment | None = None
    offset: int = 0
    parent: bytes = b""
    """The hash before it, if it is an orphan or proves an inferred prefix."""
    ids: bytes = b""
    """Only an orphan keeps its token ids."""
    generation: int = 0

    @property
    def tokens(self) -> int:
        return len(self.hashes) // HASH_BYTES


@dataclass(slots=True)
class _Generation:
    runs: dict[HashRun, None] = field(default_factory=dict)
    tokens: int = 0


class HashRuns:
    """The runs of one tier. A hash is in as many runs as the engine has copies of its token."""

    def __init__(self) -> None:
        self.tokens = 0
        """Those of the runs that are no orphans."""
        self.orphans: dict[bytes, dict[HashRun, None]] = {}
        self.orphan_bytes = 0
        self._by_last_hash: dict[bytes, tuple[HashRun, ...]] = {}
        self._newest = 0
        self._generations = {0: _Generation()}
        self._filters: dict[int, bytes] = {}

    def add(self, run: HashRun) -> None:
        run.generation = self._newest
        self._file(run)
        newest = self._generations[self._newest]
        if newest.tokens >= _GENERATION_TOKENS:
            # A hash is three numbers of 16 bits, and each sets one bit.
            bits = np.zeros(1 << 16, np.bool_)
            bits[np.frombuffer(b"".join([each.hashes for each in newest.runs]), "<u2").astype(np.intp)] = True
            self._filters[self._newest] = np.packbits(bits, bitorder="little").tobytes()
            self._newest += 1
            self._generations[self._newest] = _Generation()

    def discard(self, run: HashRun) -> None:
        self._unfile(run)
        number = run.generation
        if number != self._newest and self._generations[number].tokens < _GENERATION_TOKENS // 3:
            for survivor in list(self._generations[number].runs):
                self._unfile(survivor)
                self.add(survivor)
            del self._generations[number], self._filters[number]

    def ending_with(self, short_hash: bytes) -> HashRun | None:
        runs = self._by_last_hash.get(short_hash)
        return runs[-1] if runs else None

    def split_after(self, short_hash: bytes) -> HashRun | None:
        """Searches for the hash inside the runs. Returns a run that now ends with it."""
        for number in self._generations_that_may_have(short_hash):
            for run in self._generations[number].runs:
                at = run.hashes.find(short_hash)
                while at > 0 and at % HASH_BYTES:
                    at = run.hashes.find(short_hash, at + 1)
                if at >= 0:
                    return self.split(run, at // HASH_BYTES + 1)[0]
        return None

    def split(self, run: HashRun, tokens: int) -> tuple[HashRun, HashRun]:
        """Replaces the run with its first `tokens` tokens and the rest. Neither may be empty."""
        hashes, ids = run.hashes[: tokens * HASH_BYTES], run.ids[: tokens * TOKEN_BYTES]
        head = HashRun(hashes, run.segment, run.offset, run.parent, ids, run.generation)
        tail = HashRun(
            run.hashes[len(hashes) :],
            run.segment,
            run.offset + tokens,
            b"" if run.segment else hashes[-HASH_BYTES:],
            run.ids[len(ids) :],
            run.generation,
        )
        self._unfile(run)
        self._file(head)
        self._file(tail)
        return head, tail

    def _generations_that_may_have(self, short_hash: bytes) -> Iterator[int]:
        """The newest come first, since a prompt most often branches from a recent one."""
        yield self._newest
        first, second, third = (int.from_bytes(short_hash[at : at + 2], "little") for at in (0, 2, 4))
        byte, bit = first >> 3, 1 << (first & 7)
        for number, bits in reversed(self._filters.items()):
            if bits[byte] & bit and bits[second >> 3] >> (second & 7) & bits[third >> 3] >> (third & 7) & 1:
                yield number

    def _file(self, run: HashRun) -> None:
        last = run.hashes[-HASH_BYTES:]
        self._by_last_hash[last] = (*self._by_last_hash.get(last, ()), run)
        self._generations[run.generation].runs[run] = None
        self._count(run, 1)
        if not run.segment:
            self.orphans.setdefault(run.parent, {})[run] = None

    def _unfile(self, run: HashRun) -> None:
        last = run.hashes[-HASH_BYTES:]
        copies = self._by_last_hash.pop(last)
        if len(copies) > 1:
            at = copies.index(run)
            self._by_last_hash[last] = copies[:at] + copies[at + 1 :]
        del self._generations[run.generation].runs[run]
        self._count(run, -1)
        if not run.segment:
            del self.orphans[run.parent][run]
            if not self.orphans[run.parent]:
                del self.orphans[run.parent]

    def _count(self, run: HashRun, sign: int) -> None:
        tokens = sign * run.tokens
        self._generations[run.generation].tokens += tokens
        if run.segment:
            self.tokens += tokens
        else:
            self.orphan_bytes += sign * _BYTES_A_RUN + tokens * (HASH_BYTES + TOKEN_BYTES)
