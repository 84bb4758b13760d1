"""One request's ext_proc stream, from its headers until Envoy ends it with the response."""

import time
from typing import TYPE_CHECKING, Any

from extproc.fleet.audits import Prediction, UsageReader
from extproc.proxy import protocol
from extproc.proxy.protocol import BUFFERED, FULL_DUPLEX, NO_BODY, STREAMED, RequestHead
from extproc.routing.picker import Pick, Refused

if TYPE_CHECKING:
    from extproc.proxy.processor import Processor


class Exchange:
    # Most streams leave these as they are.
    request_mode = BUFFERED
    response_mode: int | None = NO_BODY
    """None where the proxy has not told and we could not find out."""
    is_over = False
    _head = RequestHead()
    _subset: frozenset[str] | None = None
    _pick: Pick | None = None
    _is_sampled = False
    _prediction: Prediction | None = None
    _usage: UsageReader | None = None
    _body: bytearray | None = None

    def __init__(self, processor: "Processor", context: Any) -> None:
        self._processor = processor
        self._config = processor.config
        self._picker = processor.picker
        self._context = context

    async def handle(self, message: Any) -> None:
        phase = message.WhichOneof("request")
        if message.HasField("metadata_context") and (subset := protocol.read_subset(message)) is not None:
            self._subset = subset
        if phase == "request_headers":
            await self._on_request_headers(message.request_headers)
        elif phase == "request_body":
            await self._on_request_body(message.request_body)
        elif phase == "response_headers":
            await self._on_response_headers(message)
        elif phase == "response_body":
            await self._on_response_body(message.response_body)
        elif phase is not None:
            if phase == "request_trailers" and self._pick is None and self.request_mode == FULL_DUPLEX:
                await self._pick_and_echo(ends_stream=False)
            await self._context.write(protocol.go_on(phase))

    def close(self) -> None:
        if pick := self._pick:
            self._picker.release(pick)
            self._finish_audit(is_whole=False)

    async def _on_request_headers(self, headers: Any) -> None:
        self._head = protocol.read_head(headers)
        self._check_size(self._head.content_length)
        # In the other modes Envoy has chosen a host before it shows us any of the body.
        if headers.end_of_stream or self.request_mode in (NO_BODY, STREAMED):
            await self._route("request_headers", b"")
            return
        self._is_sampled = self._processor.sampler.takes_next()
        if self.request_mode != FULL_DUPLEX:
            answer = protocol.AWAIT_BODY
            if self._is_sampled and self.response_mode == NO_BODY:
                answer += protocol.show_response(self.request_mode, NO_BODY)
            await self._context.write(answer)

    async def _on_request_body(self, body: Any) -> None:
        if self.request_mode == FULL_DUPLEX:
            if self._body is None:
                self._body = bytearray()
            self._body += body.body
            self._check_size(len(self._body))
            if body.end_of_stream:
                await self._pick_and_echo(ends_stream=True)
        elif self._pick is None:
            await self._route("request_body", body.body)
        else:
            await self._context.write(protocol.go_on("request_body"))

    async def _pick_and_echo(self, ends_stream: bool) -> None:
        body, self._body = bytes(self._body or b""), None
        await self._route("request_headers", body)
        for piece in protocol.echo("request_body", body, ends_stream) if body or ends_stream else ():
            await self._context.write(piece)

    async def _route(self, phase: str, body: bytes) -> None:
        started = time.perf_counter()
        config, picker, head = self._config, self._picker, self._head
        self._check_size(len(body))
        prepared = await self._processor.preparer.prepare(
            head.path, body, config.deadline_seconds, head.compressed, head.request_id
        )
        decision = picker.decide(prepared, len(body), self._subset)
        pick = self._pick = picker.book(prepared, decision)

        targets, rank = picker.targets(decision, self._processor.fallbacks(self._context))
        answer = protocol.destination(phase, targets, rank)
        answer += protocol.decision(pick.endpoint.address, pick.cached_tokens, pick.outcome)
        if config.score_metadata and prepared.request:
            answer += protocol.scores(targets, picker.scores(decision))
        if self._is_sampled:
            self._prediction = picker.predict(pick, decision)
        if "," not in targets:
            pick.decision = None
        picker.count(pick, decision, prepared, time.perf_counter() - started, head.request_id)
        await self._context.write(answer)
        self._processor.undecided.pop(self, None)
        # We could not answer the response's messages in the right form; closing lets it pass untouched.
        self.is_over = self.response_mode is None

    async def _on_response_headers(self, message: Any) -> None:
        answer = protocol.go_on("response_headers")
        if pick := self._pick:
            if (served := protocol.read_served(message)) and served != pick.endpoint.target:
                self._prediction = None
                if self._picker.move(pick, served):
                    answer += protocol.decision(pick.endpoint.address, pick.cached_tokens, pick.outcome)
            pick.decision = None
            if self._config.response_headers:
                answer += protocol.decision_headers(pick.endpoint.address, pick.cached_tokens, pick.outcome)
        if self._prediction and protocol.read_status(message.response_headers) == "200":
            self._usage = UsageReader()
            if self.response_mode == NO_BODY and self.request_mode != FULL_DUPLEX:
                answer += protocol.show_response(self.request_mode, STREAMED)
        await self._context.write(answer)

    async def _on_response_body(self, body: Any) -> None:
        chunk = body.body
        # Before we answer: Envoy resets the stream on our last answer, which may cancel the write.
        if self._usage:
            self._usage.feed(chunk)
            self._processor.sampler.count_chunk()
            if body.end_of_stream:
                self._finish_audit(is_whole=True)
        if self.response_mode == FULL_DUPLEX:
            for piece in protocol.echo("response_body", chunk, body.end_of_stream):
                await self._context.write(piece)
        else:
            await self._context.write(protocol.go_on("response_body"))

    def _finish_audit(self, is_whole: bool) -> None:
        reader, self._usage = self._usage, None
        if reader and self._pick and self._prediction and ((usage := reader.usage()) or is_whole):
            self._pick.endpoint.audits.add(self._prediction, usage, self._head.request_id)

    def _check_size(self, size: int) -> None:
        if size > self._config.max_body_bytes:
            limit = int(self._config.max_body_bytes)
            raise Refused(413, "body_too_large", f"The request body is larger than {limit} bytes.")

    @property
    def request_id(self) -> str | None:
        return self._head.request_id
