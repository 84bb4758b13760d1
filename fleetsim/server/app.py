"""A fake vLLM: real HTTP, real ZMQ events and a real tokenizer around the engine model.

In process: `async with FakeVllm(FakeSettings()) as fake`. As a process: `python -m fleetsim.server --help`.

For tests, every response names who answered (`x-fake-endpoint`, `x-fake-rank`) and what arrived
(`x-fake-body-sha256`). `GET /fake/stats` gives totals. `POST /fake/drop_events?batches=N` keeps the next
N batches of each rank off the socket; they still reach the replay buffer.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Sequence
from http import HTTPStatus
from typing import Self

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from fleetsim.engine.job import Job
from fleetsim.server.exposition import MetricsCollector
from fleetsim.server.live_engine import LiveEngine
from fleetsim.server.publisher import Publisher, join_host, open_publishers
from fleetsim.server.replies import REPLIES, Embedding, Reply, Usage
from fleetsim.server.served_model import RequestError, ServedModel
from fleetsim.server.settings import FakeSettings

_LARGEST_BODY = 64 * 2**20
_RANK = web.RequestKey("rank", int)
_DIGEST = web.RequestKey("digest", str)


class FakeVllm:
    address: str
    """`host:port`. This and the ports are known once started."""
    port: int
    events_address: str | None = None
    """`tcp://host:port` of rank 0, or None when events are off. Likewise for replay."""
    events_port: int | None = None
    replay_address: str | None = None
    replay_port: int | None = None

    def __init__(self, settings: FakeSettings) -> None:
        self.settings = settings
        self._ranks: list[LiveEngine] = []
        self._publishers: list[Publisher] = []
        self._runner: web.AppRunner | None = None
        self._requests = 0

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Starting again after `stop` is an engine restart: the same ports, an empty cache, sequence 0."""
        settings = self.settings
        self._model = await asyncio.to_thread(ServedModel, settings)
        self._requests = 0
        if settings.events:
            ports = (self.events_port or settings.events_port, self.replay_port or settings.replay_port)
            self._publishers = open_publishers(settings, *ports)
            first = self._publishers[0]
            self.events_address, self.events_port = first.events_address, first.events_port
            self.replay_address, self.replay_port = first.replay_address, first.replay_port
        publishers: Sequence[Publisher | None] = self._publishers or [None] * settings.ranks
        self._ranks = [LiveEngine(settings.engine, publisher) for publisher in publishers]
        self._runner = web.AppRunner(
            self._app(),
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            shutdown_timeout=0.01,
        )
        await self._runner.setup()
        try:
            port = getattr(self, "port", settings.port)
            await web.TCPSite(self._runner, settings.host, port, backlog=4096).start()
        except OSError:
            await self.stop()
            raise
        self.port = self._runner.addresses[0][1]
        self.address = join_host(settings.host, self.port)

    async def stop(self) -> None:
        """Open requests are cut, as when an engine is killed."""
        if self._runner:
            runner, self._runner = self._runner, None
            await runner.cleanup()
            for rank in self._ranks:
                rank.close()
            self._publishers = []

    def stats(self) -> dict[str, int]:
        """Totals over the ranks. `subscribed` counts those whose event socket has a subscriber."""
        engines = [rank.engine for rank in self._ranks]
        return {
            "requests": self._requests,
            "prompt_tokens": sum(engine.prompt_tokens for engine in engines),
            "cached_tokens": sum(engine.cached_tokens for engine in engines),
            "running": sum(len(engine.running) for engine in engines),
            "waiting": sum(len(engine.waiting) for engine in engines),
            "blocks": sum(engine.cache.count_cached() for engine in engines),
            "subscribed": sum(publisher.has_subscriber() for publisher in self._publishers),
        }

    def drop_events(self, batches: int) -> None:
        for publisher in self._publishers:
            publisher.drop = batches

    def _app(self) -> web.Application:
        app = web.Application(client_max_size=_LARGEST_BODY + 1, middlewares=[self._guard])
        app.on_response_prepare.append(self._sign)
        app.add_routes([web.post(path, self._generate) for path in REPLIES])
        app.add_routes([web.post("/tokenize", self._tokenize), web.post("/reset_prefix_cache", self._reset)])
        app.add_routes([web.get("/health", self._health), web.get("/version", self._version)])
        app.add_routes([web.get("/v1/models", self._models), web.get("/metrics", self._metrics)])
        app.add_routes(
            [web.get("/fake/stats", self._stats), web.post("/fake/drop_events", self._drop_events)]
        )
        if self.settings.event_sources:
            app.router.add_get("/kv_event_sources", self._event_sources)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[_DIGEST] = hashlib.sha256(await request.read()).hexdigest()
        key = self.settings.api_key
        if key and request.path.startswith("/v1") and request.headers.get("authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            return await handler(request)
        except RequestError as error:
            kind = HTTPStatus(error.status).phrase.replace(" ", "") + "Error"
            detail = {"message": str(error), "type": kind, "param": None, "code": error.status}
            return web.json_response({"error": detail}, status=error.status)

    async def _sign(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["x-fake-endpoint"] = self.address
        response.headers["x-fake-rank"] = str(request.get(_RANK, 0))
        response.headers["x-fake-body-sha256"] = request.get(_DIGEST, "")

    def _choose_rank(self, request: web.Request) -> int:
        named = request.headers.get("x-data-parallel-rank")
        if named is None:
            loads = [4 * len(rank.engine.waiting) + len(rank.engine.running) for rank in self._ranks]
            return loads.index(min(loads))
        if named not in map(str, range(len(self._ranks))):
            raise RequestError(400, f"data_parallel_rank {named} is out of range [0, {len(self._ranks)}).")
        return int(named)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        request[_RANK] = self._choose_rank(request)
        body, read = self._model.read(request.path, await request.read())
        reply = REPLIES[request.path](body.get("model") or self.settings.model, body)
        generates = not isinstance(reply, Embedding)
        jobs = self._model.jobs(read, generates)
        self._requests += 1
        if generates and body.get("stream"):
            return await self._stream(request, reply, jobs, read.prompt_tokens)
        async with contextlib.aclosing(self._ranks[request[_RANK]].generate(jobs, stream=False)) as progress:
            async for _ in progress:
                pass
        return web.json_response(reply.whole(self._texts(jobs), self._usage(jobs, read.prompt_tokens)))

    async def _stream(
        self, request: web.Request, reply: Reply, jobs: list[Job], prompt_tokens: int
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        sent = [0] * len(jobs)
        # Like vLLM, send the headers at once and the opening chunk with the first token.
        chunks = [reply.opening(len(jobs), self._usage(jobs, prompt_tokens))]
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            async with contextlib.aclosing(
                self._ranks[request[_RANK]].generate(jobs, stream=True)
            ) as progress:
                async for generated in progress:
                    for index, job in enumerate(jobs):
                        last = len(job.tokens) - job.prompt_length - 1
                        texts = enumerate(self._model.texts(job, sent[index], generated[index]), sent[index])
                        chunks += (reply.token(index, text, position == last) for position, text in texts)
                    await response.write(b"".join(chunks))
                    sent, chunks = generated, []
            await response.write_eof(reply.closing(self._texts(jobs), self._usage(jobs, prompt_tokens)))
        return response

    def _texts(self, jobs: list[Job]) -> list[str]:
        return ["".join(self._model.texts(job)) for job in jobs]

    def _usage(self, jobs: list[Job], prompt_tokens: int) -> Usage:
        # vLLM reports the hit of the last prompt, not the sum.
        cached = jobs[-1].cached_tokens if self.settings.prompt_tokens_details else None
        return Usage(prompt_tokens, sum(len(job.tokens) - job.prompt_length for job in jobs), cached)

    async def _tokenize(self, request: web.Request) -> web.Response:
        tokens = self._model.read(request.path, await request.read())[1].prompts[0].tokens.tolist()
        limit = self.settings.context_length
        return web.json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def _reset(self, _: web.Request) -> web.Response:
        outcomes = [rank.engine.reset_cache() for rank in self._ranks]
        return web.json_response({"success": all(outcomes)})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": "0.33.0"})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": self._model.cards()})

    async def _metrics(self, _: web.Request) -> web.Response:
        text = generate_latest(MetricsCollector(self.settings.model, [rank.engine for rank in self._ranks]))
        return web.Response(body=text, headers={"content-type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _event_sources(self, _: web.Request) -> web.Response:
        return web.json_response({rank: each.source() for rank, each in enumerate(self._publishers)})

    async def _stats(self, _: web.Request) -> web.Response:
        return web.json_response(self.stats())

    async def _drop_events(self, request: web.Request) -> web.Response:
        batches = request.query.get("batches", "1")
        if not batches.isdecimal():
            raise RequestError(400, "batches must be a whole number.")
        self.drop_events(int(batches))
        return web.json_response({"batches": int(batches)})
