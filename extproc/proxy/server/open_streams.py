"""The ext_proc streams that are open now."""

import asyncio
import math
import time

_YOUNG_SECONDS = 0.01


class OpenStreams:
    """Each stream is known by the task that serves it."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()
        self._undecided: dict[asyncio.Task[object], float] = {}
        """When each stream that has no pick yet was opened, oldest first."""
        self.is_closing = False

    def __len__(self) -> int:
        return len(self._tasks)

    def opened(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        self._undecided[task] = time.monotonic()

    def decided(self, task: asyncio.Task[object]) -> None:
        self._undecided.pop(task, None)

    def closed(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        self._undecided.pop(task, None)

    def is_deciding(self) -> bool:
        """Whether a new request needs the event loop. An older one waits for its body or for a thread."""
        return time.monotonic() - next(reversed(self._undecided.values()), -math.inf) < _YOUNG_SECONDS

    async def close_all(self) -> None:
        self.is_closing = True
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=2)
