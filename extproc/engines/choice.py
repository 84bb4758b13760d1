"""Chooses the adapter for an engine."""

from extproc.config.schema import Config, EngineKind
from extproc.engines.adapter import EngineAdapter, ServedName
from extproc.engines.calls import EngineCalls
from extproc.engines.other.adapter import OtherAdapter
from extproc.engines.other.llama_cpp import LlamaCppAdapter
from extproc.engines.other.tensorrt_llm import TensorRtAdapter
from extproc.engines.sglang.adapter import READY_PATH, SglangAdapter
from extproc.engines.vllm.adapter import VllmAdapter

HEALTH_PATH = VllmAdapter.health_path
"""The route at which Envoy checks the engines, unless the config names SGLang."""

_BY_KIND: dict[EngineKind, type[VllmAdapter]] = {
    "vllm": VllmAdapter,
    "sglang": SglangAdapter,
    "other": OtherAdapter,
}
_BY_OWNER: dict[str, type[VllmAdapter]] = {
    "vllm": VllmAdapter,
    "vllm-frontend-rs": VllmAdapter,
    "sglang": SglangAdapter,
    "llamacpp": LlamaCppAdapter,
    "tensorrt_llm": TensorRtAdapter,
}


def proxy_health_path(config: Config) -> str:
    """Envoy checks all engines at one route. SGLang's `/health` generates a token, so it must be spared."""
    stated = {config.engine, *(endpoint.engine for endpoint in config.endpoints)}
    return READY_PATH if "sglang" in stated else HEALTH_PATH


def checks_model(kind: EngineKind | None) -> bool:
    """vLLM answers 404 to a request for another model. SGLang and llama.cpp answer it with their own."""
    return kind == "vllm"


class AdapterChoice:
    """Each endpoint has an adapter of its own, which remembers the routes that its engine lacks."""

    def __init__(self, calls: EngineCalls, stated: EngineKind | None) -> None:
        """`stated` is the kind that the config names. It counts for more than what the engine says."""
        self._calls = calls
        self.stated = stated

    def first(self) -> EngineAdapter:
        """Returns the adapter to use until the engine has listed its models."""
        return _BY_KIND[self.stated or "vllm"](self._calls)

    def for_names(self, names: list[ServedName], present: EngineAdapter) -> EngineAdapter:
        """Returns `present` itself if it suits an engine with this model list."""
        owner = next((name.owned_by for name in names if isinstance(name.owned_by, str)), "vllm")
        chosen = _BY_OWNER.get(owner.lower(), OtherAdapter)
        if self.stated not in (None, chosen.kind):
            chosen = _BY_KIND[self.stated]
        return present if type(present) is chosen else chosen(self._calls)
