"""JSON calls to an engine, with the router's API key and with errors that are safe to log."""

import copy
import json
import time
from collections.abc import Mapping
from typing import Self, TypeVar

import msgspec

from extproc.engines.http_client import BadAnswer, HttpClient

NO_SUCH_ROUTE = (401, 403, 404, 405, 501)
"""How a server refuses a route that it lacks or has turned off. Its API key may guard unknown routes."""
TIMEOUT_SECONDS = 2.0
_MISSING_SECONDS = 10.0

_T = TypeVar("_T")


class EngineError(Exception):
    """A call failed. `status` is None if no answer came. The message holds nothing that the engine sent."""

    def __init__(self, message: str, status: int | None = None, timed_out: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.timed_out = timed_out


class EngineCalls:
    def __init__(self, api_key: str | None, client: HttpClient | None = None) -> None:
        self._authorization = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = client or HttpClient()

    def as_client(self, authorization: str | None) -> Self:
        """Returns calls that carry a client's `Authorization` header, or none, in place of the API key."""
        calls = copy.copy(self)
        is_one_line = authorization and authorization.isascii() and authorization.isprintable()
        calls._authorization = {"authorization": authorization} if authorization and is_one_line else {}
        return calls

    def close(self) -> None:
        self._client.close()

    async def call(
        self,
        target: str,
        path: str,
        body: object = None,
        seconds: float = TIMEOUT_SECONDS,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """Sends a GET, or a POST of `body` as JSON. Any status but 200 raises `EngineError`."""
        sent = {**self._authorization, **headers} if headers else self._authorization
        encoded = None
        if body is not None:
            sent = sent | {"content-type": "application/json"}
            encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
        try:
            status, answer = await self._client.call(target, path, sent, encoded, seconds)
        except TimeoutError:
            raise EngineError(f"{path} did not answer within {seconds:g} s", timed_out=True) from None
        except BadAnswer as error:
            raise EngineError(f"the answer of {path} was {error}") from None
        except OSError as error:
            raise EngineError(f"{path} cannot be reached ({error.strerror or 'connection closed'})") from None
        if status != 200:
            raise EngineError(f"{path} answered {status}", status)
        return answer

    async def json(
        self, target: str, path: str, kind: type[_T], body: object = None, seconds: float = TIMEOUT_SECONDS
    ) -> _T:
        answer = await self.call(target, path, body, seconds)
        try:
            return msgspec.json.decode(answer, type=kind)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise EngineError(f"{path} did not answer in the expected form", 200) from None


class OptionalRoute:
    """A route that some releases or settings lack. One that is missing is asked for only now and then."""

    def __init__(self, calls: EngineCalls, path: str) -> None:
        self._calls = calls
        self._path = path
        self._missing_until = 0.0

    async def get(self, target: str) -> bytes | None:
        """Returns None if the route is missing or fails."""
        if time.monotonic() < self._missing_until:
            return None
        try:
            return await self._calls.call(target, self._path)
        except EngineError as error:
            if error.status in NO_SUCH_ROUTE:
                self._missing_until = time.monotonic() + _MISSING_SECONDS
            return None
