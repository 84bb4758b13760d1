"""Calls to engines, with the router's API keys and with errors that are safe to log."""

import copy
import io
import json
import math
import ssl
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Self, TypeVar

import aiohttp
import msgspec
from cachetools import FIFOCache
from yarl import URL

from extproc.config.file import api_keys
from extproc.config.schema import Config, EndpointTlsConfig, Role
from extproc.config.tls import MAX_PEM_MIB
from extproc.errors import ConfigError
from scorer.prompts.tokenizer.files import checked_file

KEY_REFUSED = (401, 403)
NO_SUCH_ROUTE = (*KEY_REFUSED, 404, 405, 501)
"""How a server refuses a route that it lacks or has turned off. Its API key may guard unknown routes."""
TIMEOUT_SECONDS = 2.0
MAX_ANSWER_BYTES = 32 << 20
BEHIND_SIDECAR_PATH = "/ping"
"""llm-d's sidecar answers `/health` itself, always with 200, but passes this on. Only a 5xx means down."""
_MISSING_SECONDS = 10.0
_MAX_TARGETS = 4096
# vLLM closes a connection that has been idle for 5 s.
_IDLE_SECONDS = 4.0
_CONNECT_SHARE = 0.95
"""Connecting times out a little before the call does, so that we know that nothing was sent."""

_T = TypeVar("_T")
# A URL works out its parts when it is first used, and polls ask for the same few again and again.
_polled_url = lru_cache(_MAX_TARGETS)(URL)


class EngineError(Exception):
    """A call failed. `status` is None if no answer came. The message holds nothing that the engine sent."""

    def __init__(
        self, message: str, status: int | None = None, timed_out: bool = False, was_sent: bool = True
    ) -> None:
        super().__init__(message)
        self.status = status
        self.timed_out = timed_out
        self.was_sent = was_sent
        """It is False if no connection was made, so that the engine cannot have seen the request."""


class HttpClient:
    """It keeps connections open, uses no proxy, follows no redirect and never sends a POST twice."""

    def __init__(self, tls: ssl.SSLContext | None = None, server_name: str | None = None) -> None:
        self._tls = tls
        self._server_name = server_name

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """aiohttp needs a running loop, so the first call opens it."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._tls or True),
            headers={"accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(
        self, target: str, path: str, headers: Mapping[str, str], body: bytes | None, seconds: float
    ) -> tuple[int, bytes]:
        """Sends a GET, or a POST of `body`. Returns the answer's status and body."""
        limit = max(seconds, 0.001)  # To aiohttp, 0 means no limit.
        url = f"{'https' if self._tls else 'http'}://{target}{path}"
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                (_polled_url if body is None else URL)(url, encoded=True),
                headers=headers,
                data=None if body is None else io.BytesIO(body),
                allow_redirects=False,
                server_hostname=self._server_name,
                timeout=aiohttp.ClientTimeout(limit, _CONNECT_SHARE * limit, ceil_threshold=math.inf),
            ) as response:
                answer = bytearray()
                while part := await response.content.readany():
                    answer += part
                    if len(answer) > MAX_ANSWER_BYTES:
                        raise EngineError(f"the answer of {path} was longer than 32 MiB")
                return response.status, bytes(answer)
        except TimeoutError as error:
            was_sent = not isinstance(error, aiohttp.ConnectionTimeoutError)
            raise EngineError(f"{path} did not answer within {seconds:g} s", None, True, was_sent) from None
        except aiohttp.ClientConnectorError as error:
            cause = getattr(error.__cause__, "strerror", None) or "connection closed"
            raise EngineError(f"{path} cannot be reached ({cause})", was_sent=False) from None
        except (aiohttp.ClientConnectionError, OSError):
            raise EngineError(f"the connection closed before {path} answered") from None
        except aiohttp.ClientError:
            raise EngineError(f"the answer of {path} was cut short, or not HTTP") from None


class EngineCalls:
    def __init__(self, client: HttpClient, has_sidecar: bool = False) -> None:
        self._credentials: Sequence[Mapping[str, str]] = [{}]
        """The headers that each API key makes, in order of preference."""
        self._accepted: FIFOCache[str, Mapping[str, str]] = FIFOCache(_MAX_TARGETS)
        """What each engine took after it had refused another key."""
        self._client = client
        self._has_sidecar = has_sidecar

    def set_keys(self, keys: Sequence[str]) -> None:
        self._credentials = [{"authorization": f"Bearer {key}"} for key in keys] or [{}]
        self._accepted.clear()

    def as_client(self, authorization: str | None) -> Self:
        """Returns calls that carry a client's `Authorization` header, or none, in place of the API key."""
        calls = copy.copy(self)
        is_one_line = authorization and authorization.isascii() and authorization.isprintable()
        calls._credentials = [{"authorization": authorization} if authorization and is_one_line else {}]
        return calls

    async def call(
        self,
        target: str,
        path: str,
        body: object = None,
        seconds: float = TIMEOUT_SECONDS,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """Sends a GET, or a POST of `body` as JSON. Any status but 200 raises `EngineError`."""
        accepted = self._accepted.get(target)
        credentials = sorted(self._credentials, key=lambda each: each != accepted)
        if self._has_sidecar and path == "/health":
            status, _ = await self._client.call(target, BEHIND_SIDECAR_PATH, credentials[0], None, seconds)
            if status >= 500:
                raise EngineError(f"{BEHIND_SIDECAR_PATH} answered {status}", status)
        sent, encoded = dict(headers or {}), None
        if body is not None:
            sent["content-type"] = "application/json"
            encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
        for tried, credential in enumerate(credentials):
            status, answer = await self._client.call(target, path, {**credential, **sent}, encoded, seconds)
            if status not in KEY_REFUSED:
                if tried:
                    self._accepted[target] = credential
                break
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


class Connections:
    """How the router reaches each endpoint: with or without TLS, and straight or through llm-d's sidecar."""

    def __init__(self, config: Config) -> None:
        tls, has_sidecars = config.endpoint_tls, config.disaggregation == "sidecar"
        self._plain = self._secure = HttpClient()
        if tls:
            self._secure = HttpClient(client_context(tls), tls.server_name)
        self._to_decoders = EngineCalls(self._secure, has_sidecars)
        # llm-d puts its sidecar, and so its TLS, in front of decoders only.
        is_secure = not has_sidecars if tls is None or tls.prefill is None else tls.prefill
        self._to_prefillers = EngineCalls(self._secure if is_secure else self._plain)
        self.set_keys(api_keys(config))

    def set_keys(self, keys: Sequence[str]) -> None:
        for calls in (self._to_decoders, self._to_prefillers):
            calls.set_keys(keys)

    def calls_for(self, role: Role) -> EngineCalls:
        return self._to_prefillers if role == "prefill" else self._to_decoders

    async def close(self) -> None:
        await self._plain.close()
        await self._secure.close()


def client_context(tls: EndpointTlsConfig) -> ssl.SSLContext:
    """It checks what the shipped Envoy checks: the chain, and the name only if one is given."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = bool(tls.ca and tls.server_name)
    if tls.ca is None:
        context.verify_mode = ssl.CERT_NONE
        return context
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(checked_file(tls.ca, MAX_PEM_MIB))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a path"
        raise ConfigError(f"endpoint_tls.ca: cannot use {tls.ca!r} ({cause}); give a PEM file") from None
    return context
