"""Gathers the misses that have one reason, and keeps those that waste the most."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from scorer.misses.history import Prints

_MAX_FINDINGS = 1024
_MAX_TEXT = 128
_SAMPLES = 3
_WINDOW_SECONDS = 600.0
_LEAST_REQUESTS = 3
_PASSAGES_COMPARED, _PASSAGES_KEPT = 32, 1024


class Cause(StrEnum):
    """Why a prompt token was not cached. The values are metric labels."""

    NEVER_SEEN = "never_seen"
    EVICTED = "evicted"
    EVICTED_WAITING = "evicted_waiting"
    ELSEWHERE = "elsewhere"
    DIVERGED = "diverged"


# A finding is shown once it wastes this share of all prompt tokens. Some evictions and copies are normal.
_LEAST_SHARE = {
    Cause.DIVERGED: 0.005,
    Cause.EVICTED: 0.05,
    Cause.EVICTED_WAITING: 0.05,
    Cause.ELSEWHERE: 0.15,
}


@dataclass(slots=True)
class Finding:
    cause: Cause
    model: str
    tenant: str | None
    """None for the sum of several tenants, none of which wastes much alone."""
    tokens_before: int
    """All prompt tokens counted before its first request."""
    requests: int = 0
    wasted_tokens: int = 0
    alike_requests: int = 0
    """Those whose repeated text is what the request before them repeated too."""
    seen_at: float = 0.0
    request_ids: deque[str] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    near_token: int | None = None
    """For diverged prompts, the earliest position at which they differ."""
    parts: Counter[str] = field(default_factory=Counter)
    """The parts of the request in which a few of them were found to differ."""
    _edge: tuple[int, Prints] | None = None
    _is_exact: bool = False
    _passages: Prints | None = None

    def repeats(self, passages: Prints) -> None:
        """Takes the known passages of its newest prompt."""
        first = passages[:_PASSAGES_COMPARED]
        self.alike_requests += self._passages is None or 2 * int(np.isin(first, self._passages).sum()) > len(
            first
        )
        self._passages = passages[:_PASSAGES_KEPT].copy()

    def broke_at(self, start: int, prints: Prints) -> int:
        """Takes a prompt that is new from somewhere in the step at `start`. Returns a closer position."""
        position = start + len(prints) // 2
        if self._edge and self._edge[0] == start and len(self._edge[1]) == len(prints):
            differing = np.flatnonzero(self._edge[1] != prints)
            if len(differing):
                position = start + int(differing[0])
                self.near_token = min(position, self.near_token or 0) if self._is_exact else position
                self._is_exact = True
        elif self._edge is None or start < self._edge[0]:
            self.near_token, self._is_exact = position, False
        else:
            return position
        self._edge = start, prints
        return position


class Findings:
    def __init__(self) -> None:
        self._by_key: dict[tuple[Cause, str, str, int], Finding] = {}
        self.prompt_tokens = 0
        self._window_ends_at = 0.0
        self._tokens_at_windows = (0, 0)
        """`prompt_tokens` at the start of the last window and of this one."""

    def add_prompt(self, tokens: int, now: float) -> None:
        if now > self._window_ends_at:
            self._window_ends_at = now + _WINDOW_SECONDS
            self._tokens_at_windows = self._tokens_at_windows[1], self.prompt_tokens
            self._by_key = {key: each for key, each in self._by_key.items() if _is_recent(each, now)}
        self.prompt_tokens += tokens

    def add(
        self,
        cause: Cause,
        model: str,
        tenant: str,
        origin: int,
        tokens: int,
        request_id: str | None,
        now: float,
    ) -> Finding:
        key = cause, model, tenant[:_MAX_TEXT], origin
        finding = self._by_key.get(key)
        if finding is None:
            if len(self._by_key) >= _MAX_FINDINGS:
                worst = sorted(self._by_key.items(), key=lambda item: -item[1].wasted_tokens)
                self._by_key = dict(worst[: _MAX_FINDINGS // 2])
            finding = self._by_key[key] = Finding(cause, model, key[2], self.prompt_tokens)
        finding.requests += 1
        finding.wasted_tokens += tokens
        finding.seen_at = now
        if request_id:
            finding.request_ids.append(request_id[:_MAX_TEXT])
        return finding

    def forget(self, cause: Cause) -> None:
        self._by_key = {key: each for key, each in self._by_key.items() if each.cause is not cause}

    def worst(self, now: float) -> list[Finding]:
        def matters(finding: Finding) -> bool:
            meanwhile = self.prompt_tokens - min(finding.tokens_before, self._tokens_at_windows[0])
            is_large = finding.wasted_tokens >= _LEAST_SHARE[finding.cause] * meanwhile
            # Retrieved passages repeat too, but each request has other ones, and no prefix could hold them.
            is_alike = (
                finding.cause is not Cause.DIVERGED or 2 * finding.alike_requests > finding.requests + 1
            )
            return is_large and is_alike and finding.requests >= _LEAST_REQUESTS and _is_recent(finding, now)

        found = []
        small: dict[tuple[Cause, str, int], list[Finding]] = {}
        for (cause, model, _, origin), finding in self._by_key.items():
            if matters(finding):
                found.append(finding)
            else:
                small.setdefault((cause, model, origin), []).append(finding)
        found += filter(matters, (_merged(each) for each in small.values() if len(each) > 1))
        return sorted(found, key=lambda finding: -finding.wasted_tokens)


def _merged(findings: list[Finding]) -> Finding:
    return replace(
        max(findings, key=lambda each: each.requests),
        tenant=None,
        tokens_before=min(each.tokens_before for each in findings),
        requests=sum(each.requests for each in findings),
        wasted_tokens=sum(each.wasted_tokens for each in findings),
        alike_requests=sum(each.alike_requests for each in findings),
        seen_at=max(each.seen_at for each in findings),
    )


def _is_recent(finding: Finding, now: float) -> bool:
    return now - finding.seen_at < _WINDOW_SECONDS
