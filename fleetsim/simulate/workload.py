"""What a simulation is given: requests in time, and a fleet to serve them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from fleetsim.engine.block_cache import block_hashes
from fleetsim.engine.job import EngineSettings, Job
from scorer.request import TokenIds

Piece = tuple[int, int]
"""Made-up text: (a token id that no other text uses, how many times it stands there)."""


@dataclass(slots=True, eq=False)
class Call:
    """One request. Made-up text is kept as pieces, since an hour of tokens would take gigabytes."""

    at_s: float
    """From the start of the trace. For a `next_turn`, from the end of the turn before."""
    ids: TokenIds
    repeats: TokenIds
    """With `ids`: the prompt, then the output."""
    prompt_length: int
    output_length: int
    adapter: str | None = None
    salt: str | None = None
    next_turn: "Call | None" = None
    _hashes: dict[int, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, at_s: float, prompt: Sequence[Piece], output: Piece) -> "Call":
        ids, repeats = np.array([*prompt, output], np.uint32).T
        return cls(at_s, ids, repeats, int(repeats[:-1].sum()), output[1])

    @property
    def longest_turn(self) -> int:
        """In tokens, output included."""
        return max(
            self.prompt_length + self.output_length, self.next_turn.longest_turn if self.next_turn else 0
        )

    def job(self, block_size: int) -> Job:
        tokens = self.ids.repeat(self.repeats)
        if block_size not in self._hashes:
            self._hashes[block_size] = block_hashes(tokens, block_size, 0, self.adapter, self.salt)
        return Job(tokens, self.prompt_length, self._hashes[block_size], self.adapter, self.salt)


@dataclass(frozen=True, slots=True)
class Fleet:
    endpoints: int = 8
    engine: EngineSettings = field(default_factory=EngineSettings)
    event_delay_s: float = 0.01
    routers: int = 1
    """Replicas that share nothing. Each request goes to one of them at random."""
    slow: int = 0
    """So many endpoints, from the first on, run at half speed."""
    silent: int = 0
    """So many endpoints, from the first on, send no events."""
    joins_at: float = 0.0
    """The share of the trace's time that passes before the last endpoint joins."""
    unscored: float = 0.0
    """The share of requests whose tokens the router does not learn."""
    unrouted: float = 0.0
    """The share of requests that go straight to the first endpoint."""


@dataclass(frozen=True, slots=True)
class Workload:
    calls: Sequence[Call]
    """In order of time, without the later turns."""
    fleet: Fleet

    def turns(self) -> Iterator[tuple[float, Call]]:
        """Every request, with the time at which it would come if answers took none."""
        for first in self.calls:
            at_s = 0.0
            call: Call | None = first
            while call:
                at_s += call.at_s
                yield at_s, call
                call = call.next_turn

    @property
    def requests(self) -> int:
        return sum(1 for _ in self.turns())

    @property
    def rate(self) -> float | None:
        """Requests a second. None if they all come at once."""
        return self.requests / self.calls[-1].at_s if self.calls[-1].at_s else None
