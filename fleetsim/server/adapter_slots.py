"""vLLM's `--max-loras`: only so many LoRA adapters run at once, and requests for another one wait."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator


class AdapterSlots:
    """The slots of one rank. As in vLLM, a request for a running adapter passes those that wait."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.waited = 0
        """How many requests have had to wait for a slot."""
        self.reports: dict[str, float] = {}
        """For each list of adapters that has been in use, the Unix time at which it last was."""
        self._running: Counter[str] = Counter()
        self._waiting: Counter[str] = Counter()
        self._freed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return self._waiting.total()

    @contextlib.asynccontextmanager
    async def hold(self, adapter: str | None) -> AsyncIterator[None]:
        if adapter is None or self.limit is None:
            self._report()
            yield
            return
        if not self._has_room(adapter):
            self.waited += 1
            with self._counted(self._waiting, adapter):
                while not self._has_room(adapter):
                    self._freed.clear()
                    await self._freed.wait()
        try:
            with self._counted(self._running, adapter):
                yield
        finally:
            self._freed.set()

    def _has_room(self, adapter: str) -> bool:
        return self.limit is None or adapter in self._running or len(self._running) < self.limit

    @contextlib.contextmanager
    def _counted(self, requests: Counter[str], adapter: str) -> Iterator[None]:
        requests[adapter] += 1
        self._report()
        try:
            yield
        finally:
            requests -= Counter([adapter])
            self._report()

    def _report(self) -> None:
        self.reports[",".join(sorted(self._running | self._waiting))] = time.time()
