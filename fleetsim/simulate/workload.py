"""What a simulation is given: requests in time, and a fleet to serve them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fleetsim.engine.block_cache import block_hashes
from fleetsim.engine.job import EngineSettings, Job
from scorer.request import TokenIds

Piece = tuple[int, int]
"""Made-up text: a token id that no other text uses, and how many times it is repeated."""
# Its multiples differ in many bits, so the ids of one copy of a text do not become those of another.
_COPY_MASK = 0x9E3779B1


@dataclass(slots=True, eq=False)
class Call:
    """One request. Made-up text is kept as pieces, since an hour of tokens would take gigabytes."""

    at_s: float
    """Seconds from the start of the trace. For a later turn, from the end of the turn before it."""
    ids: TokenIds
    repeats: TokenIds
    """How many times each of `ids` is repeated. Together they give the prompt, then the output."""
    prompt_length: int
    output_length: int
    adapter: str | None = None
    salt: str | None = None
    tenant: str = ""
    later_turns: "Sequence[Call]" = ()
    """The rest of the conversation that this request opens."""
    target_s: float = math.inf
    """Its TTFT target."""
    copy_number: int = 0
    common_tokens: int = 0
    """A copy has other ids than its original, except for so many at the start."""
    _hashes: dict[int, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, at_s: float, prompt: Sequence[Piece], output: Piece, tenant: str = "") -> "Call":
        ids, repeats = np.array([*prompt, output], np.uint32).T
        return cls(at_s, ids, repeats, int(repeats[:-1].sum()), output[1], tenant=tenant)

    @property
    def longest_turn(self) -> int:
        """The most tokens, output included, of any request in its conversation."""
        return max(turn.prompt_length + turn.output_length for turn in (self, *self.later_turns))

    def copy(self, number: int, common_tokens: Callable[["Call"], int]) -> "Call":
        """The same conversation, held by another user."""
        turns = [turn.copy(number, common_tokens) for turn in self.later_turns]
        return replace(
            self, later_turns=turns, copy_number=number, common_tokens=common_tokens(self), _hashes={}
        )

    def job(self, block_size: int) -> Job:
        tokens = self.ids.repeat(self.repeats)
        if self.copy_number:
            tokens[self.common_tokens :] ^= self.copy_number * _COPY_MASK % 2**32
        if block_size not in self._hashes:
            self._hashes[block_size] = block_hashes(tokens, block_size, 0, self.adapter, self.salt)
        return Job(tokens, self.prompt_length, self._hashes[block_size], self.adapter, self.salt)


@dataclass(frozen=True, slots=True)
class Deployment:
    """The engines and routers that serve a workload."""

    endpoints: int = 8
    engine: EngineSettings = field(default_factory=EngineSettings)
    event_delay_s: float = 0.01
    routers: int = 1
    """Replicas that share nothing. Each request goes to one of them at random."""
    standby: bool = False
    """The first replica takes every request, and the others only follow the engines."""
    sees_ends: bool = True
    """False behind a gateway, where prefixroute leaves a request once it has been sent."""
    slow: int = 0
    """This many endpoints, from the first on, run at half speed."""
    silent: int = 0
    """This many endpoints, from the first on, send no events."""
    joins_at: float = 0.0
    """The share of the trace's time that passes before the last endpoint joins."""
    unscored: float = 0.0
    """The share of requests whose tokens the router does not learn."""
    unrouted: float = 0.0
    """The share of requests that go straight to the first endpoint."""
    prefillers: int = 0
    """This many endpoints, from the last one back, only prefill."""
    must_split: bool = False
    """The other endpoints cannot serve alone, as SGLang's decoders cannot."""
    handover_s: float = 0.01
    """From a prefiller's answer until the decoder has the request."""


@dataclass(frozen=True, slots=True)
class Workload:
    calls: Sequence[Call]
    """The first request of each conversation, in order of time."""
    deployment: Deployment
    warm_up_s: float = 0.0
    """Goodput leaves out the requests that come before this time."""

    def turns(self, speed: float = 1.0) -> Iterator[tuple[float, Call]]:
        """Every request, with the time at which it would come if answers took no time.

        `speed` multiplies the rate at which conversations start.
        """
        for first in self.calls:
            yield (at_s := first.at_s / speed), first
            for call in first.later_turns:
                yield (at_s := at_s + call.at_s), call

    @property
    def requests(self) -> int:
        return sum(1 + len(call.later_turns) for call in self.calls)

    @property
    def rate(self) -> float | None:
        """Requests a second. None if all conversations start at once."""
        return self.requests / self.calls[-1].at_s if self.calls[-1].at_s else None
