"""The adapter for llama.cpp's server."""

from collections.abc import Mapping
from dataclasses import replace

from extproc.engines.adapter import EngineMetrics
from extproc.engines.calls import EngineError
from extproc.engines.other.adapter import OTHER_FIXES, OtherAdapter
from extproc.engines.samples import Series
from scorer import EngineReport

_SERIES = Series(b"llamacpp:", b"requests_processing|requests_deferred|n_decode_total")


class LlamaCppAdapter(OtherAdapter):
    fixes = replace(
        OTHER_FIXES,
        unreachable="start llama-server, with --host 0.0.0.0 and this --port",
        api_key="set api_key or PREFIXROUTE_API_KEY to llama-server's --api-key",
        model_name="start llama-server with --alias as under `models:`, or add its name there",
        no_events="llama.cpp publishes none; set `expect_events: false` to route by estimates with no alert",
        no_cached_tokens="use a newer llama.cpp, which reports cached_tokens in its usage",
        no_load="start llama-server with --metrics",
    )

    async def metrics(self, target: str) -> EngineMetrics:
        """The cache size stays unknown: most of it is in host memory, and no route tells how much that is."""
        text = await self._calls.call(target, "/metrics")
        values = {name: int(value) for name, _, value in _SERIES.samples(text)}
        if b"requests_processing" not in values:
            raise EngineError("/metrics shows no load", 200)
        report = EngineReport(values[b"requests_processing"], values.get(b"requests_deferred", 0), kv_use=0)
        return EngineMetrics({0: report}, None, {}, None, False, progress=values.get(b"n_decode_total"))

    async def tokenize(
        self, target: str, query: Mapping[str, object] | bytes, seconds: float = 10
    ) -> list[int]:
        """Its `/tokenize` would answer vLLM's query with an empty list. Estimates need no exact ids."""
        raise EngineError("llama.cpp is not asked to tokenize", 501)
