"""One request's ext_proc stream as a state machine: a message goes in, and the answers come out.

It does no I/O and has no clock. Once it has all that routing needs, `receive` returns the request in place of
answers. The caller routes it, and gets the answers from `answer`.

In the buffered mode the proxy keeps the body, and we stay until the response ends. In full duplex the proxy
keeps nothing: every byte that it sends us is lost unless we send it back. So there we leave as soon as the
request has been sent back, and the response never depends on us.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from extproc.config.schema import Config
from extproc.proxy import protocol
from extproc.proxy.body_budget import SMALL_BODY_BYTES, BodyBudget, Claim
from extproc.proxy.messages import BodyChunk, Headers, ProxyMessage
from extproc.proxy.names import HOLD_MARGIN_SECONDS
from extproc.proxy.protocol import BUFFERED, FULL_DUPLEX, NO_BODY, STREAMED, BodyModes
from extproc.routing.insight.shadow import ShadowRoute
from extproc.routing.request import Incoming, OwnAnswer, Refused, RequestHead, Rewrite
from extproc.routing.routed import Route
from extproc.routing.sampler import Sampler

Answers = Iterable[bytes]
"""Serialized messages, in the order in which they must be sent."""


@dataclass(frozen=True, slots=True)
class Proxy:
    """What the proxy at the other end of a stream does."""

    modes: BodyModes
    fallbacks: int = 0
    hold_seconds: float = 0.0
    trace_context: dict[str, str] | None = None
    lets_us_leave: bool = True
    """Envoy carries on after a stream that ends with an OK status. agentgateway fails the response."""
    balances_alone: bool = False
    """Whether it is known to pick engines by itself while we are away."""


class ExchangeContext(NamedTuple):
    """What all exchanges share."""

    config: Config
    sampler: Sampler
    budget: BodyBudget
    other_headers: frozenset[str] = frozenset()
    is_shadow: Callable[[], bool] = lambda: False
    dropped_headers: tuple[str, ...] = ()
    """Request headers that only we may set. A client's own are removed. `other_headers` must have them."""


class Exchange:
    def __init__(
        self, context: ExchangeContext, proxy: Proxy, waited: float = 0.0, is_behind: bool = False
    ) -> None:
        """`waited` is how long the stream waited for us. `is_behind` says that many others wait too."""
        self._config, self._sampler, self._budget, self._other_headers, is_shadow, self._dropped = context
        self._is_shadow = is_shadow()
        self._adds_headers = self._config.response_headers and not self._is_shadow
        self._modes = proxy.modes
        self._waited = waited
        self._is_behind = is_behind
        self._route: Route | ShadowRoute | None = None
        self._is_audited = False
        self._to_drop: tuple[str, ...] = ()
        self._phase = ""
        """The phase of the message that the destination answers."""
        self._chunks: list[bytes] = []
        """In full duplex, the part of the body that we have not sent back."""
        self._received = 0
        self.claim = Claim()
        self._ends_with_trailers = False
        self._has_whole_request = False
        self._may_leave = proxy.lets_us_leave
        self._wants_to_leave = proxy.modes.response is None
        self.head = RequestHead(
            fallbacks=proxy.fallbacks,
            hold_seconds=proxy.hold_seconds,
            trace_context=proxy.trace_context,
            is_shipped_envoy=proxy.balances_alone,
        )
        self.is_over = False
        """Whether the stream must end with the last of the answers just given."""

    @property
    def carries_bytes(self) -> bool:
        """Whether ending the stream now could lose part of a body."""
        return FULL_DUPLEX in self._modes

    @property
    def is_uploading(self) -> bool:
        """Whether it has a claim for a body that is still coming."""
        return bool(self.claim.size) and not self._phase

    @property
    def failure(self) -> Refused | None:
        """Routing may give up on a request that it has sent on. It then cancels the stream's task."""
        return self._route.failure if isinstance(self._route, Route) else None

    def receive(self, message: ProxyMessage, now: float) -> Answers | Incoming:
        """Raises `Refused` for a body that is too large."""
        phase = message.WhichOneof("request")
        if phase == "response_body":
            return self._on_response_body(message.response_body)
        if phase == "response_headers":
            return self._on_response_headers(message, now)
        if message.HasField("metadata_context") and (subset := protocol.read_subset(message)) is not None:
            self.head.subset = subset
        if phase == "request_headers":
            return self._on_request_headers(message.request_headers, now)
        if phase == "request_body":
            return self._on_request_body(message.request_body, now)
        if phase == "request_trailers":
            return self._on_request_trailers(now)
        return () if phase is None else (protocol.go_on(phase),)

    def give_up_body(self, now: float) -> Answers | Incoming:
        """The upload is slow, and another request has taken its claim."""
        if self._modes.request == FULL_DUPLEX:
            self._chunks = [b"".join(self._chunks)] if self._chunks else []
            return self._to_route("request_headers", b"".join(self._chunks), now, is_unread=True)
        # No answer is due, so we cannot pick. The shipped Envoy checks the body and balances by itself.
        if not (self.head.is_shipped_envoy or self._is_shadow):
            raise Refused(408, "slow_upload", "The request body came too slowly. Send it again.")
        self.is_over = True
        return (protocol.NOTHING,)

    def answer(self, route: Route | ShadowRoute | OwnAnswer) -> Answers:
        """Takes the outcome of routing the request that `receive` returned."""
        if isinstance(route, OwnAnswer):
            self.is_over = True
            return (protocol.own_answer(route.body),)
        self._route = route
        targets = ",".join(route.targets)
        answer = (
            protocol.destination(self._phase, targets, tuple(route.headers.items()))
            if targets
            else protocol.go_on(self._phase)
        )
        if self._to_drop:
            answer += protocol.drop_headers(self._phase, self._to_drop)
        if route.is_screened:
            answer += protocol.SCREENED
        if route.rewrite:
            answer += self._rewrite(route.rewrite)
        answer += protocol.decision(route.summary)
        if route.scores is not None:
            answer += protocol.scores(targets, route.scores)
        self._leave_if_done()
        return chain((answer,), self._give_back()) if self._modes.request == FULL_DUPLEX else (answer,)

    def _rewrite(self, rewrite: Rewrite) -> bytes:
        headers, body = rewrite.headers, rewrite.body
        # The route lives as long as the response does, and must not keep the body for that long.
        rewrite.body = None
        if body is not None and self.head.content_length:
            headers = {**headers, "content-length": str(len(body))}
        if body is not None and self._modes.request == FULL_DUPLEX:
            self._chunks, body = [body], None
        return protocol.rewrite(self._phase, headers, body)

    def _give_back(self) -> Answers:
        """In full duplex, the body that we have kept follows the destination."""
        if not self._ends_with_trailers:
            chunks, self._chunks = self._chunks, []
            return protocol.echo("request_body", chunks[0], self._has_whole_request) if chunks else ()
        body = self._chunks.pop()
        pieces = protocol.echo("request_body", body, False) if body else ()
        return chain(pieces, (protocol.go_on("request_trailers"),))

    def hold(self, seconds: float) -> Answers:
        """The request will wait. In full duplex no timer runs, and we must keep the body."""
        if self._modes.request == FULL_DUPLEX:
            return ()
        # In direct disaggregation routing keeps the body too, to send it to the prefill engine.
        if self._config.disaggregation != "direct":
            self._release_body()
        return (protocol.more_time(seconds + HOLD_MARGIN_SECONDS),)

    def sent(self) -> None:
        """Call it once the answers have been written. Only then is their memory free."""
        if self._route:
            self._release_body()

    def _release_body(self) -> None:
        self._budget.release(self.claim)

    def stay(self) -> None:
        """The response has begun before we could leave, so we must carry it."""
        self.is_over = self._may_leave = False

    def close(self, now: float) -> None:
        self._release_body()
        if self._route:
            if self.is_over:
                self._route.detach(now)
            self._route.end(now)

    def _on_request_headers(self, headers: Headers, now: float) -> Answers | Incoming:
        config, request_mode = self._config, self._modes.request
        protocol.read_head(headers, self.head, self._other_headers)
        self.head.has_body = not headers.end_of_stream
        self._check_size(self.head.content_length)
        if self.head.others and not self._is_shadow:
            self._to_drop = tuple(
                name for name in self._dropped if self.head.others.pop(name, None) is not None
            )
        # Reading a response in full duplex ties it to us, so there it takes an explicit `audit_share`.
        may_audit = not self.carries_bytes or "audit_share" in config.model_fields_set
        if may_audit and not (headers.end_of_stream or self._is_shadow):
            self._is_audited = self._sampler.takes_next()
        self._wants_to_leave |= self.carries_bytes and not (self._is_audited or self._adds_headers)

        # In these modes Envoy has chosen a host before it shows us any of the body.
        if headers.end_of_stream or request_mode in (NO_BODY, STREAMED):
            self._has_whole_request = True
            return self._to_route("request_headers", b"", now)
        is_far_behind = self._is_behind and self._waited > 1.5 * config.patience_seconds
        # A direct pool refuses a request whose body it has not read, so there a late read is better.
        if (is_far_behind and config.disaggregation != "direct") or not self._expect_body(now):
            # In the buffered mode, leaving is the one sure way not to be sent the body.
            self._has_whole_request = request_mode != FULL_DUPLEX
            self._wants_to_leave |= self._has_whole_request
            return self._to_route("request_headers", b"", now, is_unread=True)
        if request_mode == FULL_DUPLEX:
            return ()
        # In shadow mode the destination header may be another picker's, so it stays.
        answer = protocol.go_on("request_headers") if self._is_shadow else protocol.AWAIT_BODY
        return (
            answer + protocol.drop_headers("request_headers", self._to_drop) if self._to_drop else answer,
        )

    def _expect_body(self, now: float) -> bool:
        """A small body, or a piece of one, fits the stream's window. So it needs no claim until it comes."""
        size = self.head.content_length or (
            1 if self._modes.request == FULL_DUPLEX else self._budget.unknown_length
        )
        if size <= SMALL_BODY_BYTES:
            return self._budget.make_room(size, now)
        return self._claim(size, now, is_whole=False)

    def _on_request_body(self, chunk: BodyChunk, now: float) -> Answers | Incoming:
        body = chunk.body
        self._received += len(body)
        self._check_size(self._received)
        if self._modes.request != FULL_DUPLEX:
            if self._route:
                return (protocol.go_on("request_body"),)
            self._has_whole_request = True
            fits = self._claim(len(body), now, is_whole=True)
            return self._to_route("request_body", body if fits else b"", now, is_unread=not fits)
        self._has_whole_request = chunk.end_of_stream
        if self._route:
            self._leave_if_done()
            return protocol.echo("request_body", body, chunk.end_of_stream)
        self._chunks.append(body)
        size = self._received if chunk.end_of_stream else max(self._received, self.claim.size)
        fits = self._claim(size, now, chunk.end_of_stream)
        if fits and not chunk.end_of_stream:
            return ()
        self._chunks = [b"".join(self._chunks)]
        return self._to_route("request_headers", self._chunks[0], now, is_unread=not chunk.end_of_stream)

    def _on_request_trailers(self, now: float) -> Answers | Incoming:
        self._has_whole_request = True
        if self._route or self._modes.request != FULL_DUPLEX:
            self._leave_if_done()
            return (protocol.go_on("request_trailers"),)
        self._chunks, self._ends_with_trailers = [b"".join(self._chunks)], True
        return self._to_route("request_headers", self._chunks[0], now)

    def _to_route(self, phase: str, body: bytes, now: float, is_unread: bool = False) -> Incoming:
        self._phase = phase
        return Incoming(
            self.head,
            body,
            now - self._waited,
            self._is_audited,
            self._is_shadow,
            is_unread=is_unread,
            is_behind=self._is_behind,
        )

    def _leave_if_done(self) -> None:
        self.is_over = (
            bool(self._route) and self._has_whole_request and self._wants_to_leave and self._may_leave
        )

    def _on_response_headers(self, message: ProxyMessage, now: float) -> Answers:
        self.stay()
        answer = protocol.go_on("response_headers")
        if route := self._route:
            if (served := protocol.read_served(message)) and route.served_by(served, now):
                answer += protocol.decision(route.summary)
            if self._adds_headers:
                answer += protocol.decision_headers(route.summary)
            route.responded(protocol.read_status(message.response_headers), now)
            if route.reads_response and self._modes == (BUFFERED, NO_BODY):
                answer += protocol.SHOW_RESPONSE
        return (answer,)

    def _on_response_body(self, chunk: BodyChunk) -> Answers:
        body = chunk.body
        if self._route and self._route.reads_response:
            self._route.read_response(body, chunk.end_of_stream)
            self._sampler.count_chunk()
        if self._modes.response == FULL_DUPLEX:
            return protocol.echo("response_body", body, chunk.end_of_stream)
        return (protocol.go_on("response_body"),)

    def _claim(self, size: int, now: float, is_whole: bool) -> bool:
        return size <= self._config.max_body_bytes and self._budget.resize(self.claim, size, now, is_whole)

    def _check_size(self, size: int) -> None:
        if size > self._config.max_body_bytes and not self._is_shadow:
            limit = int(self._config.max_body_bytes)
            raise Refused(413, "body_too_large", f"The request body is larger than {limit} bytes.")
