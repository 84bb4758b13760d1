"""The gRPC server: its addresses and its health service."""

import asyncio
from typing import Any

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from extproc import addresses
from extproc.config.schema import Config
from extproc.logs import log
from extproc.proxy.names import EXT_PROC_SERVICE
from extproc.proxy.server.transports import Handler as Handler
from extproc.proxy.server.transports import bind, new_server

_SILENCE_SECONDS = 30
_SERVING, _NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


class GrpcPort:
    """Serves `handlers` and gRPC health at `grpc`, and health alone at `grpc_health`."""

    def __init__(self, config: Config, handlers: list[Handler], private_address: str | None = None) -> None:
        """`private_address` is a further address with no TLS, for the router's calls to itself."""
        self._config = config
        self._is_ready = self._is_paused = False
        self._is_standby = config.lease is not None
        self._silence: asyncio.TimerHandle | None = None
        self._health = health.aio.HealthServicer()
        self._calls = _CallWatch(self._health)
        main = new_server(config, [self._calls, *handlers])
        bind(main, "grpc", config.grpc, config.tls)
        if private_address:
            bind(main, "TMPDIR", private_address)
        health_pb2_grpc.add_HealthServicer_to_server(self._calls, main)
        self._servers = [main]
        if config.grpc_health:
            self._servers.append(new_server(config, []))
            bind(self._servers[-1], "grpc_health", config.grpc_health)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._servers[-1])

    async def start(self) -> None:
        await self._health.set("liveness", _SERVING)
        await self._publish_health()
        for server in self._servers:
            await server.start()

    async def set_ready(self, is_ready: bool) -> None:
        self._is_ready = is_ready
        await self._publish_health()

    async def set_standby(self, is_standby: bool) -> None:
        """A standby reports that it is not ready, and still answers any request that reaches it."""
        self._is_standby = is_standby
        await self._publish_health()

    async def set_paused(self, is_paused: bool) -> None:
        """Only the ext_proc service, which Envoy checks, stops serving. The pod stays ready."""
        self._is_paused = is_paused
        await self._publish_health()

    async def stop(self, grace_seconds: float) -> None:
        """Takes no new streams, and cancels those still open after the grace time."""
        await asyncio.gather(*(server.stop(grace_seconds) for server in self._servers))

    async def _publish_health(self) -> None:
        is_serving = self._is_ready and not self._is_standby
        if self._silence:
            self._silence.cancel()
        if is_serving:
            self._silence = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, self._explain_silence)
        for service in ("", "readiness"):
            await self._health.set(service, _SERVING if is_serving else _NOT_SERVING)
        await self._health.set(
            EXT_PROC_SERVICE, _SERVING if is_serving and not self._is_paused else _NOT_SERVING
        )

    def _explain_silence(self) -> None:
        """gRPC drops a TLS handshake on a plain port without telling us, so silence is the only sign."""
        is_local = addresses.is_loopback(addresses.split(self._config.grpc)[0])
        if not (self._calls.has_seen_one or self._config.tls or is_local):
            log.warning(
                "no proxy has called the gRPC port yet, and it has no TLS. If requests are failing, the "
                "gateway probably expects TLS: set `tls`, or `gateway.provider` in the chart"
            )


class _CallWatch:
    """Notes that a call has reached the main port, be it a health check or any other."""

    def __init__(self, servicer: Any) -> None:
        self.has_seen_one = False
        self._servicer = servicer

    def __getattr__(self, method: str) -> Any:
        return getattr(self._servicer, method)

    def service(self, _: object) -> None:
        """gRPC asks each handler in turn for a call's method. This one comes first, and has none."""
        self.has_seen_one = True

    async def Check(self, request: object, context: object) -> Any:
        self.has_seen_one = True
        return await self._servicer.Check(request, context)
