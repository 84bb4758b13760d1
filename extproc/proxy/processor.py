"""The ext_proc gRPC method. It carries the messages of each request's stream to and from an `Exchange`."""

import asyncio
import time

import grpc
from google.protobuf.message import DecodeError

from extproc.config.schema import Config
from extproc.logs import fields, log
from extproc.metrics import Metrics
from extproc.proxy import protocol
from extproc.proxy.exchange import Exchange
from extproc.proxy.grpc_stream import Stream, read_message
from extproc.proxy.messages import Message, parse_message
from extproc.proxy.names import EXT_PROC_SERVICE, FALLBACKS_METADATA
from extproc.proxy.open_streams import OpenStreams
from extproc.proxy.protocol import BodyModes
from extproc.proxy.unstated_modes import BODY_WAIT_SECONDS, UnstatedModes
from extproc.routing.request import Incoming, Refused
from extproc.routing.route import Routing
from extproc.routing.sampler import Sampler

_MAX_FALLBACKS = 8


class _Reader:
    """Reads a stream's messages, and can wait a moment for the next one without losing it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._ahead: asyncio.Task[bytes | None] | None = None

    async def next(self) -> Message | None:
        ahead, self._ahead = self._ahead, None
        raw = await (ahead or read_message(self._stream))
        return None if raw is None else parse_message(raw)

    async def comes_within(self, seconds: float) -> bool:
        self._ahead = asyncio.create_task(read_message(self._stream))
        await asyncio.wait([self._ahead], timeout=seconds)
        return self._ahead.done() and self._ahead.result() is not None

    def close(self) -> None:
        if self._ahead:
            self._ahead.cancel()


class Processor:
    def __init__(self, config: Config, routing: Routing, metrics: Metrics, streams: OpenStreams) -> None:
        self._config = config
        self._routing = routing
        self._metrics = metrics
        self._streams = streams
        self._sampler = Sampler(config.audit_share)
        self._unstated = UnstatedModes()

    def handler(self) -> grpc.GenericRpcHandler:
        method = grpc.stream_stream_rpc_method_handler(self._process)
        return grpc.method_handlers_generic_handler(EXT_PROC_SERVICE, {"Process": method})

    async def _process(self, _: object, stream: Stream) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._streams.opened(task)
        reader = _Reader(stream)
        exchange = None
        try:
            if (message := await reader.next()) is None:
                return
            modes = protocol.read_modes(message) or await self._guess_modes(stream.peer(), reader, message)
            exchange = Exchange(self._config, self._sampler, modes, self._fallbacks(stream))
            while message is not None:
                answers = exchange.receive(message, time.monotonic())
                # The stream may stay open for hours, and the message may hold a large body.
                del message
                if isinstance(answers, Incoming):
                    answers = exchange.answer(await self._routing.route(answers))
                    self._streams.decided(task)
                for answer in answers:
                    await stream.write(answer)
                message = None if exchange.is_over else await reader.next()
        except Refused as refused:
            self._metrics.refused.labels(refused.code).inc()
            log.debug("refused", extra=fields(request_id=_request_id(exchange), reason=refused.code))
            await stream.write(protocol.refusal(refused.status, refused.code, str(refused)))
        except asyncio.CancelledError:
            # At shutdown we end with an OK status, after which Envoy carries the response on without us.
            if not self._streams.is_closing:
                raise
            task.uncancel()
        except DecodeError:
            await stream.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a ProcessingRequest")
        except (grpc.aio.BaseError, grpc._cython.cygrpc.ExecuteBatchError):
            pass  # Envoy left while we were answering.
        except Exception:
            self._metrics.stream_errors.inc()
            log.exception(
                "a stream failed, so Envoy routes it alone", extra=fields(request_id=_request_id(exchange))
            )
            await stream.abort(grpc.StatusCode.INTERNAL, "see the router's log")
        finally:
            self._streams.closed(task)
            reader.close()
            if exchange:
                exchange.close(time.monotonic())

    async def _guess_modes(self, peer: str, reader: _Reader, first: Message) -> BodyModes:
        sends_headers = first.HasField("request_headers")
        if sends_headers and not first.request_headers.end_of_stream and not self._unstated.is_sure(peer):
            self._unstated.note(peer, await reader.comes_within(BODY_WAIT_SECONDS))
        return self._unstated.of(peer, sends_headers)

    def _fallbacks(self, stream: Stream) -> int:
        """`ORIGINAL_DST` takes one address, so a list goes only to a proxy that is known to use it."""
        for key, value in stream.invocation_metadata():
            if key == FALLBACKS_METADATA and value.isdecimal():
                return self._config.fallbacks or min(int(value[:2]), _MAX_FALLBACKS)
        return self._config.fallbacks


def _request_id(exchange: Exchange | None) -> str | None:
    return exchange.head.request_id if exchange else None
