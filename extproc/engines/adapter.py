"""What the router needs from a kind of engine. Only an adapter knows an engine's routes and formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec

from extproc.engines.vllm.kv_wire import Batch
from scorer.load import EngineReport

Frame = bytes | memoryview


class ServedName(msgspec.Struct, frozen=True):
    """An entry of an engine's model list."""

    id: str
    root: str | None = None
    parent: str | None = None
    """The base model, which only a LoRA adapter has."""
    max_model_len: int | None = None


@dataclass(frozen=True, slots=True)
class EventSource:
    """The ZMQ addresses of one rank."""

    events: str | None = None
    replay: str | None = None


@dataclass(slots=True)
class EngineMetrics:
    """One scrape of an engine's metrics."""

    reports: dict[int, EngineReport]
    """The load of each rank."""
    block_size: int | None


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int


class UsageReader(Protocol):
    """Finds the usage in a response that comes in chunks."""

    def feed(self, chunk: bytes) -> None: ...

    def usage(self) -> Usage | None:
        """Returns None if the engine left out either count."""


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

    events: EventFormat

    def rank_headers(self, position: int | None) -> Mapping[str, str]:
        """Returns the headers that send a request to that rank. None leaves the choice to the engine."""

    def usage_reader(self) -> UsageReader: ...

    async def check_health(self, target: str) -> None: ...

    async def names(self, target: str) -> list[ServedName]: ...

    async def event_sources(self, target: str) -> dict[int, EventSource]:
        """Returns each rank's sockets, spelled as in the engine's own flags."""

    async def metrics(self, target: str) -> EngineMetrics: ...

    async def tokenize(self, target: str, query: Mapping[str, object], seconds: float = 10) -> list[int]: ...

    async def send(
        self, target: str, path: str, body: Mapping[str, object], seconds: float, position: int | None = None
    ) -> Usage | None:
        """Sends an inference request of our own, and returns the usage in its response."""

    def close(self) -> None: ...
