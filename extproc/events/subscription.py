"""Connects an `EventStream` to the clock and the sockets."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import zmq
import zmq.asyncio

from extproc.events.sockets import Context, prepare
from extproc.events.stream import CatchUp, EventStream, ReplayEnd
from extproc.logs import fields, log

_SILENCE_SECONDS = 1.5
_END_OF_REPLAY = (1 << 64) - 1


class Subscription:
    """Hands one rank's messages to its stream, and runs each catch-up that the stream starts."""

    def __init__(self, stream: EventStream, context: Context) -> None:
        self.stream = stream
        self.descriptor: int | None = None
        """The file descriptor of the connection that feeds it, where several engines share a socket."""
        self._context = context
        self._running: CatchUp | None = None
        self._task: asyncio.Task[None] | None = None

    def use_replay(self, url: str | None) -> None:
        self.stream.use_replay(url, time.monotonic())
        self._follow()

    def connected(self) -> None:
        self.stream.connected(time.monotonic())
        self._follow()

    def disconnected(self, descriptor: int) -> None:
        self.stream.disconnected()
        self._follow()

    def receive(self, frames: list[zmq.Frame]) -> None:
        message, stream = _read_frames([frame.bytes for frame in frames]), self.stream
        if message is None:
            stream.receive_unreadable()
            return
        stream.receive(*message, time.monotonic())
        self._note_lag()
        if stream.catch_up is not self._running:
            self._follow()

    def settle(self, overdue_seconds: float) -> bool:
        """Returns True if the connection is open but passes no events."""
        is_stuck = self.stream.settle(overdue_seconds, time.monotonic())
        self._follow()
        return is_stuck

    def start_over(self, reason: str) -> None:
        self.stream.start_over(reason, time.monotonic())
        self._follow()

    def close(self) -> None:
        self.stream.catch_up = None
        self._follow()

    def _note_lag(self) -> None:
        if (sent_at := self.stream.live_sent_at) is not None:
            self.stream.live_sent_at = None
            lag = time.time() - sent_at
            self.stream.counters.event_lag = lag if lag > 0 else 0.0

    def _follow(self) -> None:
        """Stops the task of a catch-up that the stream has given up, and starts one for a new catch-up."""
        if self.stream.catch_up is not self._running:
            if self._task:
                self._task.cancel()
            self._running = self.stream.catch_up
            self._task = asyncio.create_task(self._catch_up()) if self._running else None

    async def _catch_up(self) -> None:
        stream = self.stream
        try:
            while (url := stream.replay_url) and (start := stream.next_replay()) is not None:
                stream.replay_ended(await self._replay(url, start), time.monotonic())
            while stream.apply_held(time.monotonic()):
                self._note_lag()
                await asyncio.sleep(0)
        except Exception:
            log.exception("a replay could not be handled", extra=fields(socket=stream.replay_url))
        stream.catch_up = self._running = self._task = None

    async def _replay(self, url: str, start: int) -> ReplayEnd:
        try:
            async with aclosing(replay(self._context, url, start)) as batches:
                async for sequence, payload in batches:
                    if not self.stream.replayed(sequence, payload, time.monotonic()):
                        return ReplayEnd.SKIPPED_A_BATCH
        except ReplaySilent:
            return ReplayEnd.SILENT
        return ReplayEnd.WHOLE


class ReplaySilent(Exception):
    """The end marker did not come. Releases before 0.33 can lose it in a long replay."""


async def replay(context: Context, url: str, start: int) -> AsyncGenerator[tuple[int, bytes]]:
    """Asks a replay socket. Yields (sequence number, payload) from `start`, or from the oldest batch left."""
    # A new socket each time, so that no answer to an earlier question is read as this one's.
    with zmq.asyncio.Context.shadow(context).socket(zmq.DEALER) as socket:
        prepare(socket, url)
        try:
            socket.connect(url)
        except zmq.ZMQError as error:
            raise ReplaySilent from error
        await socket.send_multipart([b"", start.to_bytes(8)])
        while await socket.poll(int(_SILENCE_SECONDS * 1000)):
            if message := _read_frames(await socket.recv_multipart()):
                if message[0] == _END_OF_REPLAY:
                    return
                yield message
            # A ready socket never suspends us, and requests must have their turn.
            await asyncio.sleep(0)
    raise ReplaySilent


def _read_frames(frames: list[bytes]) -> tuple[int, bytes] | None:
    """A message has a topic, a sequence number and a payload. Returns the last two, or None if malformed."""
    # A replayed batch has no topic frame up to vLLM 0.25, so we count from the end.
    return (int.from_bytes(frames[-2]), frames[-1]) if len(frames) > 1 and len(frames[-2]) == 8 else None
