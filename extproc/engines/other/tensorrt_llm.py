"""The adapter for TensorRT-LLM's `trtllm-serve`."""

from collections import defaultdict
from dataclasses import replace

from extproc.engines.adapter import EngineMetrics
from extproc.engines.calls import EngineError
from extproc.engines.other.adapter import OTHER_FIXES, OtherAdapter
from extproc.engines.samples import Series
from scorer import EngineReport

_SERIES = Series(
    b"trtllm_", rb"num_requests_(?:running|waiting)|kv_cache_(?:utilization|max_blocks|tokens_per_block)"
)


class TensorRtAdapter(OtherAdapter):
    fixes = replace(
        OTHER_FIXES,
        unreachable="start trtllm-serve, with --host 0.0.0.0 and this --port",
        no_events="we do not read them; set `expect_events: false` to route by estimates with no alert",
        no_load="set return_perf_metrics and enable_iter_perf_stats in trtllm-serve's config file",
    )

    async def metrics(self, target: str) -> EngineMetrics:
        """Its `/metrics` is left alone, since reading that takes the statistics away from other readers."""
        values: defaultdict[bytes, list[float]] = defaultdict(list)
        for name, _, value in _SERIES.samples(await self._calls.call(target, "/prometheus/metrics")):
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
