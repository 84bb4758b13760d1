"""SGLang's variant of the engine: its prefix cache is a radix tree of pages.

It differs from vLLM in three ways that a router can see. The tree holds each prefix once, so a repeat sends
no event. It evicts whole nodes, where a node is a run of pages that no prompt has entered or left midway.
And an answer enters the tree only when its request ends.
"""

import math
from collections.abc import Sequence

from fleetsim.engine.block_cache import Block, BlockCache
from fleetsim.engine.job import EngineSettings, Job, Step
from fleetsim.engine.scheduler import Engine
from scorer.events import Event, Stored


class RadixCache(BlockCache):
    def __init__(self, num_pages: int) -> None:
        super().__init__(num_pages + 1)  # SGLang reserves none.
        self._node_ends: set[int] = set()

    def hold(self, blocks: Sequence[Block]) -> None:
        super().hold(blocks)
        self._node_ends.update(block.hash for block in blocks[-1:])

    def take(self, count: int) -> list[int]:
        """Idle pages are in the order of eviction, each node from its end to its start."""
        evicted = []
        while self._idle and (self._blank < count or next(iter(self._idle)).hash not in self._node_ends):
            block, _ = self._idle.popitem(last=False)
            del self._copies[block.hash]
            self._node_ends.discard(block.hash)
            evicted.append(block.hash)
            self._blank += 1
        self._blank -= count
        return evicted

    def seal(self, hashes: Sequence[int]) -> list[Block]:
        """The pages that the tree already has are used, and their new copies are freed."""
        known = self.find(hashes)
        self.hold(known)
        self._blank += len(known)
        self._node_ends.update(hashes[-1:])
        return known + super().seal(hashes[len(known) :])

    def reset(self) -> bool:
        if is_done := super().reset():
            self._node_ends.clear()
        return is_done


class RadixEngine(Engine):
    def __init__(self, settings: EngineSettings, longest_run_s: float = math.inf) -> None:
        super().__init__(settings, longest_run_s)
        self.cache = RadixCache(settings.num_blocks)
        self._first_new = 0

    def take_events(self) -> list[Event]:
        """An idle SGLang does not keep events for its next step."""
        events, self._events = self._events, []
        return events

    def finish_step(self) -> Step:
        step = super().finish_step()
        if not self.running:
            step.events += self.take_events()
        return step

    def _seal(self, job: Job, full: int) -> None:
        if job.turn < 0 and job.writes_cache:
            sealed = len(job.blocks)
            self._first_new = sealed + len(self.cache.find(job.hashes[sealed:full]))
            super()._seal(job, full)

    def _announce(self, job: Job, first: int, end: int) -> None:
        if self._first_new < end:
            super()._announce(job, self._first_new, end)

    def _stored(self, job: Job, first: int, end: int) -> Stored:
        event = super()._stored(job, first, end)
        event.salt = job.salt
        return event

    def _release(self, job: Job) -> None:
        if job.generated:
            # The last token of the output is never computed.
            self._seal(job, (job.prompt_length + job.generated - 1) // self.settings.block_size)
        super()._release(job)
