"""What passes between the proxy and the steps of a request. All of it is frozen."""

from collections.abc import Awaitable, Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

import scorer
from extproc.config.schema import EngineKind
from extproc.engines.body import Changes
from extproc.fleet.counters import SCORED
from extproc.fleet.endpoint import Version
from scorer.prompts import Api, Body
from scorer.prompts.shape import Shape

RETRIED_STATUSES_HEADER = "x-envoy-retriable-status-codes"
MAX_RETRIES_HEADER = "x-envoy-max-retries"
NO_HEADERS: Mapping[str, str] = MappingProxyType({})
# The load of a request that has no token ids is estimated from the size of its body.
_BYTES_PER_TOKEN = 4
_MAX_UNSCORED_TOKENS = 32_000
_WITHOUT_COMPUTE = ("tokenize", "/count_tokens", "/input_tokens", "render", "/cancel", "_adapter", "_request")
_HASHED_TOKENS = 64

AskForTime = Callable[[], Awaitable[float]]
"""Tells the proxy that the answer will be late, and returns the time by which it must come."""


class Refused(Exception):
    """The router answers the client itself. `code` is also a metric label, and `cause` is llm-d's word."""

    def __init__(self, status: int, code: str, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.cause = cause
        self.arrival: Arrival | None = None


def no_endpoint() -> Refused:
    message = "No endpoint is ready to serve this model. Try again shortly."
    return Refused(503, "no_endpoint", message, "rejected-no-endpoints")


def overloaded(why: str, cause: str = "rejected-saturated") -> Refused:
    return Refused(429, "overloaded", f"{why} Try again shortly.", cause)


def no_memory() -> Refused:
    return overloaded("The router has no memory for this request.")


class Caller(NamedTuple):
    """What the proxy can do for a request."""

    fallbacks: int = 0
    """How many endpoints it can retry on."""
    hold_seconds: float = 0.0
    trace_context: Mapping[str, str] = NO_HEADERS
    """Its own trace context, which wins over the client's."""
    is_shipped_envoy: bool = False
    """Whether it has our bootstrap, with its `paths`, its guards and its own balancing."""
    limits_retries: bool = False
    """Whether it tries our targets in turn, and stops where `MAX_RETRIES_HEADER` says."""


class Head(NamedTuple):
    path: str
    headers: Mapping[str, str] = NO_HEADERS
    """Only those that some step reads. They include credentials, so never log them."""
    method: str = "POST"
    content_length: int = 0
    has_body: bool = False
    caller: Caller = Caller()

    @property
    def authorization(self) -> str | None:
        return self.headers.get("authorization")

    @property
    def request_id(self) -> str | None:
        return self.headers.get("x-request-id")

    @property
    def is_compressed(self) -> bool:
        return self.headers.get("content-encoding", "").lower() not in ("", "identity")


READ_HEADERS = frozenset(
    ("authorization", "content-encoding", "content-type", "x-request-id", "x-session-id")
)


class Upload(NamedTuple):
    """A request as the proxy has handed it over."""

    head: Head
    body: bytes
    arrived_at: float
    """When the whole body had come, less the time that its stream waited for us, on the monotonic clock."""
    subset: frozenset[str] | None = None
    """The only addresses that the proxy allows."""
    backlog_seconds: float = 0.0
    """How long it waited for us, if many other requests wait too."""
    is_unread: bool = False
    """The router has no memory or time for the body, so `body` is only its start, or empty."""
    is_audited: bool = False


class Arrival(NamedTuple):
    """The little of a request that is kept until its first token."""

    at: float
    name: str | None
    tenant: str
    priority: int
    request_id: str | None


class Choice(NamedTuple):
    """The model and the version that a request gets, where its name stands for several."""

    name: str | None
    """As the client sent it."""
    target: str | None
    version: Version | None
    rule: str = ""
    """The name as the config has it. This and `reason` are metric labels."""
    reason: str = ""
    key: int | None = None
    """Where the table of conversations keeps the choice."""


class Request(NamedTuple):
    """All that was read from an upload. It has either token ids, or the problem that prevented them."""

    head: Head
    arrived_at: float
    is_audited: bool
    api: Api | None
    raw: bytes
    size: int
    is_unread: bool
    is_whole: bool
    """Whether we have seen the whole body."""
    body: Body | None
    name: str | None
    """The model, as the client named it or as it is rewritten."""
    is_model_unread: bool
    """Whether the body may name a model that we have not seen."""
    tokens: scorer.Request | None
    problem: scorer.Unscorable | None
    problem_by_kind: Mapping[EngineKind, scorer.Unscorable]
    """In a pool of several kinds of engine, why some of them have no token ids."""
    read_seconds: float
    conversation: int | None
    """A hash of its leading messages, or of its session and model."""
    session: bytes | None
    ends_session: bool
    stored_id: str | None
    """The stored response that it reads, cancels or continues."""
    session_id: str | None
    """An id of our making, by which an engine's events tell which request an image belongs to."""
    tenant: str
    priority: int
    deadlines: tuple[float, float]
    """Its TTFT target and its time to live, in seconds."""
    edits: Changes
    """What must change in the body: a rewritten name, and what no client may set."""
    refusal: Refused | None
    can_split: bool
    must_stay_whole: bool
    """Whether a split would lose part of the answer, also where a decoder cannot serve alone."""
    shape: Shape | None
    """That of a chat which may be sent with its token ids."""
    choice: Choice | None = None
    held_seconds: float = 0.0
    """How long it has waited for an empty pool."""

    @property
    def arrival(self) -> Arrival:
        return Arrival(self.arrived_at, self.name, self.tenant, self.priority, self.head.request_id)

    @property
    def unscored_tokens(self) -> int:
        """It is 0 for a request that gives the GPU no work, which therefore never waits."""
        if self.api is None and self.head.path.partition("?")[0].rstrip("/").endswith(_WITHOUT_COMPUTE):
            return 0
        return min(self.size // _BYTES_PER_TOKEN, _MAX_UNSCORED_TOKENS)

    @property
    def prompt_hash(self) -> int | None:
        """A client's next try has the same."""
        if self.tokens is None:
            return self.conversation
        ids = self.tokens.prompts[-1].tokens
        return hash((len(ids), ids[-_HASHED_TOKENS:].tobytes()))

    def outcome_on(self, kind: EngineKind, is_scored: bool) -> str:
        """`scored`, or why the request is routed by load alone to that kind of engine."""
        problem = self.problem or self.problem_by_kind.get(kind)
        return SCORED if is_scored else (problem.reason if problem else scorer.Reason.UNKNOWN_MODEL).value


class Summary(NamedTuple):
    """A decision, as access logs and response headers show it."""

    endpoint: str
    cached_tokens: int
    reason: str
    """`scored`, or why the request was routed by load alone or refused."""
    rank: int | None = None
    prefiller: str | None = None
    arrival: Arrival | None = None
    """Only the access log has this and the rest."""
    prompt_tokens: int = 0
    sent_at: float = 0.0
    first_token_at: float = 0.0


class Follower(Protocol):
    """Follows a request from its answer to its end. It does no I/O, and keeps none of the token ids."""

    @property
    def summary(self) -> Summary: ...

    @property
    def reads_response(self) -> bool: ...

    @property
    def failure(self) -> Refused | None:
        """What the client must be told, if we give up on a request that we have sent on."""

    def served_by(self, target: str, now: float) -> bool:
        """Returns whether the proxy has retried the request on another endpoint."""

    def responded(self, status: int, now: float) -> None: ...

    def read_response(self, chunk: bytes, is_last: bool) -> None: ...

    def end(self, now: float, is_detached: bool = False) -> None:
        """With `is_detached`, the request goes on, but we will not see its response or its end."""


class Answer(NamedTuple):
    """Where the proxy must send a request, and what it must change in it."""

    follower: Follower
    targets: tuple[str, ...] = ()
    """The picked endpoint, and then its fallbacks. With none, the proxy picks."""
    headers: Mapping[str, str] = NO_HEADERS
    """These replace any that the client sent."""
    body: bytes | None = None
    scores: Mapping[str, float] | None = None
    is_screened: bool = False
    """Whether we have checked the whole body for what no client may set."""


class OwnAnswer(NamedTuple):
    """A JSON response with status 200 that the router gives in place of an engine."""

    body: bytes
