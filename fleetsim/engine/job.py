"""What an engine is set up with, what it is asked to do, and what a step gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple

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
    window: int = 0
    """Above 0, the model also has a sliding-window group, with a window of this many tokens."""
    window_block_size: int = 16
    window_blocks: int = 4096
    drops_last_block: bool = False
    """Compute the last block of every hit again, as vLLM does with EAGLE and a KV connector."""
    transfer_rate: float = 100_000
    """Tokens a second that it pulls from prefillers, one job at a time. That model's KV over 200 Gbit/s."""


class JobItem(NamedTuple):
    """An image, a sound or a video in a job's prompt."""

    identifier: str
    start: int
    end: int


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
    writes_cache: bool = True
    """Only SGLang has requests that do not."""
    reannounces: bool = False
    media: tuple[JobItem, ...] = ()
    session_id: str | None = None
    window_hashes: list[int] = field(default_factory=list)
    """`block_hashes` in the blocks of the window group, if there is one."""
    keeps_blocks: bool = False
    """A prefill leg. Once it has finished, its blocks stay in use until `Engine.free`."""
    remote_tokens: int = 0
    """A decode leg. A prefiller has this many of the prompt's tokens, and those not cached are pulled."""

    # The rest is the engine's to write.
    cached_tokens: int | None = None
    """The hit when it first ran."""
    pulled_tokens: int = 0
    shared_blocks: int = 0
    """How many of its blocks the full-attention group held, even if the window group did not."""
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
    pulled: list[Job] = field(default_factory=list)
    """Have all that they needed from their prefillers."""
