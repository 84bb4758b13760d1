"""Prefixes that were never announced to us, but that a later block proves to be cached.

vLLM evicts a chain from its tail, so a prefix stays at least as long as any block stored after it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from scorer.index.segments import OFFSET_BITS, Path, Run, Runs
from scorer.index.tier_blocks import Holding, Shelf


@dataclass(slots=True)
class _Tie:
    path: Path
    proofs: set[int] = field(default_factory=set)


class Inferred(Holding):
    def __init__(self, runs: Runs, slot: int) -> None:
        super().__init__(runs, slot)
        self.ties: dict[int, _Tie] = {}
        self._parent_of_proof: dict[int, int] = {}
        self._claims: dict[Run, Counter[int]] = {}

    def place_of(self, block_hash: int) -> int | None:
        tie = self.ties.get(block_hash)
        if tie is None:
            return None
        run, blocks = tie.path[-1]
        return (run.number << OFFSET_BITS) + blocks - 1

    def tie(self, parent_hash: int, keys: list[int]) -> None:
        """Takes `parent_hash` for the last of `keys`, which start at block 0. `prove` must follow."""
        path = [(run, offset + count) for run, offset, count in self._runs.extend(None, keys)]
        self.ties[parent_hash] = _Tie(path)
        for run, blocks in path:
            claims = self._claims.setdefault(run, Counter())
            claims[blocks] += 1
            self._hold(run, (1 << max(claims)) - 1)

    def prove(self, parent_hash: int, child_hash: int) -> None:
        tie = self.ties[parent_hash]
        if self._parent_of_proof.setdefault(child_hash, parent_hash) == parent_hash:
            tie.proofs.add(child_hash)
        elif not tie.proofs:
            self._untie(parent_hash)

    def removed(self, hashes: Sequence[int], shelf: Shelf) -> None:
        for parent_hash in self.ties.keys() & hashes:
            self._untie(parent_hash)
        for child_hash in self._parent_of_proof.keys() & hashes:
            if shelf.place_of(child_hash) is None:
                parent_hash = self._parent_of_proof.pop(child_hash)
                proofs = self.ties[parent_hash].proofs
                proofs.remove(child_hash)
                if not proofs:
                    self._untie(parent_hash)

    def _untie(self, parent_hash: int) -> None:
        tie = self.ties.pop(parent_hash)
        for child_hash in tie.proofs:
            del self._parent_of_proof[child_hash]
        for run, blocks in tie.path:
            claims = self._claims[run]
            claims -= Counter([blocks])
            self._hold(run, (1 << max(claims, default=0)) - 1)
            if not claims:
                del self._claims[run]
