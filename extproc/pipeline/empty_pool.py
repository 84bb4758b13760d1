"""Holds a request while its model has no engine, so that an autoscaler sees it and can scale from zero.

Engines that are listed and down are a fault, not an empty pool. Without us a client would learn of that at
once, and so it does with us.
"""

import asyncio
import time

from extproc.fleet.eligibility import Need
from extproc.fleet.fleet import Fleet
from extproc.pipeline.outcomes import LeftQueue, Observers
from extproc.pipeline.request import AskForTime, Request, no_endpoint
from scorer.queue import Exit

_LOOK_SECONDS = 0.25


def is_empty(fleet: Fleet, need: Need) -> bool:
    """Within a subset, only the proxy could add an engine."""
    return need.subset is None and all(
        each.is_absent or each.spec.role == "prefill" or not fleet.catalog.could_serve(each, need.name)
        for each in fleet.endpoints.values()
    )


async def wait_for_engine(
    fleet: Fleet, observers: Observers, request: Request, need: Need, ttl: float, ask_for_time: AskForTime
) -> float:
    """Returns how much longer the request may be held, or raises `Refused`."""
    limits, started, reason = fleet.queue.limits, time.monotonic(), "left"
    until = started + min(request.head.caller.hold_seconds, limits.longest_wait_s, ttl)
    requests, size = fleet.held()
    is_full = requests >= limits.max_requests or size + request.size > limits.max_bytes
    # A request that gives the GPU no work, such as one for the model list, must not wake the pool.
    if until <= started or is_full or request.is_unread or not request.unscored_tokens:
        raise no_endpoint()
    own = {"requests": 1, "bytes": request.size}
    fleet.awaiting_engine.update(own)
    try:
        await ask_for_time()
        has_engine = False
        # It leaves one look after an engine is there, so that the proxy has heard of that engine too.
        while not has_engine and fleet.queue.limits.longest_wait_s and (left := until - time.monotonic()) > 0:
            has_engine = not is_empty(fleet, need) and fleet.can_serve(time.monotonic(), need)
            await asyncio.sleep(min(_LOOK_SECONDS, left))
        reason = Exit.ROOM if has_engine else Exit.NO_ENDPOINT
    finally:
        fleet.awaiting_engine.subtract(own)
        observers.emit(LeftQueue(reason, time.monotonic() - started))
    if not has_engine:
        raise no_endpoint()
    return max(0, until - time.monotonic())
