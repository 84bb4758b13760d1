"""Asks an engine's replay socket for the batches that it still has."""

import asyncio
from collections.abc import AsyncGenerator

import zmq
import zmq.asyncio

from extproc.engines.adapter import EventFormat
from extproc.events.sockets import Context, prepare

_SILENCE_SECONDS = 1.5


class ReplaySilent(Exception):
    """The end marker did not come. Releases before 0.33 can lose it in a long replay."""


async def replay(
    context: Context, event_format: EventFormat, url: str, start: int
) -> AsyncGenerator[tuple[int, bytes]]:
    """Yields (sequence number, payload) from `start`, or from the oldest batch left."""
    # A new socket each time, so that no answer to an earlier question is read as this one's.
    with zmq.asyncio.Context.shadow(context).socket(zmq.DEALER) as socket:
        prepare(socket, url)
        try:
            socket.connect(url)
        except zmq.ZMQError as error:
            raise ReplaySilent from error
        await socket.send_multipart(event_format.replay_request(start))
        while await socket.poll(int(_SILENCE_SECONDS * 1000)):
            if message := event_format.read_frames(await socket.recv_multipart()):
                if event_format.ends_replay(message[0]):
                    return
                yield message[0], bytes(message[1])
            # A ready socket never suspends us, and requests must have their turn.
            await asyncio.sleep(0)
    raise ReplaySilent
