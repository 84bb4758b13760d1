"""The engines that are neither vLLM nor SGLang."""

from collections import defaultdict
from dataclasses import replace

from extproc.engines.adapter import EngineMetrics, EventSource, Fixes
from extproc.engines.calls import EngineError
from extproc.engines.engine import Engine
from extproc.engines.samples import Series
from extproc.engines.vllm.engine import VllmEngine
from scorer import EngineReport
from scorer.prompts import Api
from scorer.prompts.settings import Json

_LLAMA_CPP = Series(b"llamacpp:", b"requests_processing|requests_deferred|n_decode_total")
_TENSORRT = Series(
    b"trtllm_", rb"num_requests_(?:running|waiting)|kv_cache_(?:utilization|max_blocks|tokens_per_block)"
)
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


class UnknownEngine(Engine):
    """It may be vLLM under another name, so it is asked as vLLM is. Whatever it answers is used."""

    kind = "other"
    fixes = OTHER_FIXES

    async def metrics(self, target: str) -> EngineMetrics:
        return await VllmEngine(self._calls).metrics(target)

    async def event_sources(self, target: str) -> dict[int, EventSource]:
        return await VllmEngine(self._calls).event_sources(target)

    async def render(self, target: str, api: Api, body: bytes, seconds: float) -> list[list[int]] | None:
        return await VllmEngine(self._calls).render(target, api, body, seconds)


class LlamaCppEngine(Engine):
    kind = "other"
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
        values = {name: int(value) for name, _, value in _LLAMA_CPP.samples(text)}
        if b"requests_processing" not in values:
            raise EngineError("/metrics shows no load", 200)
        report = EngineReport(values[b"requests_processing"], values.get(b"requests_deferred", 0), kv_use=0)
        progress = {0: values[b"n_decode_total"]} if b"n_decode_total" in values else {}
        return EngineMetrics({0: report}, None, {}, None, False, progress)

    async def tokenize(self, target: str, query: Json | bytes, seconds: float = 10) -> list[int]:
        """Its `/tokenize` would answer vLLM's query with an empty list. Estimates need no exact ids."""
        raise EngineError("llama.cpp is not asked to tokenize", 501)


class TensorRtEngine(Engine):
    kind = "other"
    fixes = replace(
        OTHER_FIXES,
        unreachable="start trtllm-serve, with --host 0.0.0.0 and this --port",
        no_events="we do not read them; set `expect_events: false` to route by estimates with no alert",
        no_load="set return_perf_metrics and enable_iter_perf_stats in trtllm-serve's config file",
    )

    async def metrics(self, target: str) -> EngineMetrics:
        """Its `/metrics` is left alone, since reading that takes the statistics away from other readers."""
        values: defaultdict[bytes, list[float]] = defaultdict(list)
        for name, _, value in _TENSORRT.samples(await self._calls.call(target, "/prometheus/metrics")):
            values[name].append(value)
        if not values[b"num_requests_running"]:
            raise EngineError("/prometheus/metrics shows no load", 200)
        block_size = int(max(values[b"kv_cache_tokens_per_block"], default=0))
        report = EngineReport(
            running=int(sum(values[b"num_requests_running"])),
            waiting=int(sum(values[b"num_requests_waiting"])),
            kv_use=min(max(values[b"kv_cache_utilization"], default=0), 1),
            kv_capacity_tokens=int(sum(values[b"kv_cache_max_blocks"])) * block_size or None,
        )
        return EngineMetrics({0: report}, block_size or None, {}, None, is_asleep=False)
