"""A client's request as routing sees it, whatever brought it here."""

from dataclasses import dataclass


@dataclass(slots=True)
class RequestHead:
    """What the headers and the proxy say about a request."""

    path: str = ""
    request_id: str | None = None
    content_length: int = 0
    compressed: bool = False
    subset: frozenset[str] | None = None
    """The only addresses that the proxy allows."""
    fallbacks: int = 0
    """How many endpoints the proxy can retry on."""


@dataclass(slots=True)
class Incoming:
    """A request that is ready to be routed."""

    head: RequestHead
    body: bytes
    arrived_at: float
    """When the whole body had reached the router, on the monotonic clock."""
    is_audited: bool = False


class Refused(Exception):
    """The router answers the client itself. `code` is also a metric label."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
