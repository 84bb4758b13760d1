"""The SUB sockets: connects to a publisher or listens for some, and hands their messages to a receiver."""

import asyncio
import errno
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from extproc.errors import ConfigError
from extproc.events.reading import ReadingTurns
from extproc.logs import at_most_every, log

Context = zmq.Context[zmq.Socket[bytes]]

MAX_BATCH_BYTES = 64 << 20
_MAX_QUEUED_BATCHES = 2000
_REDIAL_SECONDS = 0.5
_MONITORED = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_TOO_LARGE = (
    f"the event socket sent a batch of over {MAX_BATCH_BYTES >> 20} MiB, or broke the ZMQ protocol; "
    "subscribing again"
)
_NOT_A_PUBLISHER = (
    "the event port does not answer as a ZMQ PUB socket; trying again. "
    "Check that the event and replay ports are not swapped"
)

_OPTIONS = {
    zmq.LINGER: 0,
    zmq.RCVHWM: _MAX_QUEUED_BATCHES,
    zmq.MAXMSGSIZE: MAX_BATCH_BYTES,
    zmq.RECONNECT_IVL_MAX: 250,
    # An idle engine is silent, and a host that lost power sends no FIN. Only TCP's keep-alive notices that.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 5,
    zmq.TCP_KEEPALIVE_INTVL: 1,
    zmq.TCP_KEEPALIVE_CNT: 5,
}


def prepare(socket: zmq.Socket[Any], url: str) -> None:
    for option, value in _OPTIONS.items():
        socket.set(option, value)
    socket.set(zmq.IPV6, "[" in url)


class Receiver(Protocol):
    def connected(self) -> None: ...

    def receive(self, frames: list[zmq.Frame]) -> None: ...

    def disconnected(self, descriptor: int) -> None:
        """It is called after the last message that the closed connection delivered."""


class EventSockets:
    """`must_wait` tells whether a request is being decided."""

    def __init__(self, must_wait: Callable[[], bool] = lambda: False) -> None:
        self.context: Context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 60_000)
        self.turns = ReadingTurns(must_wait)

    def open(self, url: str, receiver: Receiver, *, listen: bool) -> "EventSocket":
        return EventSocket(self.context, url, listen, receiver, self.turns)

    def close(self) -> None:
        """Close each socket first."""
        self.turns.close()
        self.context.destroy(linger=0)


class EventSocket:
    """One SUB socket.

    ZMQ reconnects by itself after a connection breaks, but never after the peer broke the protocol, as with
    a message over the size limit. So when no retry follows a disconnection, we connect again ourselves.
    """

    def __init__(
        self, context: Context, url: str, listen: bool, receiver: Receiver, turns: ReadingTurns
    ) -> None:
        self._url = url
        self._listens = listen
        self._receiver = receiver
        self._turns = turns
        self._closed_descriptors: list[int] = []
        self._had_handshake = False
        self._redial_timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        try:
            # Each of these steps may fail, as when the process has no file descriptors left.
            with ExitStack() as undo:
                self._socket = context.socket(zmq.SUB)
                undo.callback(self._socket.close, 0)
                prepare(self._socket, url)
                self._socket.subscribe(b"")
                monitor_url = f"inproc://monitor-{time.monotonic_ns()}"
                self._monitor = self._socket.get_monitor_socket(_MONITORED, monitor_url)
                undo.callback(self.close)
                turns.add(self._socket.fileno(), self._read_one)
                self._loop.add_reader(self._monitor.fileno(), self._read_monitor)
                (self._socket.bind if listen else self._socket.connect)(url)
                undo.pop_all()
        except zmq.ZMQError as error:
            fix = (
                "raise the limit on open files"
                if error.errno == errno.EMFILE
                else "check the address, and that no other process has the port"
            )
            raise ConfigError(
                f"cannot {'listen on' if listen else 'connect to'} {url} for events ({error.strerror}); {fix}"
            ) from None
        self._loop.call_soon(self._read_monitor)

    def _read_one(self) -> bool:
        """Hands one message to the receiver. Returns whether there may be more to do."""
        socket = self._socket
        if socket.closed:
            return False
        try:
            if socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                frames = [socket.recv(copy=False)]
                while frames[-1].more:
                    frames.append(socket.recv(copy=False))
                self._receiver.receive(frames)
                # Saying so now spares a lone batch a second turn.
                if socket.closed or socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                    return True
            while self._closed_descriptors:
                self._receiver.disconnected(self._closed_descriptors.pop())
        except Exception:
            log.exception("an event batch could not be handled", extra=at_most_every(10, socket=self._url))
            return True
        return False

    def redial(self, cause: str) -> None:
        """Logs the cause and opens a new connection. A socket that listens leaves that to the engine."""
        log.warning(cause, extra=at_most_every(60, (self._url, cause), socket=self._url))
        if not self._listens:
            self._had_handshake = False
            with suppress(zmq.ZMQError):
                self._socket.disconnect(self._url)
            self._socket.connect(self._url)
            self._loop.call_soon(self._wake)

    def close(self) -> None:
        self._cancel_redial()
        if not self._socket.closed:
            self._turns.remove(self._socket.fileno())
            self._loop.remove_reader(self._monitor.fileno())
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close(0)

    def _read_monitor(self) -> None:
        while not self._monitor.closed and self._monitor.poll(0):
            event = parse_monitor_message(self._monitor.recv_multipart())
            self._cancel_redial()
            if event["event"] == zmq.EVENT_DISCONNECTED:
                self._closed_descriptors.append(event["value"])
                self._wake()
                if not self._listens:
                    cause = _TOO_LARGE if self._had_handshake else _NOT_A_PUBLISHER
                    self._redial_timer = self._loop.call_later(_REDIAL_SECONDS, self.redial, cause)
                self._had_handshake = False
            elif event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._had_handshake = True
                # A listening SUB sends its subscription only when it is next polled.
                self._wake()
                self._receiver.connected()
        self._wake()

    def _wake(self) -> None:
        if not self._socket.closed:
            self._turns.wake(self._read_one)

    def _cancel_redial(self) -> None:
        if self._redial_timer:
            self._redial_timer.cancel()
            self._redial_timer = None
