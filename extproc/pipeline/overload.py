"""The one judgement of whether the router is behind. It is given how long a request has waited for us."""

from enum import IntEnum

# Past this many times our patience, even receiving bodies would keep us behind.
_FAR_BEHIND = 1.5


class Overload(IntEnum):
    NONE = 0
    SKIP_TOKENS = 1
    """The request is picked by load and by its conversation."""
    SKIP_BODY = 2
    """The request is picked from its headers, where that is safe."""


def overload(waited_seconds: float, patience_seconds: float) -> Overload:
    if waited_seconds <= patience_seconds:
        return Overload.NONE
    return Overload.SKIP_BODY if waited_seconds > _FAR_BEHIND * patience_seconds else Overload.SKIP_TOKENS
