"""Counts each scored request's misses by cause, and hands it to the recorder."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import scorer
from extproc.fleet.fleet import Fleet
from extproc.observers.recorder import Recorder
from extproc.pipeline.outcomes import Planned, Prefilled, Previewed
from extproc.pipeline.request import Request
from scorer import Holder
from scorer.misses import Cause, Finding, Miss
from scorer.misses.parts import name_part

_LONGEST_DEFERRAL_SECONDS = 0.1
_PART_VOTES = 5
# Naming a part searches the whole body. A pause that grows with it keeps that to about 1% of the loop's time.
_PART_PAUSE_SECONDS, _PART_PAUSE_SECONDS_A_BYTE = 0.01, 1e-6
_TOKENS_AROUND = 32


class _Scored(NamedTuple):
    """A scored request, and the cache that it met."""

    number: int
    request: Request
    tokens: scorer.Request
    holder: Holder
    cached_tokens: int
    best_tokens: int


class Misses:
    def __init__(self, fleet: Fleet, recorder: Recorder | None) -> None:
        self._fleet = fleet
        self._recorder = recorder
        self._name_parts_from = 0.0
        self._timer: asyncio.Handle | None = None

    def on_planned(self, planned: Planned) -> None:
        leg, decision = planned.computes
        if decision.request:
            expected, cached = decision.expected, max(leg.cached_tokens, leg.expected_tokens)
            best = max(decision.best_cached_tokens(), int(expected[expected.argmax()]))
            self._observe(_Scored(leg.number, planned.request, decision.request, leg.holder, cached, best))

    def on_previewed(self, previewed: Previewed) -> None:
        """What it misses by going elsewhere is counted once we know where it went."""
        number, request, _, decision, best = previewed
        if decision.request:
            self._observe(_Scored(number, request, decision.request, decision.holder, best, best))

    def on_prefilled(self, prefilled: Prefilled) -> None:
        arrival, endpoint, booking = prefilled[:3]
        if booking.evicted_tokens and (tokens := min(booking.evicted_tokens, booking.cached_tokens)):
            endpoint.counters.evicted_tokens += tokens
            model, by_cause = booking.holder.model or "", {Cause.EVICTED_WAITING: tokens}
            self._fleet.misses.count(model, by_cause, time.monotonic(), arrival.tenant, arrival.request_id)

    def _observe(self, scored: _Scored) -> None:
        if self._recorder is None:
            self._count_later(scored, time.monotonic())
            return
        number, request, tokens, _, _, best = scored
        miss = self._count(scored, time.monotonic())
        output_tokens, seconds = self._estimate_answer(scored)
        self._recorder.begin(
            number, tokens, miss, best, request.tenant, request.arrived_at, output_tokens, seconds
        )

    def _count_later(self, scored: _Scored, now: float) -> None:
        """No client waits for its misses to be counted."""
        misses = self._fleet.misses
        if misses.defer(partial(self._count, scored, now), scored.request.size):
            asyncio.get_running_loop().call_soon(misses.catch_up)
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LONGEST_DEFERRAL_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._fleet.misses.catch_up()

    def _count(self, scored: _Scored, now: float) -> Miss:
        miss = self._fleet.misses.add(
            scored.tokens,
            scored.cached_tokens,
            scored.best_tokens,
            scored.holder.block_size,
            now,
            scored.request.tenant,
            scored.request.head.request_id,
        )
        if miss.diverged and miss.diverged.parts.total() < _PART_VOTES and now >= self._name_parts_from:
            pause = max(_PART_PAUSE_SECONDS, scored.request.size * _PART_PAUSE_SECONDS_A_BYTE)
            self._name_parts_from = now + pause
            self._name_part(scored, miss, miss.diverged)
        return miss

    def _estimate_answer(self, scored: _Scored) -> tuple[int, float]:
        """Returns the usual output length, within the request's limit, and the time to its end."""
        state, tokens = self._fleet.router.loads.holders[scored.holder.slot], scored.tokens
        output = min(max(round(state.traffic.usual_output_tokens), 1), tokens.max_output_tokens or math.inf)
        prefill = state.speed.prefill_seconds(
            tokens.prompt_tokens - scored.cached_tokens, scored.cached_tokens
        )
        step = state.speed.step_seconds(self._fleet.router.loads.context_tokens[scored.holder.slot])
        return int(output), float(prefill + output * step)

    def _name_part(self, scored: _Scored, miss: Miss, finding: Finding) -> None:
        body, model = scored.request.body, self._fleet.models.get(scored.tokens.model)
        if body is None or model is None:
            return
        part = None
        if not model.needs_engine(body):
            tokens, at = scored.tokens.prompts[-1].tokens, miss.diverged_at
            before, after = tokens[max(at - _TOKENS_AROUND, 0) : at], tokens[at : at + _TOKENS_AROUND]
            with suppress(RecursionError):
                part = name_part(body.fields, model.decode(before.tolist()), model.decode(after.tolist()))
        finding.parts[part or ""] += 1
