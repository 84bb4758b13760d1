"""One rank's KV events in vLLM's wire format: the PUB socket, and the ROUTER that replays them."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from fleetsim.server.settings import FakeSettings
from scorer.events import GPU, Event, Removed, Stored

HIGH_WATER_MARK = 100_000
_END_OF_REPLAY = b"\xff" * 8
_PORT_ATTEMPTS = 50

Encode = Callable[[Sequence[Event], FakeSettings, int], bytes]


class Publisher:
    def __init__(
        self, settings: FakeSettings, rank: int, events_port: int, replay_port: int, encode: Encode
    ) -> None:
        self.drop = 0
        """How many of the next batches go to the replay buffer only."""
        self.replay_port: int | None = None
        self._settings = settings
        self._rank = rank
        self._encode = encode
        self._sequence = 0
        self._subscribed = False
        self.subscriptions = 0
        """How often a subscriber has joined, as of the last `has_subscriber`."""
        self._delayed: deque[bytes] = deque()
        self._buffer: deque[tuple[bytes, bytes]] = deque(maxlen=settings.replay_batches)
        self._replaying: asyncio.Task[None] | None = None
        # Each publisher has its own context, because only ending one waits until its ports are free.
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.SNDHWM, HIGH_WATER_MARK)
        self._context.setsockopt(zmq.IPV6, ":" in settings.host)
        # An XPUB socket looks like PUB to a subscriber, and also reports subscriptions to us.
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        self._router = zmq.asyncio.Socket(self._context, zmq.ROUTER)
        # A socket that is not made by `context.socket` does not inherit the context's options.
        for option, value in self._context.sockopts.items():
            self._router.setsockopt(option, value)
        try:
            if settings.events_connect:
                host, _, port = settings.events_connect.rpartition(":")
                self.events_port = int(port) + rank
                self.events_address = f"{host}:{self.events_port}"
                self._socket.connect(self.events_address)
            else:
                self.events_port = self._bind(self._socket, events_port)
                self.events_address = self._address(self.events_port)
            if settings.replay:
                self.replay_port = self._bind(self._router, replay_port)
                self._replaying = asyncio.create_task(self._serve_replay())
        except zmq.ZMQError:
            self.close()
            raise

    @property
    def replay_address(self) -> str | None:
        return None if self.replay_port is None else self._address(self.replay_port)

    def has_subscriber(self) -> bool:
        with contextlib.suppress(zmq.Again):
            while True:
                self._subscribed = self._socket.recv(zmq.NOBLOCK).startswith(b"\x01")
                self.subscriptions += self._subscribed
        return self._subscribed

    def source(self) -> dict[str, Any]:
        """This rank's entry in `/kv_event_sources`."""
        settings = self._settings
        wildcard_events = settings.events_port and not settings.events_connect
        wildcard_replay = settings.replay_port and settings.replay
        return {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"tcp://*:{self.events_port}" if wildcard_events else self.events_address,
            "replay_endpoint": f"tcp://*:{self.replay_port}" if wildcard_replay else self.replay_address,
            "buffer_steps": settings.replay_batches,
            "hwm": HIGH_WATER_MARK,
            "max_queue_size": HIGH_WATER_MARK,
            "topic": settings.topic,
        }

    def publish(self, events: Sequence[Event]) -> None:
        self._delayed.append(self._encode(events, self._settings, self._rank))
        if self._settings.event_delay_s:
            asyncio.get_running_loop().call_later(self._settings.event_delay_s, self._send_oldest)
        else:
            self._send_oldest()

    def close(self) -> None:
        if self._replaying:
            self._replaying.cancel()
        self._router.close()
        self._socket.close()
        self._context.term()

    def _address(self, port: int) -> str:
        return f"tcp://{join_host(self._settings.host, port)}"

    def _bind(self, socket: zmq.Socket[Any], port: int) -> int:
        socket.bind(self._address(port))
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _send_oldest(self) -> None:
        if self._socket.closed:
            return
        batch = (self._sequence.to_bytes(8, "big"), self._delayed.popleft())
        self._sequence += 1
        self._buffer.append(batch)
        if self.drop:
            self.drop -= 1
        else:
            # Reading makes ZMQ apply a new subscription now. Without it, the send could miss the subscriber.
            self.has_subscriber()
            self._socket.send_multipart([self._settings.topic.encode(), *batch])

    async def _serve_replay(self) -> None:
        old = self._settings.old_replay_framing or self._settings.old_release
        topic, no_topic = ([], []) if old else ([self._settings.topic.encode()], [b""])
        while True:
            frames = await self._router.recv_multipart()
            if len(frames) != 3:
                continue
            client, start = frames[0], int.from_bytes(frames[2], "big")
            for sequence, payload in list(self._buffer):
                if int.from_bytes(sequence, "big") >= start:
                    await self._router.send_multipart([client, b"", *topic, sequence, payload])
            await self._router.send_multipart([client, b"", *no_topic, _END_OF_REPLAY, b""])


def join_host(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_publishers(
    settings: FakeSettings, events_port: int, replay_port: int, encode: Encode
) -> list[Publisher]:
    """Open a publisher for each rank, on consecutive ports. For a port of 0, look for a free range."""
    attempts = 1 if events_port and replay_port else _PORT_ATTEMPTS
    for _ in range(attempts):
        publishers: list[Publisher] = []
        try:
            first = Publisher(settings, 0, events_port, replay_port, encode)
            publishers.append(first)
            for rank in range(1, settings.ranks):
                ports = (first.events_port + rank, (first.replay_port or 0) + rank)
                publishers.append(Publisher(settings, rank, *ports, encode))
        except zmq.ZMQError as error:
            failure = error
            for publisher in publishers:
                publisher.close()
        else:
            return publishers
    raise OSError(failure.errno, f"cannot open the event sockets: {failure}")


def encode_batch(events: Sequence[Event], settings: FakeSettings, rank: int = 0) -> bytes:
    maps = [fields for event in events for fields in _wire_events(event, settings)]
    encoded = [list(fields.values()) for fields in maps] if settings.array_events else maps
    return msgspec.msgpack.encode([time.time(), encoded, rank])


def _wire_events(event: Event, settings: FakeSettings) -> Iterator[dict[str, Any]]:
    """Keys are in the order of the array encoding."""

    def wire(block_hash: int) -> int | bytes:
        if not settings.byte_hashes:
            return block_hash
        tail = block_hash.to_bytes(8, "big")
        return blake2b(tail, digest_size=24).digest() + tail

    if isinstance(event, Stored) and event.tier != GPU:
        for block_hash in event.hashes:
            yield {
                "type": "BlockStored",
                "block_hashes": [wire(block_hash)],
                "parent_block_hash": None,
                "token_ids": [],
                "block_size": 0,
                "lora_id": None,
                "medium": event.tier.upper(),
                "lora_name": None,
                "extra_keys": None,
                "group_idx": event.group,
            }
    elif isinstance(event, Stored):
        fields: dict[str, Any] = {
            "type": "BlockStored",
            "block_hashes": [wire(block_hash) for block_hash in event.hashes],
            "parent_block_hash": None if event.parent is None else wire(event.parent),
            "token_ids": memoryview(event.tokens).cast("I").tolist(),
            "block_size": event.block_size,
            "lora_id": settings.adapters.index(event.adapter) + 1 if event.adapter else None,
            "medium": "GPU",
            "lora_name": event.adapter,
            "extra_keys": [_extra_keys(event, block) or None for block in range(len(event.hashes))] or None,
            "group_idx": event.group,
            "kv_cache_spec_kind": "sliding_window" if event.window else "full_attention",
        }
        if event.window:
            fields["kv_cache_spec_sliding_window"] = event.window
        if event.session_id is not None and not settings.array_events:
            fields["session_id"] = event.session_id
        yield fields
    elif isinstance(event, Removed):
        for hashes in [[each] for each in event.hashes] if event.tier == GPU else [event.hashes]:
            yield {
                "type": "BlockRemoved",
                "block_hashes": [wire(block_hash) for block_hash in hashes],
                "medium": event.tier.upper(),
                "group_idx": event.group,
            }
    else:
        yield {"type": "AllBlocksCleared"}


def _extra_keys(event: Stored, block: int) -> list[Any]:
    """The adapter, each media item that overlaps the block with its offset, and in block 0 the salt."""
    keys: list[Any] = [event.adapter] if event.adapter else []
    start = block * event.block_size
    for item in event.media:
        if item.start < start + event.block_size and start < item.listed_until:
            keys.append([item.identifier, item.start - start])
    return [*keys, event.salt] if event.salt and not block else keys
