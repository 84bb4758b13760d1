"""What the router asks of an engine.

`Engine` has the routes of OpenAI's API, and those that the kinds share. Each kind derives from it alone, and
adds what is its own. `target` is an engine's `ip:port`, and a call that fails raises `EngineError`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import ClassVar

import msgspec

from extproc.config.schema import Role
from extproc.engines.adapter import EngineMetrics, EventSource, Fixes, ServedName, Usage, UsageReader
from extproc.engines.body import Changes
from extproc.engines.calls import EngineCalls, EngineError
from extproc.engines.kinds import KINDS, EngineKind, Kind
from extproc.engines.vllm import kv_wire
from scorer.prompts import Api
from scorer.prompts.settings import Json

_MAX_NAMES = 4096


class _Names(msgspec.Struct):
    data: list[ServedName]


class _Cards(msgspec.Struct):
    data: list[dict[str, object]]


class _Version(msgspec.Struct):
    version: str


class _Stored(msgspec.Struct):
    model: str | None = None


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _PromptUsage(msgspec.Struct):
    prompt_tokens: int


class _ChatAnswer(msgspec.Struct):
    usage: _PromptUsage
    prompt_token_ids: list[int] | None = None


class Engine(ABC):
    """Each endpoint has one of its own, which remembers what its engine has told."""

    kind: ClassVar[EngineKind]
    fixes: ClassVar[Fixes]
    decode_events = staticmethod(kv_wire.decode_batch)
    """An engine of unknown kind that publishes events is taken to use vLLM's format."""
    priority_header = "x-vllm-priority"
    is_unready_in_pauses = False
    """Whether its health check also fails during a pause, in which it keeps new requests for later."""
    tool_options: Mapping[str, object] = {"tool_choice": "none"}
    """With these, a chat of our own has its tools in the prompt, also where the engine has no tool parser."""
    _probe_fields: Mapping[str, object] = {}
    """What this kind of engine needs in the body of a probe, whatever its role."""

    def __init__(self, calls: EngineCalls) -> None:
        self._calls = calls
        self.traits: Kind = KINDS[self.kind]
        self.health_path = self.traits.health_path
        self.has_prefix_cache = True
        """It is False for a decoder that says that it has none. In another engine, that is a fault."""
        self.server_flags: Mapping[str, object] = {}
        """The engine's settings that change token ids, as far as it shows them."""
        self.keeps_sessions = False
        """Whether it evicts the blocks of open sessions last."""
        self.release: str | None = None
        """Its version, where that decides which engines it can pair with."""

    def priority(self, header: str | None, in_body: int | None) -> int:
        """Returns the request's priority, with higher going first. As in vLLM, the header beats the body."""
        with suppress(ValueError):
            return -int(header or "")
        return -(in_body or 0)

    def request_name(self, name: ServedName) -> str:
        """Returns what a request's `model` must be to reach that entry of the model list."""
        return name.id

    def rank_headers(self, position: int | None) -> Mapping[str, str]:
        """Returns the headers that send a request to that rank. None leaves the choice to the engine."""
        return {} if position is None else {"x-data-parallel-rank": str(position)}

    def session_headers(self, session_id: str) -> Mapping[str, str]:
        """Returns the headers that make the engine repeat `session_id` in the request's events."""
        return {"x-session-id": session_id}

    def session_fields(self, api: Api | None, session: str | None) -> Mapping[str, object]:
        """Returns the edits that put a body into that session, or into none, where it `keeps_sessions`."""
        return {"session_id": session} if api in (Api.CHAT, Api.COMPLETIONS, Api.RESPONSES) else {}

    async def close_session(self, target: str, session: str, seconds: float) -> None:
        await self._calls.call(target, "/close_session", {"session_id": session}, seconds)

    def usage_reader(self) -> UsageReader:
        return UsageReader()

    def accepts(self, prefiller: "Engine") -> bool:
        """Whether it can decode from that engine's KV cache."""
        return False

    def prefill_changes(self, body: bytes, api: Api | None, edits: Changes) -> Changes:
        """What a prefiller's body needs beyond the `edits` of both legs. Only kinds that pair have this."""
        raise NotImplementedError

    def decoder_fields(self, answer: bytes, edits: Changes) -> Changes:
        """Where the prefiller goes first: what its answer tells the decoder. It may raise `EngineError`."""
        raise NotImplementedError

    def room_fields(self, target: str, port: int | None, position: int | None, ranks: int) -> Changes:
        """Where both legs run at once: how they find each other. The arguments are the prefiller's."""
        raise NotImplementedError

    async def bootstrap_port(self, target: str, seconds: float) -> int:
        """The port for `room_fields`."""
        raise NotImplementedError

    def caches_alone(self, role: Role) -> bool:
        """Whether it computes and caches a one-token request that no other engine has a part in."""
        return True

    def id_fields(self, ids: object) -> Mapping[str, object]:
        """Returns the members of a chat's body that make it use these token ids. It may have none."""
        return {}

    @abstractmethod
    async def metrics(self, target: str) -> EngineMetrics: ...

    async def event_sources(self, target: str) -> dict[int, EventSource]:
        """Returns each rank's sockets, spelled as in the engine's own flags."""
        raise EngineError("it does not tell where its events are", 501)

    async def render(self, target: str, api: Api, body: bytes, seconds: float) -> list[list[int]] | None:
        """Returns the ids of each prompt in a client's body, or None if the engine has no route for that."""
        return None

    async def learn_release(self, target: str, may_have_restarted: bool) -> bool:
        """Returns whether `release` has changed."""
        return False

    async def check_health(self, target: str) -> None:
        await self._calls.call(target, self.health_path)

    async def names(self, target: str, seconds: float = 2) -> list[ServedName]:
        return (await self._calls.json(target, "/v1/models", _Names, seconds=seconds)).data[:_MAX_NAMES]

    async def version(self, target: str) -> str:
        return (await self._calls.json(target, "/version", _Version)).version[:100]

    async def tokenize(self, target: str, query: Json | bytes, seconds: float = 10) -> list[int]:
        """Returns the ids for one of a model's probes or queries, which may already be encoded as JSON."""
        return (await self._calls.json(target, "/tokenize", _Tokens, query, seconds)).tokens

    async def chat_prompt(self, target: str, body: Json, seconds: float) -> tuple[int, list[int] | None]:
        """Sends a chat of our own as a client would. Returns its prompt's length and ids, as reported."""
        asked = {**body, **self._probe_fields, "return_token_ids": True}
        answer = await self._calls.json(target, "/v1/chat/completions", _ChatAnswer, asked, seconds)
        return answer.usage.prompt_tokens, answer.prompt_token_ids

    async def send(
        self, target: str, path: str, body: Mapping[str, object], seconds: float, position: int | None = None
    ) -> Usage | None:
        """Sends a request of our own to an engine that `caches_alone`, and returns its usage."""
        reader = self.usage_reader()
        reader.feed(await self._calls.call(target, path, body, seconds, self.rank_headers(position)))
        return reader.usage()

    async def probe(
        self,
        target: str,
        model: str | None,
        seconds: float,
        api: Api = Api.COMPLETIONS,
        position: int | None = None,
        text: str = "1",
    ) -> None:
        """Has one rank, or any, answer a chat or a completion with one token, or embed the text."""
        chat = [{"role": "user", "content": text}]
        prompts: dict[Api, tuple[str, dict[str, object]]] = {
            Api.CHAT: ("chat/completions", {"messages": chat, "max_tokens": 1}),
            Api.COMPLETIONS: ("completions", {"prompt": text, "max_tokens": 1}),
            Api.EMBEDDINGS: ("embeddings", {"input": text}),
        }
        path, prompt = prompts[api]
        body = {**self._probe_fields, **({"model": model} if model else {}), **prompt}
        try:
            await self._calls.call(target, f"/v1/{path}", body, seconds, self.rank_headers(position))
        except EngineError as error:
            if error.status != 404 or api is not Api.COMPLETIONS:
                raise
            # A server for embeddings has no completions.
            await self.probe(target, model, seconds, Api.EMBEDDINGS, position, text)

    async def model_cards(
        self, target: str, authorization: str | None, seconds: float
    ) -> list[dict[str, object]]:
        """Returns the model list as a client with that `Authorization` header would get it."""
        calls = self._calls.as_client(authorization)
        return (await calls.json(target, "/v1/models", _Cards, seconds=seconds)).data[:_MAX_NAMES]

    async def stored_model(
        self, target: str, response_id: str, authorization: str | None, seconds: float
    ) -> str | None:
        """The model that gave a stored response. It fails unless the engine would show that to the client."""
        calls = self._calls.as_client(authorization)
        return (await calls.json(target, f"/v1/responses/{response_id}", _Stored, seconds=seconds)).model
