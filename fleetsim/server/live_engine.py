"""The engine model of one rank, driven by the event loop's clock."""

import asyncio
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncGenerator, Sequence

from fleetsim.engine.job import Job
from fleetsim.engine.scheduler import Engine
from fleetsim.server.adapter_slots import AdapterSlots
from fleetsim.server.publisher import Publisher
from fleetsim.server.settings import FakeSettings

_STREAM_INTERVAL_S = 0.005
TTFT_BUCKETS_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 80, math.inf)


class LiveEngine:
    def __init__(
        self, settings: FakeSettings, publisher: Publisher | None, kind: type[Engine] = Engine
    ) -> None:
        self.engine = kind(settings.engine, longest_run_s=_STREAM_INTERVAL_S)
        self.publisher = publisher
        self.slots = AdapterSlots(settings.max_loras)
        self.received = 0
        self.finished: Counter[str] = Counter()
        """Jobs by finish reason. As in vLLM, one whose client left is not counted."""
        self.finished_output_tokens = 0
        self.ttft_counts = [0] * len(TTFT_BUCKETS_S)
        self.ttft_sum_s = 0.0
        self._arrived_at: dict[Job, float] = {}
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at_end: dict[Job, asyncio.Event] = {}
        self._wake_each_step: set[asyncio.Event] = set()
        self._stepping = asyncio.Event()
        self._stepping.set()
        self._frozen_at = 0.0
        self._frozen_s = 0.0  # The engine's clock is behind the loop's by the time that it has been frozen.
        self._abandoned: list[Job] = []

    @property
    def waiting(self) -> int:
        return self.engine.num_waiting + self.slots.waiting

    @property
    def steps(self) -> int:
        return self.engine.steps_at(self._now())

    @property
    def output_tokens(self) -> int:
        return self.engine.output_tokens_at(self._now())

    async def generate(self, jobs: Sequence[Job], stream: bool) -> AsyncGenerator[list[int]]:
        """Run the jobs, and yield how many tokens each has so far. Closing the generator aborts them."""
        await self._stepping.wait()
        async with self.slots.hold(jobs[0].adapter):
            await self._stepping.wait()
            wake = asyncio.Event()
            now = self._catch_up()
            generated = [0] * len(jobs)
            try:
                for job in jobs:
                    self._wake_at_end[job] = wake
                    self._arrived_at[job] = now
                    self.engine.submit(job, now)
                    self.received += 1
                if stream:
                    self._wake_each_step.add(wake)
                self._set_timer()
                unfinished = True
                while unfinished:
                    await wake.wait()
                    wake.clear()
                    unfinished = any(job in self._wake_at_end for job in jobs)
                    before, generated = generated, [self.engine.generated(job) for job in jobs]
                    if generated != before:
                        yield generated
            finally:
                self._wake_each_step.discard(wake)
                for job in jobs:
                    self._arrived_at.pop(job, None)
                self._abandoned += [job for job in jobs if self._wake_at_end.pop(job, None)]
                if self._abandoned and self._stepping.is_set():
                    self._abort_abandoned()

    def freeze(self) -> None:
        """Take no more steps. Requests hang, and the engine does not notice new ones or those that leave."""
        if self._stepping.is_set():
            self._stepping.clear()
            self._frozen_at = self._loop.time()
            self._set_timer()

    def thaw(self) -> None:
        if not self._stepping.is_set():
            self._frozen_s += self._loop.time() - self._frozen_at
            self._stepping.set()
            self._abort_abandoned()

    def abort_all(self) -> None:
        """End every job with the tokens that it has so far."""
        for job, wake in self._wake_at_end.items():
            self._abandoned.append(job)
            self.finished["abort"] += 1
            wake.set()
        self._wake_at_end.clear()
        self._abort_abandoned()

    def free_kept(self, job: Job) -> None:
        """Gives up the blocks that a prefill kept for its decoder."""
        self.engine.free(job, self._now())
        self._set_timer()

    def close(self) -> None:
        self.freeze()
        if self.publisher:
            self.publisher.close()

    def _now(self) -> float:
        return (self._loop.time() if self._stepping.is_set() else self._frozen_at) - self._frozen_s

    def _abort_abandoned(self) -> None:
        while self._abandoned:
            self.engine.abort(self._abandoned.pop(), self._now())
        self._set_timer()

    def _catch_up(self, due: float = 0.0) -> float:
        """Finish every step that is due, so that a busy machine does not slow the engine. Return the time."""
        now = max(self._now(), due)
        if self.engine.due > now:
            return now
        while self.engine.due <= now:
            ended_at = self.engine.due
            step = self.engine.finish_step()
            for job in step.started:
                ttft = ended_at - self._arrived_at.pop(job, ended_at)
                self.ttft_counts[bisect_left(TTFT_BUCKETS_S, ttft)] += 1
                self.ttft_sum_s += ttft
            if step.events and self.publisher:
                self.publisher.publish(step.events)
            for job in step.finished:
                self.finished["length"] += 1
                self.finished_output_tokens += job.generated
                self._wake_at_end.pop(job).set()
        for wake in self._wake_each_step:
            wake.set()
        self._set_timer()
        return now

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        due = self.engine.due
        if due < math.inf and self._stepping.is_set():
            # A timer may fire a little early, so the callback is told the time that it was set for.
            self._timer = self._loop.call_at(due + self._frozen_s, self._catch_up, due)
