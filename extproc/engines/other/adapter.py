"""The adapter for an engine that we do not know by name."""

from extproc.engines.adapter import Fixes
from extproc.engines.vllm.adapter import VllmAdapter

OTHER_FIXES = Fixes(
    unreachable="start the engine on this port, on every interface; it must answer GET /health with 200",
    api_key="set api_key or PREFIXROUTE_API_KEY to the engine's key; it must answer GET /v1/models",
    model_name="serve the model by its name under `models:`, or add the engine's name to its `aliases`",
    no_events="if this is vLLM or SGLang, say so with `engine`; if it publishes vLLM's events, set `events`",
    no_replay="`replay` heals lost events, if the engine has a replay socket",
    silent_replay="correct `replay`, or remove it",
    no_cached_tokens="have the engine report cached_tokens in its usage, if it can",
    no_offload_tokens="have the engine's offload tier announce its tokens, if it can",
    no_load="export vLLM's metrics at /metrics, if the engine can",
    remote_ranks="have each rank connect to this endpoint's `events_listen`",
)


class OtherAdapter(VllmAdapter):
    """It may be vLLM under another name, so it is asked as vLLM is. Whatever it answers is used."""

    kind = "other"
    fixes = OTHER_FIXES
