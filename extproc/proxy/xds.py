"""Serves our endpoint list to Envoy, which silently drops a pick that is not on its own list.

Envoy starts on the list in its bootstrap, so it works with no router. Once it has accepted ours (EDS), a
runtime key (RTDS) switches its route over. It keeps both when we are gone.
"""

import asyncio
import time
from typing import SupportsBytes

import grpc
from envoy_data_plane.envoy.config.endpoint.v3 import ClusterLoadAssignment
from envoy_data_plane.envoy.service.discovery.v3 import DiscoveryRequest, DiscoveryResponse
from envoy_data_plane.envoy.service.runtime.v3 import Runtime
from envoy_data_plane.google.protobuf import Any as AnyMessage

from extproc.fleet.fleet import Members
from extproc.logs import fields, log
from extproc.proxy.bootstrap.clusters import load_assignment
from extproc.proxy.names import ENGINES_CLUSTER, LIVE_LIST_KEY, RUNTIME_LAYER
from extproc.proxy.server.grpc_stream import Stream, read_message

_ENDPOINTS = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment"
_RUNTIME = "type.googleapis.com/envoy.service.runtime.v3.Runtime"
_ACCEPT_SECONDS = 10


class EndpointDiscovery:
    def __init__(self, complete: asyncio.Event) -> None:
        self._complete = complete
        self._members = Members([], frozenset(), frozenset())
        self._version = 0
        self._answer: asyncio.Task[bytes] | None = None
        self._proxies: set[_Proxy] = set()
        self._is_closing = False

    def handler(self) -> grpc.GenericRpcHandler:
        method = grpc.stream_stream_rpc_method_handler(self._serve)
        return grpc.method_handlers_generic_handler(
            "envoy.service.discovery.v3.AggregatedDiscoveryService", {"StreamAggregatedResources": method}
        )

    def set_members(self, members: Members) -> None:
        if members != self._members:
            self._members = members
            self._version += 1
            self._answer = None
            self._wake()

    def close(self) -> None:
        """Envoy keeps the last list, and asks another replica."""
        self._is_closing = True
        self._wake()

    async def wait_until_accepted(self) -> None:
        """Waits a few seconds at most for each connected Envoy to accept our list."""
        until = time.monotonic() + _ACCEPT_SECONDS
        while not all(proxy.has_our_list for proxy in self._proxies) and time.monotonic() < until:
            await asyncio.sleep(0.05)

    def _wake(self) -> None:
        for proxy in self._proxies:
            proxy.changed.set()

    async def _serve(self, _: object, stream: Stream) -> None:
        proxy = _Proxy()
        reading = asyncio.create_task(proxy.read(stream))
        self._proxies.add(proxy)
        sent_version, is_switched = None, False
        try:
            # Half a list would take endpoints away from an Envoy that has them all.
            await self._complete.wait()
            while not self._is_closing and not reading.done():
                proxy.changed.clear()
                if _ENDPOINTS in proxy.wants and sent_version != self._version:
                    sent_version = self._version
                    if self._answer is None:
                        self._answer = asyncio.create_task(
                            asyncio.to_thread(_endpoints, self._members, self._version)
                        )
                    await stream.write(await asyncio.shield(self._answer))
                if _RUNTIME in proxy.wants and proxy.has_our_list and not is_switched:
                    is_switched = True
                    await stream.write(_switch())
                await proxy.changed.wait()
        finally:
            self._proxies.discard(proxy)
            reading.cancel()


class _Proxy:
    """What one Envoy has asked for and accepted."""

    def __init__(self) -> None:
        self.wants: set[str] = set()
        self.has_our_list = False
        self.changed = asyncio.Event()

    async def read(self, stream: Stream) -> None:
        try:
            while (raw := await read_message(stream)) is not None:
                # Envoy lists all its extensions in a request, which takes this codec a while.
                request = await asyncio.to_thread(DiscoveryRequest.parse, raw)
                self.wants |= {request.type_url} & {_ENDPOINTS, _RUNTIME}
                if request.error_detail:
                    log.error(
                        "Envoy refused our endpoint list", extra=fields(cause=request.error_detail.message)
                    )
                elif request.type_url == _ENDPOINTS and request.response_nonce:
                    self.has_our_list = True
                self.changed.set()
        finally:
            self.changed.set()


def _response(type_url: str, resource: SupportsBytes, version: str) -> bytes:
    resources = [AnyMessage(type_url=type_url, value=bytes(resource))]
    return bytes(DiscoveryResponse(version, resources, type_url=type_url, nonce=version))


def _endpoints(members: Members, version: int) -> bytes:
    assignment = ClusterLoadAssignment.from_dict(load_assignment(ENGINES_CLUSTER, *members))
    return _response(_ENDPOINTS, assignment, str(version))


def _switch() -> bytes:
    return _response(_RUNTIME, Runtime.from_dict({"name": RUNTIME_LAYER, "layer": {LIVE_LIST_KEY: 100}}), "1")
