"""One request's ext_proc stream as a state machine: a message goes in, and the answers come out.

It does no I/O and has no clock. Once it has all that routing needs, `receive` returns the request in place of
answers. The caller routes it, and gets the answers from `answer`.
"""

from collections.abc import Iterable
from itertools import chain

from extproc.config.schema import Config
from extproc.proxy import protocol
from extproc.proxy.messages import BodyChunk, Headers, Message
from extproc.proxy.protocol import FULL_DUPLEX, NO_BODY, STREAMED, BodyModes
from extproc.routing.request import Incoming, Refused, RequestHead
from extproc.routing.routed import Route
from extproc.routing.sampler import Sampler

Answers = Iterable[bytes]
"""Serialized messages, in the order in which they must be sent."""


class Exchange:
    def __init__(self, config: Config, sampler: Sampler, modes: BodyModes, fallbacks: int) -> None:
        self._config = config
        self._sampler = sampler
        self._modes = modes
        self._route: Route | None = None
        self._is_audited = False
        self._phase = ""
        """The phase of the message that the destination answers."""
        self._chunks = bytearray()
        """In full duplex, the body so far."""
        self._after_destination: Answers = ()
        self.head = RequestHead(fallbacks=fallbacks)
        self.is_over = False
        """Whether the caller should close the stream once it has sent the answers."""

    def receive(self, message: Message, now: float) -> Answers | Incoming:
        """Raises `Refused` for a body that is too large."""
        phase = message.WhichOneof("request")
        if message.HasField("metadata_context") and (subset := protocol.read_subset(message)) is not None:
            self.head.subset = subset
        if phase == "request_headers":
            return self._on_request_headers(message.request_headers, now)
        if phase == "request_body":
            return self._on_request_body(message.request_body, now)
        if phase == "response_headers":
            return self._on_response_headers(message, now)
        if phase == "response_body":
            return self._on_response_body(message.response_body)
        if phase == "request_trailers" and self._route is None and self._modes.request == FULL_DUPLEX:
            return self._end_duplex_body(now, has_trailers=True)
        return () if phase is None else (protocol.go_on(phase),)

    def answer(self, route: Route) -> Answers:
        """Takes the route of the request that `receive` returned."""
        self._route = route
        targets = ",".join(route.targets)
        answer = protocol.destination(self._phase, targets, tuple(route.headers.items()))
        answer += protocol.decision(route.endpoint.address, route.cached_tokens, route.outcome)
        if route.scores is not None:
            answer += protocol.scores(targets, route.scores)
        # We could not answer the response's messages in the right form. Closing lets it pass untouched.
        self.is_over = self._modes.response is None
        rest, self._after_destination = self._after_destination, ()
        return chain((answer,), rest)

    def close(self, now: float) -> None:
        if self._route:
            self._route.end(now)

    def _on_request_headers(self, headers: Headers, now: float) -> Answers | Incoming:
        request_mode, response_mode = self._modes
        protocol.read_head(headers, self.head)
        self._check_size(self.head.content_length)
        # In these modes Envoy has chosen a host before it shows us any of the body.
        if headers.end_of_stream or request_mode in (NO_BODY, STREAMED):
            return self._to_route("request_headers", b"", now)
        self._is_audited = self._sampler.takes_next()
        if request_mode == FULL_DUPLEX:
            return ()
        if self._is_audited and response_mode == NO_BODY:
            return (protocol.AWAIT_BODY + protocol.show_response(request_mode, NO_BODY),)
        return (protocol.AWAIT_BODY,)

    def _on_request_body(self, chunk: BodyChunk, now: float) -> Answers | Incoming:
        if self._modes.request == FULL_DUPLEX:
            self._chunks += chunk.body
            self._check_size(len(self._chunks))
            return self._end_duplex_body(now, has_trailers=False) if chunk.end_of_stream else ()
        if self._route is None:
            return self._to_route("request_body", chunk.body, now)
        return (protocol.go_on("request_body"),)

    def _end_duplex_body(self, now: float, has_trailers: bool) -> Incoming:
        body, self._chunks = bytes(self._chunks), bytearray()
        if has_trailers:
            pieces = protocol.echo("request_body", body, False) if body else ()
            self._after_destination = chain(pieces, (protocol.go_on("request_trailers"),))
        else:
            self._after_destination = protocol.echo("request_body", body, True)
        return self._to_route("request_headers", body, now)

    def _to_route(self, phase: str, body: bytes, now: float) -> Incoming:
        self._check_size(len(body))
        self._phase = phase
        return Incoming(self.head, body, now, self._is_audited)

    def _on_response_headers(self, message: Message, now: float) -> Answers:
        answer = protocol.go_on("response_headers")
        if route := self._route:
            if (served := protocol.read_served(message)) and route.served_by(served, now):
                answer += protocol.decision(route.endpoint.address, route.cached_tokens, route.outcome)
            if self._config.response_headers:
                answer += protocol.decision_headers(
                    route.endpoint.address, route.cached_tokens, route.outcome
                )
            route.responded(protocol.read_status(message.response_headers))
            if (
                route.reads_response
                and self._modes.response == NO_BODY
                and self._modes.request != FULL_DUPLEX
            ):
                answer += protocol.show_response(self._modes.request, STREAMED)
        return (answer,)

    def _on_response_body(self, chunk: BodyChunk) -> Answers:
        body = chunk.body
        if self._route and self._route.reads_response:
            self._route.read_response(body, chunk.end_of_stream)
            self._sampler.count_chunk()
        if self._modes.response == FULL_DUPLEX:
            return protocol.echo("response_body", body, chunk.end_of_stream)
        return (protocol.go_on("response_body"),)

    def _check_size(self, size: int) -> None:
        if size > self._config.max_body_bytes:
            limit = int(self._config.max_body_bytes)
            raise Refused(413, "body_too_large", f"The request body is larger than {limit} bytes.")
