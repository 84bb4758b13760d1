"""The ext_proc gRPC method. It carries the messages of each request's stream to and from an `Exchange`.

grpcio never frees an operation that is cancelled or that fails, and an Envoy that is not ours resets nearly
every stream when its response ends. So after a reset we are wary for a while: we shield each late read from
cancellation, and at a stream's end we wait for its reset rather than write to it.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial

import grpc
from google.protobuf.message import DecodeError

from extproc.config.schema import Config
from extproc.logs import fields, log
from extproc.metrics import Metrics
from extproc.pipeline.request import Caller, Refused
from extproc.proxy import names, protocol
from extproc.proxy.body_budget import Claim
from extproc.proxy.exchange import Answers, Exchange, Handling, Proxy, State
from extproc.proxy.messages import parse_message
from extproc.proxy.server.backlog import Backlog
from extproc.proxy.server.grpc_stream import MessageReader, OpenStreams, Stream, UnstatedModes

_METHOD = f"/{names.EXT_PROC_SERVICE}/Process"
_MAX_FALLBACKS = 8
_WARY_STREAMS, _RESET_SECONDS = 1000, 0.05
# Envoy's own gRPC client sends this, and no other proxy does.
_ENVOY_METADATA = "x-envoy-internal"


class Processor:
    """A gRPC handler for the one method."""

    def __init__(
        self, config: Config, handling: Handling, metrics: Metrics, streams: OpenStreams, backlog: Backlog
    ) -> None:
        self._config = config
        self.handling = handling
        """For the streams that open from now on."""
        self._metrics = metrics
        self._streams = streams
        self._backlog = backlog
        self._wary_streams = 0
        self._unstated = UnstatedModes()
        # Unless it traces them, a proxy opens all its streams alike.
        self._handler_for = lru_cache(64)(self._new_handler)

    def service(self, call: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        return self._handler_for(call.invocation_metadata) if call.method == _METHOD else None

    def _new_handler(self, metadata: tuple[tuple[str, str], ...]) -> grpc.RpcMethodHandler:
        caller = _describe_caller(self._config, metadata)
        is_envoy = any(key == _ENVOY_METADATA for key, _ in metadata)

        async def serve(_: object, stream: Stream) -> bytes | None:
            try:
                last = await self._process(stream, caller, is_envoy)
                if last is None and self._wary_streams:
                    self._wary_streams -= 1
                    await asyncio.sleep(_RESET_SECONDS)
            except asyncio.CancelledError:
                self._wary_streams = _WARY_STREAMS * (self._config.transport == "grpcio")
                raise
            if last and last is not protocol.NOTHING and not is_envoy:
                await stream.write(last)
            return (last or protocol.NOTHING) if is_envoy else None

        # A unary handler may write too, and gRPC sends its result and the status in one write. With any gap
        # between the two, Envoy could send us the start of a quick response, and would lose it.
        return (grpc.stream_unary_rpc_method_handler if is_envoy else grpc.stream_stream_rpc_method_handler)(
            serve
        )

    async def _process(self, stream: Stream, caller: Caller, is_envoy: bool) -> bytes | None:
        """Returns the last answer if we are the side that ends the stream."""
        task = asyncio.current_task()
        assert task is not None
        waited = self._backlog.wait_of_new_stream(self._streams.is_deciding(), time.monotonic())
        is_behind = self._backlog.is_behind
        self._streams.opened(task)
        reader = MessageReader(stream)
        exchange = None
        try:
            while True:
                if exchange and exchange.is_uploading and await _is_evicted(reader, exchange.claim):
                    self._metrics.slow_uploads.inc()
                    answers = exchange.give_up_body(time.monotonic())
                elif isinstance(raw := await reader.next(), bytes):
                    message = parse_message(raw)
                    if exchange is None:
                        modes = protocol.read_modes(message) or await self._unstated.of(
                            stream.peer(), reader, message
                        )
                        proxy = Proxy(modes, caller, lets_us_leave=is_envoy or modes.response is None)
                        if caller.is_shipped_envoy:
                            self._backlog.note_wait(waited, time.monotonic())
                        exchange = Exchange(self.handling, proxy, waited, is_behind)
                    answers = exchange.receive(message, time.monotonic())
                    # The stream may stay open for hours, and the message may hold a large body.
                    del raw, message
                else:
                    break
                if exchange.state is State.ROUTING:
                    answers = exchange.answer(
                        await exchange.handling.route(exchange.take_upload(), _Grant(stream, exchange))
                    )
                    self._streams.decided(task)
                if type(answers) is tuple and len(answers) == 1 and exchange.state is not State.OVER:
                    await stream.write(answers[0])
                elif last := await _send(stream, reader, exchange, answers):
                    return last
                del answers
                exchange.sent()
                if self._wary_streams and exchange.state is State.FOLLOWING:
                    reader.read_ahead()
        except Refused as refused:
            return self._refusal(refused, exchange)
        except asyncio.CancelledError:
            if exchange and exchange.follower and exchange.follower.failure and not task.uncancel():
                return self._refusal(exchange.follower.failure, exchange)
            if not self._streams.is_closing:
                raise
            task.uncancel()
            # After an OK status Envoy carries on without us, and would hide the bytes that it had sent us.
            if exchange is None or exchange.carries_bytes:
                await stream.abort(grpc.StatusCode.UNAVAILABLE, "the router is stopping")
            return protocol.NOTHING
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
            if exchange:
                exchange.close(time.monotonic())
        return None

    def _refusal(self, refused: Refused, exchange: Exchange | None) -> bytes:
        self._metrics.refused.labels(refused.code).inc()
        log.debug("refused", extra=fields(request_id=_request_id(exchange), reason=refused.code))
        return protocol.refusal(refused, time.monotonic())


def _describe_caller(config: Config, metadata: Iterable[tuple[str, str]]) -> Caller:
    """A proxy gets a fallback list, and has requests held, only if it or the config says that it can."""
    fallbacks, hold_seconds = config.fallbacks, config.queue.proxy_hold_seconds or 0.0
    trace_context, is_shipped_envoy, limits_retries = {}, False, False
    for key, value in metadata:
        if key == names.FALLBACKS_METADATA and value.isdecimal():
            fallbacks = fallbacks or min(int(value[:2]), _MAX_FALLBACKS)
            # Only the shipped config sends this.
            is_shipped_envoy = True
        elif key == names.RETRY_LIMIT_METADATA:
            limits_retries = True
        elif key == names.HOLD_METADATA:
            with suppress(ValueError):
                hold_seconds = max(0.0, float(value))
        elif key in names.TRACE_HEADERS:
            trace_context[key] = value
    return Caller(fallbacks, hold_seconds, trace_context, is_shipped_envoy, limits_retries)


async def _is_evicted(reader: MessageReader, claim: Claim) -> bool:
    """Waits for the next message, or until another request takes the claim."""
    evicted: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
    claim.on_evicted = partial(evicted.set_result, None)
    try:
        await asyncio.wait([reader.read_ahead(), evicted], return_when=asyncio.FIRST_COMPLETED)
    finally:
        claim.on_evicted = None
    return evicted.done()


class _Grant:
    """Envoy grants more time only once for a message, so the queue and a prefill share one grant."""

    def __init__(self, stream: Stream, exchange: Exchange) -> None:
        self._stream, self._exchange = stream, exchange
        self._ends_at: float | None = None

    async def __call__(self) -> float:
        if self._ends_at is None:
            self._ends_at = time.monotonic() + self._exchange.head.caller.hold_seconds
            for answer in self._exchange.hold():
                await self._stream.write(answer)
        return self._ends_at


async def _send(stream: Stream, reader: MessageReader, exchange: Exchange, answers: Answers) -> bytes | None:
    """Writes the answers. If the exchange is over, it returns the last one instead of writing it."""
    last = None
    for answer in answers:
        if last:
            if exchange.state is State.OVER:
                reader.read_ahead()
            await stream.write(last)
        last = answer
    # An engine may answer before it has the whole body, as it does with a 401.
    if exchange.state is State.OVER and reader.has_message:
        exchange.stay()
    if exchange.state is State.OVER:
        return last
    if last:
        await stream.write(last)
    return None


def _request_id(exchange: Exchange | None) -> str | None:
    return exchange.head.request_id if exchange else None
