"""Measures how long a new stream has waited for us.

When the event loop falls behind, new streams wait where we cannot see their age. So while streams overlap, we
send a probe the same way now and then, and time it. A timer notices a single long stall of the loop as well.

On grpcio they wait in a queue, so the probe is an empty call to ourselves. On nghttp2 they wait in their
socket, for the next turn of the event loop.
"""

import asyncio
import math
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from extproc.config.schema import Config
from extproc.logs import at_most_every, log

_METHOD = "/prefixroute.Backlog/Measure"
_GAP_SECONDS = 0.05
_TICK_SECONDS = 0.1
# A wait below this is the cost of the probe itself.
_NOISE_SECONDS = 0.005
# The requests that one stall has held up are worked off in less time than this.
_LASTING_SECONDS = 0.25
# A burst of fewer streams is worked off soon too, even on a CPU that is slow or shared.
_LASTING_STREAMS = 64
_LATE_STREAMS = 8
_PAUSE_SECONDS = 2.0


class Backlog:
    def __init__(self, config: Config) -> None:
        self.address: str | None = None
        """Where the gRPC port must also listen for the probe, if anywhere."""
        self._folder = self._channel = None
        if config.transport == "grpcio":
            self.address = f"unix-abstract:prefixroute-{secrets.token_hex(8)}"
            # It has no TLS. Where the gRPC port lets only some clients in, only our user may reach it.
            if config.tls and config.tls.client_ca:
                self._folder = tempfile.TemporaryDirectory(prefix="prefixroute-")
                self.address = f"unix:{self._folder.name}/backlog"
            self._channel = grpc.aio.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self._patience = config.patience_seconds
        self._late_streams = self._very_late_streams = 0
        self._keeping_up_at = self._noted_at = -math.inf
        self._is_swamped = asyncio.Event()
        self._measuring: asyncio.Task[None] | None = None
        self._sent_at: float | None = None
        self._wait = 0.0
        self._measured_at = -math.inf

    @property
    def is_behind(self) -> bool:
        """Whether many streams in a row were late. The few that one stall holds up are still tokenized."""
        return self._late_streams > _LATE_STREAMS

    def service(self, call: Any) -> grpc.RpcMethodHandler | None:
        return grpc.unary_unary_rpc_method_handler(self._arrived) if call.method == _METHOD else None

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
            # This stream was ahead of our probe in the queue.
            wait = max(wait, now - self._sent_at)
        elif (overlaps or wait > _NOISE_SECONDS) and now - self._measured_at > _GAP_SECONDS:
            self._wait = wait
            self._measuring = self._measuring or asyncio.create_task(self._measure())
        self._late_streams = self._late_streams + 1 if wait > self._patience else 0
        return wait if wait > _NOISE_SECONDS else 0.0

    def note_wait(self, waited: float, now: float) -> None:
        """Takes the wait of a stream from a proxy that can balance without us."""
        if waited <= 2 * self._patience or now - self._noted_at > _LASTING_SECONDS:
            self._keeping_up_at, self._very_late_streams = now, 0
        else:
            self._very_late_streams += 1
        if now - self._keeping_up_at > _LASTING_SECONDS and self._very_late_streams >= _LASTING_STREAMS:
            self._is_swamped.set()
        self._noted_at = now

    async def step_aside_when_swamped(self, set_paused: Callable[[bool], Awaitable[None]]) -> None:
        """Where even picks by load cannot keep up, the proxy is faster without us. So we pause briefly."""
        while True:
            await self._is_swamped.wait()
            log.warning(
                "requests come too fast, so Envoy balances some by itself; add replicas or CPU",
                extra=at_most_every(60),
            )
            await set_paused(True)
            await asyncio.sleep(_PAUSE_SECONDS)
            self._is_swamped.clear()
            await set_paused(False)

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()
        if self._folder:
            self._folder.cleanup()

    def _is_current(self, now: float) -> bool:
        return self._measuring is not None or now - self._measured_at < 2 * _GAP_SECONDS

    async def _measure(self) -> None:
        try:
            if self._channel:
                await self._channel.channel_ready()
                self._sent_at = time.monotonic()
                with suppress(grpc.RpcError):
                    await self._channel.unary_unary(_METHOD)(b"", timeout=10)
            else:
                self._sent_at = time.monotonic()
                await asyncio.sleep(0)
                await self._arrived()
        finally:
            self._measuring = self._sent_at = None

    async def _arrived(self, *_: object) -> bytes:
        if self._sent_at is not None:
            self._measured_at = time.monotonic()
            self._wait, self._sent_at = self._measured_at - self._sent_at, None
        return b""
