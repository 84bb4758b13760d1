"""Reads all event sockets on the event loop in short turns, so that a flood cannot starve requests.

A long batch cannot be cut short, and a request needs a dozen passes of the loop. So a backlog of events waits
while a request is being decided, until the backlog is 0.2 s old. After that it still lets a few passes of the
loop go by between its turns.

To wake up costs as much as to apply a small batch. So while batches come fast, the sockets are read
together every 2 ms, and whenever a request is about to be matched.

What we do not read in time waits in ZMQ's bounded queue. Past that the engine drops it, which shows as a gap.
"""

import asyncio
import selectors
from collections import deque
from collections.abc import Callable
from time import perf_counter

_TURN_SECONDS = 0.0003
# A request that arrived during a turn takes about so many passes of the loop to reach its handler.
_PASSES_BETWEEN_TURNS = 6
_WAIT_SECONDS = 0.001
_PATIENCE_SECONDS = 0.2
_PAUSE_SECONDS = 0.002
_BUSY_BATCHES_PER_SECOND, _COUNT_SECONDS = 1000, 0.01
_CATCH_UP_SECONDS = 0.003
# So long after the sockets were last empty, we take the events for a flood.
_FLOOD_SECONDS = 0.02

Step = Callable[[], bool]
"""Handles a socket's next message. Returns False once it is empty: only then will ZMQ signal it again."""


class ReadingTurns:
    """`must_wait` tells whether a request is being decided."""

    def __init__(self, must_wait: Callable[[], bool]) -> None:
        self._must_wait = must_wait
        self._loop = asyncio.get_running_loop()
        self._selector = selectors.DefaultSelector()
        self._due: deque[Step] = deque()
        self._steps = 0
        self._counted_from = self._drained_at = self._looked_at = 0.0
        self._is_busy = False
        self._next: asyncio.Handle | None = None
        """The next turn. While there is none, the loop watches the selector."""
        self._loop.add_reader(self._selector.fileno(), self._drain)

    def add(self, descriptor: int, step: Step) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, step)

    def remove(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def wake(self, step: Step) -> None:
        """Has a socket read although ZMQ has not signalled it. Do not call it from a step."""
        if step not in self._due:
            self._due.append(step)
        if not self._next:
            self._drain()

    def catch_up(self) -> None:
        """Applies what a pause has held back. A flood is left to its turns."""
        if self._is_busy and self._next and perf_counter() < self._drained_at + _FLOOD_SECONDS:
            self._next.cancel()
            self._drain(_CATCH_UP_SECONDS)

    def close(self) -> None:
        if self._next:
            self._next.cancel()
        self._is_busy = False
        self._loop.remove_reader(self._selector.fileno())
        self._selector.close()

    def _drain(self, seconds: float = _TURN_SECONDS) -> None:
        self._find_due()
        self._take_turn(perf_counter() + _PATIENCE_SECONDS, seconds)

    def _find_due(self) -> None:
        self._looked_at, known = perf_counter(), set(self._due)
        self._due.extend([key.data for key, _ in self._selector.select(0) if key.data not in known])

    def _take_turn(self, patient_until: float, seconds: float = _TURN_SECONDS) -> None:
        due, now = self._due, perf_counter()
        until = now + seconds
        while due and now <= until:
            if (step := due.popleft())():
                due.append(step)
            self._steps += 1
            now = perf_counter()
        if (counted := now - self._counted_from) >= _COUNT_SECONDS:
            self._is_busy = self._steps >= counted * _BUSY_BATCHES_PER_SECOND
            self._steps, self._counted_from = 0, now
        is_just_through = not due and now > until
        # A socket that is never empty must not keep the others unread.
        if now > self._looked_at + _FLOOD_SECONDS or (
            is_just_through and (not self._is_busy or now > self._drained_at + _FLOOD_SECONDS)
        ):
            self._find_due()
        if due:
            self._then(self._loop.call_soon(self._await_turn, patient_until, _PASSES_BETWEEN_TURNS))
        else:
            self._drained_at = now
            self._then(self._loop.call_later(_PAUSE_SECONDS, self._drain) if self._is_busy else None)

    def _await_turn(self, patient_until: float, passes: int) -> None:
        if passes:
            self._next = self._loop.call_soon(self._await_turn, patient_until, passes - 1)
        elif perf_counter() <= patient_until and self._must_wait():
            self._next = self._loop.call_later(_WAIT_SECONDS, self._await_turn, patient_until, 0)
        else:
            self._take_turn(patient_until)

    def _then(self, turn: asyncio.Handle | None) -> None:
        if turn and not self._next:
            self._loop.remove_reader(self._selector.fileno())
        elif self._next and not turn:
            self._loop.add_reader(self._selector.fileno(), self._drain)
        self._next = turn
