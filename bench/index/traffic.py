"""The event batches of a busy engine, encoded as vLLM and SGLang send them."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import msgspec
import numpy as np
import zmq

from bench.kv_events import BLOCK_SIZE, new_hashes, random_tokens
from bench.report import InvalidRun

STEPS_PER_SECOND = 60
REQUESTS = 64
PROMPT_TOKENS = 2000
# So 15,000 prompt tokens are computed each second, and each request writes 512 tokens.
STEPS_A_PROMPT = 8
OUTPUT_TOKENS = REQUESTS * STEPS_A_PROMPT
REQUEST_TOKENS = PROMPT_TOKENS + OUTPUT_TOKENS
SYSTEM_PROMPT = random_tokens(128).tolist()

_BATCHES_A_TURN = 32
_MORE = int(zmq.SNDMORE)
_Event = dict[str, Any]
_encode = msgspec.msgpack.Encoder().encode


@dataclass(slots=True)
class _Chain:
    """One request. Its own tokens follow a part of the system prompt."""

    shared_tokens: int
    tokens: list[int]
    hashes: list[int]
    stored_pages: int = 0


class BusyEngine:
    """vLLM, with a cache that evicts the oldest finished request from its end."""

    page = BLOCK_SIZE

    def __init__(self, capacity_tokens: int, seed: int) -> None:
        self.steps_to_fill = max(capacity_tokens * STEPS_A_PROMPT // REQUEST_TOKENS, OUTPUT_TOKENS) + 64
        """After so many steps it evicts as much as it stores."""
        self.pages = 0
        """How many it holds."""
        self.last_finished: list[int] = []
        """The prompt and output of the request that ended last."""
        self._capacity = capacity_tokens // self.page
        self._rng = np.random.default_rng(seed)
        self._system = self._new_chain(0, SYSTEM_PROMPT)
        self._running: dict[int, _Chain] = {}
        self._finished: deque[list[int]] = deque()
        self._steps: Iterator[int] = count(seed % STEPS_A_PROMPT)

    def step(self) -> bytes | None:
        """Returns the batch of one scheduler step, if it has events."""
        step = next(self._steps)
        stored = [] if self.pages else [self._store(self._system, len(SYSTEM_PROMPT))]
        stored += self._decode(step)
        if step % STEPS_A_PROMPT == 0:
            slot = step // STEPS_A_PROMPT % REQUESTS
            if ended := self._running.get(slot):
                stored += self._finish(ended)
            # Requests part from the system prompt at any block, and SGLang then splits a node.
            shared = int(self._rng.integers(1, len(SYSTEM_PROMPT) // BLOCK_SIZE)) * BLOCK_SIZE
            tokens = random_tokens(REQUEST_TOKENS // BLOCK_SIZE).tolist()
            self._running[slot] = self._new_chain(shared, tokens)
            stored.append(self._store(self._running[slot], PROMPT_TOKENS))
        return _encode([time.time(), self._evict() + stored, 0]) if stored else None

    def _new_chain(self, shared_tokens: int, tokens: list[int]) -> _Chain:
        return _Chain(shared_tokens, tokens, new_hashes(len(tokens) // self.page).tolist())

    def _decode(self, step: int) -> list[_Event]:
        """In each step, one request in 16 fills a block."""
        chains = (self._running.get(slot) for slot in range(step % BLOCK_SIZE, REQUESTS, BLOCK_SIZE))
        return [self._store(chain, BLOCK_SIZE) for chain in chains if chain]

    def _finish(self, chain: _Chain) -> list[_Event]:
        self._finished.append(chain.hashes[: chain.stored_pages])
        own = chain.tokens[: chain.stored_pages * self.page]
        self.last_finished = SYSTEM_PROMPT[: chain.shared_tokens] + own
        return []

    def _store(self, chain: _Chain, tokens: int) -> _Event:
        start = chain.stored_pages
        end = chain.stored_pages = start + tokens // self.page
        self.pages += end - start
        parent: int | None
        if start:
            parent = chain.hashes[start - 1]
        else:
            parent = (
                self._system.hashes[chain.shared_tokens // self.page - 1] if chain.shared_tokens else None
            )
        return {
            "type": "BlockStored",
            "block_hashes": chain.hashes[start:end],
            "parent_block_hash": parent,
            "token_ids": chain.tokens[start * self.page : end * self.page],
            "block_size": self.page,
            "lora_id": None,
            "medium": "GPU",
            **self._more_fields(end - start),
        }

    def _more_fields(self, pages: int) -> _Event:
        return {
            "lora_name": None,
            "extra_keys": [None] * pages,
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }

    def _evict(self) -> list[_Event]:
        events = []
        while self.pages > self._capacity and self._finished:
            oldest = self._finished[0]
            events.append(
                {"type": "BlockRemoved", "block_hashes": [oldest.pop()], "medium": "GPU", "group_idx": 0}
            )
            self.pages -= 1
            if not oldest:
                self._finished.popleft()
        return events


class BusySglang(BusyEngine):
    """SGLang with pages of one token. It announces output when its request ends, and evicts whole nodes."""

    page = 1

    def _new_chain(self, shared_tokens: int, tokens: list[int]) -> _Chain:
        return _Chain(shared_tokens, tokens, new_hashes(len(tokens)).view(np.int64).tolist())

    def _decode(self, step: int) -> list[_Event]:
        return []

    def _finish(self, chain: _Chain) -> list[_Event]:
        return [self._store(chain, OUTPUT_TOKENS), *super()._finish(chain)]

    def _more_fields(self, pages: int) -> _Event:
        return {}

    def _evict(self) -> list[_Event]:
        events = []
        while self.pages > self._capacity and self._finished:
            hashes = self._finished.popleft()
            for node in (hashes[PROMPT_TOKENS:], hashes[:PROMPT_TOKENS]):
                events.append({"type": "BlockRemoved", "block_hashes": node, "medium": "GPU"})
            self.pages -= len(hashes)
        return events


class TrafficSender:
    """Publishes the batches of several engines, each on a socket of its own."""

    def __init__(self, context: zmq.Context[Any], engines: list[BusyEngine]) -> None:
        self.engines = engines
        self._sockets = [context.socket(zmq.XPUB) for _ in engines]
        self._sequences = [count() for _ in engines]
        for socket in self._sockets:
            socket.set(zmq.SNDHWM, 0)
            socket.bind("tcp://127.0.0.1:0")
        self.urls = [socket.get_string(zmq.LAST_ENDPOINT) for socket in self._sockets]

    def wait_for_subscribers(self) -> None:
        if not all(socket.poll(30_000) for socket in self._sockets):
            raise InvalidRun("nobody subscribed to an endpoint's KV events")

    def encode(self, steps: int) -> list[bytes | None]:
        """The next steps of all engines, which take turns."""
        return [engine.step() for _ in range(steps) for engine in self.engines]

    async def send(self, batches: list[bytes | None], is_paced: bool) -> None:
        """With `is_paced`, in real time, and with the engines' steps spread evenly."""
        started, engines = time.monotonic(), len(self.engines)
        for number, payload in enumerate(batches):
            if is_paced and (early := started + number / engines / STEPS_PER_SECOND - time.monotonic()) > 0:
                await asyncio.sleep(max(early, 0.001))
            elif number % _BATCHES_A_TURN == 0:
                await asyncio.sleep(0)
            if payload:
                socket = self._sockets[number % engines]
                socket.send(b"", _MORE)
                socket.send(next(self._sequences[number % engines]).to_bytes(8), _MORE)
                socket.send(payload)
