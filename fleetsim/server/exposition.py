"""`/metrics`, with vLLM's names and labels."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fleetsim.engine.scheduler import Engine

_GAUGES: dict[str, Callable[[Engine], float]] = {
    "num_requests_running": lambda engine: len(engine.running),
    "num_requests_waiting": lambda engine: len(engine.waiting),
    "kv_cache_usage_perc": lambda engine: engine.kv_usage,
}
_COUNTERS: dict[str, Callable[[Engine], float]] = {
    "prefix_cache_queries": lambda engine: engine.prompt_tokens,
    "prefix_cache_hits": lambda engine: engine.cached_tokens,
    "prompt_tokens": lambda engine: engine.prompt_tokens,
    "prompt_tokens_cached": lambda engine: engine.cached_tokens,
    "generation_tokens": lambda engine: engine.output_tokens,
    "num_preemptions": lambda engine: engine.preemptions,
}


class MetricsCollector(Collector):
    def __init__(self, model: str, engines: Sequence[Engine]) -> None:
        self._model = model
        self._engines = engines

    def collect(self) -> Iterator[Metric]:
        for family, readers in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, read in readers.items():
                metric = family(f"vllm:{name}", name.replace("_", " "), labels=["engine", "model_name"])
                for rank, engine in enumerate(self._engines):
                    metric.add_metric([str(rank), self._model], read(engine))
                yield metric
        info = GaugeMetricFamily("vllm:cache_config_info", "cache config")
        for rank, engine in enumerate(self._engines):
            settings = engine.settings
            labels = {
                "block_size": settings.block_size,
                "enable_prefix_caching": True,
                "engine": rank,
                "kv_cache_size_tokens": settings.block_size * settings.num_blocks,
                "num_gpu_blocks": settings.num_blocks,
                "sliding_window": None,
            }
            info.add_sample(info.name, {name: str(value) for name, value in labels.items()}, 1)
        yield info
