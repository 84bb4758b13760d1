"""The demo's multi-turn chats, sent as a streaming client would send them."""

import asyncio
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
import click

from fleetsim.stack import MODEL
from fleetsim.tiny_model import words

CHATS = 24
TURNS = 8
DOCUMENT_TOKENS = 2000
_AT_ONCE = 4


@dataclass(frozen=True)
class Result:
    hit_rate: float
    ttft_mean: float
    ttft_p90: float
    stayed: float
    """The share of later turns that went to the server of the turn before."""


@dataclass
class _Chat:
    rng: random.Random
    messages: list[dict[str, str]]
    servers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Turn:
    ttft: float
    prompt_tokens: int
    cached_tokens: int


def run(label: str, url: str) -> Result:
    with click.progressbar(
        length=CHATS * TURNS, label=f"{label:<11}", show_eta=False, file=sys.stderr
    ) as bar:
        try:
            return asyncio.run(_run(url, lambda: bar.update(1)))
        except aiohttp.ClientError as error:
            raise click.ClickException(f"a request by {label} failed: {error}") from None


async def _run(url: str, advance: Callable[[], None]) -> Result:
    rng = random.Random(0)
    rules = words(rng, 100)
    chats = [
        _Chat(
            random.Random(number), [{"role": "system", "content": f"{rules}\n{words(rng, DOCUMENT_TOKENS)}"}]
        )
        for number in range(1, CHATS + 1)
    ]
    at_once = asyncio.Semaphore(_AT_ONCE)
    turns: list[_Turn] = []

    async def take_turn(session: aiohttp.ClientSession, chat: _Chat) -> None:
        async with at_once:
            turns.append(await _ask(session, chat))
            advance()

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        for _ in range(TURNS):
            await asyncio.gather(*(take_turn(session, chat) for chat in rng.sample(chats, CHATS)))
    times = [turn.ttft for turn in turns]
    return Result(
        hit_rate=sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns),
        ttft_mean=statistics.mean(times),
        ttft_p90=statistics.quantiles(times, n=10)[-1],
        stayed=statistics.mean(
            chat.servers[at] == chat.servers[at - 1] for chat in chats for at in range(1, TURNS)
        ),
    )


async def _ask(session: aiohttp.ClientSession, chat: _Chat) -> _Turn:
    chat.messages.append({"role": "user", "content": words(chat.rng, 40)})
    body = {
        "model": MODEL,
        "messages": chat.messages,
        "max_tokens": 8,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started = time.perf_counter()
    arrivals, chunks = [], []
    async with session.post("/v1/chat/completions", json=body) as response:
        chat.servers.append(response.headers["x-fake-endpoint"])
        async for line in response.content:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                chunks.append(json.loads(line.removeprefix(b"data: ")))
    answer = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    chat.messages.append({"role": "assistant", "content": answer})
    usage = chunks[-1]["usage"]
    return _Turn(
        arrivals[0] - started, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    )
