"""The listening sockets, with the methods of `grpc.aio.Server` that the gRPC port uses."""

import asyncio
import socket
import ssl
import time
from collections.abc import Iterable
from typing import Any

from extproc import addresses
from extproc.config.schema import TlsConfig
from extproc.config.tls import Certificates
from extproc.proxy.nghttp2.call import CallDetails
from extproc.proxy.nghttp2.connection import Http2Connection
from extproc.proxy.server.limits import PortLimits


class Http2Server:
    def __init__(self, handlers: Iterable[Any], limits: PortLimits) -> None:
        self._handlers = list(handlers)
        self._limits = limits
        self._sockets: list[tuple[socket.socket, ssl.SSLContext | None]] = []
        self._listeners: list[asyncio.Server] = []
        self._connections: set[Http2Connection] = set()

    def add_generic_rpc_handlers(self, handlers: Iterable[Any]) -> None:
        self._handlers += handlers

    def add_registered_method_handlers(self, *_: object) -> None:
        """Generated code gives each method both ways, and the generic one is enough."""

    def bind(self, address: str, tls: TlsConfig | None) -> None:
        """Raises `OSError` if the address cannot be had."""
        context = _renewing_context(tls) if tls else None
        self._sockets += [(each, context) for each in _listen(*addresses.split(address))]

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        for each, context in self._sockets:
            listener = await loop.create_server(
                self._connect, sock=each, ssl=context, backlog=socket.SOMAXCONN
            )
            self._listeners.append(listener)

    async def stop(self, grace_seconds: float) -> None:
        until = time.monotonic() + grace_seconds
        for listener in self._listeners:
            listener.close()
        for connection in list(self._connections):
            connection.retire()
        while any(each.calls for each in self._connections) and time.monotonic() < until:
            await asyncio.sleep(0.01)
        for connection in list(self._connections):
            connection.close()

    def _connect(self) -> Http2Connection:
        return Http2Connection(self._find_handler, self._limits, self._connections)

    def _find_handler(self, details: CallDetails) -> Any:
        return next(filter(None, (handler.service(details) for handler in self._handlers)), None)


def _listen(host: str, port: int) -> list[socket.socket]:
    """As in grpcio, a wildcard covers IPv4 and IPv6, and a name those of its addresses that we have."""
    if addresses.is_wildcard(host) and socket.has_dualstack_ipv6():
        return [socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)]
    sockets, problem = [], OSError()
    for family, *_, address in set(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)):
        try:
            sockets.append(socket.create_server(address, family=family))
        except OSError as error:
            problem = error
    if not sockets:
        raise problem
    return sockets


def _renewing_context(tls: TlsConfig) -> ssl.SSLContext:
    """Before each handshake it looks for renewed files. Open connections are not affected."""
    certificates = Certificates(tls)
    first = current = _context(tls)

    def before_handshake(handshake: ssl.SSLObject, *_: object) -> None:
        nonlocal current
        if certificates.renew():
            current = _context(tls)
        handshake.context = current

    first.sni_callback = before_handshake
    return first


def _context(tls: TlsConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2"])
    context.load_cert_chain(tls.cert, tls.key, password=b"")
    if tls.client_ca:
        context.load_verify_locations(tls.client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
        # A resumed session would let in a client whose authority has since been removed.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
    return context
