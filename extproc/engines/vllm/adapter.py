"""vLLM's HTTP routes, turned into the router's own types."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from extproc import addresses
from extproc.config.schema import EngineKind, Role
from extproc.config.values import MAX_RANKS
from extproc.engines.adapter import ChatPrompt, EngineMetrics, EventFormat, EventSource, ServedName, Usage
from extproc.engines.calls import EngineCalls, EngineError
from extproc.engines.vllm.fixes import VLLM_FIXES
from extproc.engines.vllm.frames import VllmEvents
from extproc.engines.vllm.metrics import read_metrics
from extproc.engines.vllm.tokenize import chat_prompt, render, tokenize
from extproc.engines.vllm.usage import VllmUsageReader
from scorer.prompts import Api

_MAX_NAMES = 4096


class _Names(msgspec.Struct):
    data: list[ServedName]


class _Version(msgspec.Struct):
    version: str


class _Cards(msgspec.Struct):
    data: list[dict[str, object]]


class _Publisher(msgspec.Struct):
    enable_kv_cache_events: bool = True
    endpoint: str | None = None
    replay_endpoint: str | None = None


class VllmAdapter:
    kind: EngineKind = "vllm"
    fixes = VLLM_FIXES
    health_path = "/health"
    has_prefix_cache = True
    priority_header = "x-vllm-priority"
    _probe_fields: Mapping[str, object] = {}
    """What this kind of engine needs in the body of a probe, whatever its role."""

    def __init__(self, calls: EngineCalls) -> None:
        self._calls = calls
        self.server_flags: Mapping[str, object] = {}
        self.events: EventFormat = VllmEvents()

    def request_name(self, name: ServedName) -> str:
        return name.id

    def rank_headers(self, position: int | None) -> Mapping[str, str]:
        return {} if position is None else {"x-data-parallel-rank": str(position)}

    def generate_on_rank(self, body: bytes, rank: int) -> bytes | None:
        return None

    def priority(self, header: str | None, in_body: int | None) -> int:
        """vLLM serves lower numbers first, and lets the header override the body."""
        with suppress(ValueError):
            return -int(header or "")
        return -(in_body or 0)

    def usage_reader(self) -> VllmUsageReader:
        return VllmUsageReader()

    async def check_health(self, target: str) -> None:
        await self._calls.call(target, self.health_path)

    async def names(self, target: str, seconds: float = 2) -> list[ServedName]:
        return (await self._calls.json(target, "/v1/models", _Names, seconds=seconds)).data[:_MAX_NAMES]

    async def event_sources(self, target: str) -> dict[int, EventSource]:
        publishers = await self._calls.json(target, "/kv_event_sources", dict[int, _Publisher])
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

    async def metrics(self, target: str) -> EngineMetrics:
        return read_metrics(await self._calls.call(target, "/metrics"))

    async def version(self, target: str) -> str:
        return (await self._calls.json(target, "/version", _Version)).version[:100]

    async def tokenize(
        self, target: str, query: Mapping[str, object] | bytes, seconds: float = 10
    ) -> list[int]:
        return await tokenize(self._calls, target, query, seconds)

    async def render(self, target: str, api: Api, body: bytes, seconds: float) -> list[list[int]] | None:
        return await render(self._calls, target, api, body, seconds)

    async def chat_prompt(self, target: str, body: Mapping[str, object], seconds: float) -> ChatPrompt:
        return await chat_prompt(self._calls, target, {**body, **self._probe_fields}, seconds)

    def caches_alone(self, role: Role) -> bool:
        return True

    async def send(
        self, target: str, path: str, body: Mapping[str, object], seconds: float, position: int | None = None
    ) -> Usage | None:
        reader = self.usage_reader()
        reader.feed(await self._calls.call(target, path, body, seconds, self.rank_headers(position)))
        return reader.usage()

    async def probe(self, target: str, model: str | None, seconds: float, as_chat: bool = False) -> None:
        named = {**self._probe_fields, **({"model": model} if model else {})}
        if as_chat:
            chat = {**named, "messages": [{"role": "user", "content": "1"}], "max_tokens": 1}
            await self._calls.call(target, "/v1/chat/completions", chat, seconds)
            return
        try:
            await self._calls.call(
                target, "/v1/completions", {**named, "prompt": "1", "max_tokens": 1}, seconds
            )
        except EngineError as error:
            if error.status != 404:
                raise
            # A server for embeddings has no completions.
            await self._calls.call(target, "/v1/embeddings", {**named, "input": "1"}, seconds)

    async def model_cards(
        self, target: str, authorization: str | None, seconds: float
    ) -> list[dict[str, object]]:
        calls = self._calls.as_client(authorization)
        return (await calls.json(target, "/v1/models", _Cards, seconds=seconds)).data[:_MAX_NAMES]

    async def check_stored(
        self, target: str, response_id: str, authorization: str | None, seconds: float
    ) -> None:
        await self._calls.as_client(authorization).call(
            target, f"/v1/responses/{response_id}", seconds=seconds
        )

    def session_headers(self, session_id: str) -> Mapping[str, str]:
        return {"x-session-id": session_id}
