"""The gRPC server: its limits, TLS and health service."""

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from extproc.config.schema import Config
from extproc.config.tls import read_tls
from extproc.errors import cannot_listen
from extproc.proxy.names import EXT_PROC_SERVICE

_MAX_STREAMS = 100_000


class GrpcPort:
    def __init__(self, config: Config, handlers: list[Any]) -> None:
        self._server = grpc.aio.server(
            handlers=handlers,
            options=[
                # Room past the limit, so that a proxy with a larger one gets our 413 rather than an error.
                (
                    "grpc.max_receive_message_length",
                    min(2 * config.max_body_bytes + (1 << 20), (1 << 31) - 1),
                ),
                # Else a second router would share the port silently.
                ("grpc.so_reuseport", 0),
                ("grpc.max_concurrent_streams", _MAX_STREAMS),
                ("grpc.server.max_pending_requests", _MAX_STREAMS),
                ("grpc.server.max_pending_requests_hard_limit", _MAX_STREAMS),
                # A proxy that vanished must not keep its bookings.
                ("grpc.keepalive_time_ms", 30_000),
                ("grpc.http2.max_pings_without_data", 0),
                ("grpc.http2.max_ping_strikes", 0),
            ],
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        try:
            if config.tls:
                key, cert, client_ca = read_tls(config.tls)
                credentials = grpc.ssl_server_credentials([(key, cert)], client_ca, bool(client_ca))
                self._server.add_secure_port(config.grpc, credentials)
            else:
                self._server.add_insecure_port(config.grpc)
        except RuntimeError:
            raise cannot_listen("grpc", config.grpc, "in use, or not an address of this machine") from None

    async def start(self) -> None:
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        await self._server.start()

    async def set_ready(self, is_ready: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for service in ("", "readiness", EXT_PROC_SERVICE):
            await self._health.set(service, status.SERVING if is_ready else status.NOT_SERVING)

    async def stop(self, grace_seconds: float) -> None:
        """Takes no new streams, and cancels those still open after the grace time."""
        await self._server.stop(grace_seconds)
