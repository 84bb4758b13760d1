"""The event sockets, and the turns in which they are read."""

import asyncio
import math
import random

import pytest
import zmq

from extproc.errors import ConfigError
from extproc.events import reading
from extproc.events.sockets import EventSockets
from fleetsim.stack import free_port
from tests.waiting import until


class Inbox:
    def __init__(self):
        self.messages, self.changes = [], []

    def connected(self):
        self.changes.append("connected")

    def receive(self, frames):
        self.messages.append([frame.bytes for frame in frames])

    def disconnected(self, descriptor):
        self.changes.append(("disconnected", len(self.messages)))


@pytest.fixture
async def sockets():
    sockets = EventSockets()
    yield sockets
    sockets.close()


@pytest.fixture
def publisher():
    with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
        yield socket


def some_messages(rng, sizes):
    return [[rng.randbytes(rng.choice(sizes)) for _ in range(rng.randint(1, 4))] for _ in range(40)]


@pytest.mark.parametrize("listen", [False, True])
@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
async def test_every_message_arrives_whole_and_before_the_end(
    sockets, publisher, tmp_path_factory, scheme, listen
):
    url = f"tcp://127.0.0.1:{free_port()}" if scheme == "tcp" else f"ipc://{tmp_path_factory.mktemp('e')}/s"
    inbox, sent = Inbox(), some_messages(random.Random(0), [0, 8, 255, 256, 300_000])
    socket = sockets.open(url, inbox, listen=listen)
    (publisher.connect if listen else publisher.bind)(url)
    await until(lambda: publisher.poll(0))
    for frames in sent:
        publisher.send_multipart(frames)
    publisher.close(linger=20_000)
    await until(lambda: len(inbox.changes) == 2)
    socket.close()
    assert (inbox.messages, inbox.changes) == (sent, ["connected", ("disconnected", len(sent))])


async def test_a_match_sees_what_arrived_during_a_pause(sockets, publisher, monkeypatch):
    for name in ("_FLOOD_SECONDS", "_CATCH_UP_SECONDS"):
        monkeypatch.setattr(reading, name, math.inf)
    inbox, port = Inbox(), publisher.bind_to_random_port("tcp://127.0.0.1")
    socket = sockets.open(f"tcp://localhost:{port}", inbox, listen=False)
    await until(lambda: publisher.poll(0))
    monkeypatch.setattr(reading, "_BUSY_BATCHES_PER_SECOND", 0)
    monkeypatch.setattr(reading, "_COUNT_SECONDS", 0)
    monkeypatch.setattr(reading, "_PAUSE_SECONDS", 3600)
    publisher.send(b"starts the pause")
    await until(lambda: inbox.messages or sockets.turns.catch_up())
    publisher.send(b"waits")
    await asyncio.sleep(0.05)
    assert len(inbox.messages) == 1
    await until(lambda: sockets.turns.catch_up() or len(inbox.messages) == 2)
    socket.close()


async def test_a_socket_that_is_never_empty_does_not_keep_the_others_unread(sockets, publisher):
    inbox, port = Inbox(), publisher.bind_to_random_port("tcp://127.0.0.1")
    socket = sockets.open(f"tcp://localhost:{port}", inbox, listen=False)
    await until(lambda: publisher.poll(0) and inbox.changes and not sockets.turns._due)
    sockets.turns.wake(lambda: True)
    publisher.send(b"from a quiet engine")
    await until(lambda: inbox.messages)
    assert inbox.messages == [[b"from a quiet engine"]]
    socket.close()


async def test_a_bad_address_is_named(sockets):
    with pytest.raises(ConfigError, match="cannot connect to"):
        sockets.open("tcp://a", Inbox(), listen=False)
