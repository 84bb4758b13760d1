"""One budget for all the request bodies that we hold or have asked the proxy for."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_LEAST_BYTES = 64 << 20
SMALL_BODY_BYTES = 512 << 10
_SLOW_UPLOAD_SECONDS = 0.25


@dataclass(slots=True, eq=False)
class Claim:
    """One request's part of the budget."""

    size: int = 0
    since: float = 0.0
    on_evicted: Callable[[], object] | None = None


class BodyBudget:
    """The last quarter is kept for small bodies. A slow upload loses its claim when another needs it."""

    def __init__(self, max_body_bytes: int) -> None:
        self.max_body_bytes = int(max_body_bytes)
        self._limit = max(_LEAST_BYTES, 2 * max_body_bytes)
        self.unknown_length = max_body_bytes // 16
        """What a buffered body with no `Content-Length` counts for, until it has come."""
        self.used = 0
        self._uploads: dict[Claim, None] = {}
        """The claims whose bodies are still coming, oldest first."""

    def make_room(self, size: int, now: float = -math.inf, held: int = 0) -> bool:
        """Returns whether a body of that size fits, of which `held` bytes are counted already.

        Without `now`, no upload counts as slow.
        """
        limit = self._limit if size <= SMALL_BODY_BYTES else self._limit * 3 // 4
        while self.used - held + size > limit:
            slow = next((each for each in self._uploads if each.on_evicted), None)
            if slow is None or now - slow.since < _SLOW_UPLOAD_SECONDS:
                return False
            self.release(slow)
            assert slow.on_evicted
            slow.on_evicted()
        return True

    def resize(self, claim: Claim, size: int, now: float, is_whole: bool) -> bool:
        """Leaves the claim as it is if there is no room."""
        if size > self.max_body_bytes or (size > claim.size and not self.make_room(size, now, claim.size)):
            return False
        self.used += size - claim.size
        claim.size = size
        if is_whole:
            self._uploads.pop(claim, None)
        elif claim not in self._uploads:
            self._uploads[claim], claim.since = None, now
        return True

    def grow(self, claim: Claim, size: int) -> None:
        """Counts a body that we have made ourselves. It is there already, so it cannot be refused."""
        self.used += max(size - claim.size, 0)
        claim.size = max(size, claim.size)

    def release(self, claim: Claim) -> None:
        self.used -= claim.size
        claim.size = 0
        self._uploads.pop(claim, None)
