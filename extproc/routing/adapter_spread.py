"""Spreads a busy LoRA adapter over engines that load adapters on demand.

No engine says whether it does. So a probe of ours asks for the adapter first, and no client's request is put
at risk: an engine that can load the adapter then lists it, and becomes eligible for it.
"""

import asyncio
import time

from cachetools import FIFOCache

from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet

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

    def consider(self, adapter: str, picked: Endpoint, unlisted: list[Endpoint], now: float) -> None:
        load = picked.open_requests
        if load <= _MORE_REQUESTS or self._loading or now < self._next_at:
            return
        self._next_at = now + _PAUSE_SECONDS
        untried = [
            each
            for each in unlisted
            if (refused_at := self._refused_at.get((adapter, each.address))) is None
            or now - refused_at > _REFUSAL_SECONDS
        ]
        idlest = min(untried, key=lambda each: each.open_requests, default=None)
        if idlest and load > 2 * idlest.open_requests + _MORE_REQUESTS:
            self._loading = asyncio.create_task(self._load(adapter, idlest))

    async def _load(self, adapter: str, endpoint: Endpoint) -> None:
        try:
            await endpoint.engine.probe(endpoint.target, adapter, _PROBE_SECONDS)
            self._fleet.refresh_names()
        except EngineError:
            self._refused_at[adapter, endpoint.address] = time.monotonic()
        finally:
            self._loading = None
