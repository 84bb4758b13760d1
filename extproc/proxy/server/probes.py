"""Ways to pass through the queue in which new streams wait for us, so that the wait can be timed."""

import asyncio
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

from extproc.config.schema import Config

_METHOD = "/prefixroute.Backlog/Measure"

_Note = Callable[[], None]


class LoopProbe:
    """On nghttp2 a new stream waits in its socket, for the next turn of the event loop."""

    address: str | None = None

    def __init__(self, sent: _Note, arrived: _Note) -> None:
        self._sent, self._arrived = sent, arrived

    def service(self, call: Any) -> grpc.RpcMethodHandler | None:
        """It needs no method on the gRPC port."""
        return None

    async def send(self) -> None:
        self._sent()
        await asyncio.sleep(0)
        self._arrived()

    async def close(self) -> None:
        """It has nothing open."""


class CallProbe(LoopProbe):
    """On grpcio new streams wait in a queue that does not tell their age. So we time an empty call."""

    def __init__(self, config: Config, sent: _Note, arrived: _Note) -> None:
        super().__init__(sent, arrived)
        # The socket has no TLS. Where the gRPC port lets only some clients in, only our user may reach it.
        is_guarded = config.tls and config.tls.client_ca
        self._folder = tempfile.TemporaryDirectory(prefix="prefixroute-") if is_guarded else None
        self.address = (
            f"unix:{self._folder.name}/backlog"
            if self._folder
            else f"unix-abstract:prefixroute-{secrets.token_hex(8)}"
        )
        self._channel = grpc.aio.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self._call = self._channel.unary_unary(_METHOD)

    def service(self, call: Any) -> grpc.RpcMethodHandler | None:
        return grpc.unary_unary_rpc_method_handler(self._answer) if call.method == _METHOD else None

    async def send(self) -> None:
        await self._channel.channel_ready()
        self._sent()
        with suppress(grpc.RpcError):
            await self._call(b"", timeout=10)

    async def close(self) -> None:
        await self._channel.close()
        if self._folder:
            self._folder.cleanup()

    async def _answer(self, *_: object) -> bytes:
        self._arrived()
        return b""
