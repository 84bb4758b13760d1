"""The demo's multi-turn chats, sent as a streaming client would send them."""

import asyncio
import random
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
import click

from fleetsim.stack.chat_client import Reply, ask
from fleetsim.tiny_model import words

CHATS = 24
TURNS = 8
DOCUMENT_TOKENS = 2000
_AT_ONCE = 4


@dataclass(frozen=True)
class DemoResult:
    hit_rate: float
    ttft_mean: float
    ttft_p90: float
    stayed: float
    """The share of later turns that went to the server of the turn before."""


@dataclass
class _DemoChat:
    rng: random.Random
    messages: list[dict[str, str]]
    servers: list[str] = field(default_factory=list)


def run(label: str, url: str, seed: int = 0) -> DemoResult:
    with click.progressbar(
        length=CHATS * TURNS, label=f"{label:<11}", show_eta=False, file=sys.stderr
    ) as bar:
        try:
            return asyncio.run(_run(url, seed, lambda: bar.update(1)))
        except aiohttp.ClientError as error:
            raise click.ClickException(f"a request by {label} failed: {error}") from None


async def _run(url: str, seed: int, advance: Callable[[], None]) -> DemoResult:
    rng = random.Random(seed)
    rules = words(rng, 100)
    chats = [
        _DemoChat(
            random.Random(number), [{"role": "system", "content": f"{rules}\n{words(rng, DOCUMENT_TOKENS)}"}]
        )
        for number in range(1, CHATS + 1)
    ]
    at_once = asyncio.Semaphore(_AT_ONCE)
    turns: list[Reply] = []

    async def take_turn(session: aiohttp.ClientSession, chat: _DemoChat) -> None:
        async with at_once:
            turns.append(await _next_turn(session, chat))
            advance()

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        for _ in range(TURNS):
            await asyncio.gather(*(take_turn(session, chat) for chat in rng.sample(chats, CHATS)))
    times = [turn.first_token_s for turn in turns]
    return DemoResult(
        hit_rate=sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns),
        ttft_mean=statistics.mean(times),
        ttft_p90=statistics.quantiles(times, n=10)[-1],
        stayed=statistics.mean(
            chat.servers[at] == chat.servers[at - 1] for chat in chats for at in range(1, TURNS)
        ),
    )


async def _next_turn(session: aiohttp.ClientSession, chat: _DemoChat) -> Reply:
    chat.messages.append({"role": "user", "content": words(chat.rng, 40)})
    reply = await ask(session, chat.messages, output_tokens=8)
    chat.servers.append(reply.endpoint)
    chat.messages.append({"role": "assistant", "content": reply.text})
    return reply
