"""The ext_proc gRPC method: one stream per request."""

import asyncio
import math
import time
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from extproc.config.schema import Config
from extproc.fleet.audits import Sampler
from extproc.logs import fields, log
from extproc.metrics import Metrics
from extproc.proxy import protocol
from extproc.proxy.exchange import Exchange
from extproc.proxy.messages import ProcessingRequest
from extproc.proxy.names import EXT_PROC_SERVICE, FALLBACKS_METADATA
from extproc.proxy.protocol import BUFFERED, FULL_DUPLEX, NO_BODY
from extproc.routing.picker import Picker, Refused
from extproc.routing.prepare import Preparer

_EOF = grpc.aio.EOF
_MAX_FALLBACKS = 8
_BODY_WAIT_SECONDS = 0.1
_WAITS_BEFORE_SURE = 3
_MAX_PEERS = 4096
_YOUNG_SECONDS = 0.01


class Processor:
    def __init__(self, config: Config, preparer: Preparer, picker: Picker, metrics: Metrics) -> None:
        self.config = config
        self.preparer = preparer
        self.picker = picker
        self.sampler = Sampler(config.audit_share)
        self._metrics = metrics
        self.streams: set[asyncio.Task[Any]] = set()
        self.undecided: dict[Exchange, float] = {}
        """When each of the streams that have no pick yet was opened, oldest first."""
        self._is_closing = False
        # For proxies that do not state their body mode, by connection.
        self._duplex_peers: dict[str, None] = {}
        self._vain_waits: dict[str, int] = {}

    def handler(self) -> Any:
        method = grpc.stream_stream_rpc_method_handler(self._process)
        return grpc.method_handlers_generic_handler(EXT_PROC_SERVICE, {"Process": method})

    def fallbacks(self, context: Any) -> int:
        """`ORIGINAL_DST` takes one address, so a list goes only to a proxy that is known to use it."""
        for key, value in context.invocation_metadata():
            if key == FALLBACKS_METADATA and value.isdecimal():
                return self.config.fallbacks or min(int(value[:2]), _MAX_FALLBACKS)
        return self.config.fallbacks

    def is_deciding(self) -> bool:
        """An older stream is waiting for its body or for the pool, and not for the loop."""
        return time.perf_counter() - next(reversed(self.undecided.values()), -math.inf) < _YOUNG_SECONDS

    async def close_streams(self) -> None:
        """Ends them with an OK status, after which Envoy carries the response on without us."""
        self._is_closing = True
        streams = list(self.streams)
        for stream in streams:
            stream.cancel()
        if streams:
            await asyncio.wait(streams, timeout=2)

    async def _process(self, _: object, context: Any) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.streams.add(task)
        exchange = Exchange(self, context)
        self.undecided[exchange] = time.perf_counter()
        try:
            raw = await context.read()
            if raw is not _EOF:
                await self._open(exchange, context, ProcessingRequest.FromString(raw))
            while not exchange.is_over and (raw := await context.read()) is not _EOF:
                await exchange.handle(ProcessingRequest.FromString(raw))
                # The stream may stay open for hours, and this may be a large body.
                del raw
        except Refused as refused:
            self._metrics.refused.labels(refused.code).inc()
            log.debug("refused", extra=fields(request_id=exchange.request_id, reason=refused.code))
            await context.write(protocol.refusal(refused.status, refused.code, str(refused)))
        except asyncio.CancelledError:
            if not self._is_closing:
                raise
            task.uncancel()
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a ProcessingRequest")
        except (grpc.aio.BaseError, grpc._cython.cygrpc.ExecuteBatchError):
            pass  # Envoy left while we were answering.
        except Exception:
            self._metrics.stream_errors.inc()
            log.exception(
                "a stream failed, so Envoy routes it alone", extra=fields(request_id=exchange.request_id)
            )
            await context.abort(grpc.StatusCode.INTERNAL, "see the router's log")
        finally:
            self.streams.discard(task)
            self.undecided.pop(exchange, None)
            exchange.close()

    async def _open(self, exchange: Exchange, context: Any, first: Any) -> None:
        if first.HasField("protocol_config"):
            exchange.request_mode = first.protocol_config.request_body_mode
            exchange.response_mode = first.protocol_config.response_body_mode
            await exchange.handle(first)
        else:
            await self._open_unstated(exchange, context, first)

    async def _open_unstated(self, exchange: Exchange, context: Any, first: Any) -> None:
        """Older Envoys do not state their modes. In full duplex the body comes without our answer."""
        peer = context.peer()
        is_sure = peer in self._duplex_peers or self._vain_waits.get(peer, 0) >= _WAITS_BEFORE_SURE
        early: asyncio.Future[Any] | None = None
        try:
            if not is_sure and first.HasField("request_headers") and not first.request_headers.end_of_stream:
                early = asyncio.ensure_future(context.read())
                await asyncio.wait([early], timeout=_BODY_WAIT_SECONDS)
                self._note(peer, is_duplex=early.done() and early.result() is not _EOF)
            if peer in self._duplex_peers:
                exchange.request_mode = exchange.response_mode = FULL_DUPLEX
            else:
                is_known = peer in self._vain_waits or not first.HasField("request_headers")
                exchange.request_mode, exchange.response_mode = BUFFERED, NO_BODY if is_known else None
            await exchange.handle(first)
            if early:
                if (raw := await early) is _EOF:
                    exchange.is_over = True
                else:
                    await exchange.handle(ProcessingRequest.FromString(raw))
        finally:
            if early:
                early.cancel()

    def _note(self, peer: str, is_duplex: bool) -> None:
        if is_duplex:
            self._duplex_peers[peer] = None
        else:
            self._vain_waits[peer] = self._vain_waits.get(peer, 0) + 1
        for peers in (self._duplex_peers, self._vain_waits):
            if len(peers) > _MAX_PEERS:
                del peers[next(iter(peers))]
