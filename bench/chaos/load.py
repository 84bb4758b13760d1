"""The chaos run's clients: chats, large prompts, bad bodies, and streams that are left half read."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp

from fleetsim.stack import MODEL
from fleetsim.tiny_model import words

CHAT = "/v1/chat/completions"
_CLIENTS = 24
_KINDS = {"chat": 40, "streamed chat": 40, "abandoned": 6, "bad body": 4, "model list": 4, "large": 1}


@dataclass(frozen=True)
class Failure:
    request_id: str
    sent_at: float
    ended_at: float
    what: str


@dataclass
class Tally:
    sent: Counter[str] = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)


class _Wrong(Exception):
    pass


async def send_until(url: str, done: asyncio.Event, seed: int) -> Tally:
    """No client retries."""
    tally, numbers = Tally(), itertools.count()
    systems = [words(random.Random(number), 600) for number in range(6)]

    async def client(session: aiohttp.ClientSession, rng: random.Random) -> None:
        messages: list[dict[str, str]] = []
        while not done.is_set():
            await asyncio.sleep(rng.expovariate(8))
            if not messages or rng.random() < 0.15:
                messages = [{"role": "system", "content": rng.choice(systems)}]
            (kind,) = rng.choices(list(_KINDS), list(_KINDS.values()))
            request_id, sent_at = f"chaos-{next(numbers)}", time.monotonic()
            tally.sent[kind] += 1
            try:
                await _send(session, kind, messages, rng, {"x-request-id": request_id})
            except (aiohttp.ClientError, TimeoutError, _Wrong) as error:
                what = f"{kind}: {type(error).__name__}: {error}"
                tally.failures.append(Failure(request_id, sent_at, time.monotonic(), what))

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=60)) as session:
        await asyncio.gather(*(client(session, random.Random(f"{seed} {n}")) for n in range(_CLIENTS)))
    return tally


async def _send(
    session: aiohttp.ClientSession,
    kind: str,
    messages: list[dict[str, str]],
    rng: random.Random,
    headers: dict[str, str],
) -> None:
    body = {"model": MODEL, "max_tokens": rng.randint(1, 60)}
    if kind == "model list":
        request = session.get("/v1/models", headers=headers)
    elif kind == "bad body":
        request = session.post(CHAT, data=rng.randbytes(200), headers=headers)
    elif kind == "large":
        request = session.post("/v1/completions", json=body | {"prompt": words(rng, 20_000)}, headers=headers)
    else:
        messages.append({"role": "user", "content": words(rng, 100)})
        body |= {"messages": messages, "stream": kind != "chat"}
        if kind == "streamed chat":
            body["stream_options"] = {"include_usage": True}
        request = session.post(CHAT, json=body, headers=headers)
    async with request as response:
        if response.status != (400 if kind == "bad body" else 200):
            raise _Wrong(f"{response.status} {(await response.text())[:200]}")
        if kind == "abandoned":
            response.close()
            return
        answer = await response.read()
    if kind == "chat":
        messages.append(
            {"role": "assistant", "content": json.loads(answer)["choices"][0]["message"]["content"]}
        )
    elif kind == "streamed chat" and not answer.endswith(b"data: [DONE]\n\n"):
        raise _Wrong("the stream was cut short")
