"""One gRPC call, which is one HTTP/2 stream. Its handler sees it as it would see grpcio's context."""

import asyncio
import struct
from collections import deque
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, NoReturn, Protocol
from urllib.parse import quote

import grpc
import ngh2

from extproc.logs import log
from extproc.proxy.server.limits import WINDOW_BYTES, PortLimits

_PREFIX = struct.Struct(">?I")
"""Whether the message is compressed, and its length."""
_RESPONSE = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_OK = ((b"grpc-status", b"0"),)
_GATHERED_BYTES = 16 << 10
"""A writer goes on without waiting while at most this much of its stream waits for a common write."""


class Aborted(Exception):
    """Ends a call with a status other than OK."""

    def __init__(self, code: grpc.StatusCode, details: str = "") -> None:
        self.code, self.details = code, details


def frame(message: bytes) -> bytes:
    return _PREFIX.pack(False, len(message)) + message


class MessageSplitter:
    """Takes a stream's bytes in pieces of any size, and copies each byte once."""

    __slots__ = ("_is_in_prefix", "_max_bytes", "_parts", "messages", "missing")

    def __init__(self, max_bytes: int) -> None:
        self.messages: deque[bytes] = deque()
        self.missing = _PREFIX.size
        """The bytes that are needed to finish the prefix or the message that has begun."""
        self._max_bytes = max_bytes
        self._parts: list[bytes | memoryview] = []
        self._is_in_prefix = True

    def feed(self, data: bytes) -> None:
        """Raises `Aborted` as soon as a message is announced that we will not take."""
        size = len(data)
        if size < self.missing:
            if size:
                self._parts.append(data)
                self.missing -= size
            return
        # Nearly every small message comes whole, and alone.
        if self._is_in_prefix and not self._parts and self._length_in(data) == size - _PREFIX.size:
            self.messages.append(data[_PREFIX.size :])
            return
        rest = memoryview(data)
        while len(rest) >= self.missing:
            whole = b"".join((*self._parts, rest[: self.missing]))
            rest, self._parts = rest[self.missing :], []
            if self._is_in_prefix:
                self.missing = self._length_in(whole)
            else:
                self.messages.append(whole)
                self.missing = _PREFIX.size
            self._is_in_prefix = not self._is_in_prefix
        if rest:
            self._parts.append(rest)
            self.missing -= len(rest)

    def _length_in(self, prefix: bytes) -> int:
        is_compressed, length = _PREFIX.unpack_from(prefix)
        if is_compressed:
            raise Aborted(grpc.StatusCode.UNIMPLEMENTED, "transport nghttp2 takes no compressed messages")
        if length > self._max_bytes:
            details = f"a message of {length} bytes is larger than the limit of {self._max_bytes}"
            raise Aborted(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
        return int(length)


class CallDetails(NamedTuple):
    method: str
    invocation_metadata: tuple[tuple[str, str], ...]


class Wire(Protocol):
    """The connection, as its calls use it."""

    http2: ngh2.Connection
    limits: PortLimits
    peer: str
    loop: asyncio.AbstractEventLoop
    is_gathering: bool

    def flush(self) -> None: ...

    def when_sent(self, stream_id: int) -> asyncio.Future[None]: ...


class Http2Call:
    def __init__(self, wire: Wire, stream_id: int, handler: Any) -> None:
        self._wire = wire
        self._id = stream_id
        self._handler = handler
        """A `grpc.RpcMethodHandler`, or None for an unknown method."""
        self._splitter = MessageSplitter(wire.limits.max_message_bytes)
        self._reader: asyncio.Future[None] | None = None
        self._unacknowledged = 0
        self._has_all_input = self._has_responded = self._is_over = False
        self._task: asyncio.Task[None] | None = wire.loop.create_task(self._serve())

    def peer(self) -> str:
        return self._wire.peer

    async def read(self) -> bytes | None:
        """Returns None at the end of the stream."""
        messages = self._splitter.messages
        if not (messages or self._has_all_input or self._is_over):
            if self._unacknowledged >= WINDOW_BYTES // 2 and self._open_window():
                self._wire.flush()
            self._reader = self._wire.loop.create_future()
            await self._reader
        return messages.popleft() if messages else None

    async def write(self, message: Any) -> None:
        """Waits while the peer's window, or the socket, has no room for the message."""
        self._queue(message)
        wire = self._wire
        wire.flush()
        if wire.http2.queued_body_size(self._id) > (_GATHERED_BYTES if wire.is_gathering else 0):
            await wire.when_sent(self._id)

    async def abort(self, code: grpc.StatusCode, details: str = "") -> NoReturn:
        raise Aborted(code, details)

    def received(self, data: bytes, is_last: bool) -> None:
        """The peer's window is opened again only while the handler waits for a message."""
        self._unacknowledged += len(data)
        if self._is_over:
            self._acknowledge()
            return
        self._has_all_input = is_last
        try:
            self._splitter.feed(data)
        except Aborted as aborted:
            self._finish(aborted)
            self.closed()
        if reader := self._reader:
            if self._splitter.messages or is_last:
                self._reader = None
                if not reader.done():
                    reader.set_result(None)
            elif self._unacknowledged >= WINDOW_BYTES // 2:
                self._open_window()

    def closed(self, has_connection: bool = True) -> None:
        """The stream is gone, so its handler is cancelled."""
        self._end()
        if has_connection:
            self._acknowledge()
        task, self._task = self._task, None
        if task:
            task.cancel()

    async def _serve(self) -> None:
        handler, outcome = self._handler, None
        run = handler and (
            handler.stream_unary or handler.stream_stream or handler.unary_unary or handler.unary_stream
        )
        try:
            # The methods of a servicer's base class are no coroutines.
            if not iscoroutinefunction(run):
                raise Aborted(grpc.StatusCode.UNIMPLEMENTED, "no such method")
            request = None if handler.request_streaming else handler.request_deserializer(await self.read())
            if (last := await run(request, self)) is not None:
                self._queue(last)
        except Aborted as aborted:
            outcome = aborted
        except asyncio.CancelledError:
            if self._is_over:
                return
            outcome = Aborted(grpc.StatusCode.CANCELLED)
        except Exception:
            log.exception("a gRPC call failed")
            outcome = Aborted(grpc.StatusCode.UNKNOWN, "see the router's log")
        self._task = None
        if not self._is_over:
            self._finish(outcome)
            # The last message and the status leave in one write, with no gap for Envoy to send more in.
            self._wire.flush()

    def _queue(self, message: Any) -> None:
        if self._is_over:
            return
        if serialize := self._handler.response_serializer:
            message = serialize(message)
        if not self._has_responded:
            self._has_responded = True
            self._wire.http2.send_response(self._id, _RESPONSE)
        self._wire.http2.send_data(self._id, frame(message))

    def _finish(self, aborted: Aborted | None) -> None:
        """The peer then closes its side. Until it does, what it sends is dropped."""
        self._end()
        self._acknowledge()
        status: tuple[tuple[bytes, bytes], ...] = _OK
        if aborted:
            details = quote(aborted.details, safe=" ").encode()
            status = ((b"grpc-status", b"%d" % aborted.code.value[0]), (b"grpc-message", details))
        try:
            if self._has_responded:
                self._wire.http2.send_trailers(self._id, status)
            else:
                self._wire.http2.send_response(self._id, _RESPONSE + status, end_stream=True)
        except ngh2.StreamProtocolError:
            pass  # The peer has reset the stream later in the same read.

    def _end(self) -> None:
        """A read in another task must not outlive the call."""
        self._is_over = True
        if self._reader:
            self._reader.cancel()

    def _open_window(self) -> bool:
        """Each update wakes the peer, so none is sent while the rest of the message has room.

        The library tells the peer only of half a window or more, so callers wait until they have that much.
        """
        is_tight = self._unacknowledged + self._splitter.missing > WINDOW_BYTES * 3 // 4
        if is_tight:
            self._acknowledge()
        return is_tight

    def _acknowledge(self) -> None:
        amount, self._unacknowledged = self._unacknowledged, 0
        if amount:
            self._wire.http2.acknowledge_received_data(amount, self._id)
