"""Engines that answer at once from prepared data. They share one event loop with the load generator."""

import asyncio
import re
from collections import deque
from collections.abc import Iterable
from functools import cache
from typing import Any, cast

import msgspec
import zmq

from bench.kv_events import BLOCK_SIZE, PublishingCache, new_context
from bench.requests.jobs import MARK, MODEL, NUMBER_DIGITS, PATH, BenchJob, SharedPrefix

LAST_CHUNK = b"\r\n0\r\n\r\n"

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_USAGE = (
    b'"usage":{"prompt_tokens":%d,"completion_tokens":1,"total_tokens":1,'
    b'"prompt_tokens_details":{"cached_tokens":%d}}'
)
_HEAD = b'"id":"chatcmpl-8f14e45fceea167a5a36dedd4bea2543","created":1760000000,"model":"bench"'
_ANSWER = (
    b'{%b,"object":"chat.completion","choices":[{"index":0,"finish_reason":"stop",'
    b'"message":{"role":"assistant","content":"Yes."}}],%b}' % (_HEAD, _USAGE)
)
_STREAM_START = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def _response(body: bytes, status: bytes = b"200 OK") -> bytes:
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % (
        status,
        len(body),
    )
    return head + body


def _chunk(fields: bytes) -> bytes:
    event = b'data: {%b,"object":"chat.completion.chunk",%b}\n\n' % (_HEAD, fields)
    return b"%x\r\n%b\r\n" % (len(event), event)


_TOKEN = _chunk(b'"choices":[{"index":0,"delta":{"content":" word"},"finish_reason":null}]')
_NOT_FOUND = _response(b"{}", b"404 Not Found")


@cache
def _tokens(count: int) -> bytes:
    return _TOKEN * count


@cache
def _pages(capacity: int) -> dict[bytes, bytes]:
    labels = f'engine="0",model_name="{MODEL}"'
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    # The page is as long as a real vLLM's, since the router reads all of it at every poll.
    lines = [
        *(f'vllm:time_per_output_token_seconds_bucket{{{labels},le="{edge}.0"}} 0.0' for edge in range(700)),
        *(f"vllm:{name}{{{labels}}} 0.0" for name in gauges),
        f'vllm:cache_config_info{{block_size="{BLOCK_SIZE}",engine="0",num_gpu_blocks="{capacity}"}} 1.0\n',
    ]
    models = {"object": "list", "data": [{"id": MODEL, "object": "model", "max_model_len": 1_000_000}]}
    return {
        b"/health": _response(b""),
        b"/v1/models": _response(msgspec.json.encode(models)),
        b"/metrics": _response("\n".join(lines).encode()),
    }


class StubEngine:
    address: str

    def __init__(self, context: zmq.Context[Any], capacity: int) -> None:
        self.cache = PublishingCache(context, capacity)
        self.pages = _pages(capacity)
        self.prefixes: set[SharedPrefix] = set()
        self.served = 0

    def hold(self, prefix: SharedPrefix) -> None:
        """Store a prefix that is never evicted, as an LRU cache keeps one that is in steady use."""
        if prefix not in self.prefixes:
            self.prefixes.add(prefix)
            for step in prefix.steps:
                self.cache.store(step, evictable=False)


class StubPool:
    """The stub engines of one side."""

    def __init__(self, endpoints: int, blocks: int, sends_events: bool) -> None:
        self._context = new_context()
        self._servers: list[asyncio.Server] = []
        self._unannounced: deque[tuple[StubEngine, BenchJob]] = deque()
        self.engines = [StubEngine(self._context, blocks // endpoints) for _ in range(endpoints)]
        self.sends_events = sends_events
        self.jobs: dict[int, BenchJob] = {}
        self.tokenized: dict[bytes, list[int]] = {}
        """The answers of /tokenize, by the request's body."""
        self.renders = self.hits = self.cached_tokens = 0

    @property
    def served(self) -> int:
        return sum(engine.served for engine in self.engines)

    @property
    def blocks(self) -> int:
        return sum(engine.cache.blocks for engine in self.engines)

    async def open(self) -> None:
        for engine in self.engines:
            await self._listen(engine)

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        self._context.destroy(linger=0)

    def expect(self, jobs: Iterable[BenchJob]) -> None:
        self.jobs = {job.number: job for job in jobs}
        self.renders = self.hits = self.cached_tokens = 0
        for engine in self.engines:
            engine.served = 0

    def serve(self, engine: StubEngine, job: BenchJob) -> int:
        """Count a request, and return its cached tokens."""
        cached = len(job.prefix.tokens) if job.prefix and job.prefix in engine.prefixes else 0
        engine.served += 1
        self.hits += bool(cached)
        self.cached_tokens += cached
        if self.sends_events:
            self._unannounced.append((engine, job))
        return cached

    async def announce(self) -> int:
        """Publishes the events of the jobs served so far, and returns their blocks."""
        blocks = 0
        while self._unannounced:
            engine, job = self._unannounced.popleft()
            if job.prefix:
                engine.hold(job.prefix)
            for step in job.steps:
                if blocks:
                    await asyncio.sleep(0)
                engine.cache.store(step)
                blocks += step.blocks
        return blocks

    async def _listen(self, engine: StubEngine) -> None:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: _StubConnection(self, engine), "127.0.0.1", 0)
        self._servers.append(server)
        engine.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


class _StubConnection(asyncio.Protocol):
    def __init__(self, pool: StubPool, engine: StubEngine) -> None:
        self._pool = pool
        self._engine = engine
        self._parts: list[bytes] = []
        self._missing: int | None = None
        self._is_chunked = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parts.append(data)
        if self._missing is None:
            data = b"".join(self._parts)
            if (end := data.find(b"\r\n\r\n")) < 0:
                return
            length = _LENGTH.search(data, 0, end)
            self._parts, self._missing = [data], end + 4 + (int(length[1]) if length else 0)
            # In full duplex Envoy drops the length, and sends the body in chunks.
            self._is_chunked = not length and data.startswith(b"POST")
        self._missing -= len(data)
        if b"".join(self._parts[-2:]).endswith(LAST_CHUNK) if self._is_chunked else self._missing <= 0:
            parts, self._parts, self._missing = self._parts, [], None
            self._answer(parts)

    def _answer(self, parts: list[bytes]) -> None:
        path = parts[0][:200].split(b" ", 2)[1]
        if path == b"/tokenize" and (ids := self._pool.tokenized.get(b"".join(parts).split(b"\r\n\r\n")[1])):
            self._transport.write(_response(msgspec.json.encode({"tokens": ids})))
            return
        if not path.startswith((PATH.encode(), b"/v1/completions")):
            self._transport.write(self._engine.pages.get(path, _NOT_FOUND))
            return
        number = _job_number(parts)
        if number is None:
            # The router probes an engine whose counters show no work, and a stub has no counters.
            self._transport.write(_response(_ANSWER % (1, 0)))
            return
        job = self._pool.jobs[number]
        if path.endswith(b"/render"):
            self._pool.renders += 1
            self._transport.write(_response(job.rendered))
            return
        usage = job.prompt_tokens, self._pool.serve(self._engine, job)
        work = job.work
        if work.output_tokens:
            self._transport.write(_STREAM_START)
            end = _chunk(b'"choices":[],' + _USAGE % usage) + b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
            self._stream(work.output_tokens, work.token_seconds, end)
        else:
            self._transport.write(_response(_ANSWER % usage))

    def _stream(self, tokens: int, pause: float, end: bytes) -> None:
        if self._transport.is_closing():
            return
        if pause and tokens:
            self._transport.write(_TOKEN)
            asyncio.get_running_loop().call_later(pause, self._stream, tokens - 1, pause, end)
        else:
            self._transport.writelines([_tokens(tokens), end])


def _job_number(parts: list[bytes]) -> int | None:
    text = parts[-1] if MARK in parts[-1][-2000:] else b"".join(parts)
    start = text.rfind(MARK) + len(MARK)
    return int(text[start : start + NUMBER_DIGITS]) if start >= len(MARK) else None
