"""What the two handshakes share: a side channel, on which a decoder fetches a prompt's KV from a prefiller.

The KV of a fake is a digest of its prompt. A real decoder would take another prompt's KV without a word and
answer nonsense. The fake fails the request instead, so that a test sees it.
"""

import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
import msgspec
from aiohttp import web

from extproc import addresses
from fleetsim.engine.job import Job
from fleetsim.server.live_engine import LiveEngine
from fleetsim.server.replies import Json
from fleetsim.server.served_model import RequestError
from fleetsim.server.settings import FakeSettings


class TransferFailed(RequestError):
    """The prefiller could not be reached, or no longer has the KV."""


class PromptKv(msgspec.Struct):
    digest: str
    cached_tokens: int
    """The prefiller's own hit."""


@dataclass(slots=True)
class Handover:
    """One request's part in a transfer."""

    body: Json
    rank: LiveEngine
    rank_number: int
    jobs: Sequence[Job]
    reply_fields: Json = field(default_factory=dict)
    cached_tokens: int | None = None
    """The hit that the reply reports, if it is not the engine's own."""


def kv_of(job: Job) -> PromptKv:
    prompt = repr((job.adapter, job.salt)).encode() + job.tokens[: job.prompt_length].tobytes()
    return PromptKv(hashlib.sha256(prompt).hexdigest(), job.cached_tokens or 0)


class Connector:
    """An engine with no connector, which ignores transfer parameters. Each handshake extends it."""

    def __init__(self, settings: FakeSettings) -> None:
        self.port = settings.transfer_port
        self._settings = settings
        self._runner: web.AppRunner | None = None

    @property
    def open_transfers(self) -> int:
        """Prompts whose KV waits for the other side."""
        return 0

    async def start(self, port: int) -> None:
        if routes := self._routes():
            app = web.Application()
            app.add_routes(routes)
            self._runner = web.AppRunner(
                app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
            )
            await self._runner.setup()
            await web.TCPSite(self._runner, self._settings.host, port, backlog=4096).start()
            self.port = self._runner.addresses[0][1]

    async def stop(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    def check(self, handover: Handover) -> None:
        """Refuses a request before its response begins."""

    @asynccontextmanager
    async def around(self, handover: Handover) -> AsyncIterator[None]:
        """The engine runs the request's jobs inside it."""
        yield

    def _routes(self) -> list[web.RouteDef]:
        return []

    async def _fetch(self, host: object, port: object, path: str, job: Job) -> PromptKv:
        """Lets the job take its prompt's KV from the side channel at that address."""
        if not (isinstance(host, str) and isinstance(port, int) and addresses.is_loopback(host)):
            raise RequestError(400, "A fake engine fetches KV from this machine only.")
        timeout = aiohttp.ClientTimeout(total=self._settings.transfer_wait_s)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
                session.post(f"http://{addresses.join(host, port)}{path}") as answer,
            ):
                kv = msgspec.json.decode(await answer.read(), type=PromptKv)
        except (aiohttp.ClientError, TimeoutError, msgspec.MsgspecError):
            raise TransferFailed(500, "The KV transfer failed.") from None
        if kv.digest != kv_of(job).digest:
            raise RequestError(500, "The transferred KV is that of another prompt.")
        job.remote_tokens = job.prompt_length
        return kv
