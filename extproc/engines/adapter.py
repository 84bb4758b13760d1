"""What the router needs from a kind of engine. Only an adapter knows an engine's routes and formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec

from extproc.config.schema import EngineKind, Role
from extproc.engines.kv_batch import Batch
from scorer.load import EngineReport
from scorer.prompts import Api

Frame = bytes | memoryview


class ServedName(msgspec.Struct, frozen=True):
    """An entry of an engine's model list."""

    id: str
    root: str | None = None
    parent: str | None = None
    """The base model, which only a LoRA adapter has."""
    max_model_len: int | None = None
    owned_by: object = None
    """It tells the kind of engine, if it is a string."""


@dataclass(frozen=True, slots=True)
class EventSource:
    """The ZMQ addresses of one rank."""

    events: str | None = None
    replay: str | None = None


class RankWork(NamedTuple):
    """Running totals of one rank, by which we can tell that it should have sent events."""

    uncached_tokens: int
    started_requests: int


@dataclass(frozen=True, slots=True)
class Totals:
    """An engine's running totals, over all its ranks and clients."""

    processed_tokens: int
    """Prompt and output tokens. This stands still when the engine does."""
    prompt_tokens: int
    cached_tokens: int
    responses: Mapping[str, int]
    """Responses to inference requests, by status class such as `5xx`."""
    rejections: int
    """The 5xx responses that only said that its queue was full."""
    output_tokens: int = 0
    finished_requests: int = 0
    seconds_per_output_token: float | None = None

    @property
    def errors(self) -> int:
        return self.responses.get("4xx", 0) + self.responses.get("5xx", 0)


@dataclass(slots=True)
class EngineMetrics:
    """One scrape of an engine's metrics."""

    reports: dict[int, EngineReport]
    """The load of each rank."""
    block_size: int | None
    work: dict[int, RankWork]
    totals: Totals | None
    is_asleep: bool
    progress: int | None = None
    """A number that changes while the engine computes. It stands in where there are no `totals`."""


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int


class ChatPrompt(NamedTuple):
    """What an engine reports of the prompt of a chat that it has answered."""

    tokens: int
    ids: list[int] | None


@dataclass(frozen=True, kw_only=True)
class Fixes:
    """For each fault that `doctor` can find, the advice in terms of this kind of engine's flags."""

    unreachable: str
    api_key: str
    model_name: str
    no_events: str
    no_replay: str
    silent_replay: str
    no_cached_tokens: str
    no_offload_tokens: str
    no_load: str
    remote_ranks: str


class UsageReader(Protocol):
    """Finds the usage in a response that comes in chunks."""

    def feed(self, chunk: bytes) -> None: ...

    def usage(self) -> Usage | None:
        """Returns None if the engine left out either count."""

    def output_tokens(self) -> int | None: ...


class EventFormat(Protocol):
    """How KV events travel over ZMQ."""

    def read_frames(self, frames: Sequence[Frame]) -> tuple[int, Frame] | None:
        """Returns a message's sequence number and payload, or None if it is malformed."""

    def decode(self, payload: bytes) -> Batch | None:
        """Returns None if the payload is malformed."""

    def rank_of(self, payload: Frame) -> int:
        """Returns the data-parallel rank that sent the payload, or -1 if it cannot be read."""

    def replay_request(self, start: int) -> list[bytes]:
        """Returns the frames that ask for the batches from `start` on."""

    def ends_replay(self, sequence: int) -> bool: ...


class EngineAdapter(Protocol):
    """`target` is an engine's `ip:port`. A call that fails raises `EngineError`."""

    kind: EngineKind
    events: EventFormat
    fixes: Fixes
    priority_header: str
    health_path: str
    has_prefix_cache: bool
    """It is False for a decoder that says that it has none. In any other engine, that would be a fault."""
    server_flags: Mapping[str, object]
    """The engine's settings that change token ids, as far as it shows them."""

    def priority(self, header: str | None, in_body: int | None) -> int:
        """Returns the priority that the engine would give a request, with higher going first."""

    def request_name(self, name: ServedName) -> str:
        """Returns what a request's `model` must be to reach that entry of the model list."""

    def rank_headers(self, position: int | None) -> Mapping[str, str]:
        """Returns the headers that send a request to that rank. None leaves the choice to the engine."""

    def generate_on_rank(self, body: bytes, rank: int) -> bytes | None:
        """Returns a body for `/generate` that names the rank, or None if the headers are enough."""

    def usage_reader(self) -> UsageReader: ...

    async def check_health(self, target: str) -> None: ...

    async def names(self, target: str, seconds: float = 2) -> list[ServedName]: ...

    async def event_sources(self, target: str) -> dict[int, EventSource]:
        """Returns each rank's sockets, spelled as in the engine's own flags."""

    async def metrics(self, target: str) -> EngineMetrics: ...

    async def version(self, target: str) -> str: ...

    async def tokenize(
        self, target: str, query: Mapping[str, object] | bytes, seconds: float = 10
    ) -> list[int]:
        """Returns the ids for one of a model's probes or queries, which may already be encoded as JSON."""

    async def render(self, target: str, api: Api, body: bytes, seconds: float) -> list[list[int]] | None:
        """Returns the ids of each prompt in a client's body, or None if the engine has no route for that."""

    async def chat_prompt(self, target: str, body: Mapping[str, object], seconds: float) -> ChatPrompt:
        """Sends a chat of our own, to be answered as any client's would be."""

    def caches_alone(self, role: Role) -> bool:
        """Whether it computes and caches a one-token request that no other engine has a part in."""

    async def send(
        self, target: str, path: str, body: Mapping[str, object], seconds: float, position: int | None = None
    ) -> Usage | None:
        """Sends a request of our own to an engine that `caches_alone`, and returns its usage."""

    async def probe(self, target: str, model: str | None, seconds: float, as_chat: bool = False) -> None:
        """Has the engine compute one token."""

    async def model_cards(
        self, target: str, authorization: str | None, seconds: float
    ) -> list[dict[str, object]]:
        """Returns the model list as a client with that `Authorization` header would get it."""

    async def check_stored(
        self, target: str, response_id: str, authorization: str | None, seconds: float
    ) -> None:
        """Fails unless the engine has that stored response, and would show it to that client."""

    def session_headers(self, session_id: str) -> Mapping[str, str]:
        """Returns the headers that make the engine repeat `session_id` in the request's events."""
