"""Our subscriber against libzmq's publishers."""

import asyncio
import math
import random

import pytest
import zmq

from extproc.errors import ConfigError
from extproc.events import reading, zmtp
from extproc.events.sockets import EventSockets
from fleetsim.stack import free_port
from tests.waiting import until

HANDSHAKE = zmtp.GREETING + b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB"


class Inbox:
    def __init__(self):
        self.messages, self.hosts, self.changes = [], set(), []

    def connected(self):
        self.changes.append("connected")

    def receive(self, frames, peer):
        self.messages.append(frames)
        self.hosts.add(peer.host)

    def disconnected(self, peer):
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
    assert inbox.hosts == {"127.0.0.1" if listen and scheme == "tcp" else ""}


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


@pytest.mark.parametrize("url", ["udp://127.0.0.1:1", "tcp://127.0.0.1:70000", "tcp://a..b:1", "tcp://a"])
async def test_a_bad_address_is_named(sockets, url):
    with pytest.raises(ConfigError, match="cannot connect to"):
        sockets.open(url, Inbox(), listen=False)


def on_the_wire(frames):
    return b"".join(
        bytes([(at < len(frames)) | 2 * (len(body) > 255)])
        + len(body).to_bytes(8 if len(body) > 255 else 1)
        + body
        for at, body in enumerate(frames, 1)
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_stream_may_be_cut_anywhere(seed):
    rng, reader, read = random.Random(seed), zmtp.ZmtpReader(), []
    sent = some_messages(rng, [0, 1, 255, 256])
    data = HANDSHAKE + b"".join(map(on_the_wire, sent))
    while data:
        size = rng.choice([1, 2, 9, 300])
        read += reader.feed(data[:size])
        data = data[size:]
    assert read == sent


def test_a_heartbeat_is_answered():
    reader = zmtp.ZmtpReader()
    assert reader.feed(HANDSHAKE + b"\x04\x09\x04PING\0\x10id") == []
    assert reader.to_send.endswith(b"\x04\x07\x04PONGid")


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.1 400 Bad Request\r\n",
        HANDSHAKE.replace(b"NULL\0", b"CURVE"),
        HANDSHAKE.replace(b"PUB", b"REP"),
        HANDSHAKE + b"\x02" + (1 << 40).to_bytes(8),
        HANDSHAKE + b"\x01\0" * 100,
    ],
    ids=["HTTP", "encrypted", "another type", "too long", "too many frames"],
)
def test_what_is_no_publisher_is_refused(data):
    with pytest.raises(zmtp.ProtocolBroken):
        zmtp.ZmtpReader().feed(data)
