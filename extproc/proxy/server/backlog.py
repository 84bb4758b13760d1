"""Measures how long a new stream has waited for us.

When the event loop falls behind, new streams wait in a queue inside gRPC, which does not tell their age. So
while streams overlap, we send an empty call of our own through that queue now and then, and time it. A timer
notices a single long stall of the loop as well.
"""

import asyncio
import math
import tempfile
import time
from contextlib import suppress

import grpc

_SERVICE, _METHOD = "prefixroute.Backlog", "Measure"
_GAP_SECONDS = 0.05
_TICK_SECONDS = 0.1
# A wait below this is the cost of the call itself.
_NOISE_SECONDS = 0.005


class Backlog:
    def __init__(self) -> None:
        # Only our user may enter the folder, so the socket needs no TLS.
        self._folder = tempfile.TemporaryDirectory(prefix="prefixroute-")
        self.address = f"unix:{self._folder.name}/backlog"
        self._channel = grpc.aio.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self._call = self._channel.unary_unary(f"/{_SERVICE}/{_METHOD}")
        self._measuring: asyncio.Task[None] | None = None
        self._sent_at: float | None = None
        self._wait = 0.0
        self._measured_at = -math.inf

    def handler(self) -> grpc.GenericRpcHandler:
        method = grpc.unary_unary_rpc_method_handler(self._arrived)
        return grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: method})

    async def watch_for_stalls(self) -> None:
        loop = asyncio.get_running_loop()

        timer: asyncio.Handle

        def tick(due: float) -> None:
            nonlocal timer
            now = time.monotonic()
            if now - due > max(self._wait if self._is_current(now) else 0, _GAP_SECONDS):
                self._wait, self._measured_at = now - due, now
            timer = loop.call_later(_TICK_SECONDS, tick, now + _TICK_SECONDS)

        timer = loop.call_soon(tick, time.monotonic())
        try:
            await loop.create_future()
        finally:
            timer.cancel()

    def wait_of_new_stream(self, overlaps: bool, now: float) -> float:
        """`overlaps` says that an earlier stream is still being decided."""
        wait = self._wait if self._is_current(now) else 0.0
        if self._sent_at is not None:
            # This stream was ahead of our call in the queue.
            wait = max(wait, now - self._sent_at)
        elif (overlaps or wait > _NOISE_SECONDS) and now - self._measured_at > _GAP_SECONDS:
            self._wait = wait
            self._measuring = self._measuring or asyncio.create_task(self._measure())
        return wait if wait > _NOISE_SECONDS else 0.0

    async def close(self) -> None:
        await self._channel.close()
        self._folder.cleanup()

    def _is_current(self, now: float) -> bool:
        return self._measuring is not None or now - self._measured_at < 2 * _GAP_SECONDS

    async def _measure(self) -> None:
        try:
            await self._channel.channel_ready()
            self._sent_at = time.monotonic()
            with suppress(grpc.RpcError):
                await self._call(b"", timeout=10)
        finally:
            self._measuring = self._sent_at = None

    async def _arrived(self, *_: object) -> bytes:
        if self._sent_at is not None:
            self._measured_at = time.monotonic()
            self._wait, self._sent_at = self._measured_at - self._sent_at, None
        return b""
