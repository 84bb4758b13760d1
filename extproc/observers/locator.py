"""Finds out where a request went that the proxy routed by itself.

The proxy may tell us with the response. Otherwise the engine that announces the whole prompt has got it. A
prompt that was already cached in full causes no event, so if no other engine announces it, it went there.

A request is booked on its engine as soon as that is known, so that its events time it as usual.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from scorer import Booking, Candidates, Decision, Holder, Match, Request, Stored
from scorer.events import Event
from scorer.index.keys import prefix_name
from scorer.request import common_tokens

_FIRST_LOOK_SECONDS = 0.05
_LONGEST_LOOK_PAUSE_SECONDS = 1.0
_CACHED_AFTER_SECONDS = 3.0
_GIVE_UP_SECONDS = 120.0
_MAX_SOUGHT = 4096
_MAX_SOUGHT_BYTES = 64 << 20
_NEW_TOKENS_NAMED = 16
_MAX_COMPARED = 64


@dataclass(slots=True, eq=False)
class _Sought:
    decision: Decision
    request: Request
    sent_at: float
    found: Callable[[Booking], None]
    new_prefix: int
    size: int
    timer: asyncio.TimerHandle | None = None
    is_booked: bool = False


class Locator:
    """It calls each request's `found` with its booking, unless it cannot locate the request."""

    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet = fleet
        self._results = metrics.shadow_requests
        self._sought: dict[int, _Sought] = {}
        self._by_new_prefix: dict[int, Request] = {}
        self._unbooked: dict[_Sought, None] = {}
        self._bytes = 0

    def best_tokens(self, request: Request, cached_tokens: int) -> int:
        """Adds to the longest match what some engine is still computing for an earlier request."""
        sibling = self._by_new_prefix.get(prefix_name(request, cached_tokens + _NEW_TOKENS_NAMED))
        shared = common_tokens(request.prompts[-1].tokens[:-1], sibling.prompts[-1].tokens) if sibling else 0
        return max(cached_tokens, shared - shared % _NEW_TOKENS_NAMED)

    def seek(
        self, number: int, decision: Decision, request: Request, found: Callable[[Booking], None], now: float
    ) -> None:
        new_prefix = prefix_name(request, decision.best_cached_tokens() + _NEW_TOKENS_NAMED)
        sought = _Sought(decision, request, now, found, new_prefix, request.kept_bytes)
        self._sought[number] = sought
        self._by_new_prefix[new_prefix] = request
        self._bytes += sought.size
        if request.prompt_tokens - decision.expected.min() > 2 * _NEW_TOKENS_NAMED:
            self._unbooked[sought] = None
            self._fleet.router.before_apply = self._book_announced
        sought.timer = asyncio.get_running_loop().call_later(_FIRST_LOOK_SECONDS, self._look, number)
        while len(self._sought) > _MAX_SOUGHT or self._bytes > _MAX_SOUGHT_BYTES:
            self._settle(next(iter(self._sought)), None)

    def served_by(self, number: int, target: str) -> None:
        endpoint = self._fleet.endpoint_at(target)
        # Of several ranks, only the events can tell which.
        if number in self._sought and endpoint and len(endpoint.ranks) == 1:
            self._settle(number, endpoint.holders[0])

    def failed(self, number: int) -> None:
        if number in self._sought:
            self._settle(number, None)

    def _book_announced(self, holder: Holder, events: Sequence[Event]) -> None:
        """Decoding fills one block at a time, so an event of several is part of a prompt."""
        for event in events:
            if type(event) is Stored and len(event.tokens) > 4 * max(event.block_size, _NEW_TOKENS_NAMED):
                oldest = islice(self._unbooked, _MAX_COMPARED)
                if found := next(
                    (each for each in oldest if event.tokens in each.request.prompts[-1].tokens.tobytes()),
                    None,
                ):
                    self._book(found, holder)

    def _book(self, sought: _Sought, holder: Holder) -> None:
        if not sought.is_booked and not holder.is_removed:
            self._unbooked.pop(sought, None)
            sought.is_booked, router = True, self._fleet.router
            decision = router.decide(sought.request, Candidates([holder]), sought.sent_at)
            booking = router.book(decision, sought.sent_at)
            router.detach(booking, time.monotonic())
            sought.found(booking)

    def _look(self, number: int) -> None:
        sought = self._sought[number]
        age = time.monotonic() - sought.sent_at
        before = sought.decision.matches[-1] if sought.decision.matches else Match(0)
        now_whole = self._holders_with_all(sought.request, self._fleet.router.index.match(sought.request))
        were_whole = self._holders_with_all(sought.request, before)
        if gained := [holder for holder in now_whole if holder not in were_whole]:
            self._settle(number, gained[0])
        elif were_whole and age > _CACHED_AFTER_SECONDS:
            self._settle(number, were_whole[number % len(were_whole)])
        elif age > _GIVE_UP_SECONDS:
            self._settle(number, None)
        else:
            pause = min(max(age / 2, _FIRST_LOOK_SECONDS), _LONGEST_LOOK_PAUSE_SECONDS)
            sought.timer = asyncio.get_running_loop().call_later(pause, self._look, number)

    def _holders_with_all(self, request: Request, match: Match) -> list[Holder]:
        reusable = len(request.prompts[-1].tokens) - 1
        mask = sum(level.mask for level in match.levels if level.blocks >= reusable // level.block_size)
        return (
            [holder for holder in self._fleet.catalog.endpoint_of if mask >> holder.slot & 1] if mask else []
        )

    def _settle(self, number: int, holder: Holder | None) -> None:
        sought = self._sought.pop(number)
        self._bytes -= sought.size
        if holder:
            self._book(sought, holder)
        self._unbooked.pop(sought, None)
        if not self._unbooked:
            self._fleet.router.before_apply = None
        if self._by_new_prefix.get(sought.new_prefix) is sought.request:
            del self._by_new_prefix[sought.new_prefix]
        if sought.timer:
            sought.timer.cancel()
        self._results.labels("located" if sought.is_booked else "not_located").inc()
