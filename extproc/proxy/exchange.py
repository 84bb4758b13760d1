"""One request's ext_proc stream as a state machine: a message goes in, and the answers come out.

It does no I/O and has no clock. Once it has all that routing needs, its state is `ROUTING`. The caller then
routes `take_upload()`, and gets the answers from `answer`.

In the buffered mode the proxy keeps the body, and we stay until the response ends. In full duplex the proxy
keeps nothing: every byte that it sends us is lost unless we send it back. So there we leave as soon as the
request has been sent back, and the response never depends on us.
"""

import math
import random
from collections.abc import Awaitable, Callable, Iterable
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from extproc.pipeline.overload import Overload, overload
from extproc.pipeline.request import Answer, AskForTime, Caller, Follower, Head, OwnAnswer, Refused, Upload
from extproc.proxy import protocol
from extproc.proxy.body_budget import SMALL_BODY_BYTES, BodyBudget, Claim
from extproc.proxy.messages import BodyChunk, Headers, ProxyMessage
from extproc.proxy.names import HOLD_MARGIN_SECONDS
from extproc.proxy.protocol import BUFFERED, FULL_DUPLEX, NO_BODY, STREAMED, BodyModes

# At the default share of 1%, audits may read one chunk for each request routed.
_CHUNKS_PER_AUDIT = 100
_MOST_SAVED_CHUNKS = 20_000
Answers = Iterable[bytes]
"""Serialized messages, in the order in which they must be sent."""


class Sampler:
    """Chooses the responses to audit. A chunk costs a message, so it takes fewer when they are long."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._earned = _CHUNKS_PER_AUDIT * share / (1 - share) if share < 1 else math.inf
        self._allowance: float = _MOST_SAVED_CHUNKS

    def takes_next(self) -> bool:
        self._allowance = min(self._allowance + self._earned, _MOST_SAVED_CHUNKS)
        return self._allowance > 0 and random.random() < self._share

    def count_chunk(self) -> None:
        self._allowance -= 1


class Proxy(NamedTuple):
    """What the proxy at the other end of a stream does."""

    modes: BodyModes
    caller: Caller = Caller()
    lets_us_leave: bool = True
    """Envoy carries on after a stream that ends with an OK status. agentgateway fails the response."""


class Handling(NamedTuple):
    """How we treat requests. The defaults change and refuse nothing, as shadow mode must."""

    route: Callable[[Upload, AskForTime], Awaitable[Answer | OwnAnswer]]
    budget: BodyBudget
    headers: frozenset[str]
    """The headers to read."""
    patience_seconds: float
    needs_every_body: Callable[[], bool] = lambda: False
    """Whether a request would be refused if we left its body unread."""
    steers: bool = False
    dropped_headers: tuple[str, ...] = ()
    """Request headers that only we may set. A client's own are removed. `headers` must have them."""
    sampler: Sampler | None = None
    audits_full_duplex: bool = False
    adds_response_headers: bool = False


class State(Enum):
    GATHERING = auto()
    """We wait for the headers, and then for the body."""
    ROUTING = auto()
    FORWARDING = auto()
    """We have answered, and in full duplex the rest of the request is still passing through."""
    FOLLOWING = auto()
    """We wait for the response and its end."""
    OVER = auto()
    """The stream must end with the last of the answers just given."""


class Exchange:
    def __init__(
        self, handling: Handling, proxy: Proxy, waited: float = 0.0, is_behind: bool = False
    ) -> None:
        """`waited` is how long the stream waited for us. `is_behind` says that many others wait too."""
        self.handling = handling
        self.state = State.GATHERING
        self.head = Head("", caller=proxy.caller)
        self.claim = Claim()
        self.follower: Follower | None = None
        self._proxy = proxy
        self._waited, self._backlog_seconds = waited, waited if is_behind else 0.0
        self._subset: frozenset[str] | None = None
        self._to_drop: tuple[str, ...] = ()
        self._is_audited = self._saw_end = False
        self._leaves = proxy.modes.response is None
        """Whether we want to end the stream once the request has been sent on."""
        self._upload: Upload | None = None
        self._phase = "request_headers"
        """The phase of the message that the destination answers."""
        self._chunks: list[bytes] = []
        """In full duplex, the part of the body that we have not sent back."""
        self._received = 0
        self._request_end: str | None = None
        """The phase of the message that ended the request, once it has come."""

    @property
    def carries_bytes(self) -> bool:
        """Whether ending the stream now could lose part of a body."""
        return FULL_DUPLEX in self._proxy.modes

    @property
    def is_uploading(self) -> bool:
        """Whether it has a claim for a body that is still coming."""
        return bool(self.claim.size) and self.state is State.GATHERING

    @property
    def _is_duplex(self) -> bool:
        return self._proxy.modes.request == FULL_DUPLEX

    def receive(self, message: ProxyMessage, now: float) -> Answers:
        """Raises `Refused` for a body that is too large."""
        phase = message.WhichOneof("request")
        if phase == "response_body":
            return self._on_response_body(message.response_body)
        if phase == "response_headers":
            return self._on_response_headers(message, now)
        if message.HasField("metadata_context") and (subset := protocol.read_subset(message)) is not None:
            self._subset = subset
        if phase == "request_headers":
            return self._on_request_headers(message.request_headers, now)
        if phase == "request_body":
            return self._on_request_body(message.request_body, now)
        if phase == "request_trailers":
            return self._on_request_trailers(now)
        return () if phase is None else (protocol.go_on(phase),)

    def give_up_body(self, now: float) -> Answers:
        """The upload is slow, and another request has taken its claim."""
        if self._is_duplex:
            return self._to_route(self._joined(), now, is_unread=True)
        # No answer is due, so we cannot pick. The shipped Envoy checks the body and balances by itself.
        if self.handling.steers and not self.head.caller.is_shipped_envoy:
            raise Refused(408, "slow_upload", "The request body came too slowly. Send it again.")
        self.state = State.OVER
        return (protocol.NOTHING,)

    def take_upload(self) -> Upload:
        """Hands the request over, so that routing alone decides how long its body is kept."""
        upload, self._upload = self._upload, None
        assert upload
        return upload

    def hold(self) -> Answers:
        """The request will wait, and what it waits for bounds its memory. In full duplex no timer runs."""
        self.handling.budget.release(self.claim)
        seconds = self.head.caller.hold_seconds + HOLD_MARGIN_SECONDS
        return () if self._is_duplex else (protocol.more_time(seconds),)

    def answer(self, answer: Answer | OwnAnswer) -> Answers:
        if isinstance(answer, OwnAnswer):
            self.state = State.OVER
            return (protocol.own_answer(answer.body),)
        self.follower, phase, targets = answer.follower, self._phase, ",".join(answer.targets)
        message = protocol.destination(phase, targets) if targets else protocol.go_on(phase)
        if self._to_drop:
            message += protocol.drop_headers(phase, self._to_drop)
        if answer.headers or answer.body is not None:
            message += self._rewrite(answer)
        if answer.is_screened:
            message += protocol.SCREENED
        message += protocol.decision(answer.follower.summary)
        if answer.scores is not None:
            message += protocol.scores(targets, answer.scores)
        self.state = State.FORWARDING
        self._pass_on(self._request_end)
        return chain((message,), self._give_back()) if self._is_duplex else (message,)

    def sent(self) -> None:
        """Call it once the answers have been written. Only then is their memory free."""
        if self.follower:
            self.handling.budget.release(self.claim)

    def stay(self) -> None:
        """The response has begun before we could leave, so we must carry it."""
        self.state = State.FOLLOWING

    def close(self, now: float) -> None:
        self.handling.budget.release(self.claim)
        if self.follower:
            self.follower.end(now, is_detached=self.state is State.OVER and not self._saw_end)

    def _on_request_headers(self, headers: Headers, now: float) -> Answers:
        handling, mode = self.handling, self._proxy.modes.request
        self.head = head = protocol.read_head(headers, handling.headers, self._proxy.caller)
        self._check_size(head.content_length)
        if not head.headers.keys().isdisjoint(handling.dropped_headers):
            self._to_drop = tuple(name for name in handling.dropped_headers if name in head.headers)
            self.head = head._replace(
                headers={k: v for k, v in head.headers.items() if k not in self._to_drop}
            )
        if handling.sampler and head.has_body and (handling.audits_full_duplex or not self.carries_bytes):
            self._is_audited = handling.sampler.takes_next()
        self._leaves |= self.carries_bytes and not (self._is_audited or handling.adds_response_headers)

        # In these modes Envoy has chosen a host before it shows us any of the body.
        if not head.has_body or mode in (NO_BODY, STREAMED):
            self._request_end = "request_headers"
            return self._to_route(b"", now)
        if not self._expect_body(now):
            if not self._is_duplex:
                # Leaving is the one sure way not to be sent the body.
                self._request_end, self._leaves = "request_headers", True
            return self._to_route(b"", now, is_unread=True)
        if self._is_duplex:
            return ()
        # Unless we steer, the destination header may be another picker's, so it stays.
        answer = protocol.AWAIT_BODY if handling.steers else protocol.go_on("request_headers")
        if self._to_drop:
            answer += protocol.drop_headers("request_headers", self._to_drop)
        return (answer,)

    def _expect_body(self, now: float) -> bool:
        """A small body, or a piece of one, fits the stream's window. So it needs no claim until it comes."""
        handling = self.handling
        is_far_behind = overload(self._backlog_seconds, handling.patience_seconds) is Overload.SKIP_BODY
        if is_far_behind and not handling.needs_every_body():
            return False
        size = self.head.content_length or (1 if self._is_duplex else handling.budget.unknown_length)
        if size <= SMALL_BODY_BYTES:
            return handling.budget.make_room(size, now)
        return handling.budget.resize(self.claim, size, now, is_whole=False)

    def _on_request_body(self, chunk: BodyChunk, now: float) -> Answers:
        body, is_last, budget = chunk.body, chunk.end_of_stream, self.handling.budget
        self._received += len(body)
        self._check_size(self._received)
        if self.state is not State.GATHERING:
            if not self._is_duplex:
                return (protocol.go_on("request_body"),)
            self._pass_on("request_body" if is_last else None)
            return protocol.echo("request_body", body, is_last)
        if not self._is_duplex:
            self._phase = self._request_end = "request_body"
            fits = budget.resize(self.claim, len(body), now, is_whole=True)
            return self._to_route(body if fits else b"", now, is_unread=not fits)
        self._chunks.append(body)
        self._request_end = "request_body" if is_last else None
        size = self._received if is_last else max(self._received, self.claim.size)
        if budget.resize(self.claim, size, now, is_last) and not is_last:
            return ()
        return self._to_route(self._joined(), now, is_unread=not is_last)

    def _on_request_trailers(self, now: float) -> Answers:
        if self.state is State.GATHERING and self._is_duplex:
            self._request_end = "request_trailers"
            return self._to_route(self._joined(), now)
        self._pass_on("request_trailers")
        return (protocol.go_on("request_trailers"),)

    def _joined(self) -> bytes:
        body = b"".join(self._chunks)
        self._chunks = [body] if self._chunks else []
        return body

    def _to_route(self, body: bytes, now: float, is_unread: bool = False) -> Answers:
        self.state = State.ROUTING
        self._upload = Upload(
            self.head,
            body,
            now - self._waited,
            self._subset,
            self._backlog_seconds,
            is_unread,
            self._is_audited,
        )
        return ()

    def _pass_on(self, request_end: str | None) -> None:
        if request_end and self.state is State.FORWARDING:
            self.state = State.OVER if self._leaves and self._proxy.lets_us_leave else State.FOLLOWING

    def _rewrite(self, answer: Answer) -> bytes:
        headers, body = answer.headers, answer.body
        self.handling.budget.grow(self.claim, len(body or b""))
        if body is not None and self.head.content_length:
            headers = {**headers, "content-length": str(len(body))}
        if body is not None and self._is_duplex:
            self._chunks, body = [body], None
        return protocol.rewrite(self._phase, headers, body)

    def _give_back(self) -> Answers:
        """In full duplex, the body that we have kept follows the destination."""
        chunks, self._chunks, end = self._chunks, [], self._request_end
        pieces = protocol.echo("request_body", chunks[0], end == "request_body") if chunks else ()
        return chain(pieces, (protocol.go_on(end),)) if end == "request_trailers" else pieces

    def _on_response_headers(self, message: ProxyMessage, now: float) -> Answers:
        self.stay()
        answer = protocol.go_on("response_headers")
        if follower := self.follower:
            if (served := protocol.read_served(message)) and follower.served_by(served, now):
                answer += protocol.decision(follower.summary)
            if self.handling.adds_response_headers:
                answer += protocol.decision_headers(follower.summary)
            status, is_finished = protocol.read_response(message.response_headers)
            follower.responded(status, now)
            if self._proxy.modes == (BUFFERED, NO_BODY):
                if follower.reads_response:
                    answer += protocol.SHOW_RESPONSE
                elif is_finished and self._proxy.lets_us_leave:
                    # Nothing is left to learn, and ending the stream with this answer saves a round trip.
                    self.state, self._saw_end = State.OVER, True
        # In the other modes the proxy would hold back a streamed response, to show it to us whole.
        if self._proxy.modes.response not in (NO_BODY, STREAMED, FULL_DUPLEX) and self._proxy.lets_us_leave:
            self.state = State.OVER
        return (answer,)

    def _on_response_body(self, chunk: BodyChunk) -> Answers:
        body = chunk.body
        if self.follower and self.follower.reads_response and self.handling.sampler:
            self.follower.read_response(body, chunk.end_of_stream)
            self.handling.sampler.count_chunk()
        if self._proxy.modes.response == FULL_DUPLEX:
            return protocol.echo("response_body", body, chunk.end_of_stream)
        return (protocol.go_on("response_body"),)

    def _check_size(self, size: int) -> None:
        if size > (limit := self.handling.budget.max_body_bytes) and self.handling.steers:
            raise Refused(413, "body_too_large", f"The request body is larger than {limit} bytes.")
