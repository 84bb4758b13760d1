"""Keep-alive HTTP/1.1 calls to engines, on httptools.

A fleet is polled all day on the loop that routes, and a call through aiohttp costs several times as much.
"""

import asyncio
import ssl
from collections.abc import Mapping
from typing import cast

import httptools

from extproc import addresses

MAX_ANSWER_BYTES = 32 << 20
# vLLM closes a connection that has been idle for 5 s.
_IDLE_SECONDS = 4.5
_LENGTH_HEADERS = (b"content-length", b"transfer-encoding")

Answer = tuple[int, bytes]
"""Status and body."""


class BadAnswer(OSError):
    """Not HTTP, cut short or too long."""


class _Unanswered(ConnectionError):
    """The connection closed before the first byte of an answer."""


class HttpClient:
    def __init__(self, tls: ssl.SSLContext | None = None, server_name: str | None = None) -> None:
        self._tls = tls
        self._server_name = server_name
        self._idle: dict[str, dict[_Connection, None]] = {}

    def close(self) -> None:
        for connection in [each for idle in self._idle.values() for each in idle]:
            connection.close()

    async def call(
        self, target: str, path: str, headers: Mapping[str, str], body: bytes | None, seconds: float
    ) -> Answer:
        """GETs, or POSTs `body`. Raises only `OSError`, of which `TimeoutError` is one."""
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nhost: {target}\r\n"
        for name, value in headers.items():
            head += f"{name}: {value}\r\n"
        if body is not None:
            head += f"content-length: {len(body)}\r\n"
        request = f"{head}\r\n".encode() + (body or b"")
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        if idle := self._idle.get(target):
            try:
                return await next(reversed(idle)).ask(request, deadline)
            except _Unanswered:
                pass  # The engine closed it as we wrote.
        async with asyncio.timeout_at(deadline):
            _, connection = await loop.create_connection(
                lambda: _Connection(target, self._idle),
                *addresses.split(target),
                ssl=self._tls,
                server_hostname=self._server_name,
            )
        return await connection.ask(request, deadline)


class _Connection(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, target: str, idle: dict[str, dict["_Connection", None]]) -> None:
        self._target = target
        self._idle = idle
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[Answer] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._parts: list[bytes] = []
        self._received = self._status = 0
        self._states_length = self._is_reusable = False

    async def ask(self, request: bytes, deadline: float) -> Answer:
        self._leave_pool()
        if self._transport.is_closing():
            raise _Unanswered
        self._received = self._status = 0
        self._states_length = self._is_reusable = False
        self._answer = self._loop.create_future()
        self._timer = self._loop.call_at(deadline, self._fail, TimeoutError())
        self._transport.write(request)
        try:
            return await self._answer
        finally:
            self._timer.cancel()
            self._answer, self._parts = None, []
            if self._is_reusable and not self._transport.is_closing():
                self._idle.setdefault(self._target, {})[self] = None
                self._timer = self._loop.call_later(_IDLE_SECONDS, self.close)
            else:
                self.close()

    def close(self) -> None:
        self._leave_pool()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._leave_pool()
        if self._status and not self._states_length and error is None:
            self.on_message_complete()
        self._fail(BadAnswer("cut short") if self._received else _Unanswered())
        self._parser = None

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._answer is None or self._parser is None or self._received > MAX_ANSWER_BYTES:
            self._fail(BadAnswer("longer than 32 MiB"))
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(BadAnswer("not HTTP"))

    def on_header(self, name: bytes, _: bytes) -> None:
        self._states_length |= name.lower() in _LENGTH_HEADERS

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code() if self._parser else 0

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        if self._answer and not self._answer.done() and self._status >= 200:
            self._is_reusable = bool(self._parser and self._parser.should_keep_alive())
            self._answer.set_result((self._status, b"".join(self._parts)))

    def _fail(self, error: OSError) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(error)
        self.close()

    def _leave_pool(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (idle := self._idle.get(self._target)) is not None:
            idle.pop(self, None)
            if not idle:
                del self._idle[self._target]
