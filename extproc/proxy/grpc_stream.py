"""The part of gRPC's server context that we use."""

from collections.abc import Iterable
from typing import NoReturn, Protocol

import grpc


class Stream(Protocol):
    async def read(self) -> object:
        """Returns a message's bytes, or gRPC's end marker. `read_message` tells them apart."""

    async def write(self, message: bytes) -> None: ...

    async def abort(self, code: grpc.StatusCode, details: str) -> NoReturn: ...

    def peer(self) -> str: ...

    def invocation_metadata(self) -> Iterable[tuple[str, str]]: ...


async def read_message(stream: Stream) -> bytes | None:
    """Returns None at the end of the stream."""
    message = await stream.read()
    return message if isinstance(message, bytes) else None
