"""What one holder with pages of one token has, and how its events change that.

Theory of operation

A stored event finds its parent among the runs, puts its ids in the tree after it, and sets their bits. A
removal is read from its end, a run at a time. So the work in Python is for each node, never for each token.

An event with an unknown parent is kept as an orphan. If one request that we sent explains it, the tokens
before it are inferred. SGLang evicts only leaves, so they stay for as long as a run right after them does.

Invariants

- A tier counts a token once for each run that has it. The GPU also counts each inferred prefix.
- Between events, every inferred prefix has a proof.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from scorer.events import GPU, Removed, Stored
from scorer.index.keys import TOKEN_BYTES, Keying, root_key
from scorer.index.segments import HeldSegments, Segment
from scorer.index.tokens.runs import HASH_BYTES, HashRun, HashRuns, short_hashes
from scorer.index.tokens.tree import Piece, TokenSegment, TokenTree
from scorer.request import TokenIds

TOKENS_A_BLOCK = 16
"""So many tokens count as one block, in the index's limit and in its metrics."""
_MAX_TIERS = 16


def as_blocks(tokens: int) -> int:
    return -(-tokens // TOKENS_A_BLOCK)


class TierTokens(HeldSegments):
    """The tokens of one tier. Requests with different `extra_key`s store copies with equal hashes."""

    def __init__(self, tree: TokenTree, slot: int) -> None:
        super().__init__(tree, slot)
        self.runs = HashRuns()
        self._cut_tail = tree.cut_tail
        self._more_copies: dict[Segment, list[int]] = {}
        """A binary counter for each token: bitmap k has bit k of its number of further copies."""

    def add(self, segment: TokenSegment, offset: int, count: int) -> None:
        added, before = ((1 << count) - 1) << offset, self.bitmaps.get(segment, 0)
        if carry := added & before:
            digits = self._more_copies.setdefault(segment, [])
            for at, digit in enumerate(digits):
                digits[at], carry = digit ^ carry, digit & carry
            if carry:
                digits.append(carry)
        self._hold(segment, before | added)

    def remove(self, segment: TokenSegment, offset: int, count: int) -> None:
        gone = ((1 << count) - 1) << offset
        if digits := self._more_copies.get(segment):
            borrow = 0
            for digit in digits:
                borrow |= digit & gone
            gone ^= borrow
            for at, digit in enumerate(digits):
                digits[at], borrow = digit ^ borrow, ~digit & borrow
            if not any(digits):
                del self._more_copies[segment]
        self._hold(segment, self.bitmaps[segment] & ~gone)
        self._cut_tail(segment)


@dataclass(slots=True)
class _InferredTokens:
    pieces: list[Piece]
    proofs: int = 0

    @property
    def last_key(self) -> int:
        segment, offset, count = self.pieces[-1]
        return segment.key(offset + count - 1)


class TokenCache:
    def __init__(self, tree: TokenTree, slot: int, keying: Keying) -> None:
        self._tree = tree
        self._slot = slot
        self._keying = keying
        self.tiers = {GPU: TierTokens(tree, slot)}
        self._inferred: dict[bytes, _InferredTokens] = {}

    @property
    def blocks(self) -> int:
        return as_blocks(sum([tier.runs.tokens for tier in self.tiers.values()]))

    def has_passed(self, parent: int, is_root: bool, tokens: memoryview) -> bool:
        """Whether a prompt that was matched up to `parent` and goes on with `tokens` needs a new match."""
        if found := self._tree.after(parent, tokens):
            segment, offset = found
            return any(tier.bitmaps.get(segment, 0) >> offset & 1 for tier in self.tiers.values())
        return not is_root and not self._tree.has(parent)

    def store(
        self, event: Stored, tokens_before: Callable[[Stored], TokenIds | None] | None, max_orphan_bytes: int
    ) -> tuple[int, int]:
        """Returns how many tokens were orphaned, and how many were inferred."""
        keying, count = self._keying, len(event.hashes)
        if event.tier not in self.tiers and len(self.tiers) < _MAX_TIERS:
            self.tiers[event.tier] = TierTokens(self._tree, self._slot)
        ids, tier = event.tokens + event.lookahead, self.tiers.get(event.tier)
        if not tier or not count or len(ids) != (count + keying.lookahead) * TOKEN_BYTES:
            return count, 0
        run = HashRun(short_hashes(event.hashes), ids=ids[keying.lookahead * TOKEN_BYTES :])
        root = root_key(event.adapter, event.salt)
        if event.parent is None:
            self._place(tier, run, keying.first_parent(root, np.frombuffer(ids, np.uint32)))
            return 0, 0
        run.parent = short_hashes([event.parent])
        if (parent := self._key_of(run.parent)) is not None:
            self._place(tier, run, parent)
            return 0, 0
        tier.runs.add(run)
        if event.tier == GPU and tokens_before and (before := tokens_before(event)) is not None:
            pieces = self._tree.extend(
                keying.first_parent(root, before), before[keying.lookahead :].data.cast("B")
            )
            for piece in pieces:
                tier.add(*piece)
            prefix = self._inferred[run.parent] = _InferredTokens(pieces)
            self._adopt(run.parent, prefix.last_key)
            return 0, len(before) - keying.lookahead
        while tier.runs.orphan_bytes > max_orphan_bytes:
            oldest = next(iter(tier.runs.orphans.values()))
            tier.runs.discard(next(iter(oldest)))
        return count, 0

    def remove(self, event: Removed) -> None:
        if tier := self.tiers.get(event.tier):
            left = short_hashes(event.hashes)
            # A node that was passed over may end a run now that its child is gone.
            while len(unknown := self._remove_known(tier, left)) not in (0, len(left)):
                left = unknown

    def _remove_known(self, tier: TierTokens, hashes: bytes) -> bytes:
        """Returns the hashes that it did not find.

        After a restart most are unknown, and a search for each would take too long. So once a search has
        failed, we look only among the ends of runs. The leaf that the engine evicts is always one.
        """
        runs, end, unknown = tier.runs, len(hashes), []
        while end:
            last = hashes[end - HASH_BYTES : end]
            if run := runs.ending_with(last) or runs.split_after(last):
                if not hashes.endswith(run.hashes, 0, end):
                    run = runs.split(run, _unshared_tokens(run.hashes, hashes, end))[1]
                self._forget(tier, run)
                end -= len(run.hashes)
            else:
                start = end - HASH_BYTES
                while start and not runs.ending_with(hashes[start - HASH_BYTES : start]):
                    start -= HASH_BYTES
                unknown.append(hashes[start:end])
                end = start
        return b"".join(reversed(unknown))

    def _forget(self, tier: TierTokens, run: HashRun) -> None:
        tier.runs.discard(run)
        if run.segment:
            tier.remove(run.segment, run.offset, run.tokens)
            if run.parent:
                prefix = self._inferred[run.parent]
                prefix.proofs -= 1
                if not prefix.proofs:
                    for piece in self._inferred.pop(run.parent).pieces:
                        tier.remove(*piece)

    def _key_of(self, short_hash: bytes) -> int | None:
        if prefix := self._inferred.get(short_hash):
            return prefix.last_key
        for run in self._runs_ending_with(short_hash):
            if run and run.segment:
                return run.segment.key(run.offset + run.tokens - 1)
        return None

    def _runs_ending_with(self, short_hash: bytes) -> Iterator[HashRun | None]:
        tiers = [tier.runs for tier in self.tiers.values()]
        yield from (runs.ending_with(short_hash) for runs in tiers)
        yield from (runs.split_after(short_hash) for runs in tiers if not runs.ending_with(short_hash))

    def _place(self, tier: TierTokens, run: HashRun, parent: int) -> None:
        self._adopt(run.hashes[-HASH_BYTES:], self._put_in_tree(tier, run, parent))

    def _put_in_tree(self, tier: TierTokens, run: HashRun, parent: int) -> int:
        """Stores a run that has only its ids so far. Returns the key of its last token."""
        proved = b""
        if tier is self.tiers[GPU] and (prefix := self._inferred.get(run.parent)):
            prefix.proofs += 1
            proved = run.parent
        start = 0
        for segment, offset, count in self._tree.extend(parent, memoryview(run.ids)):
            tier.add(segment, offset, count)
            tier.runs.add(HashRun(run.hashes[start : start + count * HASH_BYTES], segment, offset, proved))
            start, proved = start + count * HASH_BYTES, b""
        return segment.key(offset + count - 1)

    def _adopt(self, short_hash: bytes, key: int) -> None:
        """Places the orphans that follow this token, and then theirs."""
        placed = [(short_hash, key)]
        for parent_hash, parent in placed:
            for tier in self.tiers.values():
                for orphan in list(tier.runs.orphans.get(parent_hash, ())):
                    tier.runs.discard(orphan)
                    placed.append((orphan.hashes[-HASH_BYTES:], self._put_in_tree(tier, orphan, parent)))


def _unshared_tokens(run: bytes, hashes: bytes, end: int) -> int:
    """How many of the run's first tokens are left, once the end that it shares with `hashes[:end]` goes."""
    view = memoryview(run)
    starts = range(0, len(run), HASH_BYTES)
    return bisect_left(starts, True, key=lambda start: hashes.endswith(view[start:], 0, end))
