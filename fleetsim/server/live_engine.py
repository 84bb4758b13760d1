"""The engine model, driven by the event loop's clock."""

import asyncio
import math
from collections.abc import AsyncGenerator, Sequence

from fleetsim.engine.job import EngineSettings, Job
from fleetsim.engine.scheduler import Engine
from fleetsim.server.publisher import Publisher

_STREAM_INTERVAL_S = 0.005


class LiveEngine:
    def __init__(self, settings: EngineSettings, publisher: Publisher | None) -> None:
        self.engine = Engine(settings, longest_run_s=_STREAM_INTERVAL_S)
        self.publisher = publisher
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at_end: dict[Job, asyncio.Event] = {}
        self._wake_each_step: set[asyncio.Event] = set()

    async def generate(self, jobs: Sequence[Job], stream: bool) -> AsyncGenerator[list[int]]:
        """Run the jobs, and yield how many tokens each has so far. Closing it early aborts them."""
        wake = asyncio.Event()
        now = self._catch_up()
        lengths = [len(job.tokens) - job.prompt_length for job in jobs]
        generated = [0] * len(jobs)
        try:
            for job in jobs:
                self._wake_at_end[job] = wake
                self.engine.submit(job, now)
            if stream:
                self._wake_each_step.add(wake)
            self._set_timer()
            while generated != lengths:
                await wake.wait()
                wake.clear()
                before, generated = generated, [self.engine.generated(job) for job in jobs]
                if generated != before:
                    yield generated
        finally:
            self._wake_each_step.discard(wake)
            for job in jobs:
                if self._wake_at_end.pop(job, None):
                    self.engine.abort(job, self._loop.time())
                    self._set_timer()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.publisher:
            self.publisher.close()

    def _catch_up(self, due: float = 0.0) -> float:
        """Steps follow each other in the model's time, so a busy machine does not slow the engine."""
        now = max(self._loop.time(), due)
        if self.engine.due > now:
            return now
        while self.engine.due <= now:
            step = self.engine.finish_step()
            if step.events and self.publisher:
                self.publisher.publish(step.events)
            for job in step.finished:
                self._wake_at_end.pop(job).set()
        for wake in self._wake_each_step:
            wake.set()
        self._set_timer()
        return now

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        due = self.engine.due
        # The timer may fire a little early, so it says which time it stands for.
        self._timer = None if due == math.inf else self._loop.call_at(due, self._catch_up, due)
