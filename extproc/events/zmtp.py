"""The subscriber's side of ZeroMQ's wire protocol, ZMTP 3.0 with no security. It does no I/O.

libzmq reads on a thread of its own, and its hand-over costs more than the index does for a decode step.

Both sides send a greeting of 64 bytes, and then the command READY with their socket type. After that the
subscriber asks for every topic, and only reads. A frame is a byte of flags, a size and a body.
"""

import re

MAX_BATCH_BYTES = 64 << 20
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
_READY = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03SUB"
_SUBSCRIBE_TO_ALL = b"\0\x01\x01"
_MORE, _LONG, _COMMAND = 1, 2, 4
_MAX_FRAMES = 64
_THEIR_GREETING = re.compile(rb"\xff.{8}\x7f[\x03-\xff].NULL\0", re.DOTALL)
_THEIR_READY = re.compile(rb"\x05READY.*\x0bSocket-Type\0\0\0(?:\x03|\x04X)PUB", re.DOTALL | re.IGNORECASE)


class ProtocolBroken(Exception):
    """The peer is no publisher, or it sent a message over the limits."""


class ZmtpReader:
    """One connection. Send `GREETING` first, and whatever appears in `to_send` later."""

    def __init__(self) -> None:
        self.was_greeted = False
        self.is_subscribed = False
        self.to_send = b""
        self._frames: list[bytes] = []
        # The pieces of a long frame are joined only once all of them are here.
        self._pieces = bytearray()
        self._awaited_bytes = 0

    def feed(self, data: bytes) -> list[list[bytes]]:
        """Returns the messages that `data` completes. Raises `ProtocolBroken`."""
        if self._pieces:
            self._pieces += data
            if len(self._pieces) < self._awaited_bytes:
                return []
            data, self._pieces = bytes(self._pieces), bytearray()
        if not self.was_greeted:
            return self._read_greeting(data)
        messages, frames = [], self._frames
        start, size = 0, len(data)
        while start < size:
            flags = data[start]
            if flags & _LONG:
                body = start + 9
                end = body + int.from_bytes(data[start + 1 : body]) if body <= size else body
            else:
                body = start + 2
                end = body + data[start + 1] if body <= size else body
            if end > size or end - start > MAX_BATCH_BYTES:
                self._await(data[start:], end - start, frames)
                break
            start = end
            if flags & _COMMAND or not self.is_subscribed:
                self._obey(data[body:end])
                continue
            frames.append(data[body:end])
            if not flags & _MORE:
                messages.append(frames)
                frames = []
        if len(frames) > _MAX_FRAMES:
            raise ProtocolBroken
        self._frames = frames
        return messages

    def _await(self, begun: bytes, size: int, frames: list[bytes]) -> None:
        if size + sum(map(len, frames)) > MAX_BATCH_BYTES:
            raise ProtocolBroken
        self._pieces += begun
        self._awaited_bytes = size

    def _read_greeting(self, data: bytes) -> list[list[bytes]]:
        if data[0] == GREETING[0] and len(data) < len(GREETING):
            self._await(data, len(GREETING), [])
            return []
        if not _THEIR_GREETING.match(data):
            raise ProtocolBroken
        self.was_greeted = True
        self.to_send += _READY
        return self.feed(data[len(GREETING) :])

    def _obey(self, command: bytes) -> None:
        if not self.is_subscribed:
            if not _THEIR_READY.match(command):
                raise ProtocolBroken
            self.is_subscribed = True
            self.to_send += _SUBSCRIBE_TO_ALL
        elif command.startswith(b"\x04PING"):
            # Its time to live is followed by up to 16 bytes, which the answer repeats.
            pong = b"\x04PONG" + command[7:23]
            self.to_send += bytes([_COMMAND, len(pong)]) + pong
