"""Feeds one index over ZMQ, and asks it what it holds."""

import json
import socket
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from bench.kv_events import (
    BLOCK_SIZE,
    PublishingCache,
    StoredBatch,
    chain_steps,
    new_context,
    new_hashes,
    random_steps,
)
from bench.meter import ProcessMeter
from bench.peers import DYNAMO
from bench.report import InvalidRun
from bench.requests.sides import OURS
from bench.run import Run
from fleetsim.stack import Process, Stack
from scorer.request import TokenIds

STEP_BLOCKS = 64
LABELS = {OURS: "prefixroute", DYNAMO: "Dynamo SelectionService"}

# Bursts are small, so that queued messages are not counted as the index's memory.
_BURST_BATCHES = 256
_CHECKED_ENDPOINTS = 4


@dataclass(frozen=True)
class EventShape:
    """How long the chains are, and how their blocks are grouped into events."""

    label: str
    chain_blocks: int
    one_hash_removals: bool
    step_blocks: int = STEP_BLOCKS
    running: int = 1
    """So many chains grow at a time, and take turns."""
    events_a_batch: int = 1


def _steps_of(shape: EventShape, recent: deque[TokenIds]) -> Iterator[StoredBatch]:
    chains = [random_steps(shape.chain_blocks, shape.step_blocks, recent) for _ in range(shape.running)]
    turns = map(next, cycle(chains))
    while True:
        steps = list(islice(turns, shape.events_a_batch))
        yield StoredBatch(
            [event for step in steps for event in step.events],
            sum(step.blocks for step in steps),
            np.concatenate([step.evictable for step in steps]),
        )


class IndexProcess:
    """A process of `worker.py` that subscribes to `urls`."""

    def __init__(self, python: str, kind: str, label: str, urls: Iterable[str], stack: Stack) -> None:
        self.label = label
        path = str(stack.folder / "index.sock")
        with socket.create_server(path, family=socket.AF_UNIX) as server:
            argv = [python, "-m", "bench.index.worker", kind, path, *urls]
            self._process = stack.spawn(Process, "index", argv, "")
            server.settimeout(60)
            try:
                connection = server.accept()[0]
            except TimeoutError:
                raise InvalidRun(f"{self.label} did not start: {self._process.log()[-500:]}") from None
        connection.settimeout(60)
        with connection:
            self.channel = connection.makefile("rwb")
        self.meter = ProcessMeter(self._process.pid)

    def ask(self, prompts: Sequence[Sequence[int]]) -> tuple[list[list[int]], float]:
        """Returns the blocks of each prompt on each endpoint, and the CPU seconds of all the lookups."""
        self.channel.write(json.dumps(prompts).encode() + b"\n")
        self.channel.flush()
        if not (line := self.channel.readline()):
            raise InvalidRun(f"{self.label} stopped: {self._process.log()[-500:]}")
        answer = json.loads(line)
        return answer["blocks"], answer["cpu_seconds"]


class IndexSide(IndexProcess):
    def __init__(
        self, run: Run, name: str, shape: EventShape, caches: list[PublishingCache], stack: Stack
    ) -> None:
        python, kind = (sys.executable, "vllm") if name == OURS else (str(run.peer(name)), "dynamo")
        super().__init__(python, kind, LABELS[name], [cache.url for cache in caches], stack)
        self.caches = caches
        self._run = run
        self._shape = shape
        self._recent: list[deque[TokenIds]] = [deque(maxlen=1) for _ in caches]
        self._steps = [_steps_of(shape, recent) for recent in self._recent]
        for cache in caches:
            cache.wait_for_subscriber()
        run.wait(self.meter.idle())
        self._empty_bytes = self.meter.resident_bytes()

    @property
    def blocks(self) -> int:
        return sum(cache.blocks for cache in self.caches)

    def grown_bytes(self) -> int:
        return self.meter.resident_bytes() - self._empty_bytes

    def turn_over(self, share: float) -> float:
        """Replace that share of each cache. Return the blocks stored and removed per CPU second."""
        step_blocks = self._shape.step_blocks * self._shape.events_a_batch
        rounds = max(round(self.caches[0].capacity * share / step_blocks), 1)
        held, started = self.blocks, self.meter.cpu_seconds()
        self._run.wait(self._publish(rounds))
        seconds = self.meter.cpu_seconds() - started
        stored = rounds * step_blocks * len(self.caches)
        return (2 * stored - (self.blocks - held)) / seconds

    def latest_chains(self) -> dict[int, TokenIds]:
        """Return the last complete chain of each of a few endpoints."""
        spaced = range(0, len(self.caches), max(len(self.caches) // _CHECKED_ENDPOINTS, 1))
        return {endpoint: self._recent[endpoint][0] for endpoint in spaced if self._recent[endpoint]}

    def check(self, evicted: dict[int, TokenIds]) -> None:
        latest = self.latest_chains()
        if not latest:
            raise InvalidRun("no endpoint holds a whole chain; raise --blocks")
        self.look_up([(chain, [endpoint]) for endpoint, chain in latest.items()])
        self.look_up([(chain, []) for chain in evicted.values()])

    def share(self, chains: Sequence[tuple[TokenIds, Sequence[int]]]) -> None:
        """Stores each chain on the endpoints named with it."""
        for tokens, endpoints in chains:
            steps = chain_steps(tokens, new_hashes(len(tokens) // BLOCK_SIZE), None, STEP_BLOCKS)
            for endpoint in endpoints:
                for step in steps:
                    self.caches[endpoint].store(step)
            self._run.wait(self.meter.idle())

    def look_up(self, chains: Sequence[tuple[TokenIds, Sequence[int]]]) -> float:
        """CPU seconds for one lookup. Each chain must be on the endpoints named with it, and no others."""
        blocks, seconds = self.ask([tokens.tolist() for tokens, _ in chains])
        for (tokens, endpoints), found in zip(chains, blocks, strict=True):
            wanted = [len(tokens) // BLOCK_SIZE * (each in endpoints) for each in range(len(self.caches))]
            if found != wanted:
                raise InvalidRun(f"{self.label} found {sum(found)} blocks of a chain, not {sum(wanted)}")
        return seconds / max(len(chains), 1)

    async def _publish(self, rounds: int) -> None:
        sent = 0
        for _ in range(rounds):
            for cache, steps in zip(self.caches, self._steps, strict=True):
                cache.store(next(steps))
                sent += 1
                if sent % _BURST_BATCHES == 0:
                    await self.meter.idle()
        await self.meter.idle()


@contextmanager
def started_index(run: Run, name: str, shape: EventShape, blocks: int) -> Iterator[IndexSide]:
    endpoints = run.options.endpoints
    context = new_context()
    try:
        with Stack() as stack:
            caches = [
                PublishingCache(context, blocks // endpoints, shape.one_hash_removals)
                for _ in range(endpoints)
            ]
            side = IndexSide(run, name, shape, caches, stack)
            with side.channel:
                yield side
    finally:
        context.destroy(linger=0)
