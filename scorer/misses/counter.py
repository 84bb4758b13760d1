"""Gives each uncached token of a prompt one cause. Along the prompt they come in this order:

    | cached | elsewhere | evicted | diverged, mixed with never seen |
             ^           ^         ^ the longest prefix that an earlier prompt had
             |           the longest prefix that any engine holds
             what the request's own engine holds

Past the last mark, a token is `diverged` if an earlier prompt had the same passage behind another prefix. Had
the difference not come first, it would have been cached.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from scorer.index.keys import root_key
from scorer.misses import history
from scorer.misses.findings import Cause, Finding, Findings
from scorer.misses.history import STEP, Prints, PrintTable
from scorer.request import Request, TokenIds

# Each table remembers about the last 60 million new tokens.
_PREFIX_BITS, _PASSAGE_BITS = 22, 21
_LEAST_DIVERGED_TOKENS = 128
# Of a cached prefix of more steps than this, all but the end was seen before, and is only renewed in strides.
_LONG_STEPS, _STRIDE = 512, 16
_BATCH_REQUESTS, _BATCH_BYTES = 12, 512 << 10
_NO_PRINTS = np.zeros(0, np.uint64)


@dataclass(slots=True)
class Miss:
    tokens: dict[Cause, int]
    """They add up to the request's uncached tokens."""
    prints: Prints
    """The fingerprints of the prompt's prefixes."""
    seen_tokens: int
    """The longest prefix that an earlier prompt had."""
    diverged: Finding | None = None
    diverged_at: int = 0


class MissCounter:
    def __init__(self, named_tenants: Collection[str] = ()) -> None:
        self._named_tenants = frozenset(named_tenants)
        self._totals: dict[tuple[str, str], dict[Cause, int]] = {}
        self._findings = Findings()
        self._deferred: deque[Callable[[], object]] = deque()
        self._deferred_bytes = 0
        self._prefixes = PrintTable(_PREFIX_BITS)
        self._passages = PrintTable(_PASSAGE_BITS)
        self._origins = np.zeros(1 << _PASSAGE_BITS, np.uint32)
        """For each passage, the number of the prompt that began its family. Findings are grouped by it."""
        self._prompts = 0

    @property
    def totals(self) -> Mapping[tuple[str, str], Mapping[Cause, int]]:
        """Uncached tokens by model and tenant. All tenants but the named ones count as `other`."""
        self.catch_up()
        return self._totals

    @property
    def findings(self) -> Findings:
        self.catch_up()
        return self._findings

    def defer(self, add: Callable[[], object], body_bytes: int) -> bool:
        """Keeps a call of `add` for later. Returns whether it is time for `catch_up`.

        Counting several prompts in a row is far cheaper, because the code stays in the CPU's cache.
        """
        self._deferred.append(add)
        self._deferred_bytes += body_bytes
        return len(self._deferred) >= _BATCH_REQUESTS or self._deferred_bytes >= _BATCH_BYTES

    def catch_up(self) -> None:
        self._deferred_bytes = 0
        while self._deferred:
            self._deferred.popleft()()

    def add(
        self,
        request: Request,
        cached_tokens: int,
        best_tokens: int,
        block_size: int,
        now: float,
        tenant: str = "",
        request_id: str | None = None,
    ) -> Miss:
        """`cached_tokens` are on the request's own engine, and `best_tokens` on the best one."""
        tokens, prompt_tokens = request.prompts[-1].tokens, request.prompt_tokens
        seed = root_key(request.adapter, request.salt) ^ (hash(request.model) % (1 << 64))
        prints = history.prefix_prints(tokens, seed)
        seen = self._remember(prints, cached_tokens // STEP) * STEP

        # The best engine may be of another kind, which reads the request as a longer prompt.
        best = max(min(best_tokens, prompt_tokens), cached_tokens)
        size = block_size or STEP
        reusable = min(seen, len(tokens) - 1) // size * size if request.reads_cache else 0
        known = min(max(best, reusable), prompt_tokens)
        new_from = max(seen, known)
        diverged, passages, origin = self._search(tokens[new_from:], seed)
        by_cause = {
            Cause.ELSEWHERE: best - cached_tokens,
            Cause.EVICTED: known - best,
            Cause.DIVERGED: diverged,
            Cause.NEVER_SEEN: prompt_tokens - known - diverged,
        }

        miss = Miss(by_cause, prints, seen)
        self._findings.add_prompt(prompt_tokens, now)
        self.count(request.model, by_cause, now, tenant, request_id)
        if diverged >= _LEAST_DIVERGED_TOKENS:
            finding = self._findings.add(
                Cause.DIVERGED, request.model, tenant, origin, diverged, request_id, now
            )
            finding.repeats(passages)
            miss.diverged = finding
            miss.diverged_at = finding.broke_at(new_from, history.token_prints(tokens[new_from:]))
        return miss

    def _remember(self, prints: Prints, cached_steps: int) -> int:
        """Stores a prompt's fingerprints. Returns how many of its steps an earlier prompt had."""
        start = cached_steps - _STRIDE if cached_steps > _LONG_STEPS else 0
        # A fingerprint covers all before it, so the last one found counts, though others are overwritten.
        found = self._prefixes.swap(prints[start:])[1].nonzero()[0]
        if not len(found):
            return self._remember(prints[:start], 0) if start else 0
        if start:
            self._prefixes.swap(prints[:start:_STRIDE])
        return start + int(found[-1]) + 1

    def count(
        self, model: str, by_cause: Mapping[Cause, int], now: float, tenant: str, request_id: str | None
    ) -> None:
        """It also takes the misses that show only later: where a request went, and what was evicted first."""
        key = model, tenant if tenant in self._named_tenants else "other"
        totals = self._totals.get(key) or self._totals.setdefault(key, dict.fromkeys(Cause, 0))
        for cause, tokens in by_cause.items():
            totals[cause] += tokens
            if tokens and cause not in (Cause.NEVER_SEEN, Cause.DIVERGED):
                self._findings.add(cause, model, tenant, 0, tokens, request_id, now)

    def _search(self, tokens: TokenIds, seed: int) -> tuple[int, Prints, int]:
        """Returns how many of the tokens lie between two known passages, those passages and their origin."""
        if len(tokens) < _LEAST_DIVERGED_TOKENS:
            return 0, _NO_PRINTS, 0
        starts, prints = history.passage_prints(tokens, seed)
        cells, are_known = self._passages.swap(prints)
        self._prompts = origin = (self._prompts + 1) % (1 << 32)
        repeated, known = 0, prints[are_known]
        if len(known) > 1:
            repeated = int((starts[1:] - starts[:-1])[are_known[1:] & are_known[:-1]].sum())
        if repeated >= _LEAST_DIVERGED_TOKENS:
            # A few passages may be boilerplate of the template, so the middle one of the first few decides.
            first = self._origins[cells[are_known][:9]]
            origin = int(np.sort(first)[len(first) // 2])
        self._origins[cells] = origin
        return repeated, known, origin
