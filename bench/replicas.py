"""`python -m bench.replicas`: one router against three behind one Envoy, and restarts under load."""

import asyncio
import math
import random
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import aiohttp
import click
import uvloop

from fleetsim.stack import RouterProcess, Stack
from fleetsim.stack.chat_client import Reply, ask
from fleetsim.tiny_model import words

_REPLICAS = 3
_GPU = {"prefill_rate": 15_000, "step_s": 0.015, "context_s": 40e-9, "num_blocks": 8192}
_CHATS_PER_ENGINE_SECOND = 1.0
_SYSTEM_PROMPTS = 12
_MOST_HIT_RATE_POINTS = 2
_MOST_TTFT_RATIO = 1.1


@dataclass(frozen=True)
class ScriptedTurn:
    pause_s: float
    text: str
    output_tokens: int


@dataclass(frozen=True)
class ScriptedChat:
    at_s: float
    system: str
    turns: list[ScriptedTurn]


@dataclass
class LiveOutcome:
    first_token_s: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    by_engine: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    def add(self, reply: Reply) -> None:
        self.first_token_s.append(reply.first_token_s)
        self.prompt_tokens += reply.prompt_tokens
        self.cached_tokens += reply.cached_tokens
        self.by_engine[reply.endpoint] += 1

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @property
    def ttft(self) -> float:
        return statistics.mean(self.first_token_s)

    def __str__(self) -> str:
        return (
            f"{len(self.first_token_s)} requests, {len(self.failures)} failed, hit rate {self.hit_rate:.1%}, "
            f"mean first token {self.ttft * 1000:.0f} ms"
        )


def make_chats(seed: int, seconds: float, rate: float) -> list[ScriptedChat]:
    """2 to 6 turns of about 1,000 tokens, with about 60 out, on 3,000-token system prompts, some popular."""
    rng = random.Random(seed)

    def about(median: int) -> int:
        return math.ceil(median * min(4, rng.lognormvariate(0, 0.6)))

    systems = [words(rng, 3000) for _ in range(_SYSTEM_PROMPTS)]
    popularity = [1 / rank for rank in range(1, len(systems) + 1)]
    chats, at_s = [], 0.0
    while (at_s := at_s + rng.expovariate(rate)) < seconds:
        turns = [
            ScriptedTurn(rng.expovariate(1), words(rng, about(1000)), about(60))
            for _ in range(rng.randint(2, 6))
        ]
        chats.append(ScriptedChat(at_s, rng.choices(systems, popularity)[0], turns))
    return chats


async def send_chats(url: str, chats: Sequence[ScriptedChat]) -> LiveOutcome:
    """Chats start on time, however slow the fleet is. No request is retried."""
    outcome = LiveOutcome()

    async def talk(session: aiohttp.ClientSession, chat: ScriptedChat) -> None:
        await asyncio.sleep(chat.at_s)
        messages = [{"role": "system", "content": chat.system}]
        for turn in chat.turns:
            await asyncio.sleep(turn.pause_s)
            messages.append({"role": "user", "content": turn.text})
            try:
                reply = await ask(session, messages, turn.output_tokens)
            except (aiohttp.ClientError, TimeoutError) as error:
                outcome.failures.append(f"{type(error).__name__}: {error}")
                return
            outcome.add(reply)
            messages.append({"role": "assistant", "content": reply.text})

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as session:
        await asyncio.gather(*(talk(session, chat) for chat in chats))
    return outcome


async def restart_in_turn(routers: Sequence[RouterProcess]) -> None:
    for router in routers:
        router.send(signal.SIGTERM)
        while router.exit_code() is None:
            await asyncio.sleep(0.05)
        if router.exit_code():
            raise click.ClickException(f"a router did not end cleanly:\n{router.log()[-2000:]}")
        await asyncio.to_thread(router.start().wait_ready)


@contextmanager
def _fleet(engines: int, replicas: int) -> Iterator[tuple[str, list[RouterProcess]]]:
    with Stack() as stack:
        fakes = stack.start_fakes(engines, **_GPU)
        routers = [stack.start_router(fakes, wait=False) for _ in range(replicas)]
        envoy = stack.start_envoy(*routers)
        for router in routers:
            router.wait_ready()
        time.sleep(1)  # Until Envoy has checked each router.
        yield envoy.url, routers


def _measure(engines: int, replicas: int, chats: list[ScriptedChat]) -> LiveOutcome:
    with _fleet(engines, replicas) as (url, routers):
        outcome = uvloop.run(send_chats(url, chats))
        scored = [router.metric("requests_total", outcome="scored") for router in routers]
    if outcome.failures or min(scored) < 0.95 * len(outcome.first_token_s) / replicas:
        raise click.ClickException(f"the run is void: {outcome}; the routers scored {scored}")
    return outcome


async def _restart_under_load(
    url: str, routers: list[RouterProcess], chats: list[ScriptedChat]
) -> LiveOutcome:
    load = asyncio.create_task(send_chats(url, chats))
    await asyncio.sleep(chats[-1].at_s / 8)
    await restart_in_turn(routers)
    if load.done():
        raise click.ClickException("the load ended before the restarts did; raise --seconds")
    return await load


@click.command()
@click.option("--engines", type=click.IntRange(2), default=4, show_default=True)
@click.option(
    "--seconds", type=click.FloatRange(5), default=40, show_default=True, help="Of new chats a run."
)
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True)
def main(engines: int, seconds: float, seeds: int) -> None:
    """Send the same chats through one router and through three. Exits 1 if a target is missed."""
    runs: dict[int, list[LiveOutcome]] = {1: [], _REPLICAS: []}
    for seed in range(seeds):
        chats = make_chats(seed, seconds, _CHATS_PER_ENGINE_SECOND * engines)
        # In changing order, so that a drift of the machine falls on both.
        for replicas in sorted(runs, reverse=bool(seed % 2)):
            runs[replicas].append(_measure(engines, replicas, chats))
            click.echo(f"seed {seed}, routers {replicas}: {runs[replicas][-1]}")
    with _fleet(engines, _REPLICAS) as (url, routers):
        restarted = uvloop.run(_restart_under_load(url, routers, chats))
    click.echo(f"seed {seeds - 1}, routers {_REPLICAS}, each restarted: {restarted}")
    for failure, count in Counter(restarted.failures).items():
        click.echo(f"  {count} x {failure}")

    one, many = (100 * statistics.mean(run.hit_rate for run in each) for each in runs.values())
    one_s, many_s = (statistics.mean(run.ttft for run in each) for each in runs.values())
    verdicts = {
        f"hit rate {one:.1f}% with one, {many:.1f}% with three (target: {_MOST_HIT_RATE_POINTS} points)": (
            one - many <= _MOST_HIT_RATE_POINTS
        ),
        f"mean first token {one_s * 1000:.0f} ms with one, {many_s * 1000:.0f} ms with three: "
        f"{many_s / one_s:.3f} x (target: {_MOST_TTFT_RATIO} x)": many_s <= _MOST_TTFT_RATIO * one_s,
        f"{len(restarted.failures)} requests failed during restarts (target: 0)": not restarted.failures,
    }
    for text, is_met in verdicts.items():
        click.echo(f"{'met   ' if is_met else 'MISSED'} {text}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
