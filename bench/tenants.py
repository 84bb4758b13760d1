"""`python -m bench.tenants`: a quiet tenant beside a loud one, live through Envoy and fake engines."""

import asyncio
import itertools
import random
import statistics
from contextlib import suppress

import aiohttp
import click

from fleetsim.stack import Fake, Stack
from fleetsim.stack.chat_client import ask
from fleetsim.tiny_model import words

_ENGINES, _PREFILL_RATE, _STEP_TOKENS = 4, 2000, 1024
_PROMPT_WORDS, _OUTPUT_TOKENS = 2000, 8
_TENANT_HEADER = "x-llm-d-inference-fairness-id"
_OVERLOAD = 10
_QUIET_GAP_SECONDS = 2.0
_WARM_UP_SECONDS = 8.0


async def _ask(session: aiohttp.ClientSession, rng: random.Random) -> float:
    messages = [{"role": "user", "content": words(rng, _PROMPT_WORDS)}]
    return (await ask(session, messages, _OUTPUT_TOKENS)).first_token_s


def _session(url: str, tenant: str) -> aiohttp.ClientSession:
    headers = {_TENANT_HEADER: tenant}
    return aiohttp.ClientSession(url, headers=headers, connector=aiohttp.TCPConnector(limit=0))


async def _send(url: str, tenant: str, gap_s: float, seconds: float, rng: random.Random) -> list[float]:
    """Sends at a steady rate, and returns each TTFT. One that has not come by the end counts as infinite."""
    loop = asyncio.get_running_loop()
    async with _session(url, tenant) as session:
        started, tasks = loop.time(), []
        for number in itertools.takewhile(lambda number: number * gap_s < seconds, itertools.count()):
            await asyncio.sleep(started + number * gap_s - loop.time())
            tasks.append(asyncio.create_task(_ask(session, rng)))
        await asyncio.wait(tasks, timeout=5)
        times = [task.result() if task.done() else float("inf") for task in tasks]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return times


async def _measure(url: str, fakes: list[Fake], seconds: float) -> tuple[float, float, float]:
    """Returns the quiet tenant's median TTFT alone and beside the loud one, and the fleet's prefill rate."""

    def computed() -> int:
        return sum(fake.stats()["prompt_tokens"] for fake in fakes)

    rng = random.Random(1)
    alone = await _send(url, "quiet", _QUIET_GAP_SECONDS, 5 * _QUIET_GAP_SECONDS, rng)
    capacity = _ENGINES * _PREFILL_RATE / (computed() / len(alone))
    loud = asyncio.create_task(
        _send(url, "loud", 1 / (_OVERLOAD * capacity), _WARM_UP_SECONDS + seconds + 5, rng)
    )
    await asyncio.sleep(_WARM_UP_SECONDS)
    before = computed()
    quiet = asyncio.create_task(_send(url, "quiet", _QUIET_GAP_SECONDS, seconds, rng))
    await asyncio.sleep(seconds)
    rate = (computed() - before) / seconds
    beside = await quiet
    with suppress(aiohttp.ClientError):
        await loud
    return statistics.median(alone), statistics.median(beside), rate


@click.command()
@click.option("--seconds", default=40.0, show_default=True, help="How long both tenants send.")
def main(seconds: float) -> None:
    """Prints the quiet tenant's median TTFT and the fleet's throughput, with the queue on and off."""
    click.echo(
        "| Queue | TTFT alone, s | TTFT beside the loud tenant, s | Prompt tokens/s |\n|---|---|---|---|"
    )
    for is_on in (True, False):
        with Stack() as stack:
            fakes = stack.start_fakes(
                _ENGINES,
                prefill_rate=_PREFILL_RATE,
                step_s=0.015,
                max_step_tokens=_STEP_TOKENS,
                num_blocks=16_384,
            )
            envoy = stack.start_envoy(
                stack.start_router(fakes, queue={"enabled": is_on, "tenant_header": _TENANT_HEADER})
            )
            alone, beside, rate = asyncio.run(_measure(envoy.url, fakes, seconds))
        click.echo(f"| {'on' if is_on else 'off'} | {alone:.2f} | {beside:.2f} | {rate:,.0f} |")


if __name__ == "__main__":
    main()
