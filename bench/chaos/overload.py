"""`python -m bench.chaos.overload`: how long requests wait when the router cannot tokenize them all.

It first measures how many new 32 kB prompts a second the router can score. It then sends a multiple of
that rate, on a fixed schedule, to Envoy alone and to Envoy with the router in each body mode.

The router tokenizes each prompt whole, but the prompt asks to be cut to 15 tokens. So this overloads the
tokenizer, and neither the index, the queue nor the engines.
"""

import asyncio
import statistics
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import click
import uvloop

from bench.chaos import setups
from bench.chaos.new_prompts import SHORT_READ, NewPrompts
from bench.chaos.setups import Setup
from fleetsim.stack import Stack

_MOST_ADDED_SECONDS = 0.25
_CAPACITY_CLIENTS = 4
_CAPACITY_SECONDS = 5
_TIMEOUT_SECONDS = 30


@dataclass
class Waits:
    sent: int
    waits: list[float]
    """For each request that was answered, the seconds from when it was due to its answer."""
    scored: float | None = None

    @property
    def failed(self) -> int:
        return self.sent - len(self.waits)

    def percentile(self, rank: int) -> float:
        return statistics.quantiles(self.waits, n=100)[rank - 1] if len(self.waits) > 1 else float("inf")


def _session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
        headers={"content-type": "application/json", **SHORT_READ},
        raise_for_status=True,
    )


async def _complete(session: aiohttp.ClientSession, prompts: NewPrompts) -> None:
    async with session.post("/v1/completions", data=prompts.body()) as response:
        await response.read()


async def _keep_busy(url: str) -> float:
    """Keep a few requests open at all times, and return for how many seconds."""
    prompts, started = NewPrompts(seed=0), time.monotonic()

    async def client() -> None:
        while time.monotonic() < started + _CAPACITY_SECONDS:
            await _complete(session, prompts)

    async with _session(url) as session:
        await asyncio.gather(*(client() for _ in range(_CAPACITY_CLIENTS)))
    return time.monotonic() - started


async def _send_at(url: str, rate: float, seconds: float) -> Waits:
    prompts, outcome = NewPrompts(seed=1), Waits(int(rate * seconds), [])

    async def send(due: float) -> None:
        with suppress(aiohttp.ClientError, TimeoutError):
            await _complete(session, prompts)
            outcome.waits.append(time.monotonic() - due)

    async with _session(url) as session, asyncio.TaskGroup() as requests:
        started = time.monotonic()
        for number in range(outcome.sent):
            due = started + number / rate
            await asyncio.sleep(due - time.monotonic())
            requests.create_task(send(due))
    return outcome


def capacity() -> float:
    """New prompts that the router scores in a second."""
    with Stack() as stack:
        envoy, router = setups.start(stack, Setup.BUFFERED, stack.start_fakes(2))
        assert router
        seconds = uvloop.run(_keep_busy(envoy.url))
        return router.metric("requests_total", outcome="scored") / seconds


def measure(setup: Setup, rate: float, seconds: float) -> Waits:
    with Stack() as stack:
        envoy, router = setups.start(stack, setup, stack.start_fakes(2))
        outcome = uvloop.run(_send_at(envoy.url, rate, seconds))
        outcome.scored = router.metric("requests_total", outcome="scored") if router else None
        return outcome


@click.command()
@click.option("--times", type=click.FloatRange(0.1), default=5, show_default=True, help="Load over capacity.")
@click.option("--seconds", type=click.FloatRange(1), default=10, show_default=True)
def main(times: float, seconds: float) -> None:
    """Exit with 1 if the router adds more than 0.25 s to the median wait, or a request fails."""
    scored_per_second = capacity()
    rate = times * scored_per_second
    click.echo(f"The router scores {scored_per_second:.0f} prompts a second. Sending {rate:.0f} a second.")
    click.echo("Each has 32 kB of new text, which is tokenized whole and then cut to 15 tokens.\n")
    click.echo("| Setup | Sent | Failed | Scored | Median wait | p99 |\n|---|---|---|---|---|---|")
    outcomes = {}
    for setup in Setup:
        outcomes[setup] = outcome = measure(setup, rate, seconds)
        scored = "" if outcome.scored is None else f"{outcome.scored:,.0f}"
        waits = f"{outcome.percentile(50):.3f} s | {outcome.percentile(99):.3f} s"
        click.echo(f"| {setup} | {outcome.sent:,} | {outcome.failed:,} | {scored} | {waits} |")
    limit = outcomes.pop(Setup.ALONE).percentile(50) + _MOST_ADDED_SECONDS
    missed = [
        setup for setup, outcome in outcomes.items() if outcome.failed or outcome.percentile(50) > limit
    ]
    click.echo(f"\nMISSED in: {', '.join(missed)}" if missed else "\nmet in both body modes")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
