"""`python -m bench.chaos`: mixed load through Envoy while the router and the engines come and go."""

import asyncio
import json
import random
import signal
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import click
import psutil
import uvloop

from bench.chaos.load import Failure, Tally, send_until
from fleetsim.stack import MODEL, Envoy, Fake, Process, RouterProcess, Stack, fetch
from fleetsim.tiny_model import words
from scorer.prompts.tokenizer.id_cache import CACHE_BYTES

_ENGINES = {"prefill_rate": 200_000, "step_s": 0.004, "num_blocks": 4096, "replay_batches": 500}
# A new process would hide growth, so the second half keeps one router.
_ROUTER_ENDS = ("kill router", "stop router")
FAULTS = (*_ROUTER_ENDS, "freeze router", "kill engine", "freeze engine", "drop events")
_MOST_GROWTH = 1.03
_SETTLE_SECONDS = 15


@dataclass
class Result:
    tally: Tally = field(default_factory=Tally)
    faults: Counter[str] = field(default_factory=Counter)
    kills: list[tuple[str, float, float]] = field(default_factory=list)
    """An engine's address, and the times just before and after its end."""
    unexcused: list[Failure] = field(default_factory=list)
    counts: dict[str, float] = field(default_factory=dict)
    scored: float = 0.0
    resident: list[int] = field(default_factory=list)
    """The router's, each second of the second half."""


class _Havoc:
    def __init__(self, router: RouterProcess, fakes: list[Fake], result: Result, seed: int) -> None:
        self._router, self._fakes, self._result = router, fakes, result
        self._rng = random.Random(seed)

    async def run(self, faults: tuple[str, ...], seconds: float) -> None:
        """One at a time, and each at least once."""
        until = time.monotonic() + seconds
        while True:
            for fault in self._rng.sample(faults, len(faults)):
                await asyncio.sleep(self._rng.uniform(1, 3))
                await self._cause(fault)
                self._result.faults[fault] += 1
            if time.monotonic() > until:
                return

    async def _cause(self, fault: str) -> None:
        fake = self._rng.choice(self._fakes)
        victim: Process = self._router if fault.endswith("router") else fake
        if fault == "drop events":
            url = f"http://{fake.address}/fake/drop_events?batches={self._rng.choice((1, 5, 50))}"
            await asyncio.to_thread(fetch, url, {})
        elif fault.startswith("freeze"):
            victim.send(signal.SIGSTOP)
            await asyncio.sleep(self._rng.uniform(1, 6))
            victim.send(signal.SIGCONT)
        else:
            before = time.monotonic()
            victim.send(signal.SIGTERM if fault == "stop router" else signal.SIGKILL)
            while victim.exit_code() is None:
                await asyncio.sleep(0.002)
            if victim is fake:
                self._result.kills.append((fake.address, before, time.monotonic()))
            await asyncio.sleep(self._rng.uniform(0, 3))
            await asyncio.to_thread(victim.start().wait_ready)


def run(seconds: float, seed: int) -> Result:
    with Stack() as stack:
        fakes = [*stack.start_fakes(2, **_ENGINES), *stack.start_fakes(2, replay=False, **_ENGINES)]
        router = stack.start_router(fakes, audit_share=0.1, grace_seconds=2)
        envoy = stack.start_envoy(router, access_log=True)
        result = uvloop.run(_load_and_havoc(envoy, router, fakes, seconds, seed))
        until = time.monotonic() + _SETTLE_SECONDS
        while any((counts := _counts(router)).values()) and time.monotonic() < until:
            time.sleep(0.2)
        result.counts = counts
        result.scored = router.metric("requests_total", outcome="scored")
        result.unexcused = _unexcused(result, envoy.log())
        return result


async def _load_and_havoc(
    envoy: Envoy, router: RouterProcess, fakes: list[Fake], seconds: float, seed: int
) -> Result:
    result, done, ends_at = Result(), asyncio.Event(), time.monotonic() + seconds
    load = asyncio.create_task(send_until(envoy.url, done, seed))
    havoc = _Havoc(router, fakes, result, seed)
    # The last router gets time to fill its index and caches before its memory is judged.
    await havoc.run(FAULTS, 0.3 * seconds)
    if seconds:
        await asyncio.to_thread(_fill_token_cache, router)
        rest = asyncio.create_task(havoc.run(FAULTS[len(_ROUTER_ENDS) :], ends_at - time.monotonic()))
        await asyncio.sleep(ends_at - seconds / 2 - time.monotonic())
        while not rest.done():
            result.resident.append(psutil.Process(router.pid).memory_info().rss)
            await asyncio.sleep(1)
        await rest
    await asyncio.sleep(2)
    done.set()
    result.tally = await load
    return result


def _fill_token_cache(router: RouterProcess) -> None:
    """The load alone would fill it only late in the run, which would look like a leak.

    So would a change in the size of its pieces, as the allocator keeps what the old ones took. Hence the
    load's own mix: short turns, and twice as much long text.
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


def _unexcused(result: Result, access_log: str) -> list[Failure]:
    """A failure is excused if Envoy had sent the request to an engine that was then killed."""
    lines = (json.loads(line) for line in access_log.splitlines() if line.startswith("{") and line[-1] == "}")
    upstream = {line["request_id"]: line["upstream"] for line in lines}
    return [
        failure
        for failure in result.tally.failures
        if not any(
            upstream.get(failure.request_id) == address
            and failure.sent_at < after
            and failure.ended_at > before
            for address, before, after in result.kills
        )
    ]


@click.command()
@click.option("--seconds", type=click.FloatRange(120), default=600, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(seconds: float, seed: int) -> None:
    """Exits 1 if a request failed without cause, a count did not end at 0, or memory grew."""
    result = run(seconds, seed)
    click.echo(f"{result.tally.sent.total():,} requests: {dict(result.tally.sent)}")
    click.echo(f"{result.faults.total()} faults: {dict(result.faults)}")
    for failure in result.unexcused[:20]:
        click.echo(f"  {failure}")
    fifth = len(result.resident) // 5
    first, last = (
        statistics.median(part) / 2**20 for part in (result.resident[:fifth], result.resident[-fifth:])
    )
    excused = len(result.tally.failures) - len(result.unexcused)
    verdicts = {
        f"{len(result.unexcused)} requests failed, besides {excused} on killed engines": not result.unexcused,
        f"at the end {result.counts}": not any(result.counts.values()),
        f"the router held {first:.1f} MiB early in the second half and {last:.1f} MiB late": (
            last <= _MOST_GROWTH * first
        ),
    }
    for text, is_met in verdicts.items():
        click.echo(f"{'met   ' if is_met else 'MISSED'} {text}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
