"""vLLM's NIXL handshake. The prefiller keeps a prompt's blocks until the decoder pulls them."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec
from aiohttp import web

from fleetsim.engine.job import Job
from fleetsim.server.live_engine import LiveEngine
from fleetsim.server.replies import Json
from fleetsim.server.served_model import RequestError
from fleetsim.server.settings import FakeSettings
from fleetsim.server.transfer.connector import Connector, Handover, TransferFailed, kv_of


class _KeptBlocks(NamedTuple):
    rank: LiveEngine
    job: Job
    expiry: asyncio.TimerHandle


class FakeNixl(Connector):
    def __init__(self, settings: FakeSettings) -> None:
        super().__init__(settings)
        self._engine_id = str(uuid.uuid4())
        self._kept: dict[str, _KeptBlocks] = {}

    @property
    def open_transfers(self) -> int:
        return len(self._kept)

    async def stop(self) -> None:
        await super().stop()
        for kept in self._kept.values():
            kept.expiry.cancel()

    def check(self, handover: Handover) -> None:
        body = handover.body
        if not isinstance(body.get("kv_transfer_params"), dict | None):
            raise RequestError(400, "kv_transfer_params must be an object.")
        if body.get("stream_options") and not body.get("stream"):
            raise RequestError(400, "stream_options needs stream.")
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        if limit and body.get("min_tokens", 0) > limit:
            raise RequestError(400, "min_tokens is above max_tokens.")

    @asynccontextmanager
    async def around(self, handover: Handover) -> AsyncIterator[None]:
        params, job = handover.body.get("kv_transfer_params") or {}, handover.jobs[0]
        if params.get("do_remote_prefill"):
            path = f"/pull/{params.get('remote_engine_id')}/{params.get('remote_request_id')}"
            path += f"?version={self._settings.version or ''}"
            try:
                await self._fetch(params.get("remote_host"), params.get("remote_port"), path, job)
            except TransferFailed:
                if not self._settings.recompute_failed_pulls:
                    raise
            handover.cached_tokens = params.get("remote_prefill_cached_tokens")
        job.keeps_blocks = bool(params.get("do_remote_decode"))
        try:
            yield
        except BaseException:
            handover.rank.free_kept(job)
            raise
        if job.keeps_blocks:
            handover.reply_fields["kv_transfer_params"] = self._keep(handover.rank, job)

    def _keep(self, rank: LiveEngine, job: Job) -> Json:
        settings, request_id = self._settings, uuid.uuid4().hex
        expiry = asyncio.get_running_loop().call_later(settings.transfer_wait_s, self._free, request_id)
        self._kept[request_id] = _KeptBlocks(rank, job, expiry)
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, 1 - -job.prompt_length // settings.block_size))],
            "remote_engine_id": self._engine_id,
            "remote_request_id": request_id,
            "remote_host": settings.host,
            "remote_port": self.port,
            "tp_size": 1,
            "remote_num_tokens": job.prompt_length,
            "remote_prefill_cached_tokens": job.cached_tokens,
        }

    def _free(self, request_id: str) -> Job:
        rank, job, expiry = self._kept.pop(request_id)
        expiry.cancel()
        rank.free_kept(job)
        return job

    def _routes(self) -> list[web.RouteDef]:
        return [web.post(f"/pull/{self._engine_id}/{{request_id}}", self._pull)]

    async def _pull(self, request: web.Request) -> web.Response:
        request_id = request.match_info["request_id"]
        if request_id not in self._kept:
            raise web.HTTPNotFound
        if len({request.query.get("version"), self._settings.version} - {None, ""}) > 1:
            raise web.HTTPConflict  # The real handshake compares a hash that covers vLLM's version.
        return web.Response(body=msgspec.json.encode(kv_of(self._free(request_id))))
