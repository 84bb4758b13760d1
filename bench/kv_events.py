"""Publishes KV events in vLLM's map encoding. They are encoded beforehand, so sending them costs little."""

import struct
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import zmq
from numpy.typing import NDArray

from bench.report import InvalidRun
from scorer.request import TokenIds

BLOCK_SIZE = 16
PREFILL_BLOCKS = 512
"""vLLM announces a long prompt in steps of `max_num_batched_tokens`."""

Hashes = NDArray[np.uint64]

_encode = msgspec.msgpack.Encoder().encode
_rng = np.random.default_rng(0)
_NO_HASHES: Hashes = np.zeros(0, np.uint64)
_REMOVAL_START, _REMOVAL_END = _encode(
    {"type": "BlockRemoved", "block_hashes": [2**64 - 1], "medium": "GPU", "group_idx": 0}
).split(b"\xff" * 8)


@dataclass(slots=True)
class StoredBatch:
    """The encoded BlockStored events of one scheduler step."""

    events: list[bytes]
    blocks: int
    evictable: Hashes
    """Hashes that join the eviction queue, in the order in which they will leave."""


def new_hashes(count: int) -> Hashes:
    hashes: Hashes = _rng.bit_generator.random_raw(count)
    return hashes


def random_tokens(blocks: int) -> TokenIds:
    return _rng.integers(256, 49_152, blocks * BLOCK_SIZE, np.uint32)


def chain_steps(
    tokens: TokenIds,
    hashes: Hashes,
    parent: int | None = None,
    step_blocks: int = PREFILL_BLOCKS,
    salt: str | None = None,
) -> list[StoredBatch]:
    steps = []
    for start in range(0, len(hashes), step_blocks):
        part = hashes[start : start + step_blocks].tolist()
        event = {
            "type": "BlockStored",
            "block_hashes": part,
            "parent_block_hash": parent,
            "token_ids": tokens[start * BLOCK_SIZE : (start + len(part)) * BLOCK_SIZE].tolist(),
            "block_size": BLOCK_SIZE,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
            "extra_keys": [[salt] if salt and parent is None else None] + [None] * (len(part) - 1),
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }
        # vLLM evicts a chain from its end, and only once its request is over.
        is_last = start + step_blocks >= len(hashes)
        steps.append(StoredBatch([_encode(event)], len(part), hashes[::-1] if is_last else _NO_HASHES))
        parent = part[-1]
    return steps


def random_steps(
    chain_blocks: int, step_blocks: int, recent: deque[TokenIds] | None = None
) -> Iterator[StoredBatch]:
    """Yield new chains without end, several to a step if short. `recent` gets each finished one's tokens."""
    while True:
        chains = [random_tokens(chain_blocks) for _ in range(max(step_blocks // chain_blocks, 1))]
        steps = [
            step
            for chain in chains
            for step in chain_steps(chain, new_hashes(chain_blocks), None, step_blocks)
        ]
        if len(chains) > 1:
            evictable = np.concatenate([step.evictable for step in steps])
            steps = [StoredBatch([step.events[0] for step in steps], len(evictable), evictable)]
        yield from steps
        if recent is not None:
            recent.append(chains[-1])


class PublishingCache:
    """A KV cache that only publishes events. Once full, it evicts its oldest chains to make room."""

    def __init__(self, context: zmq.Context[Any], capacity: int, one_hash_removals: bool = True) -> None:
        self.capacity = capacity
        self.blocks = 0
        self._one_hash_removals = one_hash_removals
        self._queue: deque[Hashes] = deque()
        self._sequence = 0
        # XPUB is PUB on the wire, and also tells when the subscriber is there.
        self._socket = context.socket(zmq.XPUB)
        self._socket.set(zmq.SNDHWM, 0)
        self._socket.set(zmq.LINGER, 0)
        self._socket.bind("tcp://127.0.0.1:0")
        self.url = self._socket.get_string(zmq.LAST_ENDPOINT)

    def wait_for_subscriber(self) -> None:
        if not self._socket.poll(30_000):
            raise InvalidRun("nobody subscribed to an endpoint's KV events")

    def store(self, step: StoredBatch, evictable: bool = True) -> list[int]:
        """Returns the hashes that it evicted."""
        evicted = self._evict(self.blocks + step.blocks - self.capacity)
        self.blocks += step.blocks - len(evicted)
        if evictable and len(step.evictable):
            self._queue.append(step.evictable)
        if self._one_hash_removals or not evicted:
            removals = [b"%b%b%b" % (_REMOVAL_START, each.to_bytes(8), _REMOVAL_END) for each in evicted]
        else:
            removal = {"type": "BlockRemoved", "block_hashes": evicted, "medium": "GPU", "group_idx": 0}
            removals = [_encode(removal)]
        # [ts, events, rank]
        head = struct.pack(">BBdBH", 0x93, 0xCB, time.time(), 0xDC, len(removals) + len(step.events))
        self._socket.send(b"", zmq.SNDMORE)
        self._socket.send(self._sequence.to_bytes(8), zmq.SNDMORE)
        self._socket.send(b"".join([head, *removals, *step.events, b"\0"]))
        self._sequence += 1
        return evicted

    def _evict(self, count: int) -> list[int]:
        evicted: list[int] = []
        while self._queue and (missing := count - len(evicted)) > 0:
            oldest = self._queue.popleft()
            evicted += oldest[:missing].tolist()
            if len(oldest) > missing:
                self._queue.appendleft(oldest[missing:])
        return evicted


def new_context() -> zmq.Context[Any]:
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 4096)
    return context
