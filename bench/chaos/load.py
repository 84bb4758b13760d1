"""The chaos run's clients: chats, large prompts, bad bodies, and streams that are left half read.

Requests arrive on a schedule, whether or not earlier ones have been answered. So every setup is sent the
same number during a fault, and counts of failures can be compared. No client retries.
"""

import asyncio
import itertools
import json
import random
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp

from bench.chaos.new_prompts import SHORT_READ, NewPrompts
from fleetsim.stack import MODEL
from fleetsim.tiny_model import words

CHAT = "/v1/chat/completions"
REQUESTS_PER_SECOND = 90
PATIENCE_SECONDS = 8
"""A client gives up when it has heard nothing for this long."""
_CONVERSATIONS = 24
_KINDS = {"chat": 40, "streamed chat": 40, "abandoned": 6, "bad body": 4, "model list": 4, "large": 1}

_Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Failure:
    request_id: str
    sent_at: float
    ended_at: float
    what: str


class _WrongAnswer(Exception):
    pass


class Clients:
    def __init__(self, session: aiohttp.ClientSession, seed: int) -> None:
        self.sent: Counter[str] = Counter()
        self.failures: list[Failure] = []
        self._session = session
        self._seed = seed
        self._numbers = itertools.count()
        self._systems = [words(random.Random(number), 600) for number in range(6)]
        self._conversations: list[_Messages] = [[] for _ in range(_CONVERSATIONS)]
        self._new_prompts = NewPrompts(seed)

    async def send_until(self, done: asyncio.Event, per_second: float) -> None:
        """Send the usual mix, and return when its last request has ended."""
        rng, due = random.Random(self._seed), time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while not done.is_set():
                due += rng.expovariate(per_second)
                await asyncio.sleep(due - time.monotonic())
                (kind,) = rng.choices(list(_KINDS), list(_KINDS.values()))
                requests.create_task(self._send(kind, random.Random(rng.random())))

    async def flood(self, per_second: float, seconds: float) -> None:
        """Send new long prompts on top of the usual mix."""
        rng, started = random.Random(self._seed), time.monotonic()
        async with asyncio.TaskGroup() as requests:
            for number in range(int(per_second * seconds)):
                await asyncio.sleep(started + number / per_second - time.monotonic())
                requests.create_task(self._send("flood", rng))

    async def _send(self, kind: str, rng: random.Random) -> None:
        request_id, sent_at = f"chaos-{next(self._numbers)}", time.monotonic()
        self.sent[kind] += 1
        try:
            await self._exchange(kind, rng, {"x-request-id": request_id, "content-type": "application/json"})
        except (aiohttp.ClientError, TimeoutError, _WrongAnswer) as error:
            what = f"{kind}: {type(error).__name__}: {error}"
            self.failures.append(Failure(request_id, sent_at, time.monotonic(), what))

    async def _exchange(self, kind: str, rng: random.Random, headers: dict[str, str]) -> None:
        session, tokens = self._session, rng.randint(1, 60)
        body = {"model": MODEL, "max_tokens": tokens}
        messages: _Messages = []
        if kind == "model list":
            request = session.get("/v1/models", headers=headers)
        elif kind == "bad body":
            request = session.post(CHAT, data=rng.randbytes(200), headers=headers)
        elif kind == "flood":
            request = session.post(
                "/v1/completions", data=self._new_prompts.body(), headers=headers | SHORT_READ
            )
        elif kind == "large":
            request = session.post(
                "/v1/completions", json=body | {"prompt": words(rng, 20_000)}, headers=headers
            )
        else:
            messages = self._next_turn(rng)
            body |= {"messages": list(messages), "stream": kind != "chat"}
            if kind == "streamed chat":
                body["stream_options"] = {"include_usage": True}
            request = session.post(CHAT, json=body, headers=headers)
        async with request as response:
            if response.status != (400 if kind == "bad body" else 200):
                raise _WrongAnswer(f"{response.status} {(await response.text())[:200]}")
            if kind == "abandoned":
                response.close()
                return
            answer = await response.read()
        if kind == "chat":
            messages.append({"role": "assistant", "content": _whole_answer(answer, tokens)})
        elif kind == "streamed chat":
            _check_stream(answer, tokens)

    def _next_turn(self, rng: random.Random) -> _Messages:
        which = rng.randrange(_CONVERSATIONS)
        if rng.random() < 0.15 or not self._conversations[which]:
            self._conversations[which] = [{"role": "system", "content": rng.choice(self._systems)}]
        self._conversations[which].append({"role": "user", "content": words(rng, 100)})
        return self._conversations[which]


def _whole_answer(answer: bytes, tokens: int) -> str:
    reply = json.loads(answer)
    if reply["usage"]["completion_tokens"] != tokens:
        raise _WrongAnswer(f"{reply['usage']['completion_tokens']} of {tokens} tokens came")
    return str(reply["choices"][0]["message"]["content"])


def _check_stream(answer: bytes, tokens: int) -> None:
    """Count the tokens, since a stream can lose some, or carry an error, and still end with `[DONE]`."""
    if not answer.endswith(b"data: [DONE]\n\n"):
        raise _WrongAnswer("the stream was cut short")
    arrived = answer.count(b'"delta":{"content"')
    if arrived != tokens or b'"finish_reason":"length"' not in answer:
        raise _WrongAnswer(f"{arrived} of {tokens} tokens came, and the stream ends {answer[-150:]!r}")
