"""What an engine is set up with, what it is asked to do, and what a step gives back."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from fleetsim.engine.block_cache import Block
from scorer.events import Event
from scorer.request import TokenIds


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """The defaults are Qwen3-32B on two H100s, fitted to NVIDIA's runs of vLLM on an idle engine. There a
    prompt of n tokens takes 7.5 + 0.0532 n + 9.27e-7 n² ms, and a decode step 13.73 ms + 44.2 ns for each
    token of context."""

    block_size: int = 16
    num_blocks: int = 301_808 // 16
    prefill_rate: float = 18_797
    """Tokens a second at the start of a prompt."""
    doubling_position: float = 28_695
    """A prompt's token attends to all before it. One at this position costs twice as much as the first."""
    step_s: float = 0.01373
    """The shortest step, which is mostly the time to read the weights."""
    overlap: float = 0.454
    """The share of `step_s` in which prompt tokens are already being computed. A decoding job's token
    always adds its time, since it also has to be sampled and handed out."""
    context_s: float = 44.2e-9
    """What a step takes for each token that its decoding jobs attend to."""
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
    host_tokens: int = 0
    """The size of its CPU tier."""
    host_rate: float = 100_000
    """Tokens a second that it loads from there, one job at a time."""

    @property
    def cache_tokens(self) -> int:
        return self.block_size * self.num_blocks

    def with_cache(self, tokens: int | None = None, block_size: int | None = None) -> Self:
        """What is not given stays as it is."""
        size = block_size or self.block_size
        return replace(self, block_size=size, num_blocks=(tokens or self.cache_tokens) // size)

    def faster(self, times: float) -> Self:
        """Every step takes 1 / `times` as long. The link to prefillers keeps its speed."""
        return replace(
            self,
            prefill_rate=self.prefill_rate * times,
            step_s=self.step_s / times,
            context_s=self.context_s / times,
        )

    def step_seconds(self, prompt_tokens: int, positions: float, decoding: int, context: float) -> float:
        """`positions` is the sum of the prompt tokens' positions, and `context` of the decoding jobs'."""
        prompt_s = max(0, prompt_tokens / self.prefill_rate - self.overlap * self.step_s)
        other_tokens = positions / self.doubling_position + decoding
        return self.step_s + prompt_s + other_tokens / self.prefill_rate + context * self.context_s

    def seconds_alone(self, prompt_tokens: int, output_tokens: int = 1) -> float:
        """How long an uncached request takes on an idle engine."""
        seconds = (output_tokens - 1) * self.step_seconds(0, 0, 1, prompt_tokens + output_tokens / 2 - 1)
        for start in range(0, prompt_tokens, self.max_step_tokens):
            chunk = min(self.max_step_tokens, prompt_tokens - start)
            seconds += self.step_seconds(chunk, chunk * (start + chunk / 2), 0, 0)
        return seconds


GPUS = {
    "h100": EngineSettings(),
    # Fitted to NVIDIA's tables of kernel times for the same model on two H200s.
    "h200": EngineSettings(
        num_blocks=700_000 // 16,
        prefill_rate=20_000,
        doubling_position=30_303,
        step_s=0.0128,
        overlap=0.633,
        context_s=31.2e-9,
    ),
}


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
    """The hit when it first ran, in both tiers."""
    pulled_tokens: int = 0
    loading_tokens: int = 0
    """What it is loading from the CPU tier now."""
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
