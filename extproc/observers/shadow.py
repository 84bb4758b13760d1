"""Shadow mode: the router scores and counts, and the proxy routes by itself.

So we must find out where each request went. The proxy may tell us with the response. Otherwise the engine
that announces the prompt has got it. A prompt that was already cached in full causes no event, so if no other
engine announces it, it went there.

A request is booked on its engine as soon as that is known, so that its events time it as usual.
"""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import scorer
from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from extproc.pipeline.outcomes import Ending, Observers, Passed, Prefilled, Previewed
from extproc.pipeline.request import Arrival, Request, Summary
from scorer import Booking, Candidates, Decision, Holder, Match, Stored
from scorer.events import Event
from scorer.index.keys import prefix_name
from scorer.misses import Cause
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
class _Watched:
    """Follows a request that we do not steer. Its summary is what we would have picked."""

    shadow: "Shadow"
    number: int
    arrival: Arrival
    summary: Summary
    decision: Decision | None = None
    """It has the token ids, so it is kept only until the request is located."""
    best_tokens: int = 0
    new_prefix: int = 0
    size: int = 0
    timer: asyncio.TimerHandle | None = None
    booking: Booking | None = None
    has_ended: bool = False
    status: int | None = None
    failure = None
    reads_response = False

    def served_by(self, target: str, now: float) -> bool:
        endpoint = self.shadow.fleet.endpoint_at(target)
        # Of several ranks, only the events can tell which.
        if endpoint and len(endpoint.ranks) == 1:
            self.shadow.settle(self, endpoint.holders[0])
        return False

    def responded(self, status: int, now: float) -> None:
        self.status = status
        if status >= 400:
            self.shadow.settle(self, None)

    def read_response(self, chunk: bytes, is_last: bool) -> None:
        """We read no response, since we predicted nothing about the engine that gives it."""

    def end(self, now: float, is_detached: bool = False) -> None:
        self.has_ended = True
        if self.booking:
            # Its event may still be on the way.
            self.shadow.fleet.router.detach(self.booking, now)
        ending = Ending.DETACHED if is_detached else Ending.SEEN
        self.shadow.emit(Passed(self.number, ending, self.status, now))


class Shadow:
    def __init__(self, fleet: Fleet, metrics: Metrics, observers: Observers) -> None:
        self.fleet, self.emit = fleet, observers.emit
        self._results = metrics.shadow_requests
        # The requests that we steer count upwards.
        self._numbers = itertools.count(-1, -1)
        self._sought: dict[_Watched, scorer.Request] = {}
        self._unbooked: dict[_Watched, scorer.Request] = {}
        self._by_new_prefix: dict[int, scorer.Request] = {}
        self._bytes = 0

    def watch(self, request: Request, decision: Decision | None) -> _Watched:
        """`decision` is None if we would have refused the request."""
        number, arrival = next(self._numbers), request.arrival
        if decision is None:
            return _Watched(self, number, arrival, Summary("", 0, "no_endpoint", arrival=arrival))
        holder, tokens = decision.holder, decision.request
        endpoint = self.fleet.catalog.endpoint_of[holder]
        outcome = request.outcome_on(endpoint.engine.kind, tokens is not None)
        first_token_at = time.monotonic() + self.fleet.router.ttft_seconds(decision, decision.position)
        details = None, arrival, decision.prompt_tokens if tokens else 0, arrival.at, first_token_at
        summary = Summary(
            endpoint.address, decision.cached_tokens(holder), outcome, endpoint.rank_shown(holder), *details
        )
        watched = _Watched(self, number, arrival, summary, decision if request.api else None)
        if tokens:
            self._seek(watched, decision, tokens)
        self.emit(Previewed(number, request, outcome, decision, watched.best_tokens))
        return watched

    def settle(self, watched: _Watched, holder: Holder | None) -> None:
        """Stops looking for the request, which is on `holder`, or cannot be located."""
        if holder:
            self._book(watched, holder)
        watched.decision = None
        if tokens := self._sought.pop(watched, None):
            self._bytes -= watched.size
            self._unbooked.pop(watched, None)
            if not self._unbooked:
                self.fleet.router.before_apply = None
            if self._by_new_prefix.get(watched.new_prefix) is tokens:
                del self._by_new_prefix[watched.new_prefix]
            if watched.timer:
                watched.timer.cancel()
            self._results.labels("located" if watched.booking else "not_located").inc()

    def _seek(self, watched: _Watched, decision: Decision, tokens: scorer.Request) -> None:
        cached = decision.best_cached_tokens()
        watched.new_prefix, watched.size = prefix_name(tokens, cached + _NEW_TOKENS_NAMED), tokens.kept_bytes
        # The longest match includes what some engine is still computing for an earlier request.
        sibling = self._by_new_prefix.get(watched.new_prefix)
        shared = common_tokens(tokens.prompts[-1].tokens[:-1], sibling.prompts[-1].tokens) if sibling else 0
        watched.best_tokens = max(cached, shared - shared % _NEW_TOKENS_NAMED)
        self._sought[watched] = self._by_new_prefix[watched.new_prefix] = tokens
        self._bytes += watched.size
        if tokens.prompt_tokens - decision.expected.min() > 2 * _NEW_TOKENS_NAMED:
            self._unbooked[watched] = tokens
            self.fleet.router.before_apply = self._book_announced
        matched = decision.matches[-1] if decision.matches else Match(0)
        watched.timer = asyncio.get_running_loop().call_later(
            _FIRST_LOOK_SECONDS, self._look, watched, matched
        )
        while len(self._sought) > _MAX_SOUGHT or self._bytes > _MAX_SOUGHT_BYTES:
            self.settle(next(iter(self._sought)), None)

    def _look(self, watched: _Watched, matched: Match) -> None:
        tokens, age = self._sought[watched], time.monotonic() - watched.arrival.at
        were_whole = self._holders_with_all(tokens, matched)
        index = self.fleet.router.index
        now_whole = self._holders_with_all(index.media.spliced(tokens), index.match(tokens))
        if gained := [holder for holder in now_whole if holder not in were_whole]:
            self.settle(watched, gained[0])
        elif were_whole and age > _CACHED_AFTER_SECONDS:
            self.settle(watched, were_whole[watched.number % len(were_whole)])
        elif age > _GIVE_UP_SECONDS:
            self.settle(watched, None)
        else:
            pause = min(max(age / 2, _FIRST_LOOK_SECONDS), _LONGEST_LOOK_PAUSE_SECONDS)
            watched.timer = asyncio.get_running_loop().call_later(pause, self._look, watched, matched)

    def _holders_with_all(self, tokens: scorer.Request, match: Match) -> list[Holder]:
        reusable = len(tokens.prompts[-1].tokens) - 1
        mask = sum(level.mask for level in match.levels if level.blocks >= reusable // level.block_size)
        return (
            [holder for holder in self.fleet.catalog.endpoint_of if mask >> holder.slot & 1] if mask else []
        )

    def _book_announced(self, holder: Holder, events: Sequence[Event]) -> None:
        """Decoding fills one block at a time, so an event of several is part of a prompt."""
        for event in events:
            if type(event) is Stored and len(event.tokens) > 4 * max(event.block_size, _NEW_TOKENS_NAMED):
                for watched, tokens in itertools.islice(self._unbooked.items(), _MAX_COMPARED):
                    if event.tokens in tokens.prompts[-1].tokens.tobytes():
                        self._book(watched, holder)
                        break

    def _book(self, watched: _Watched, holder: Holder) -> None:
        if watched.booking or holder.is_removed or not (decision := watched.decision):
            return
        self._unbooked.pop(watched, None)
        router, arrival, now = self.fleet.router, watched.arrival, time.monotonic()
        here = router.decide(decision.request, Candidates([holder]), arrival.at, decision.prompt_tokens)
        watched.booking = booking = router.book(here, arrival.at)
        if watched.has_ended:
            router.detach(booking, now)
        endpoint, cached = self.fleet.catalog.endpoint_of[holder], decision.cached_tokens(holder)
        requests, outcome, best = endpoint.counters.requests, watched.summary.reason, watched.best_tokens
        requests[outcome] = requests.get(outcome, 0) + 1
        endpoint.counters.add_tokens(decision, cached, holder, best)
        if best > cached:
            elsewhere = {Cause.ELSEWHERE: best - cached}
            self.fleet.misses.count(holder.model or "", elsewhere, now, arrival.tenant, arrival.request_id)
        # It is booked only now, so the index may have changed since it came.
        bounds = (cached, max(best, booking.cached_tokens)) if here.as_read_by(holder).request else None
        booking.evicted_tokens, booking.cached_tokens = max(cached - booking.cached_tokens, 0), cached

        def prefilled(_: Booking) -> None:
            if (watched.status or 0) < 400:
                self.emit(Prefilled(arrival, endpoint, booking, booking, bounds, is_unseen=True))

        booking.on_prefilled = prefilled
