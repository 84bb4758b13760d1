"""Spreads a busy LoRA adapter over engines that load adapters on demand.

No engine says whether it does. One that can load the adapter lists it after a first request for it. The
shipped Envoy retries a 404 on an engine that lists it, so there a client's request may be that first one.
Behind another proxy it is a probe of ours, and no client's request is put at risk.
"""

import asyncio
import math
import time
from dataclasses import replace

from cachetools import FIFOCache

from extproc.engines.calls import EngineError
from extproc.fleet.eligibility import Eligible
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.pipeline.outcomes import Moved
from extproc.pipeline.request import Caller
from scorer import Candidates

# The adapter's engine is busy when it has more than twice an idler one's requests, and this many more.
_MORE_REQUESTS = 4
_PROBE_SECONDS = 60.0
_PAUSE_SECONDS = 1.0
_REFUSAL_SECONDS = 60.0
_MAX_REFUSALS = 4096


class AdapterSpread:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._loading: asyncio.Task[None] | None = None
        self._next_at = 0.0
        self._refused_at: FIFOCache[tuple[str, str], float] = FIFOCache(_MAX_REFUSALS)

    def widened(self, adapter: str, eligible: Eligible, caller: Caller, now: float) -> Eligible:
        """While the adapter's engines are busy, adds the idle ones that may be able to load it."""
        holders, endpoint_of = eligible.candidates.holders, self._fleet.catalog.endpoint_of
        load = min((endpoint_of[holder].open_requests for holder in holders), default=0)
        idle = [
            each
            for each in (eligible.unlisted if load > _MORE_REQUESTS else ())
            if load > 2 * each.open_requests + _MORE_REQUESTS
            and now > self._refused_at.get((adapter, each.address), -math.inf) + _REFUSAL_SECONDS
        ]
        if idle and not self._loading and now >= self._next_at:
            self._next_at = now + _PAUSE_SECONDS
            self._loading = asyncio.create_task(
                self._load(adapter, min(idle, key=lambda each: each.open_requests))
            )
        if not (idle and caller.is_shipped_envoy):
            return eligible
        return replace(
            eligible, candidates=Candidates([*holders, *(holder for each in idle for holder in each.holders)])
        )

    def on_moved(self, moved: Moved) -> None:
        if (adapter := moved.before.adapter) is not None:
            self._refused_at[adapter, moved.before.endpoint.address] = moved.now
            self._fleet.refresh_names()

    async def _load(self, adapter: str, endpoint: Endpoint) -> None:
        try:
            await endpoint.engine.probe(endpoint.target, adapter, _PROBE_SECONDS)
            self._fleet.refresh_names()
        except EngineError:
            self._refused_at[adapter, endpoint.address] = time.monotonic()
        finally:
            self._loading = None
