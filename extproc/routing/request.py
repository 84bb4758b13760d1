"""A client's request as routing sees it, whatever brought it here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(slots=True)
class RequestHead:
    """What the headers and the proxy say about a request."""

    path: str = ""
    method: str = "POST"
    content_type: str = ""
    authorization: str | None = field(default=None, repr=False)
    session_id: str | None = None
    request_id: str | None = None
    content_length: int = 0
    has_body: bool = False
    compressed: bool = False
    subset: frozenset[str] | None = None
    """The only addresses that the proxy allows."""
    fallbacks: int = 0
    """How many endpoints the proxy can retry on."""
    hold_seconds: float = 0.0
    """How long the proxy lets us hold the request."""
    is_shipped_envoy: bool = False
    """Whether the proxy has our bootstrap, with its `paths`, its guards and its own balancing."""
    others: dict[str, str] = field(default_factory=dict)
    """The headers that tell the tenant, the priority and the trace."""
    trace_context: dict[str, str] | None = None
    """The proxy's own trace context, which wins over the client's."""


@dataclass(slots=True)
class Incoming:
    """A request that is ready to be routed."""

    head: RequestHead
    body: bytes
    arrived_at: float
    """When the whole body had come, less the time that its stream waited for us, on the monotonic clock."""
    is_audited: bool = False
    is_shadow: bool = False
    held_seconds: float = 0.0
    """Its time in the queue."""
    is_behind: bool = False
    """Many requests are waiting for the router."""
    is_unread: bool = False
    """The router has no memory or time for the body, so `body` is only its start, or empty."""

    @property
    def has_whole_body(self) -> bool:
        return not self.is_unread and (bool(self.body) or not self.head.has_body)


@dataclass(slots=True)
class Rewrite:
    """Changes to one request on its way to the engine."""

    headers: Mapping[str, str]
    """Headers to set, in place of any that the client sent."""
    body: bytes | None = None
    """Replaces the body. Only a request whose whole body was read may have one."""


class Summary(NamedTuple):
    """A decision, as access logs and response headers show it."""

    endpoint: str
    cached_tokens: int
    reason: str
    """`scored`, or why the request was routed by load alone or refused."""
    rank: int | None = None
    prefiller: str | None = None


@dataclass(frozen=True, slots=True)
class OwnAnswer:
    """A JSON response with status 200 that the router gives in place of an engine."""

    body: bytes


RETRIED_STATUSES_HEADER = "x-envoy-retriable-status-codes"
MAX_RETRIES_HEADER = "x-envoy-max-retries"


class Refused(Exception):
    """The router answers the client itself. `code` is also a metric label."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
