"""Asks an engine's replay socket for the batches that it still has."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import zmq
import zmq.asyncio

from extproc.events.sockets import prepare

_END = b"\xff" * 8
_SILENCE_SECONDS = 1.5


class ReplaySilent(Exception):
    """The end marker did not come. Releases before 0.33 can lose it in a long replay."""


async def replay(context: zmq.Context[Any], url: str, start: int) -> AsyncGenerator[tuple[int, bytes]]:
    """Yields (sequence number, payload) from `start`, or from the oldest batch left."""
    # A new socket each time, so that no answer to an earlier question is read as this one's.
    with zmq.asyncio.Context.shadow(context).socket(zmq.DEALER) as socket:
        prepare(socket, url)
        try:
            socket.connect(url)
        except zmq.ZMQError as error:
            raise ReplaySilent from error
        await socket.send_multipart([b"", start.to_bytes(8)])
        while await socket.poll(int(_SILENCE_SECONDS * 1000)):
            # Up to 0.25 there is no topic frame, so count from the end.
            frames = await socket.recv_multipart()
            if len(frames) >= 2 and len(frames[-2]) == 8:
                if frames[-2] == _END:
                    return
                yield int.from_bytes(frames[-2]), frames[-1]
            # A ready socket never suspends us, and requests must have their turn.
            await asyncio.sleep(0)
    raise ReplaySilent
