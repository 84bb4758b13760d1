"""One gRPC stream, as far as we use it."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import NoReturn, Protocol

import grpc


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
        """Such a read ends with the stream, and is never cancelled."""
        if self._ahead is None:
            self._ahead = asyncio.create_task(read_message(self._stream))
            self._ahead.add_done_callback(lambda read: read.cancelled() or read.exception())
        return self._ahead

    async def comes_within(self, seconds: float) -> bool:
        await asyncio.wait([self.read_ahead()], timeout=seconds)
        return self.has_message

    def next(self) -> Awaitable[object]:
        """Gives the next message's bytes, or anything else at the end of the stream."""
        ahead, self._ahead = self._ahead, None
        return asyncio.shield(ahead) if ahead else self._stream.read()
