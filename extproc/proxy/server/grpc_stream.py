"""Keeps track of the open gRPC streams, reads their messages, and finds out how a proxy sends bodies."""

import asyncio
import math
import time
from collections.abc import Awaitable
from typing import NoReturn, Protocol

import grpc
from cachetools import FIFOCache

from extproc.proxy.messages import ProxyMessage
from extproc.proxy.protocol import BUFFERED, FULL_DUPLEX, NO_BODY, BodyModes

_BODY_WAIT_SECONDS = 0.1
_WAITS_BEFORE_SURE = 3
_MAX_PEERS = 4096
_YOUNG_SECONDS = 0.01


class Stream(Protocol):
    async def read(self) -> object:
        """Returns a message's bytes, or gRPC's end marker. `read_message` tells them apart."""

    async def write(self, message: bytes) -> None: ...

    async def abort(self, code: grpc.StatusCode, details: str) -> NoReturn: ...

    def peer(self) -> str: ...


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

    def next(self) -> Awaitable[object]:
        """Gives the next message's bytes, or anything else at the end of the stream."""
        ahead, self._ahead = self._ahead, None
        return asyncio.shield(ahead) if ahead else self._stream.read()


class UnstatedModes:
    """Works out the body modes of a proxy that does not state them, such as Envoy 1.33.

    In full duplex the body follows the headers without waiting for our answer. So on a new connection we hold
    the answer back for a moment, see whether a body comes, and remember that for the connection.
    """

    def __init__(self) -> None:
        self._duplex_peers: FIFOCache[str, None] = FIFOCache(_MAX_PEERS)
        self._vain_waits: FIFOCache[str, int] = FIFOCache(_MAX_PEERS)

    async def of(self, peer: str, reader: MessageReader, first: ProxyMessage) -> BodyModes:
        sends_headers = first.HasField("request_headers")
        is_sure = peer in self._duplex_peers or self._vain_waits.get(peer, 0) >= _WAITS_BEFORE_SURE
        if sends_headers and not first.request_headers.end_of_stream and not is_sure:
            await asyncio.wait([reader.read_ahead()], timeout=_BODY_WAIT_SECONDS)
            if reader.has_message:
                self._duplex_peers[peer] = None
            else:
                self._vain_waits[peer] = self._vain_waits.get(peer, 0) + 1
        if peer in self._duplex_peers:
            return BodyModes(FULL_DUPLEX, FULL_DUPLEX)
        # Full duplex needs the headers, so a proxy that skips them does not use it.
        is_known = peer in self._vain_waits or not sends_headers
        return BodyModes(BUFFERED, NO_BODY if is_known else None)


class OpenStreams:
    """Each stream is known by the task that serves it."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()
        self._undecided: dict[asyncio.Task[object], float] = {}
        """When each stream that has no pick yet was opened, oldest first."""
        self.is_closing = False

    def __len__(self) -> int:
        return len(self._tasks)

    def opened(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        self._undecided[task] = time.monotonic()

    def decided(self, task: asyncio.Task[object]) -> None:
        self._undecided.pop(task, None)

    def closed(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        self._undecided.pop(task, None)

    def is_deciding(self) -> bool:
        """Whether a new request needs the event loop. An older one waits for its body or for a thread."""
        return time.monotonic() - next(reversed(self._undecided.values()), -math.inf) < _YOUNG_SECONDS

    async def close_all(self) -> None:
        self.is_closing = True
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=2)
