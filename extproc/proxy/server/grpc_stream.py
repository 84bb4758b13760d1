"""One gRPC stream, as far as we use it."""

import asyncio
from collections.abc import Iterable
from typing import NoReturn, Protocol

import grpc

from extproc.proxy.messages import ProxyMessage, parse_message


class Stream(Protocol):
    async def read(self) -> object:
        """Returns a message's bytes, or gRPC's end marker. `read_message` tells them apart."""

    async def write(self, message: bytes) -> None: ...

    async def abort(self, code: grpc.StatusCode, details: str) -> NoReturn: ...

    def peer(self) -> str: ...

    def invocation_metadata(self) -> Iterable[tuple[str, str]]: ...


async def read_message(stream: Stream) -> bytes | None:
    """Returns None at the end of the stream."""
    message = await stream.read()
    return message if isinstance(message, bytes) else None


class MessageReader:
    """Reads a stream's ext_proc messages, and can look out for the next one without losing it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._ahead: asyncio.Task[bytes | None] | None = None

    @property
    def has_message(self) -> bool:
        return self._ahead is not None and self._ahead.done() and self._ahead.result() is not None

    def read_ahead(self) -> asyncio.Task[bytes | None]:
        self._ahead = self._ahead or asyncio.create_task(read_message(self._stream))
        return self._ahead

    async def comes_within(self, seconds: float) -> bool:
        await asyncio.wait([self.read_ahead()], timeout=seconds)
        return self.has_message

    async def next(self) -> ProxyMessage | None:
        ahead, self._ahead = self._ahead, None
        raw = await (ahead or read_message(self._stream))
        return None if raw is None else parse_message(raw)

    def close(self) -> None:
        if self._ahead:
            self._ahead.cancel()
