"""Reads the SUB sockets on the event loop in short turns, so that a flood of events cannot starve requests.

A long batch cannot be cut short, and a request needs a dozen passes of the loop. So a backlog of events waits
while a request is being decided, until the backlog is 0.2 s old. After that it still lets a few passes of the
loop go by between its turns.

What we do not read in time waits in ZMQ's bounded queue. Past that the engine drops it, which shows as a gap.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from extproc.errors import ConfigError
from extproc.logs import fields, log

Context = zmq.Context[zmq.Socket[bytes]]

MAX_BATCH_BYTES = 64 << 20
_MAX_QUEUED_BATCHES = 2000
_TURN_SECONDS = 0.0003
# A request that arrived during a turn takes about so many passes of the loop to reach its handler.
_PASSES_BETWEEN_TURNS = 6
_WAIT_SECONDS = 0.001
_PATIENCE_SECONDS = 0.2
_REDIAL_SECONDS = 0.5
_LOG_PAUSE_SECONDS = 60.0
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
        self._loop = asyncio.get_running_loop()
        self._readable: dict[EventSocket, None] = {}
        self._has_backlog = False
        self._must_wait = must_wait

    def open(self, url: str, receiver: Receiver, *, listen: bool) -> "EventSocket":
        return EventSocket(self.context, url, listen, receiver, self._wake)

    def close(self) -> None:
        self.context.destroy(linger=0)

    def _wake(self, socket: "EventSocket") -> None:
        self._readable[socket] = None
        if not self._has_backlog:
            self._has_backlog = True
            self._take_turn(time.perf_counter() + _PATIENCE_SECONDS)

    def _take_turn(self, patient_until: float) -> None:
        # ZMQ signals a socket only when it turns readable, so we keep it here until it is empty.
        readable = self._readable
        until = time.perf_counter() + _TURN_SECONDS
        while readable:
            if time.perf_counter() > until:
                self._loop.call_soon(self._await_turn, patient_until, _PASSES_BETWEEN_TURNS)
                return
            socket = next(iter(readable))
            del readable[socket]
            if socket.read_one():
                readable[socket] = None
        self._has_backlog = False

    def _await_turn(self, patient_until: float, passes: int) -> None:
        if passes:
            self._loop.call_soon(self._await_turn, patient_until, passes - 1)
        elif time.perf_counter() <= patient_until and self._must_wait():
            self._loop.call_later(_WAIT_SECONDS, self._await_turn, patient_until, 0)
        else:
            self._take_turn(patient_until)


class EventSocket:
    """One SUB socket.

    ZMQ reconnects by itself after a connection breaks, but never after the peer broke the protocol, as with
    a message over the size limit. So when no retry follows a disconnection, we connect again ourselves.
    """

    def __init__(
        self,
        context: Context,
        url: str,
        listen: bool,
        receiver: Receiver,
        wake: Callable[["EventSocket"], None],
    ) -> None:
        self._url = url
        self._listens = listen
        self._receiver = receiver
        self._wake = wake
        self._closed_descriptors: list[int] = []
        self._had_handshake = False
        self._redial_timer: asyncio.TimerHandle | None = None
        self._log_times: dict[str, float] = {}
        self._loop = asyncio.get_running_loop()
        self._socket = context.socket(zmq.SUB)
        prepare(self._socket, url)
        self._socket.subscribe(b"")
        self._monitor = self._socket.get_monitor_socket(_MONITORED, f"inproc://monitor-{time.monotonic_ns()}")
        self._loop.add_reader(self._socket.fileno(), wake, self)
        self._loop.add_reader(self._monitor.fileno(), self._read_monitor)
        try:
            (self._socket.bind if listen else self._socket.connect)(url)
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(
                f"cannot {'listen on' if listen else 'connect to'} {url} for events ({error.strerror}); "
                "check the address, and that no other process has the port"
            ) from None
        self._loop.call_soon(self._read_monitor)

    def read_one(self) -> bool:
        """Hands one message to the receiver. Returns False when there is none."""
        socket = self._socket
        if socket.closed:
            return False
        try:
            if socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                frames = [socket.recv(copy=False)]
                while frames[-1].more:
                    frames.append(socket.recv(copy=False))
                self._receiver.receive(frames)
                return True
            while self._closed_descriptors:
                self._receiver.disconnected(self._closed_descriptors.pop())
        except Exception:
            log.exception("an event batch could not be handled", extra=fields(socket=self._url))
            return True
        return False

    def redial(self, cause: str) -> None:
        """Logs the cause and opens a new connection. A socket that listens leaves that to the engine."""
        if time.monotonic() >= self._log_times.get(cause, 0.0):
            self._log_times[cause] = time.monotonic() + _LOG_PAUSE_SECONDS
            log.warning(cause, extra=fields(socket=self._url))
        if not self._listens:
            self._had_handshake = False
            with suppress(zmq.ZMQError):
                self._socket.disconnect(self._url)
            self._socket.connect(self._url)
            self._wake(self)

    def close(self) -> None:
        self._cancel_redial()
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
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
                self._wake(self)
                if not self._listens:
                    cause = _TOO_LARGE if self._had_handshake else _NOT_A_PUBLISHER
                    self._redial_timer = self._loop.call_later(_REDIAL_SECONDS, self.redial, cause)
                self._had_handshake = False
            elif event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._had_handshake = True
                # A listening SUB sends its subscription only when it is next polled.
                self._wake(self)
                self._receiver.connected()
        self._wake(self)

    def _cancel_redial(self) -> None:
        if self._redial_timer:
            self._redial_timer.cancel()
            self._redial_timer = None
