"""Sends the probes that a rank's `Health` asks for, to it and to its peers, and tells it the answers."""

import asyncio
import random
import time
from collections.abc import Mapping
from contextlib import suppress

from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.health import signals
from extproc.fleet.health.machine import FULL_STATUSES, QUIET_SECONDS
from extproc.fleet.health.signals import EJECTIONS, FAILED_CHECKS
from extproc.fleet.ranks import Rank
from scorer import Router
from scorer.prompts import Api

_PROBE_SECONDS = 30.0
_PEERS_ASKED = 3
_TIMED_TOKENS = 256
_CONNECTION_FAILED = 502


class Prober:
    def __init__(self, endpoints: Mapping[str, Endpoint], router: Router) -> None:
        self._endpoints = endpoints
        self._router = router
        self.is_enabled = True

    def start(self, endpoint: Endpoint, rank: Rank, now: float) -> None:
        if self.is_enabled:
            rank.health.observe(signals.ProbeSent(), now)
            rank.probe = asyncio.create_task(self._probe(endpoint, rank, rank.health.probe_api))

    def peers(self, endpoint: Endpoint) -> list[tuple[Endpoint, Rank]]:
        """The ranks in service that could take over its work, its own among them."""
        prefills = endpoint.spec.role == "prefill"
        return [
            (each, rank)
            for each in self._endpoints.values()
            if each.model is endpoint.model and not each.spec.drain
            if (prefills if each.spec.role == "prefill" else not (prefills and each.needs_prefiller))
            for rank in each.ranks.values()
            if rank.health.state not in EJECTIONS and rank.health.state not in FAILED_CHECKS
        ]

    async def _probe(self, endpoint: Endpoint, rank: Rank, api: Api) -> None:
        timing = asyncio.create_task(self._time_peers(endpoint, rank, api))
        try:
            while (status := await _send(endpoint, rank, api)) is None:
                pass
        finally:
            timing.cancel()
        load = await self._present_load(endpoint) if status in FULL_STATUSES else 0
        endpoint.observe(signals.Probed(api, status, load), time.monotonic(), rank.holder)
        if rank.health.needs_peer:
            seconds = await self._ask_peers(endpoint, rank, api)
            endpoint.observe(signals.PeerProbed(seconds is not None), time.monotonic(), rank.holder)

    async def _present_load(self, endpoint: Endpoint) -> float:
        """The last poll may be older than the burst that filled the queue, which all ranks may share."""
        with suppress(EngineError):
            if reports := (await endpoint.engine.metrics(endpoint.target)).reports.values():
                return sum(report.running + report.waiting for report in reports)
        return endpoint.open_requests

    async def _time_peers(self, endpoint: Endpoint, rank: Rank, api: Api) -> None:
        """Runs while the rank's probe is open. If the rank has no measure, a longer probe takes a peer's."""
        while True:
            await asyncio.sleep(QUIET_SECONDS)
            if rank.health.wants_timing(time.monotonic()):
                own = self._router.loads.seconds_per_token(rank.holder.slot)
                if seconds := await self._ask_peers(endpoint, rank, api, 1 if own else _TIMED_TOKENS):
                    timed = signals.PeerTimed(seconds, own or seconds / _TIMED_TOKENS)
                    endpoint.observe(timed, time.monotonic(), rank.holder)

    async def _ask_peers(self, endpoint: Endpoint, rank: Rank, api: Api, tokens: int = 1) -> float | None:
        """Returns how long the first peer took to pass the probe, or None if none passes."""
        peers = [
            (each, other)
            for each, other in self.peers(endpoint)
            # Whether a model also gives embeddings depends on the kind of engine.
            if other is not rank and (api is not Api.EMBEDDINGS or type(each.engine) is type(endpoint.engine))
        ]
        random.shuffle(peers)
        peers.sort(key=lambda peer: (peer[1].health.is_probing, peer[0] is endpoint))
        started_at = time.monotonic()
        asked = [asyncio.create_task(_send(*peer, api, tokens)) for peer in peers[:_PEERS_ASKED]]
        try:
            for answer in asyncio.as_completed(asked):
                if await answer == 200:
                    return time.monotonic() - started_at
            return None
        finally:
            for task in asked:
                task.cancel()


async def _send(endpoint: Endpoint, rank: Rank, api: Api, tokens: int = 1) -> int | None:
    """Returns the status, or None after a timeout. The digits are random, so that they are not cached."""
    text = " ".join(random.choices("0123456789", k=tokens))
    position = None if rank.holder.is_removed else endpoint.rank_position(rank.holder)
    try:
        await endpoint.engine.probe(endpoint.target, endpoint.base_name, _PROBE_SECONDS, api, position, text)
    except EngineError as error:
        return None if error.timed_out else error.status or _CONNECTION_FAILED
    return 200
