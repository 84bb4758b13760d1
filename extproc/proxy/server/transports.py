"""Makes a gRPC server on the transport that the config names."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Protocol

import grpc

from extproc.config.schema import Config, TlsConfig
from extproc.config.tls import Certificates
from extproc.errors import ConfigError, cannot_listen
from extproc.proxy.server.limits import KEEPALIVE_SECONDS, MAX_STREAMS, WINDOW_BYTES, PortLimits, limits_of


class Handler(Protocol):
    def service(self, call: Any, /) -> grpc.RpcMethodHandler | None: ...


def check_transport(config: Config) -> None:
    if config.transport == "nghttp2" and not find_spec("ngh2"):
        raise ConfigError("transport: nghttp2 needs an extra; install prefixroute[nghttp2], or use grpcio")


def new_server(config: Config, handlers: Sequence[Handler]) -> Any:
    """Returns a `grpc.aio.Server`, or its stand-in."""
    if config.transport == "grpcio":
        return grpc.aio.server(handlers=handlers, options=_options(limits_of(config)))
    check_transport(config)
    from extproc.proxy.nghttp2.server import Http2Server

    return Http2Server(handlers, limits_of(config))


def bind(server: Any, key: str, address: str, tls: TlsConfig | None = None) -> None:
    """`key` is the setting to name if the address cannot be had."""
    try:
        if not isinstance(server, grpc.aio.Server):
            server.bind(address, tls)
        elif tls:
            server.add_secure_port(address, _credentials(tls))
        else:
            server.add_insecure_port(address)
    except (RuntimeError, OSError):
        raise cannot_listen(key, address, "in use, or not an address of this machine") from None


def _credentials(tls: TlsConfig) -> Any:
    """The threads of grpcio ask before each handshake. Open connections are not affected."""
    certificates = Certificates(tls)

    def current() -> Any:
        key, cert, client_ca = certificates.files
        return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca)

    return grpc.dynamic_ssl_server_credentials(
        current(), lambda: current() if certificates.renew() else None, bool(tls.client_ca)
    )


def _options(limits: PortLimits) -> list[tuple[str, int]]:
    options = [
        ("grpc.max_receive_message_length", limits.max_message_bytes),
        # With gRPC's default, a second router would share the port without an error.
        ("grpc.so_reuseport", 0),
        ("grpc.max_concurrent_streams", MAX_STREAMS),
        ("grpc.server.max_pending_requests", MAX_STREAMS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_STREAMS),
        # gRPC would widen each stream's window to megabytes.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
        ("grpc.keepalive_time_ms", 1000 * KEEPALIVE_SECONDS),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]
    if limits.connection_seconds:
        options.append(("grpc.max_connection_age_ms", round(1000 * limits.connection_seconds)))
    return options
