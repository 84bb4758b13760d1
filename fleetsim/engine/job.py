"""What an engine is set up with, what it is asked to do, and what a step gives back."""

from dataclasses import dataclass, field

from fleetsim.engine.block_cache import Block
from scorer.events import Event
from scorer.request import TokenIds


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """A step takes `step_s`, plus its tokens at `prefill_rate`, plus `context_s` for each token that its
    decoding jobs attend to. The default times are those of a 32B model on two H100s, roughly."""

    block_size: int = 16
    num_blocks: int = 4096
    prefill_rate: float = 15_000
    step_s: float = 0.015
    context_s: float = 40e-9
    max_step_tokens: int = 8192
    max_running: int = 256


@dataclass(slots=True, eq=False)
class Job:
    """One sequence to generate. Its output is fixed in advance."""

    tokens: TokenIds
    """The prompt, then at least one token of output."""
    prompt_length: int
    hashes: list[int]
    """`block_hashes` of the tokens."""
    adapter: str | None = None
    salt: str | None = None
    reads_cache: bool = True
    reannounces: bool = False

    # The rest is the engine's to write.
    cached_tokens: int | None = None
    """The hit when it first ran."""
    generated: int = 0
    """Out of date while it decodes: ask `Engine.generated`."""
    computed: int = 0
    """Tokens whose KV is in its blocks. Out of date while it decodes."""
    blocks: list[Block] = field(default_factory=list)
    unsealed: int = 0
    """Blocks that it holds beyond `blocks`, not yet full."""
    origin: int = 0
    """While it decodes: the engine's step count less its computed tokens, which stays constant."""
    turn: int = -1
    """While it decodes: a number that no other spell of decoding has. Else -1."""


@dataclass(slots=True)
class Step:
    """What became visible when a step, or a run of decode steps, ended."""

    events: list[Event]
    started: list[Job]
    """Gave their first token."""
    finished: list[Job]
