"""Finds out which kind of engine an endpoint is."""

from collections.abc import Mapping

from extproc.config.schema import Config
from extproc.engines.adapter import ServedName
from extproc.engines.calls import EngineCalls
from extproc.engines.engine import Engine
from extproc.engines.kinds import DEFAULT_KIND, KINDS, EngineKind
from extproc.engines.kinds import HEALTH_PATH as HEALTH_PATH
from extproc.engines.others import LlamaCppEngine, TensorRtEngine, UnknownEngine
from extproc.engines.sglang.engine import SglangEngine
from extproc.engines.vllm.engine import VllmEngine
from scorer.prompts import Api

_BY_KIND: dict[EngineKind, type[Engine]] = {
    "vllm": VllmEngine,
    "sglang": SglangEngine,
    "other": UnknownEngine,
}
_BY_OWNER: dict[str, type[Engine]] = {
    "vllm": VllmEngine,
    "vllm-frontend-rs": VllmEngine,
    "sglang": SglangEngine,
    "llamacpp": LlamaCppEngine,
    "tensorrt_llm": TensorRtEngine,
}
KINDS_WITHOUT: Mapping[Api | None, frozenset[EngineKind]] = {
    Api.GENERATE: frozenset({"vllm", "other"}),
    Api.TOKENS: frozenset({"sglang", "other"}),
}
"""The kinds of engine that lack a route. This holds also where the body could not be read."""


def proxy_health_path(config: Config) -> str:
    """Envoy checks all engines at one route. A kind that has its own must be spared the usual one."""
    stated = (config.engine, *(endpoint.engine for endpoint in config.endpoints))
    return min({KINDS[kind].health_path for kind in stated if kind} - {HEALTH_PATH}, default=HEALTH_PATH)


def checks_model(kind: EngineKind | None) -> bool:
    return kind is not None and KINDS[kind].checks_model


class AdapterChoice:
    def __init__(self, calls: EngineCalls, stated: EngineKind | None) -> None:
        """`stated` is the kind that the config names. It counts for more than what the engine says."""
        self._calls = calls
        self.stated = stated

    def first(self) -> Engine:
        """Returns the engine to assume until the engine has listed its models."""
        return _BY_KIND[self.stated or DEFAULT_KIND](self._calls)

    def for_names(self, names: list[ServedName], present: Engine) -> Engine:
        """Returns `present` itself if it suits an engine with this model list."""
        owner = next((name.owned_by for name in names if isinstance(name.owned_by, str)), "vllm")
        chosen = _BY_OWNER.get(owner.lower(), UnknownEngine)
        if self.stated not in (None, chosen.kind):
            chosen = _BY_KIND[self.stated]
        return present if type(present) is chosen else chosen(self._calls)
