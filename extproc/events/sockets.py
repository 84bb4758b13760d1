"""The SUB sockets: connects to a publisher or listens for some, and hands their messages to a receiver."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import zmq

from extproc import addresses
from extproc.errors import ConfigError
from extproc.events.reading import ReadingTurns
from extproc.events.replay import Context
from extproc.events.zmtp import GREETING, MAX_BATCH_BYTES, ProtocolBroken, ZmtpReader
from extproc.logs import fields, log

_READ_BYTES = 120 << 10
_RETRY_SECONDS = 0.1
_DIALS_PER_SECOND = 100
_REDIAL_SECONDS = 0.5
_HANDSHAKE_SECONDS = 30.0
_LOG_PAUSE_SECONDS = 60.0
_TOO_LARGE = (
    f"the event socket sent a batch of over {MAX_BATCH_BYTES >> 20} MiB, or broke the ZMQ protocol; "
    "subscribing again"
)
_NOT_A_PUBLISHER = (
    "the event port does not answer as a ZMQ PUB socket; trying again. "
    "Check that the event and replay ports are not swapped"
)
# An idle engine is silent, and a host that lost power sends no FIN. Only TCP's keep-alive notices that.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}


@dataclass(slots=True, eq=False)
class Peer:
    """The other end of one connection."""

    host: str


class Receiver(Protocol):
    def connected(self) -> None: ...

    def receive(self, frames: list[bytes], peer: Peer) -> None: ...

    def disconnected(self, peer: Peer | None) -> None:
        """It is called after the last message that the closed connection delivered."""


class EventSockets:
    """`must_wait` tells whether a request is being decided."""

    def __init__(self, must_wait: Callable[[], bool] = lambda: False) -> None:
        self.context: Context = zmq.Context()
        """It serves the replays."""
        self.context.set(zmq.MAX_SOCKETS, 60_000)
        self.turns = ReadingTurns(must_wait)
        self.retrying = 0
        """How many sockets are waiting to dial again."""

    def open(self, url: str, receiver: Receiver, *, listen: bool) -> "EventSocket":
        try:
            return EventSocket(self, url, listen, receiver)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot {'listen on' if listen else 'connect to'} {url} for events "
                f"({getattr(error, 'strerror', error)}); "
                "check the address, and that no other process has the port"
            ) from None

    def close(self) -> None:
        """Close each socket first."""
        self.turns.close()
        self.context.destroy(linger=0)


class EventSocket:
    """One SUB socket. One that connects does so again whenever its connection ends."""

    def __init__(self, sockets: EventSockets, url: str, listen: bool, receiver: Receiver) -> None:
        self._sockets = sockets
        self._url = url
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._family, self._address = _place_of(url)
        self._connections: set[_Subscriber] = set()
        self._log_times: dict[str, float] = {}
        self._listener = _listen(self._family, self._address) if listen else None
        self._task = asyncio.create_task(self._accept(self._listener) if self._listener else self._dial())

    def redial(self, cause: str) -> None:
        """Logs the cause and opens a new connection. A socket that listens leaves that to the engine."""
        self._warn(cause)
        if not self._listener:
            self.close()
            self._task = asyncio.create_task(self._dial(is_replacing=True))

    def close(self) -> None:
        self._task.cancel()
        while self._connections:
            self._connections.pop().close()
        if self._listener and self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener)
            self._listener.close()

    async def _dial(self, is_replacing: bool = False) -> None:
        sockets = self._sockets
        while True:
            fault = None
            with suppress(OSError):
                fault = await (await self._connect()).ended
            if is_replacing:
                # The receiver was not told that the old connection ended, since a new one was to follow.
                is_replacing = False
                self._receiver.disconnected(None)
            if fault == _NOT_A_PUBLISHER:
                self._warn(fault)
            sockets.retrying += 1
            try:
                pause = _REDIAL_SECONDS if fault else _RETRY_SECONDS
                await asyncio.sleep(max(pause, sockets.retrying / _DIALS_PER_SECOND))
            finally:
                sockets.retrying -= 1

    async def _connect(self) -> "_Subscriber":
        stream = socket.socket(self._family)
        try:
            stream.setblocking(False)
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self._loop.sock_connect(stream, self._address)
            return self._subscribe(stream, Peer(""))
        except BaseException:
            stream.close()
            raise

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                stream, address = await self._loop.sock_accept(listener)
                self._subscribe(stream, Peer("" if self._family == socket.AF_UNIX else address[0]))
            except OSError as error:
                self._warn(f"a connection to the event socket failed: {error.strerror}")
                await asyncio.sleep(_RETRY_SECONDS)

    def _subscribe(self, stream: socket.socket, peer: Peer) -> "_Subscriber":
        connection = _Subscriber(stream, peer, self._url, self._receiver, self._sockets.turns)
        self._connections.add(connection)
        connection.ended.add_done_callback(lambda _: self._note_end(connection))
        return connection

    def _note_end(self, connection: "_Subscriber") -> None:
        self._connections.discard(connection)
        if not connection.ended.cancelled() and connection.ended.result() == _TOO_LARGE:
            self._warn(_TOO_LARGE)

    def _warn(self, cause: str) -> None:
        if time.monotonic() >= self._log_times.get(cause, 0.0):
            self._log_times[cause] = time.monotonic() + _LOG_PAUSE_SECONDS
            log.warning(cause, extra=fields(socket=self._url))


class _Subscriber:
    """One connection to a publisher."""

    def __init__(
        self, stream: socket.socket, peer: Peer, url: str, receiver: Receiver, turns: ReadingTurns
    ) -> None:
        self._stream, self._peer, self._url, self._receiver, self._turns = stream, peer, url, receiver, turns
        self._reader = ZmtpReader()
        self._messages: deque[list[bytes]] = deque()
        self._is_open = True
        stream.setblocking(False)
        if stream.family != socket.AF_UNIX:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                if hasattr(socket, name):
                    stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        stream.sendall(GREETING)
        turns.add(stream, self._step)
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(_HANDSHAKE_SECONDS, self._end, None)
        self.ended: asyncio.Future[str | None] = loop.create_future()
        """It gives what the peer did wrong, if anything."""

    def close(self, fault: str | None = None) -> None:
        if self._is_open:
            self._is_open = False
            self._messages.clear()
            self._deadline.cancel()
            self._turns.remove(self._stream)
            self._stream.close()
            if not self.ended.done():
                self.ended.set_result(fault)

    def _step(self) -> bool:
        messages = self._messages
        try:
            if not messages and self._is_open:
                self._read()
            if messages:
                self._receiver.receive(messages.popleft(), self._peer)
        except Exception:
            log.exception("an event batch could not be handled", extra=fields(socket=self._url))
        return bool(messages)

    def _read(self) -> None:
        reader = self._reader
        was_subscribed = reader.is_subscribed
        try:
            if not (data := self._stream.recv(_READ_BYTES)):
                raise ConnectionResetError
            self._messages += reader.feed(data)
            if reader.to_send:
                self._stream.sendall(reader.to_send)
                reader.to_send = b""
        except BlockingIOError:
            pass
        except OSError:
            # A socket of another type hangs up once it has learned ours.
            self._end(_NOT_A_PUBLISHER if reader.was_greeted and not reader.is_subscribed else None)
        except ProtocolBroken:
            self._end(_TOO_LARGE if reader.is_subscribed else _NOT_A_PUBLISHER)
        if reader.is_subscribed and not was_subscribed and self._is_open:
            self._deadline.cancel()
            self._receiver.connected()

    def _end(self, fault: str | None) -> None:
        self.close(fault)
        if self._reader.is_subscribed:
            self._receiver.disconnected(self._peer)


def _place_of(url: str) -> tuple[socket.AddressFamily, Any]:
    if url.startswith("ipc://"):
        path = url.removeprefix("ipc://")
        return socket.AF_UNIX, f"\0{path[1:]}" if path.startswith("@") else path
    if not url.startswith("tcp://"):
        raise ValueError("only tcp:// and ipc:// are known")
    host, port = addresses.split(url.removeprefix("tcp://"))
    if not 0 <= port < 1 << 16:
        raise ValueError("no such port")
    host.encode("idna")  # It raises a ValueError for what cannot be a name.
    return socket.AF_INET6 if ":" in host else socket.AF_INET, (host, port)


def _listen(family: socket.AddressFamily, address: Any) -> socket.socket:
    interface = None
    if family == socket.AF_UNIX:
        with suppress(OSError, ValueError):
            Path(address).unlink()  # An earlier process may have left it.
    elif any(name == address[0] for _, name in socket.if_nameindex()):
        interface, address = address[0], ("", address[1])
    listener = socket.create_server(
        address, family=family, backlog=1024, dualstack_ipv6=family == socket.AF_INET6
    )
    if interface:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
    listener.setblocking(False)
    return listener
