"""gRPC's messages within the bytes of an HTTP/2 stream."""

import struct
from collections import deque

import grpc

_PREFIX = struct.Struct(">?I")
"""Whether the message is compressed, and its length."""


class Aborted(Exception):
    """Ends a call with a status other than OK."""

    def __init__(self, code: grpc.StatusCode, details: str = "") -> None:
        self.code, self.details = code, details


def frame(message: bytes) -> bytes:
    return _PREFIX.pack(False, len(message)) + message


class MessageSplitter:
    """Takes a stream's bytes in pieces of any size, and copies each byte once."""

    __slots__ = ("_is_in_prefix", "_max_bytes", "_parts", "messages", "missing")

    def __init__(self, max_bytes: int) -> None:
        self.messages: deque[bytes] = deque()
        self.missing = _PREFIX.size
        """The bytes that are needed to finish the prefix or the message that has begun."""
        self._max_bytes = max_bytes
        self._parts: list[bytes | memoryview] = []
        self._is_in_prefix = True

    def feed(self, data: bytes) -> None:
        """Raises `Aborted` as soon as a message is announced that we will not take."""
        size = len(data)
        if size < self.missing:
            if size:
                self._parts.append(data)
                self.missing -= size
            return
        # Nearly every small message comes whole, and alone.
        if self._is_in_prefix and not self._parts and self._length_in(data) == size - _PREFIX.size:
            self.messages.append(data[_PREFIX.size :])
            return
        rest = memoryview(data)
        while len(rest) >= self.missing:
            whole = b"".join((*self._parts, rest[: self.missing]))
            rest, self._parts = rest[self.missing :], []
            if self._is_in_prefix:
                self.missing = self._length_in(whole)
            else:
                self.messages.append(whole)
                self.missing = _PREFIX.size
            self._is_in_prefix = not self._is_in_prefix
        if rest:
            self._parts.append(rest)
            self.missing -= len(rest)

    def _length_in(self, prefix: bytes) -> int:
        is_compressed, length = _PREFIX.unpack_from(prefix)
        if is_compressed:
            raise Aborted(grpc.StatusCode.UNIMPLEMENTED, "transport nghttp2 takes no compressed messages")
        if length > self._max_bytes:
            details = f"a message of {length} bytes is larger than the limit of {self._max_bytes}"
            raise Aborted(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
        return int(length)
