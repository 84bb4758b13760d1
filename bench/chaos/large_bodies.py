"""`python -m bench.chaos.large_bodies`: how much the router grows when many large bodies arrive together.

The bodies are sent whole, or stall before their last byte until all have got that far. Each case has a new
router, whose resident memory is sampled a hundred times a second.
"""

import asyncio
import sys
import threading
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import click
import psutil
import uvloop

from bench.chaos import setups
from bench.chaos.new_prompts import SHORT_READ, NewPrompts
from bench.chaos.setups import Setup
from fleetsim.stack import Stack

_MOST_GROWTH_MB = 400
_PIECE_BYTES = 1 << 16
_STALL_SECONDS = 3
# A proxy may stop reading a body, so the stall does not wait for ever for the last client to reach it.
_LONGEST_UPLOAD_SECONDS = 30
_SAMPLE_SECONDS = 0.01


async def _send_all(url: str, count: int, size: int, stall: bool) -> Counter[str]:
    """Return how many requests ended in each status or error."""
    shared = memoryview(NewPrompts(seed=0, size=size).body())
    text_at = bytes(shared[:100]).index(b'"prompt":"') + len(b'"prompt":"')
    nearly_sent, release = asyncio.Semaphore(0), asyncio.Event()

    async def pieces(number: int) -> AsyncIterator[bytes]:
        # Each prompt starts differently, so that no cache has seen it.
        yield bytes(shared[:text_at]) + b"%08d" % number
        for start in range(text_at, len(shared) - 1, _PIECE_BYTES):
            yield bytes(shared[start : min(start + _PIECE_BYTES, len(shared) - 1)])
        nearly_sent.release()
        if stall:
            await release.wait()
        yield bytes(shared[-1:])

    async def send(number: int) -> str:
        try:
            async with session.post("/v1/completions", data=pieces(number)) as response:
                await response.read()
                return str(response.status)
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__

    headers = {"content-type": "application/json", "content-length": str(len(shared) + 8), **SHORT_READ}
    async with aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), headers=headers
    ) as session:
        answers = asyncio.gather(*(send(number) for number in range(count)))
        if stall:
            uploads = asyncio.gather(*(nearly_sent.acquire() for _ in range(count)))
            await asyncio.wait([uploads], timeout=_LONGEST_UPLOAD_SECONDS)
            await asyncio.sleep(_STALL_SECONDS)
            release.set()
        return Counter(await answers)


def _peak(process: psutil.Process, done: threading.Event) -> int:
    peak = 0
    while not done.wait(_SAMPLE_SECONDS):
        peak = max(peak, process.memory_info().rss)
    return peak


def measure(setup: Setup, count: int, size: int, stall: bool) -> tuple[float, Counter[str]]:
    """Return the router's growth in MB, and how the requests ended."""
    with Stack() as stack, ThreadPoolExecutor(1) as sampler:
        envoy, router = setups.start(stack, setup, stack.start_fakes(2))
        assert router
        process, done = psutil.Process(router.pid), threading.Event()
        before = process.memory_info().rss
        peak = sampler.submit(_peak, process, done)
        try:
            answers = uvloop.run(_send_all(envoy.url, count, size, stall))
        finally:
            done.set()
        return (peak.result() - before) / 1e6, answers


@click.command()
@click.option("--bodies", type=click.IntRange(1), default=100, show_default=True)
@click.option("--megabytes", type=click.FloatRange(0.1, 32), default=8, show_default=True)
def main(bodies: int, megabytes: float) -> None:
    """Exit with 1 if the router grows by 400 MB or more, or a request fails."""
    click.echo("| Body mode | Bodies | The router grew by | Answers |\n|---|---|---|---|")
    all_met = True
    for setup in (Setup.BUFFERED, Setup.FULL_DUPLEX):
        for stall in (False, True):
            growth, answers = measure(setup, bodies, int(megabytes * 1e6), stall)
            ends = ", ".join(f"{count} got {answer}" for answer, count in answers.items())
            click.echo(f"| {setup} | {'stalled' if stall else 'at once'} | {growth:.0f} MB | {ends} |")
            all_met &= growth < _MOST_GROWTH_MB and set(answers) == {"200"}
    click.echo("\nmet" if all_met else "\nMISSED")
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
