"""Runs the scorer's queue on the event loop: a held request is a coroutine that waits for its route."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from extproc.metrics import Metrics
from extproc.routing.picker import Picker, no_endpoint
from extproc.routing.prepare import Prepared
from extproc.routing.request import Incoming, Refused
from extproc.routing.routed import Route
from extproc.routing.tenants import Tenants
from scorer import Decision
from scorer.queue import Exit, Queue, QueueLimits, Ticket

AskForTime = Callable[[float], Awaitable[None]]
"""Tells the proxy that the answer may take this many seconds more."""

_DISPATCH_SECONDS = 0.005


class Admission:
    def __init__(self, queue: Queue, picker: Picker, tenants: Tenants, metrics: Metrics) -> None:
        self._queue = queue
        self._picker = picker
        self._tenants = tenants
        self._metrics = metrics
        self._is_stopping = False
        self._timer: asyncio.Handle | None = None

    async def admit(
        self, incoming: Incoming, prepared: Prepared, decision: Decision, ask_for_time: AskForTime
    ) -> Route:
        """Books the request. While the fleet has room, it does so without waiting."""
        head = incoming.head
        outcome: asyncio.Future[Route | Refused] = asyncio.get_running_loop().create_future()
        ticket = Ticket(
            lambda: self._picker.eligible(head, prepared, time.monotonic()).candidates,
            partial(self._left, incoming, prepared, outcome, time.monotonic()),
            self._tenants.tenant_of(head),
            self._tenants.priority_of(head, prepared),
            max(prepared.body_bytes, prepared.request.kept_bytes if prepared.request else 0),
            # The proxy is still sending an unread body, and we have no memory to keep it in.
            0 if incoming.is_unread else head.hold_seconds,
        )
        if admitted := self._queue.admit(ticket, decision, time.monotonic()):
            return self._picker.book(incoming, prepared, admitted)

        incoming.body, prepared.body = b"", None
        self._timer = self._timer or asyncio.get_running_loop().call_later(_DISPATCH_SECONDS, self._dispatch)
        try:
            if not outcome.done():
                await ask_for_time(min(head.hold_seconds, self._queue.limits.longest_wait_s))
            result = await asyncio.shield(outcome)
        except BaseException:
            # The client has left. Its request may have been booked in that same moment.
            self._queue.drop(ticket)
            if not outcome.done():
                self._count("left", ticket.arrived_at)
            elif isinstance(route := outcome.result(), Route):
                route.cancel()
            raise
        if isinstance(result, Refused):
            raise result
        return result

    def set_limits(self, limits: QueueLimits) -> None:
        """A longest wait of 0 sends every held request on, in order, and holds no more."""
        if not self._is_stopping:
            self._queue.limits = limits
            if not limits.longest_wait_s:
                self._queue.flush(time.monotonic())

    def stop_holding(self) -> None:
        self.set_limits(QueueLimits(longest_wait_s=0))
        self._is_stopping = True

    def _dispatch(self) -> None:
        loop, has_more = asyncio.get_running_loop(), False
        try:
            has_more = self._queue.dispatch(time.monotonic())
        finally:
            pause = 0 if has_more else _DISPATCH_SECONDS
            self._timer = loop.call_later(pause, self._dispatch) if len(self._queue) else None

    def _left(
        self,
        incoming: Incoming,
        prepared: Prepared,
        outcome: asyncio.Future[Route | Refused],
        held_at: float,
        reason: Exit,
        decision: Decision | None,
    ) -> None:
        incoming.held_seconds = self._count(reason, held_at)
        if decision:
            outcome.set_result(self._picker.book(incoming, prepared, decision))
        elif reason is Exit.NO_ENDPOINT:
            outcome.set_result(no_endpoint())
        else:
            outcome.set_result(Refused(429, "overloaded", "The engines are saturated. Try again shortly."))

    def _count(self, reason: str, held_at: float) -> float:
        waited = time.monotonic() - held_at
        self._metrics.queue_exits.labels(reason).inc()
        self._metrics.queue_wait_seconds.observe(waited)
        return waited
