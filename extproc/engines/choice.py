"""Chooses the adapter for the pool's engines."""

from extproc.config.schema import Config
from extproc.engines.adapter import EngineAdapter
from extproc.engines.calls import EngineCalls
from extproc.engines.vllm.adapter import VllmAdapter

HEALTH_PATH = VllmAdapter.health_path
"""The route at which Envoy checks the engines."""


def open_adapter(config: Config) -> EngineAdapter:
    return VllmAdapter(EngineCalls(config.api_key.get_secret_value() if config.api_key else None))
