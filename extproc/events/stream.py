"""One holder's event batches, put in sequence: fills gaps by replay, and forgets what it cannot vouch for."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

import zmq

from extproc.engines.vllm.kv_wire import MalformedBatch, decode_batch
from extproc.events.replay import ReplaySilent, replay
from extproc.events.sockets import MAX_BATCH_BYTES
from extproc.fleet.counters import EndpointCounters
from extproc.logs import fields, log
from scorer import Holder, Router

_MAX_HELD_BATCHES = 2000
_REPLAY_PAUSE_SECONDS = 10.0
_QUIET_SECONDS = 1.0
_LOG_PAUSE_SECONDS = 10.0


class EventStream:
    def __init__(
        self,
        router: Router,
        holder: Holder,
        counters: EndpointCounters,
        context: zmq.Context[Any],
        on_restart: Callable[[], None],
    ) -> None:
        self._router = router
        self._holder = holder
        self._counters = counters
        self._context = context
        self._on_restart = on_restart
        self._replay_url: str | None = None
        self._replay_from = 0.0
        self._log_from = 0.0
        self._catching_up: asyncio.Task[None] | None = None
        self._held: deque[tuple[int, bytes]] = deque()
        self._held_bytes = 0
        self._next = 0
        self._last_live = -1
        self._joined_late = False
        self._active_at: float | None = None
        self.is_connected = False
        self.descriptor: int | None = None
        """Of the connection that feeds it, where several share a socket."""

    @property
    def is_catching_up(self) -> bool:
        return self._catching_up is not None

    def use_replay(self, url: str | None) -> None:
        if url != self._replay_url:
            self._replay_url, self._replay_from = url, 0.0
            if url and self._joined_late:
                # The buffer may hold what came before the batches that we saw.
                self.close()
                self._router.index.clear(self._holder)
                self._next, self._joined_late = 0, False
            self._catch_up()

    def connected(self) -> None:
        self.is_connected = True
        self._replay_from = 0.0
        self._catch_up()

    def disconnected(self, descriptor: int) -> None:
        """An engine that restarts and stays idle gives no other sign."""
        self.is_connected = False
        self._reset("disconnected")

    def receive(self, frames: list[zmq.Frame]) -> None:
        if len(frames) < 2 or len(frames[-2]) != 8:
            self._counters.events["malformed"] += 1
            return
        sequence, payload = int.from_bytes(frames[-2].bytes), frames[-1].bytes
        self.is_connected = True
        if sequence <= self._last_live:
            self._reset("restarted")
        self._last_live = sequence
        self._active_at = time.monotonic()
        if sequence > self._next:
            self._catch_up()
        if self._catching_up:
            self._hold(sequence, payload)
        else:
            self._accept(sequence, payload, live=True)

    def expect_events(self) -> None:
        self._active_at = time.monotonic()

    def settle(self) -> None:
        """Call it now and then. A lost last batch leaves no gap, so after activity we ask for it once."""
        if self._active_at is not None and time.monotonic() - self._active_at > _QUIET_SECONDS:
            self._active_at = None
            if self.is_connected:
                self._catch_up()

    def close(self) -> None:
        if self._catching_up:
            self._catching_up.cancel()
            self._catching_up = None
        self._held.clear()
        self._held_bytes = 0

    def _reset(self, reason: str) -> None:
        self.close()
        if self._next:
            self._forget(reason)
        self._next, self._last_live, self._replay_from = 0, -1, 0.0
        self._on_restart()

    def _forget(self, reason: str) -> None:
        self._counters.resets[reason] += 1
        if time.monotonic() >= self._log_from:
            self._log_from = time.monotonic() + _LOG_PAUSE_SECONDS
            log.warning(
                "forgot an endpoint's blocks, and will learn them again",
                extra=fields(endpoint=self._holder.endpoint, rank=self._holder.rank, reason=reason),
            )
        self._router.index.clear(self._holder)

    def _hold(self, sequence: int, payload: bytes) -> None:
        self._held.append((sequence, payload))
        self._held_bytes += len(payload)
        while len(self._held) > _MAX_HELD_BATCHES or self._held_bytes > MAX_BATCH_BYTES:
            self._held_bytes -= len(self._held.popleft()[1])

    def _catch_up(self) -> None:
        if self._replay_url and not self._catching_up and time.monotonic() >= self._replay_from:
            self._catching_up = asyncio.create_task(self._replay_then_held(self._replay_url))

    async def _replay_then_held(self, url: str) -> None:
        try:
            asked_from = None
            while asked_from != self._next:
                asked_from = self._next
                if await self._replay(url) and not (self._held and self._held[0][0] > self._next):
                    break
            while self._held:
                sequence, payload = self._held.popleft()
                self._held_bytes -= len(payload)
                self._accept(sequence, payload, live=True)
                await asyncio.sleep(0)
        except Exception:
            log.exception("a replay could not be handled", extra=fields(endpoint=self._holder.endpoint))
            self._held.clear()
            self._held_bytes = 0
        self._catching_up = None

    async def _replay(self, url: str) -> bool:
        """False if the answer broke off."""
        start = self._next
        try:
            async with aclosing(replay(self._context, url, start)) as batches:
                async for sequence, payload in batches:
                    if self._next == start:
                        if sequence == start and (start or self._held):
                            self._counters.gaps["replayed"] += 1
                    elif sequence > self._next:
                        return False  # Dropped on its way, but still in the buffer.
                    self._accept(sequence, payload, live=False)
        except ReplaySilent:
            if self._next == start:
                self._replay_from = time.monotonic() + _REPLAY_PAUSE_SECONDS
                if self.is_connected:
                    self._counters.replay_failures += 1
            return False
        return True

    def _accept(self, sequence: int, payload: bytes, live: bool) -> None:
        counters = self._counters
        if sequence < self._next:
            return
        if sequence > self._next:
            counters.gaps["lost" if self._next else "joined_late"] += 1
            if self._next:
                self._forget("lost_events")
            self._joined_late = live
        self._next = sequence + 1
        counters.unannounced = 0
        try:
            batch = decode_batch(payload)
        except MalformedBatch:
            counters.events["malformed"] += 1
            return
        for kind, count in batch.counts.items():
            counters.events[kind] += count
        if live:
            counters.event_lag = max(0.0, time.time() - batch.sent_at)
        applied = self._router.apply(self._holder, batch.events, time.monotonic())
        counters.orphaned_blocks += applied.orphaned
        counters.inferred_blocks += applied.inferred
        if applied.over_cap and not counters.over_cap_blocks:
            log.warning(
                "the index is full, so new blocks count as not cached; raise max_index_blocks",
                extra=fields(endpoint=self._holder.endpoint, max_index_blocks=self._router.index.max_blocks),
            )
        counters.over_cap_blocks += applied.over_cap
