"""One HTTP/2 connection: it moves bytes between the socket and the library, and tells the calls."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import ngh2

from extproc.logs import fields, log
from extproc.proxy.nghttp2.call import CallDetails, Http2Call
from extproc.proxy.server.limits import KEEPALIVE_SECONDS, MAX_STREAMS, WINDOW_BYTES, PortLimits

_UNLIMITED = (1 << 40, 1 << 40)
# Envoy resets nearly every stream when its response ends, and may have data on the way when we leave one.
_OPTIONS = ngh2.Configuration(
    auto_window_update=False, stream_reset_rate_limit=_UNLIMITED, glitch_rate_limit=_UNLIMITED
)
_SETTINGS = {ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS, ngh2.Setting.INITIAL_WINDOW_SIZE: WINDOW_BYTES}
# Each stream's window bounds its unread bytes. Held streams must not use up the window of the others.
_CONNECTION_WINDOW_BYTES = (1 << 31) - 1
_NOTICE_SECONDS = 1.0
_STREAMS_TO_GATHER = 8
_GATHER_SECONDS = 0.001


class Http2Connection(asyncio.Protocol):
    def __init__(
        self, find_handler: Callable[[CallDetails], Any], limits: PortLimits, others: set["Http2Connection"]
    ) -> None:
        """The connection is in `others` while it is open."""
        self.http2 = ngh2.Connection(ngh2.Role.SERVER, _OPTIONS)
        self.loop = asyncio.get_running_loop()
        self.calls: dict[int, Http2Call] = {}
        self.is_gathering = False
        """Whether answers wait a moment, at most until this turn of the loop ends, to leave in one write."""
        self._gather_until = 0.0
        self._find_handler = find_handler
        self.limits = limits
        self._others = others
        self._last_handler: tuple[object, Any] | None = None
        self._writers: dict[int, asyncio.Future[None]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._is_full = self._is_silent = self._is_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = str(transport.get_extra_info("peername"))
        self._others.add(self)
        self.http2.initiate_connection(_SETTINGS)
        self.http2.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self._timers["ping"] = self.loop.call_later(KEEPALIVE_SECONDS, self._ping)
        if self.limits.connection_seconds:
            self._timers["age"] = self.loop.call_later(self.limits.connection_seconds, self.retire)
        self.flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._others.discard(self)
        self.close()

    def data_received(self, data: bytes) -> None:
        if self._is_closed:
            return
        self._is_silent = False
        try:
            self.http2.receive_data(data)
            self._dispatch(events := self.http2.events())
        except ngh2.NGH2Error as error:
            self._fail(error)
            return
        if len(events) >= _STREAMS_TO_GATHER and not self.is_gathering:
            self._gather(events)
        if not self._is_closed and self.http2.want_write:
            self.flush()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self.loop.call_soon(self.flush)

    def flush(self) -> None:
        """While the socket is full, messages stay in the library's queue, where their writers see them."""
        if self._is_full or self._is_closed:
            return
        if self.is_gathering:
            # Slow answers, such as picks, must not all wait for the last one.
            if (now := time.monotonic()) < self._gather_until:
                return
            self._gather_until = now + _GATHER_SECONDS
        try:
            if data := self.http2.data_to_send():
                self._transport.write(data)
            if events := self.http2.events():
                self._dispatch(events)
        except (ngh2.NGH2Error, RuntimeError) as error:
            # uvloop raises the second for a socket that it has closed, and not yet told us about.
            self._fail(error)
        if self._writers:
            for stream_id in [each for each in self._writers if not self.http2.queued_body_size(each)]:
                if not (writer := self._writers.pop(stream_id)).done():
                    writer.set_result(None)

    def when_sent(self, stream_id: int) -> asyncio.Future[None]:
        writer = self._writers[stream_id] = self.loop.create_future()
        return writer

    def retire(self) -> None:
        """Asks the peer to open no more streams. Those that are open, or on their way, are served."""
        self._say(self.http2.send_shutdown_notice)
        self._timers["goaway"] = self.loop.call_later(_NOTICE_SECONDS, self._say, self.http2.send_goaway)

    def close(self, flush: bool = True) -> None:
        """Cancels the calls that are still open."""
        if flush and self.is_gathering:
            self._end_gathering()
        self._is_closed = True
        for timer in self._timers.values():
            timer.cancel()
        while self.calls:
            self.calls.popitem()[1].closed(has_connection=False)
        if flush and not self._is_full:
            self._transport.close()
        else:
            self._transport.abort()

    def _gather(self, events: list[Any]) -> None:
        """When many streams have a message, a write for each answer would cost more than the answers do."""
        streams = {event.stream_id for event in events if type(event) is ngh2.DataReceived}
        if len(streams) >= _STREAMS_TO_GATHER:
            self.is_gathering, self._gather_until = True, time.monotonic() + _GATHER_SECONDS
            # The handlers have been woken already, so they run first.
            self.loop.call_soon(self._end_gathering)

    def _end_gathering(self) -> None:
        self.is_gathering = False
        self.flush()

    def _dispatch(self, events: list[Any]) -> None:
        if events and type(events[-1]) is ngh2.ConnectionClosed:
            self.close()
            return
        calls = self.calls
        for event in events:
            kind = type(event)
            if kind is ngh2.DataReceived:
                calls[event.stream_id].received(event.data, event.end_stream)
            elif kind is ngh2.RequestReceived:
                calls[event.stream_id] = Http2Call(self, event.stream_id, self._handler_for(event.headers))
                if event.end_stream:
                    calls[event.stream_id].received(b"", True)
            elif kind is ngh2.StreamClosed:
                if call := calls.pop(event.stream_id, None):
                    call.closed()
                self._writers.pop(event.stream_id, None)
            elif kind is ngh2.TrailersReceived:
                calls[event.stream_id].received(b"", True)

    def _handler_for(self, headers: tuple[tuple[bytes, bytes], ...]) -> Any:
        """A proxy opens nearly all its streams with the same headers, so those are read once."""
        if self._last_handler is None or self._last_handler[0] != headers:
            pairs = tuple((name.decode("latin-1"), value.decode("latin-1")) for name, value in headers)
            details = CallDetails(dict(pairs).get(":path", ""), pairs)
            self._last_handler = headers, self._find_handler(details)
        return self._last_handler[1]

    def _ping(self) -> None:
        if self._is_silent:
            self.close(flush=False)
            return
        self._is_silent = True
        self._timers["ping"] = self.loop.call_later(KEEPALIVE_SECONDS, self._ping)
        self._say(self.http2.ping)

    def _say(self, queue_frame: Callable[[], None]) -> None:
        with suppress(ngh2.NGH2Error):
            queue_frame()
        self.flush()

    def _fail(self, error: Exception) -> None:
        log.debug("closed a gRPC connection", extra=fields(peer=self.peer, cause=str(error)))
        self.close()
