"""SGLang's handshake. Both engines get the request at once, and meet in a room at the prefiller's port."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from fleetsim.server.served_model import RequestError
from fleetsim.server.settings import FakeSettings
from fleetsim.server.transfer.connector import Connector, Handover, PromptKv, kv_of

_NO_TRANSFER_HOST = "2.2.2.2"
"""SGLang never dials it. It stands for a transfer that is skipped, as in its own health check."""


def is_before_1_0(settings: FakeSettings) -> bool:
    return settings.old_release or (settings.version or "").startswith("0.")


@dataclass(slots=True)
class _Room:
    decoder_came: asyncio.Event = field(default_factory=asyncio.Event)
    prefill_ended: asyncio.Event = field(default_factory=asyncio.Event)
    kv: PromptKv | None = None
    users: int = 0


class FakeRooms(Connector):
    def __init__(self, settings: FakeSettings) -> None:
        super().__init__(settings)
        self._rooms: dict[int, _Room] = {}
        self._fetching = 0

    @property
    def open_transfers(self) -> int:
        return len(self._rooms) + self._fetching

    def check(self, handover: Handover) -> None:
        body, jobs, settings = handover.body, handover.jobs, self._settings
        is_one_token = all(len(job.tokens) == job.prompt_length + 1 for job in jobs)
        may_answer_alone = settings.role == "prefill" and not is_before_1_0(settings)
        if may_answer_alone and body.get("bootstrap_host") is None and is_one_token:
            return
        if type(body.get("bootstrap_room")) is not int:
            raise RequestError(400, "A disaggregated engine got a request with no bootstrap_room.")
        for job in jobs:
            job.writes_cache = body.get("bootstrap_host") != _NO_TRANSFER_HOST

    @asynccontextmanager
    async def around(self, handover: Handover) -> AsyncIterator[None]:
        if handover.body.get("bootstrap_host") in (None, _NO_TRANSFER_HOST):
            yield
        elif self._settings.role == "prefill":
            async with self._prefill(handover):
                yield
        else:
            await self._receive(handover)
            yield

    @asynccontextmanager
    async def _prefill(self, handover: Handover) -> AsyncIterator[None]:
        """The prefill begins once the decoder has come, and gives one token whatever the request asks for."""
        first, jobs = handover.body["bootstrap_room"], handover.jobs
        with self._in_room(first) as room:
            try:
                try:
                    # `wait_for` would lose a cancellation that comes together with the decoder.
                    async with asyncio.timeout(self._settings.transfer_wait_s):
                        await room.decoder_came.wait()
                except TimeoutError:
                    raise RequestError(500, "No decoder came to the bootstrap room.") from None
                if first % self._settings.ranks != handover.rank_number:
                    raise RequestError(500, "The decoder expects another rank for this bootstrap room.")
                for job in jobs:
                    job.tokens = job.tokens[: job.prompt_length + 1]
                yield
                room.kv = kv_of(jobs[0])
            finally:
                room.prefill_ended.set()

    async def _receive(self, handover: Handover) -> None:
        body = handover.body
        port, path = body.get("bootstrap_port") or self.port, f"/room/{body['bootstrap_room']}"
        self._fetching += 1
        try:
            kv = await self._fetch(body["bootstrap_host"], port, path, handover.jobs[0])
        finally:
            self._fetching -= 1
        handover.cached_tokens = kv.cached_tokens

    @contextmanager
    def _in_room(self, number: int) -> Iterator[_Room]:
        room = self._rooms.setdefault(number, _Room())
        room.users += 1
        try:
            yield room
        finally:
            room.users -= 1
            if not room.users:
                del self._rooms[number]

    def _routes(self) -> list[web.RouteDef]:
        return [web.post(r"/room/{number:\d+}", self._meet)] if self._settings.role == "prefill" else []

    async def _meet(self, request: web.Request) -> web.Response:
        with self._in_room(int(request.match_info["number"])) as room:
            room.decoder_came.set()
            await room.prefill_ended.wait()
        if room.kv is None:
            raise web.HTTPInternalServerError
        return web.Response(body=msgspec.json.encode(room.kv))
