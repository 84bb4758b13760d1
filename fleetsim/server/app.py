"""A fake vLLM: real HTTP, real ZMQ events and a real tokenizer around the engine model.

In process: `async with FakeVllm(FakeSettings()) as fake`. As a process: `python -m fleetsim.server --help`.

For tests, every response names the server and rank that answered (`x-fake-endpoint`, `x-fake-rank`) and
the body that arrived (`x-fake-body-sha256`). `GET /fake/stats` gives totals. `POST
/fake/drop_events?batches=N` keeps the next N batches of each rank off the event socket; they still reach
the replay buffer. `faults.py` has the routes that make the engine fail, hang or sleep.

With the header `x-fake-prompt-characters: N`, only the first N characters of a completion's prompt are
read. A benchmark can then overload the router without overloading the engines beside it.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from typing import Self

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from fleetsim.engine.scheduler import Engine
from fleetsim.server.audio import UPLOAD_PATHS, Audio
from fleetsim.server.exposition import MetricsCollector
from fleetsim.server.faults import Faults
from fleetsim.server.inference import GENERATION_PATHS, RANK, Inference
from fleetsim.server.live_engine import LiveEngine
from fleetsim.server.publisher import Publisher, encode_batch, join_host, open_publishers
from fleetsim.server.served_model import RequestError, ServedModel
from fleetsim.server.settings import FakeSettings
from fleetsim.server.transfer.connector import Connector
from fleetsim.server.transfer.nixl import FakeNixl
from fleetsim.server.transfer.rooms import FakeRooms

_CONNECTORS = {None: Connector, "nixl": FakeNixl, "bootstrap": FakeRooms}
_LARGEST_BODY = 64 * 2**20
_DIGEST = web.RequestKey("digest", str)


class FakeVllm:
    address: str
    """`host:port`. The addresses, the ports and `faults` are set when the server starts."""
    port: int
    faults: Faults
    events_address: str | None = None
    """`tcp://host:port` of rank 0, or None when events are off. The replay address has the same form."""
    events_port: int | None = None
    replay_address: str | None = None
    replay_port: int | None = None
    # The fake SGLang replaces these parts.
    _default_release = "0.33.0"
    _model_class = ServedModel
    _engine_class = Engine
    _inference_class = Inference
    _collector_class = MetricsCollector
    _encode = staticmethod(encode_batch)

    def __init__(self, settings: FakeSettings) -> None:
        self.settings = settings
        self._release = settings.version or self._default_release
        self._ranks: list[LiveEngine] = []
        self._publishers: list[Publisher] = []
        self.connector = Connector(settings)
        self._runner: web.AppRunner | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Starting again after `stop` is an engine restart: the same ports, an empty cache, sequence 0."""
        settings = self.settings
        self._model = await asyncio.to_thread(self._model_class, settings)
        if settings.events:
            ports = (self.events_port or settings.events_port, self.replay_port or settings.replay_port)
            self._publishers = open_publishers(settings, *ports, self._encode)
            first = self._publishers[0]
            self.events_address, self.events_port = first.events_address, first.events_port
            self.replay_address, self.replay_port = first.replay_address, first.replay_port
        publishers: Sequence[Publisher | None] = self._publishers or [None] * settings.ranks
        self._ranks = [LiveEngine(settings, publisher, self._engine_class) for publisher in publishers]
        self.faults = Faults(self._ranks)
        transfer_port, self.connector = self.connector.port, _CONNECTORS[settings.connector](settings)
        self._inference = self._inference_class(
            settings, self._model, self._ranks, self.faults, self.connector
        )
        self._collector = self._collector_class(settings, self._ranks, self.faults, self._inference)
        self._runner = web.AppRunner(
            self._app(),
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            shutdown_timeout=0.01,
        )
        await self._runner.setup()
        try:
            await self.connector.start(transfer_port)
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
            await self.connector.stop()
            self._inference.store.close()
            for rank in self._ranks:
                rank.close()
            self._publishers = []

    def stats(self) -> dict[str, int]:
        """Totals over the ranks. `subscribed` counts the ranks whose event socket has a subscriber."""
        engines = [rank.engine for rank in self._ranks]
        return {
            "requests": self._inference.admitted,
            "rejected": self._inference.rejected,
            "waited_for_slot": sum(rank.slots.waited for rank in self._ranks),
            "prompt_tokens": sum(engine.prompt_tokens for engine in engines),
            "cached_tokens": sum(engine.cached_tokens for engine in engines),
            "computed_tokens": sum(engine.computed_tokens for engine in engines),
            "pulled_tokens": sum(engine.pulled_tokens for engine in engines),
            "loaded_tokens": sum(engine.loaded_tokens for engine in engines),
            "output_tokens": sum(engine.output_tokens for engine in engines),
            "open_transfers": self.connector.open_transfers,
            "running": sum(len(engine.running) for engine in engines),
            "waiting": sum(rank.waiting for rank in self._ranks),
            "blocks": sum(engine.cache.count_cached() for engine in engines),
            "subscribed": sum(publisher.has_subscriber() for publisher in self._publishers),
            "subscriptions": sum(publisher.subscriptions for publisher in self._publishers),
        }

    def drop_events(self, batches: int) -> None:
        for publisher in self._publishers:
            publisher.drop = batches

    def _app(self) -> web.Application:
        app = web.Application(
            client_max_size=_LARGEST_BODY + 1, middlewares=[self._authenticate, self._answer]
        )
        app.on_response_prepare.append(self._sign)
        app.add_routes([*self._inference.routes(), *Audio(self._model).routes(), *self.faults.routes()])
        app.add_routes([web.get("/health", self._health), web.get("/v1/models", self._models)])
        app.add_routes(
            [web.get("/fake/stats", self._stats), web.post("/fake/drop_events", self._drop_events)]
        )
        if self.settings.metrics:
            app.router.add_get("/metrics", self._metrics)
        app.add_routes(self._engine_routes())
        return app

    def _engine_routes(self) -> list[web.RouteDef]:
        """The routes that only this kind of engine has, apart from those for inference."""
        routes = [web.post("/reset_prefix_cache", self._reset), web.get("/version", self._version)]
        if self.settings.event_sources:
            routes.append(web.get("/kv_event_sources", self._event_sources))
        if self.settings.connector == "bootstrap":
            routes.append(web.get("/server_info", self._server_info))
        return routes

    def _needs_key(self, path: str) -> bool:
        return path.startswith(("/v1", "/inference"))

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """As in vLLM, a 401 is sent before the request is counted, so it shows in no metric."""
        request[_DIGEST] = hashlib.sha256(await request.read()).hexdigest()
        accepted = [f"Bearer {key}" for key in (self.settings.api_key or "").split()]
        wrong_key = accepted and request.headers.get("authorization") not in accepted
        if (wrong_key and self._needs_key(request.path)) or self._forced_status(request) == 401:
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    @web.middleware
    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        status = 200  # vLLM also counts a request whose client left as a 200.
        try:
            if forced := self._forced_status(request):
                if self.faults.is_once:
                    self.faults.switch("none")
                raise RequestError(forced, "The fake engine was told to fail.")
            response = await handler(request)
            status = response.status
            return response
        except RequestError as error:
            status = error.status
            return web.json_response(error.body(), status=status)
        except web.HTTPException as error:
            status = error.status
            raise
        finally:
            self._collector.count_response(request, status)

    def _forced_status(self, request: web.Request) -> int | None:
        return self.faults.status if request.path in (*GENERATION_PATHS, *UPLOAD_PATHS) else None

    async def _sign(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["x-fake-endpoint"] = self.address
        response.headers["x-fake-rank"] = str(request.get(RANK, 0))
        response.headers["x-fake-body-sha256"] = request.get(_DIGEST, "")

    async def _reset(self, _: web.Request) -> web.Response:
        outcomes = [rank.engine.reset_cache() for rank in self._ranks]
        return web.json_response({"success": all(outcomes)})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": self._release})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": self._model.cards()})

    async def _metrics(self, _: web.Request) -> web.Response:
        text = generate_latest(self._collector)
        return web.Response(body=text, headers={"content-type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _event_sources(self, _: web.Request) -> web.Response:
        return web.json_response({rank: each.source() for rank, each in enumerate(self._publishers)})

    async def _server_info(self, _: web.Request) -> web.Response:
        role, port = self.settings.role, self.connector.port
        return web.json_response({"disaggregation_mode": role, "disaggregation_bootstrap_port": port})

    async def _stats(self, _: web.Request) -> web.Response:
        return web.json_response(self.stats())

    async def _drop_events(self, request: web.Request) -> web.Response:
        batches = request.query.get("batches", "1")
        if not batches.isdecimal():
            raise RequestError(400, "batches must be a whole number.")
        self.drop_events(int(batches))
        return web.json_response({"batches": int(batches)})
