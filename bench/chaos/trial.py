"""One setup under load and faults, and what became of its requests."""

import asyncio
import bisect
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import aiohttp
import psutil
import uvloop

from bench.chaos import setups
from bench.chaos.faults import ENGINES, Havoc, Occurrence, PlannedFault
from bench.chaos.load import PATIENCE_SECONDS, REQUESTS_PER_SECOND, Clients, Failure
from bench.chaos.setups import Setup
from fleetsim.stack import MODEL, Envoy, Fake, RouterProcess, Stack
from fleetsim.tiny_model import words
from scorer.prompts.byte_cache import CACHE_BYTES

NO_FAULT = "no fault"
_ENGINE = {"prefill_rate": 200_000, "step_s": 0.004, "num_blocks": 4096, "replay_batches": 500}
_CALM_START_SECONDS = 2
_SETTLE_SECONDS = 15


@dataclass(frozen=True)
class Plan:
    """A new process would hide a leak, so the router is not ended after the first part."""

    first: list[PlannedFault]
    warm_up: list[PlannedFault] = field(default_factory=list)
    """While these run, the last router fills its index and caches."""
    watched: list[PlannedFault] = field(default_factory=list)
    """While these run, the router's memory is sampled."""
    requests_per_second: float = REQUESTS_PER_SECOND
    patience_seconds: float = PATIENCE_SECONDS


@dataclass
class TrialResult:
    sent: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    failed: defaultdict[str, list[Failure]] = field(default_factory=lambda: defaultdict(list))
    """By the last fault that began before each ended."""
    already_there: Counter[str] = field(default_factory=Counter)
    """Failures of requests that were on an engine when its fault struck. They are not in `failed`, since
    no balancer can save them, and their number is chance."""
    counts: dict[str, float] = field(default_factory=dict)
    """The router's counts that must end at 0."""
    scored: float = 0.0
    resident: list[int] = field(default_factory=list)
    """The router's resident memory in bytes, once a second."""


def run(setup: Setup, plan: Plan, seed: int) -> TrialResult:
    result = TrialResult()
    with Stack() as stack:
        half = ENGINES // 2
        fakes = [*stack.start_fakes(half, **_ENGINE), *stack.start_fakes(half, replay=False, **_ENGINE)]
        # In full duplex, setting `audit_share` keeps the router on responses, which is not the default.
        audits = {"audit_share": 0.1} if setup is Setup.BUFFERED else {}
        envoy, router = setups.start(stack, setup, fakes, grace_seconds=2, **audits)
        failures, occurrences = uvloop.run(_load_and_havoc(envoy, router, fakes, plan, seed, result))
        if router:
            until = time.monotonic() + _SETTLE_SECONDS
            while any((counts := _counts(router)).values()) and time.monotonic() < until:
                time.sleep(0.2)
            result.counts = counts
            result.scored = router.metric("requests_total", outcome="scored")
        attribute(failures, occurrences, setups.upstreams(stack), result)
    return result


def attribute(
    failures: list[Failure], occurrences: list[Occurrence], upstreams: dict[str, str], result: TrialResult
) -> None:
    """Count each failure under a fault. `upstreams` gives the engine that Envoy sent each request to."""
    result.faults.update(each.fault for each in occurrences)
    occurrences = [Occurrence(NO_FAULT, 0.0), *occurrences]
    for failure in failures:
        cause = occurrences[bisect.bisect(occurrences, failure.ended_at, key=lambda each: each.began_at) - 1]
        if (
            cause.engine
            and upstreams.get(failure.request_id) == cause.engine
            and failure.sent_at < cause.struck_at
        ):
            result.already_there[cause.fault] += 1
        else:
            result.failed[cause.fault].append(failure)


async def _load_and_havoc(
    envoy: Envoy, router: RouterProcess | None, fakes: list[Fake], plan: Plan, seed: int, result: TrialResult
) -> tuple[list[Failure], list[Occurrence]]:
    timeout = aiohttp.ClientTimeout(total=60, sock_read=plan.patience_seconds)
    async with aiohttp.ClientSession(
        envoy.url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout
    ) as session:
        clients, done = Clients(session, seed), asyncio.Event()
        load = asyncio.create_task(clients.send_until(done, plan.requests_per_second))
        havoc = Havoc(router, fakes, clients)
        await asyncio.sleep(_CALM_START_SECONDS)
        await havoc.run(plan.first)
        if router and plan.watched:
            await asyncio.to_thread(_fill_token_cache, router)
        await havoc.run(plan.warm_up)
        watched = asyncio.create_task(havoc.run(plan.watched))
        while router and not watched.done():
            result.resident.append(psutil.Process(router.pid).memory_info().rss)
            await asyncio.wait([watched], timeout=1)
        await watched
        done.set()
        await load
    result.sent = clients.sent
    return clients.failures, havoc.occurrences


def _fill_token_cache(router: RouterProcess) -> None:
    """The load alone would fill the cache only late in the run, which would look like a leak.

    A change in the size of its entries would too, because the allocator keeps the memory of the old ones.
    So it is filled with the load's own mix: short turns, and twice as much long text.
    """
    rng = random.Random(0)
    text = words(rng, 50_000).split(" ")
    sent = 0
    while sent < CACHE_BYTES:
        rng.shuffle(text)
        parts = [*(text[at : at + 100] for at in range(0, 16_000, 100)), text[16_000:]]
        messages = [{"role": "user", "content": " ".join(part)} for part in parts]
        router.explain({"model": MODEL, "messages": messages})
        sent += sum(len(message["content"]) for message in messages)


def _counts(router: RouterProcess) -> dict[str, float]:
    names = ("in_flight_requests", "queued_tokens", "open_streams", "stream_errors_total")
    counts = {name: router.metric(name) for name in names}
    return counts | {"internal_errors": router.metric("unscored_requests_total", reason="internal_error")}
