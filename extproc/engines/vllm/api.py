"""vLLM's HTTP routes, turned into our own small types."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from extproc import addresses
from extproc.config.schema import Config
from extproc.config.values import MAX_RANKS
from extproc.engines.http_client import BadAnswer, HttpClient
from scorer.load import EngineReport

_MAX_NAMES = 4096
_TIMEOUT_SECONDS = 2.0
_GAUGE = re.compile(
    rb"\nvllm:(num_requests_running|num_requests_waiting|kv_cache_usage_perc|gpu_cache_usage_perc"
    rb"|cache_config_info)(?:\{([^\n]*)\})? (\S+)"
)
_LABEL = re.compile(rb'\b(engine|block_size|num_gpu_blocks|kv_cache_size_tokens)="(\d{1,12})"')

_T = TypeVar("_T")


class EngineError(Exception):
    """`status` is None where no answer came. The message holds nothing that the engine sent."""

    def __init__(self, message: str, status: int | None = None, timed_out: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.timed_out = timed_out


class ServedName(msgspec.Struct, frozen=True):
    id: str
    root: str | None = None
    parent: str | None = None
    """Set for an adapter."""
    max_model_len: int | None = None


class _Names(msgspec.Struct):
    data: list[ServedName]


class _Publisher(msgspec.Struct):
    enable_kv_cache_events: bool = True
    endpoint: str | None = None
    replay_endpoint: str | None = None


class _Tokens(msgspec.Struct):
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class EventSource:
    events: str | None
    replay: str | None


@dataclass(slots=True)
class EngineMetrics:
    reports: dict[int, EngineReport]
    """By rank."""
    block_size: int | None


class EngineApi:
    def __init__(self, config: Config) -> None:
        self._authorization = (
            {"authorization": f"Bearer {config.api_key.get_secret_value()}"} if config.api_key else {}
        )
        self._client = HttpClient()

    async def close(self) -> None:
        self._client.close()

    async def call(
        self,
        target: str,
        path: str,
        body: object = None,
        seconds: float = _TIMEOUT_SECONDS,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        """GETs, or POSTs `body` as JSON. Anything but 200 is an `EngineError`."""
        headers = self._authorization | headers if headers else self._authorization
        encoded = None
        if body is not None:
            headers, encoded = headers | {"content-type": "application/json"}, json.dumps(body).encode()
        try:
            status, answer = await self._client.call(target, path, headers, encoded, seconds)
        except TimeoutError:
            raise EngineError(f"{path} did not answer within {seconds:g} s", timed_out=True) from None
        except BadAnswer as error:
            raise EngineError(f"the answer of {path} was {error}") from None
        except OSError as error:
            raise EngineError(f"{path} cannot be reached ({error.strerror or 'connection closed'})") from None
        if status != 200:
            raise EngineError(f"{path} answered {status}", status)
        return answer

    async def names(self, target: str) -> list[ServedName]:
        return (await self._json(target, "/v1/models", _Names)).data[:_MAX_NAMES]

    async def event_sources(self, target: str) -> dict[int, EventSource]:
        """By rank, as the engine words them."""
        publishers = await self._json(target, "/kv_event_sources", dict[int, _Publisher])
        try:
            return {
                rank: EventSource(
                    addresses.parse_socket(each.endpoint),
                    each.replay_endpoint and addresses.parse_socket(each.replay_endpoint),
                )
                for rank, each in sorted(publishers.items())[:MAX_RANKS]
                if each.enable_kv_cache_events and each.endpoint
            }
        except ValueError:
            raise EngineError("/kv_event_sources names a socket that we cannot use", 200) from None

    async def tokenize(self, target: str, query: dict[str, Any], seconds: float = 10) -> list[int]:
        return (await self._json(target, "/tokenize", _Tokens, query, seconds)).tokens

    async def metrics(self, target: str) -> EngineMetrics:
        return read_metrics(await self.call(target, "/metrics"))

    async def _json(
        self, target: str, path: str, kind: type[_T], body: object = None, seconds: float = _TIMEOUT_SECONDS
    ) -> _T:
        answer = await self.call(target, path, body, seconds)
        try:
            return msgspec.json.decode(answer, type=kind)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise EngineError(f"{path} did not answer as vLLM does", 200) from None


def read_metrics(text: bytes) -> EngineMetrics:
    """Picks out five of some 700 lines, which a full parser would take milliseconds over at every poll."""
    by_rank: dict[int, dict[bytes, float]] = {}
    cache: dict[bytes, int] = {}
    for name, label_text, value in _GAUGE.findall(b"\n" + text):
        labels = {label: int(number) for label, number in _LABEL.findall(label_text)}
        try:
            number = float(value)
        except ValueError:
            continue
        if name == b"cache_config_info":
            cache = labels
        elif math.isfinite(number) and number >= 0 and len(by_rank) <= MAX_RANKS:
            by_rank.setdefault(labels.get(b"engine", 0), {})[name] = number
    block_size = cache.get(b"block_size")
    capacity = cache.get(b"kv_cache_size_tokens") or cache.get(b"num_gpu_blocks", 0) * (block_size or 0)
    reports = {
        rank: EngineReport(
            running=int(gauges[b"num_requests_running"]),
            waiting=int(gauges.get(b"num_requests_waiting", 0)),
            kv_use=min(gauges.get(b"kv_cache_usage_perc", gauges.get(b"gpu_cache_usage_perc", 0)), 1),
            kv_capacity_tokens=capacity or None,
        )
        for rank, gauges in by_rank.items()
        if b"num_requests_running" in gauges
    }
    return EngineMetrics(reports, block_size)
