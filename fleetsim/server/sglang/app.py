"""A fake SGLang: the fake vLLM, with SGLang's cache rules, events and routes.

Its `/health` takes `health_s`, as the real one does. Unlike the real one, it generates no token.
"""

import asyncio

from aiohttp import web

from fleetsim.engine.radix import RadixEngine
from fleetsim.server.app import FakeVllm
from fleetsim.server.replies import Json
from fleetsim.server.sglang.exposition import SglangCollector
from fleetsim.server.sglang.inference import SglangInference, SglangModel
from fleetsim.server.sglang.wire import encode_pages
from scorer.events import Cleared


class FakeSglang(FakeVllm):
    _default_release = "1.0.1"
    _model_class = SglangModel
    _engine_class = RadixEngine
    _inference_class = SglangInference
    _collector_class = SglangCollector
    _encode = staticmethod(encode_pages)
    _collector: SglangCollector

    async def start(self) -> None:
        await super().start()
        for publisher in self._publishers:
            publisher.publish([Cleared()])

    def _engine_routes(self) -> list[web.RouteDef]:
        routes = [web.post("/flush_cache", self._flush)]
        if self.settings.session_cache:
            routes += [
                web.post("/close_session", self._close_session),
                web.get("/fake/sessions", self._sessions),
            ]
        if not self.settings.old_release:
            routes += [web.get("/ready", self._ready), web.get("/v1/loads", self._loads)]
            routes += [web.get("/server_info", self._server_info)]
        return routes

    def _needs_key(self, path: str) -> bool:
        return not path.startswith(("/health", "/ready", "/metrics", "/fake/"))

    async def _health(self, _: web.Request) -> web.Response:
        await asyncio.sleep(self.settings.health_s)
        return web.Response()

    async def _ready(self, _: web.Request) -> web.Response:
        return web.Response(status=503 if self.faults.paused else 200)

    async def _close_session(self, request: web.Request) -> web.Response:
        self._inference.sessions.discard((await request.json())["session_id"])
        return web.Response()

    async def _sessions(self, _: web.Request) -> web.Response:
        return web.json_response(sorted(self._inference.sessions))

    async def _loads(self, _: web.Request) -> web.Response:
        return web.json_response({"version": self._release, "loads": self._collector.loads()})

    async def _flush(self, _: web.Request) -> web.Response:
        outcomes = []
        for rank in self._ranks:
            assert isinstance(rank.engine, RadixEngine)
            outcomes.append(rank.engine.reset_cache())
            if outcomes[-1] and rank.publisher:
                rank.publisher.publish(rank.engine.take_events())
        return web.Response(status=200 if all(outcomes) else 400)

    async def _server_info(self, _: web.Request) -> web.Response:
        settings = self.settings
        return web.json_response(
            {
                "version": self._release,
                "page_size": settings.block_size,
                "enable_cache_report": settings.prompt_tokens_details,
                "enable_session_radix_cache": settings.session_cache,
                "disaggregation_mode": settings.role if settings.connector else "null",
                "disaggregation_bootstrap_port": self.connector.port,
                "kv_events": self._descriptor(),
            }
        )

    def _descriptor(self) -> Json | None:
        settings = self.settings
        if not self.events_address:
            return None
        host = self.events_address.removeprefix("tcp://").rpartition(":")[0]
        return {
            "publisher": "zmq",
            "endpoint_host": host if settings.events_connect else "*",
            "endpoint_port_base": self.events_port,
            "topic": settings.topic,
            "block_size": settings.block_size,
            "dp_size": settings.ranks,
            **({"replay_endpoint_port_base": self.replay_port} if self.replay_port else {}),
        }
