"""`python -m bench.memory`: the router's resident memory over a million requests of mixed traffic."""

import asyncio
import random
import sys
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import click
import msgspec
import numpy as np
import uvloop
from cachetools import FIFOCache

from bench.kv_events import BLOCK_SIZE, chain_steps
from bench.meter import ProcessMeter
from bench.report import InvalidRun
from bench.requests.jobs import MARK, MODEL, NUMBER_DIGITS, PATH, BenchJob, Work
from bench.requests.load import Client
from bench.requests.stubs import StubEngine, StubPool
from fleetsim.stack import RouterProcess, Stack
from fleetsim.tiny_model import words
from scorer import Request
from scorer.index.keys import chain, root_key
from scorer.prompts import Model, ModelSettings, parse_body
from scorer.prompts.byte_cache import CACHE_BYTES

_MOST_BYTES_A_REQUEST = 10
_CHARTS_REQUEST_BYTES = 1 << 30
_ENGINES, _BLOCKS, _CLIENTS = 8, 500_000, 4
_READINGS = 100
_MIX = {
    "new chat": 400,
    "next turn": 250,
    "completion": 100,
    "document": 110,
    "many turns": 60,
    "unknown model": 20,
    "bad JSON": 20,
    "too many samples": 20,
    "transfer host": 10,
    "hang up": 10,
    "large": 0.2,
}
_FULL_AT = {
    "stored blocks": 2 * _BLOCKS,
    "bytes of text": 2 * CACHE_BYTES,
    "bytes of rendered turns": CACHE_BYTES,
    "conversations": 98_304,
}
"""How much that is new must be sent to fill each table of docs/scaling.md."""


@dataclass(slots=True)
class _Job(BenchJob):
    reading: Request | None = None


class _Engines(StubPool):
    """Stubs that announce the blocks that they lack, and report those that they have as cached."""

    def __init__(self, new: Counter[str]) -> None:
        super().__init__(_ENGINES, _BLOCKS, sends_events=True)
        self.jobs = FIFOCache(4096)
        self._held: dict[StubEngine, set[int]] = {engine: set() for engine in self.engines}
        self._new = new

    def serve(self, engine: StubEngine, job: _Job) -> int:
        if job.reading is None:
            return 0
        tokens, salt, held = job.reading.prompts[0].tokens, job.reading.salt, self._held[engine]
        hashes = chain(root_key(None, salt), tokens.tobytes(), BLOCK_SIZE)
        hits = next((at for at, each in enumerate(hashes) if each not in held), len(hashes))
        missing, parent = np.array(hashes[hits:], np.uint64), hashes[hits - 1] if hits else None
        for step in chain_steps(tokens[hits * BLOCK_SIZE :], missing, parent, salt=salt):
            held.difference_update(engine.cache.store(step))
        held.update(hashes[hits:])
        self._new["stored blocks"] += len(missing)
        return min(hits, (len(tokens) - 1) // BLOCK_SIZE) * BLOCK_SIZE


class _Traffic:
    def __init__(self, tokenizer: str, new: Counter[str]) -> None:
        self._model = Model.load(ModelSettings(name=MODEL, tokenizer=tokenizer))
        self._rng = random.Random(0)
        self._words = words(self._rng, 1_000_000)
        self._chats: deque[dict[str, object]] = deque(maxlen=200)
        self._numbers = count()
        self._new = new

    def next(self) -> tuple[str, _Job]:
        rng, number = self._rng, next(self._numbers)
        (kind,) = rng.choices(list(_MIX), list(_MIX.values()))
        fields = self._fields(kind, f" {MARK.decode()}{number:0{NUMBER_DIGITS}}")
        work = Work(0, False)
        if kind == "hang up" or rng.random() < 0.25:
            work = Work(0, False, 8, 0.005 if kind == "hang up" else 0)
            fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        path, body = "/v1/completions" if "prompt" in fields else PATH, msgspec.json.encode(fields)
        reading = None
        if kind == "bad JSON":
            body = body[:-1]
        elif kind not in ("unknown model", "too many samples", "transfer host"):
            reading = self._model.read(parse_body(path, body))
        head = (
            f"POST {path} HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
            f"authorization: Bearer key-{number}\r\nx-session-id: session-{number}\r\n"
            f"x-llm-d-inference-fairness-id: tenant-{number}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        tokens = reading.prompt_tokens if reading else 1
        return kind, _Job(work, number, head.encode() + body, tokens, b"", None, [], reading)

    def _fields(self, kind: str, mark: str) -> dict[str, object]:
        rng = self._rng
        fields: dict[str, object] = {"model": MODEL, "max_tokens": 8}
        if rng.random() < 0.2:
            fields["cache_salt"] = f"salt-{rng.getrandbits(64)}"
        question, history = self._text(rng.randint(50, 600)), []
        match kind:
            case "completion":
                return fields | {"prompt": question + mark}
            case "next turn" if self._chats:
                fields = self._chats.pop()
                history = [*fields["messages"], {"role": "assistant", "content": self._text(100)}]
            case "document":
                question = self._text(8000)
            case "many turns":
                history = [{"role": role, "content": self._text(120)} for role in ("user", "assistant") * 12]
                # The cache keeps each turn twice: as it came, and as it was rendered.
                self._new["bytes of rendered turns"] += 2 * sum(len(str(each)) for each in history)
            case "large":
                question = rng.choice([self._text(400_000), question + "潮汐" * 20_000])
            case "unknown model":
                fields["model"] = question
            case "too many samples":
                fields["n"] = 1 << 20
            case "transfer host":
                fields["kv_transfer_params"] = {"remote_host": "127.0.0.1"}
        fields = fields | {"messages": [*history, {"role": "user", "content": question + mark}]}
        if kind == "new chat":
            self._new["conversations"] += 1
        if kind in ("new chat", "next turn") and len(history) < 8:
            self._chats.append(fields)
        return fields

    def _text(self, chars: int) -> str:
        start = self._rng.randrange(len(self._words) - chars)
        self._new["bytes of text"] += chars
        return f"{self._rng.getrandbits(24)} {self._words[start : start + chars]}"


async def _send(client: Client, engines: _Engines, traffic: _Traffic, outcomes: Counter[str]) -> None:
    """A client waits for each answer, so a busy machine only slows the run down."""
    while True:
        kind, job = traffic.next()
        engines.jobs[job.number] = job
        try:
            if kind == "hang up":
                # It leaves in the middle of the body, during the pick, or in the middle of the stream.
                sent, seconds = [(-10, 0.002), (None, 0), (None, 0.02)][job.number % 3]
                await client.hang_up(job.request[:sent], seconds)
            else:
                await client.send(job)
            outcomes[kind] += 1
        except (InvalidRun, OSError):
            outcomes[f"{kind}, failed"] += 1


async def _watch(
    router: RouterProcess, requests: int, new: Counter[str], outcomes: Counter[str]
) -> list[tuple[int, int]]:
    """Returns the scored requests and the resident bytes, at each reading at which the tables were full."""
    meter, readings, scored, due = ProcessMeter(router.pid), [], 0, 0
    while scored < requests:
        await asyncio.sleep(1)
        if outcomes.total() < due:
            continue
        with suppress(TimeoutError):
            scored = int(await asyncio.to_thread(router.metric, "requests_total", outcome="scored"))
        due = outcomes.total() + requests // _READINGS
        # A starved router skips some requests, and those fill nothing.
        share = scored / max(outcomes.total(), 1)
        filling = [
            f"{name} {new[name] * share / full:.0%}"
            for name, full in _FULL_AT.items()
            if new[name] * share < full
        ]
        resident = meter.resident_bytes()
        if readings or not filling:
            readings.append((scored, resident))
        state = "the tables are full" if readings else f"filling: {', '.join(filling)}"
        click.echo(f"{outcomes.total():>9,} sent {scored:>9,} scored {resident / 2**20:7.1f} MiB  {state}")
    return readings


async def _run(stack: Stack, requests: int) -> dict[str, bool]:
    new, outcomes = Counter[str](), Counter[str]()
    engines, traffic = _Engines(new), _Traffic(str(stack.tokenizer), new)
    await engines.open()
    endpoints = [{"address": each.address, "events": each.cache.url} for each in engines.engines]
    models = [{"name": MODEL, "tokenizer": str(stack.tokenizer)}]
    router = await asyncio.to_thread(stack.start_router, endpoints, models=models)
    client = Client((await asyncio.to_thread(stack.start_envoy, router)).address, engines, [])
    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(_send(client, engines, traffic, outcomes)) for _ in range(_CLIENTS)]
        readings = await _watch(router, requests, new, outcomes)
        for each in clients:
            each.cancel()
    blocks = await asyncio.to_thread(router.metric, "index_blocks")
    await engines.close()
    click.echo("\n" + "; ".join(f"{kind}: {number:,}" for kind, number in sorted(outcomes.items())))
    if len(readings) < _READINGS // 4:
        return {"the tables were full for too short a time; raise --requests": False}
    (first, _), (last, resident) = readings[0], readings[-1]
    slope = np.polyfit(*zip(*readings, strict=True), 1)[0]
    return {
        f"the index has {blocks:,.0f} of the engines' {_BLOCKS:,} blocks": blocks > 0.9 * _BLOCKS,
        f"memory grew by {slope:.1f} bytes a request over the last {last - first:,}": slope
        < _MOST_BYTES_A_REQUEST,
        f"it ended at {resident / 2**20:.0f} MiB": resident <= _CHARTS_REQUEST_BYTES,
    }


@click.command()
@click.option(
    "--requests",
    type=click.IntRange(1),
    default=1_000_000,
    show_default=True,
    help="How many the router must score.",
)
def main(requests: int) -> None:
    """Exit with 1 if memory grows by 10 bytes a request once the tables are full, or ends above 1 GiB."""
    with Stack() as stack:
        verdicts = uvloop.run(_run(stack, requests))
    for text, is_met in verdicts.items():
        click.echo(f"{'met   ' if is_met else 'MISSED'} {text}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
