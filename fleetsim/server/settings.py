"""Everything that can be set on a fake engine. Each field is also a flag of `python -m fleetsim.server`."""

from dataclasses import dataclass, fields

from fleetsim.engine.job import GPUS, EngineSettings


@dataclass(frozen=True, slots=True, kw_only=True)
class FakeSettings:
    kind: str = "vllm"
    """Or `sglang`. Its blocks are SGLang's pages."""
    owned_by: str | None = None
    """What `/v1/models` gives as the owner. Default: the kind."""
    version: str | None = None
    """The release whose rules it follows. Default: vLLM 0.33.0, or SGLang 1.0.1."""
    old_release: bool = False
    """SGLang without `/ready`, `/server_info` and `/v1/loads`. Its events are arrays, and name no salt."""
    health_s: float = 1.0
    """How long SGLang's `/health` takes."""
    metrics: bool = True

    host: str = "127.0.0.1"
    port: int = 0
    """For all three ports, 0 takes a free one."""
    api_key: str | None = None
    """Several keys have spaces between them, as after vLLM's flag."""

    model: str = "tiny"
    aliases: tuple[str, ...] = ()
    """More names for the same model."""
    adapters: tuple[str, ...] = ()
    adapters_on_demand: bool = False
    """Load each adapter on its first use, and list it only from then on, as a LoRA resolver does."""
    max_loras: int | None = None
    """How many adapters a rank runs at once. Setting it also exports `vllm:lora_requests_info`."""
    tokenizer: str | None = None
    """A folder or a hub id. Default: the tiny model."""
    chat_template: str | None = None
    max_model_len: int | None = None
    """Default: as much as the cache holds."""
    output_tokens: int = 16
    """The length of an answer when the request sets no limit. Otherwise an answer runs to that limit."""
    prompt_tokens_details: bool = True
    responses_store: bool = False
    """Keep Responses, as vLLM does with `VLLM_ENABLE_RESPONSES_API_STORE=1`."""
    enable_scale_out: bool = False
    """Serve the `/render` routes and `/inference/v1/generate`, which otherwise answer 403."""
    enable_prompt_token_ids: bool = False
    """From 0.36 on, vLLM takes a chat's own ids only with this flag or a connector."""
    max_num_queued_reqs: int | None = None
    """Answer 503 when this many requests are already running or waiting."""

    ranks: int = 1
    """Data-parallel engines behind the one HTTP port. Rank r adds r to both event ports."""
    block_size: int = 16
    num_blocks: int = 4096
    window: int = 0
    """Above 0, the model also has a sliding-window group, with a window of this many tokens."""
    window_block_size: int = 16
    window_blocks: int = 4096
    drops_last_block: bool = False
    """Compute the last block of every hit again, as vLLM does with EAGLE and a KV connector."""
    host_tokens: int = 0
    """The size of a CPU tier, as vLLM's `OffloadingConnector` keeps one."""
    host_rate: float = 100_000
    """Tokens a second that it loads from there."""
    session_cache: bool = False
    """Show SGLang's `--enable-session-radix-cache`, and note open sessions. It changes no eviction."""
    max_running: int = 256
    max_step_tokens: int = 8192
    # The next five are as in `EngineSettings`, whose defaults are a GPU's. These are near-instant.
    prefill_rate: float = 1e8
    doubling_position: float = GPUS["h100"].doubling_position
    step_s: float = 1e-5
    overlap: float = 0.0
    context_s: float = 0.0

    connector: str | None = None
    """`nixl` for vLLM's handshake between a prefiller and a decoder, or `bootstrap` for SGLang's."""
    role: str = "both"
    """`prefill` or `decode`. As in the real engines, only `bootstrap` needs it."""
    transfer_port: int = 0
    """Where decoders fetch KV."""
    transfer_rate: float = 100_000
    """Tokens a second that it pulls from prefillers."""
    transfer_wait_s: float = 30.0
    """How long one side of a transfer waits for the other."""
    recompute_failed_pulls: bool = False
    """Compute a prompt whose KV cannot be pulled, as vLLM does with `kv_load_failure_policy: recompute`."""

    events: bool = True
    events_port: int = 0
    events_connect: str | None = None
    """`tcp://host:port` of a subscriber to connect to, in place of binding `events_port`."""
    event_delay_s: float = 0.0
    topic: str = ""
    hash_seed: int = 0
    byte_hashes: bool = False
    array_events: bool = False
    """Encode events as arrays, as vLLM 0.23 and older do."""
    replay: bool = True
    replay_port: int = 0
    replay_batches: int = 10_000
    old_replay_framing: bool = False
    """Send no topic frame in a replay, as in vLLM 0.25 and older."""
    event_sources: bool = True
    """Whether `/kv_event_sources` answers. As in vLLM, it reports a fixed port as `tcp://*:port`, and a
    port that was given as 0 with the host's address."""

    def __post_init__(self) -> None:
        sizes = "ranks", "block_size", "max_running", "output_tokens", "replay_batches"
        for name in (*sizes, "prefill_rate", "doubling_position", "transfer_rate", "host_rate"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} is {getattr(self, name)}: it must be above 0")
        if self.kind not in ("vllm", "sglang"):
            raise ValueError(f"kind is {self.kind}: it must be vllm or sglang")
        if self.kind == "sglang" and self.window:
            raise ValueError("only the fake vLLM has sliding windows: leave out window")
        if self.host_tokens < 0 or (self.host_tokens and (self.kind == "sglang" or self.window)):
            raise ValueError("host_tokens must be 0 or more, and goes with neither kind sglang nor a window")
        if self.connector not in (None, "nixl", "bootstrap"):
            raise ValueError(f"connector is {self.connector}: it must be nixl or bootstrap")
        if self.connector == "bootstrap" and self.role not in ("prefill", "decode"):
            raise ValueError(f"role is {self.role}: the bootstrap connector needs prefill or decode")
        if self.max_loras is not None and self.max_loras <= 0:
            raise ValueError(f"max_loras is {self.max_loras}: it must be above 0")
        if self.window and (
            self.window < 2 or self.window_block_size <= 0 or self.block_size % self.window_block_size
        ):
            raise ValueError(
                "a window needs at least 2 tokens, and a window_block_size that divides block_size"
            )
        if self.max_step_tokens < self.max_running:
            raise ValueError("max_step_tokens is below max_running: each running job needs a token a step")
        if not 2 <= self.context_length <= (self.num_blocks - 1) * self.block_size:
            raise ValueError(
                f"{self.num_blocks} blocks of {self.block_size} tokens, less the reserved one, cannot hold a "
                "request of max_model_len: raise num_blocks"
            )

    @property
    def context_length(self) -> int:
        return self.max_model_len or (self.num_blocks - 1) * self.block_size

    @property
    def engine(self) -> EngineSettings:
        return EngineSettings(**{each.name: getattr(self, each.name) for each in fields(EngineSettings)})
