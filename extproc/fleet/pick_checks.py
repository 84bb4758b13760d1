"""Checks that the proxy sends requests where we pick.

A proxy that drops our picks tells nobody. But a request's new blocks are announced by the engine that really
got it, so we watch where those of a few requests turn up.
"""

import math
from collections import deque
from dataclasses import dataclass

from extproc.fleet.endpoint import Endpoint
from extproc.logs import fields, log
from scorer import BlockIndex, Decision, Holder, Request

_GAP_SECONDS = 0.1
# A check matches the whole prompt again, so the gap after a long one is longer.
_CHECKED_TOKENS_PER_SECOND = 200_000
_MAX_WATCHED = 32
_MAX_WATCHED_BYTES = 8 << 20
# Another request may bring the same blocks elsewhere first, so the picked engine gets this long.
_GRACE_SECONDS = 2.0
_GIVE_UP_SECONDS = 10.0
_WINDOW = 20
_ALARM_STARTS, _ALARM_ENDS = 5, 1
"""How many picks of the window were not followed."""


@dataclass(slots=True)
class _Watched:
    endpoint: Endpoint
    holder: Holder
    request: Request
    known_tokens: int
    """The longest match on any holder at the pick."""
    sent_at: float


class PickChecks:
    def __init__(self, index: BlockIndex) -> None:
        self._index = index
        self._watched: list[_Watched] = []
        self._watch_from = -math.inf
        self._missed: deque[str | None] = deque(maxlen=_WINDOW)
        """For each recent check, the address of the picked endpoint if the pick was not followed."""
        self.are_ignored = False

    def is_ignored_for(self, endpoint: Endpoint) -> bool:
        return self.are_ignored and endpoint.address in self._missed

    def watch(self, endpoint: Endpoint, decision: Decision, now: float) -> None:
        request, holder = decision.request, decision.holder
        if now < self._watch_from or len(self._watched) >= _MAX_WATCHED:
            return
        if not (request and decision.matches and endpoint.ranks[holder.rank].stream.is_connected):
            return
        known = max([match.longest_tokens for match in decision.matches])
        kept_bytes = request.kept_bytes + sum(each.request.kept_bytes for each in self._watched)
        has_new_block = len(request.prompts[-1].tokens) - known > (holder.block_size or 16)
        if has_new_block and kept_bytes <= _MAX_WATCHED_BYTES:
            self._watched.append(_Watched(endpoint, holder, request, known, now))
            self._watch_from = now + max(_GAP_SECONDS, request.prompt_tokens / _CHECKED_TOKENS_PER_SECOND)

    def check(self, now: float) -> None:
        """Call it about once a second."""
        self._watched = [each for each in self._watched if not self._is_settled(each, now)]
        missed = len(self._missed) - self._missed.count(None)
        if self.are_ignored:
            self.are_ignored = missed > _ALARM_ENDS
        elif missed >= _ALARM_STARTS:
            self.are_ignored = True
            log.warning(
                "requests are not going where we pick; compare the proxy with `prefixroute envoy-config`",
                extra=fields(not_followed=missed, checked=len(self._missed)),
            )

    def _is_settled(self, watched: _Watched, now: float) -> bool:
        match, age = self._index.match(watched.request), now - watched.sent_at
        is_followed = match.blocks(watched.holder) * watched.holder.block_size > watched.known_tokens
        if is_followed or (match.longest_tokens > watched.known_tokens and age > _GRACE_SECONDS):
            watched.endpoint.counters.pick_checks["followed" if is_followed else "not_followed"] += 1
            self._missed.append(None if is_followed else watched.endpoint.address)
            return True
        return age > _GIVE_UP_SECONDS
