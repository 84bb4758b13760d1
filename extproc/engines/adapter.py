"""What engines tell the router, in terms that are the same for every kind, and the readers of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from scorer.load import EngineReport

# Inside a JSON string every quote is escaped, so generated text cannot look like this.
_COUNT = re.compile(
    rb'"((?:prompt|input|cached|completion|output|cache_read_input|cache_creation_input)_tokens)"'
    rb"\s{0,8}:\s{0,8}(\d{1,12})\D"
)
# A count may be cut in two between chunks. This is longer than any match.
_OVERLAP = 80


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


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int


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
    finished_requests: int = 0
    usage: Usage | None = None
    """The sum of its responses' usage. The two counts above may count a waiting request at each try."""
    pulled_tokens: int = 0
    """The part of that usage's hits that came from another engine or tier."""

    @property
    def served(self) -> Usage:
        return self.usage or Usage(self.prompt_tokens, self.cached_tokens)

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
    progress: dict[int, int] = field(default_factory=dict)
    """For each rank, a number that changes while it computes."""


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
    no_totals: str | None = None
    """It is None where no flag would add running totals to the reports of load."""
    no_token_ids: str | None = None


class UsageReader:
    """Reads a JSON or SSE response of any API, however it is cut into chunks, without keeping it."""

    def __init__(self, unstated_cached: int | None = None) -> None:
        """`unstated_cached` is what it means if a usage has no count of cached tokens."""
        self._unstated_cached = unstated_cached
        self._tail = b""
        self._counts: dict[bytes, int] = {}

    def feed(self, chunk: bytes) -> None:
        text = self._tail + chunk
        if b'_tokens"' in text:
            self._counts.update((name, int(count)) for name, count in _COUNT.findall(text))
        self._tail = text[-_OVERLAP:]

    def usage(self) -> Usage | None:
        """Returns None if the engine left out either count."""
        counts = self._counts
        prompt = counts.get(b"prompt_tokens", counts.get(b"input_tokens"))
        if prompt is None:
            return None
        if (read := counts.get(b"cache_read_input_tokens")) is not None:
            return Usage(prompt + read + counts.get(b"cache_creation_input_tokens", 0), read)
        cached = counts.get(b"cached_tokens", self._unstated_cached)
        return None if cached is None else Usage(prompt, cached)

    def output_tokens(self) -> int | None:
        return self._counts.get(b"completion_tokens", self._counts.get(b"output_tokens"))
