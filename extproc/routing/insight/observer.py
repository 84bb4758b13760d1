"""Counts each scored request's misses by cause, and hands it to the recorder."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.routing.insight.recorder import Recorder, Turn
from extproc.routing.prepare import Prepared
from scorer import Holder, Request
from scorer.misses import Finding, Miss
from scorer.misses.parts import name_part

_LONGEST_DEFERRAL_SECONDS = 0.1
_PART_VOTES = 5
# Naming a part searches the whole body. A pause that grows with it keeps that to about 1% of the loop's time.
_PART_PAUSE_SECONDS, _PART_PAUSE_SECONDS_A_BYTE = 0.01, 1e-6
_TOKENS_AROUND = 32
_USUAL_OUTPUT_TOKENS = 256
_SECONDS_PER_OUTPUT_TOKEN = 0.02


@dataclass(slots=True)
class Visit:
    """A scored request, and the cache that it met."""

    prepared: Prepared
    request: Request
    endpoint: Endpoint
    holder: Holder
    cached_tokens: int
    best_tokens: int
    tenant: str
    request_id: str | None
    arrived_at: float


@dataclass(slots=True)
class Recording:
    """A request in the trace that has not ended yet."""

    recorder: Recorder
    turn: Turn
    output_tokens: int
    """An estimate, as is `seconds`."""
    seconds: float

    def end(self, now: float | None, output_tokens: int | None = None) -> None:
        """`now` is None if we did not see the request's end."""
        ended_at = self.turn.arrived_at + self.seconds if now is None else now
        seen = output_tokens is not None
        length = self.output_tokens if output_tokens is None else output_tokens
        self.recorder.end(self.turn, length, ended_at, seen, now is not None)


class Observer:
    def __init__(self, fleet: Fleet, recorder: Recorder | None) -> None:
        self._fleet = fleet
        self._recorder = recorder
        self._name_parts_from = 0.0
        self._timer: asyncio.Handle | None = None

    def observe(self, visit: Visit, now: float) -> Recording | None:
        request, fleet = visit.request, self._fleet
        if self._recorder is None:
            self._count_later(visit, now)
            return None
        miss = self._count(visit, now)
        turn = self._recorder.begin(request, miss, visit.best_tokens, visit.tenant, visit.arrived_at)
        output, seconds_per_token = self._estimate_output(visit)
        uncached = request.prompt_tokens - visit.cached_tokens
        prefill_seconds = uncached / fleet.router.loads.traffic(visit.holder.slot).prefill_rate
        return Recording(self._recorder, turn, output, prefill_seconds + output * seconds_per_token)

    def _count_later(self, visit: Visit, now: float) -> None:
        """No client waits for its misses to be counted."""
        misses = self._fleet.misses
        if misses.defer(partial(self._count, visit, now), visit.prepared.body_bytes):
            asyncio.get_running_loop().call_soon(misses.catch_up)
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LONGEST_DEFERRAL_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._fleet.misses.catch_up()

    def _count(self, visit: Visit, now: float) -> Miss:
        miss = self._fleet.misses.add(
            visit.request,
            visit.cached_tokens,
            visit.best_tokens,
            visit.holder.block_size,
            now,
            visit.tenant,
            visit.request_id,
        )
        if miss.diverged and miss.diverged.parts.total() < _PART_VOTES and now >= self._name_parts_from:
            pause = max(_PART_PAUSE_SECONDS, visit.prepared.body_bytes * _PART_PAUSE_SECONDS_A_BYTE)
            self._name_parts_from = now + pause
            self._name_part(visit, miss, miss.diverged)
        return miss

    def _estimate_output(self, visit: Visit) -> tuple[int, float]:
        """Returns the engine's mean output length, within the request's limit, and its time for a token."""
        totals = visit.endpoint.symptoms.totals
        usual, seconds_per_token = _USUAL_OUTPUT_TOKENS, _SECONDS_PER_OUTPUT_TOKEN
        if totals and totals.finished_requests >= 10:
            usual = max(round(totals.output_tokens / totals.finished_requests), 1)
        if totals and totals.seconds_per_output_token:
            seconds_per_token = totals.seconds_per_output_token
        return min(usual, visit.request.max_output_tokens or usual), seconds_per_token

    def _name_part(self, visit: Visit, miss: Miss, finding: Finding) -> None:
        body, model = visit.prepared.body, self._fleet.models.get(visit.request.model)
        if body is None or model is None:
            return
        part = None
        if not model.needs_engine(body):
            tokens, at = visit.request.prompts[-1].tokens, miss.diverged_at
            before, after = tokens[max(at - _TOKENS_AROUND, 0) : at], tokens[at : at + _TOKENS_AROUND]
            with suppress(RecursionError):
                part = name_part(body.fields, model.decode(before.tolist()), model.decode(after.tolist()))
        finding.parts[part or ""] += 1
