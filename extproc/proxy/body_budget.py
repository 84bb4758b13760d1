"""One budget for all the request bodies that we hold or have asked the proxy for."""

_LEAST_BYTES = 64 << 20
_SMALL_BODY_BYTES = 512 << 10


class BodyBudget:
    """The last quarter is kept for small bodies, so that large or stalled uploads cannot crowd them out."""

    def __init__(self, max_body_bytes: int) -> None:
        self._limit = max(_LEAST_BYTES, 2 * max_body_bytes)
        self.unknown_length = max_body_bytes // 16
        """What a buffered body with no `Content-Length` counts for, until it has come."""
        self.used = 0

    def reserve(self, size: int) -> bool:
        limit = self._limit if size <= _SMALL_BODY_BYTES else self._limit * 3 // 4
        if self.used + size > limit:
            return False
        self.used += size
        return True

    def release(self, size: int) -> None:
        self.used -= size
