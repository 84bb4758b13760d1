"""`/metrics`, with vLLM's names and labels."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fleetsim.server.faults import Faults
from fleetsim.server.inference import Inference
from fleetsim.server.live_engine import TTFT_BUCKETS_S, LiveEngine
from fleetsim.server.settings import FakeSettings

_GAUGES: dict[str, Callable[[LiveEngine], float]] = {
    "num_requests_running": lambda rank: len(rank.engine.running),
    "num_requests_waiting": lambda rank: rank.waiting,
    "kv_cache_usage_perc": lambda rank: rank.engine.kv_usage,
}
_COUNTERS: dict[str, Callable[[LiveEngine], float]] = {
    "prefix_cache_queries": lambda rank: rank.engine.prompt_tokens,
    "prefix_cache_hits": lambda rank: rank.engine.cached_tokens - rank.engine.loaded_tokens,
    "prompt_tokens": lambda rank: rank.engine.prompt_tokens,
    "prompt_tokens_cached": lambda rank: rank.engine.cached_tokens + rank.engine.pulled_tokens,
    "generation_tokens": lambda rank: rank.output_tokens,
    "num_preemptions": lambda rank: rank.engine.preemptions,
}
_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")
_SLEEP_LEVELS = {"awake": None, "weights_offloaded": 1, "discard_all": 2}
_UNCOUNTED_ROUTES = ("/metrics", "/health", "/version", "/fake/")


class MetricsCollector(Collector):
    def __init__(
        self, settings: FakeSettings, ranks: Sequence[LiveEngine], faults: Faults, inference: Inference
    ) -> None:
        self._settings = settings
        self._ranks = ranks
        self._faults = faults
        self._inference = inference
        self._responses: Counter[tuple[str, str, str]] = Counter()

    def count_response(self, request: web.Request, status: int) -> None:
        resource = request.match_info.route.resource
        handler = resource.canonical if resource else "none"
        if not handler.startswith(_UNCOUNTED_ROUTES) and status != 101:
            self._responses[handler, request.method, f"{status // 100}xx"] += 1

    def collect(self) -> Iterator[Metric]:
        yield from self._engine_metrics()
        yield from self._http_metrics()
        if self._settings.host_tokens:
            yield from self._host_metrics()
        yield self._cache_config()
        if self._settings.max_loras is not None:
            yield self._adapters_in_use()

    def _engine_metrics(self) -> Iterator[Metric]:
        names = ["engine", "model_name"]
        ranks = [([str(number), self._settings.model], rank) for number, rank in enumerate(self._ranks)]
        for family, readers in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, read in readers.items():
                metric = family(f"vllm:{name}", name.replace("_", " "), labels=names)
                for labels, rank in ranks:
                    metric.add_metric(labels, read(rank))
                yield metric
        finished = CounterMetricFamily("vllm:request_success", "finished", labels=[*names, "finished_reason"])
        sleep = GaugeMetricFamily("vllm:engine_sleep_state", "sleep state", labels=[*names, "sleep_state"])
        ttft = HistogramMetricFamily("vllm:time_to_first_token_seconds", "TTFT", labels=names)
        steps = HistogramMetricFamily("vllm:iteration_tokens_total", "tokens a step", labels=names)
        waiting = GaugeMetricFamily("vllm:num_requests_waiting_by_reason", "why", labels=[*names, "reason"])
        sources = CounterMetricFamily("vllm:prompt_tokens_by_source", "sources", labels=[*names, "source"])
        for labels, rank in ranks:
            sources.add_metric([*labels, "local_cache_hit"], rank.engine.cached_tokens)
            sources.add_metric([*labels, "external_kv_transfer"], rank.engine.pulled_tokens)
            steps.add_metric(labels, [("+Inf", rank.steps)], rank.engine.computed_tokens + rank.output_tokens)
            waiting.add_metric([*labels, "capacity"], len(rank.engine.waiting))
            waiting.add_metric([*labels, "deferred"], rank.engine.num_pulling + rank.slots.waiting)
            buckets = zip(map(floatToGoString, TTFT_BUCKETS_S), accumulate(rank.ttft_counts), strict=True)
            ttft.add_metric(labels, list(buckets), rank.ttft_sum_s)
            for reason in _FINISH_REASONS:
                finished.add_metric([*labels, reason], rank.finished[reason])
            for state, level in _SLEEP_LEVELS.items():
                sleep.add_metric([*labels, state], self._faults.sleep_level == level)
        yield from (finished, sleep, ttft, steps, waiting, sources)

    def _host_metrics(self) -> Iterator[Metric]:
        names, settings = ["engine", "model_name"], self._settings
        queries = CounterMetricFamily("vllm:external_prefix_cache_queries", "GPU misses", labels=names)
        hits = CounterMetricFamily("vllm:external_prefix_cache_hits", "loaded", labels=names)
        sources = CounterMetricFamily(
            "vllm:prompt_tokens_cached_by_source", "hits", labels=[*names, "source"]
        )
        sizes = ["cpu_num_chunks", "cpu_blocks_per_chunk", "cpu_kv_cache_size_tokens"]
        info = GaugeMetricFamily("vllm:kv_offload_config_info", "offload config", labels=[*names, *sizes])
        chunks = settings.host_tokens // settings.block_size
        for number, engine in enumerate(rank.engine for rank in self._ranks):
            labels, on_gpu = [str(number), settings.model], engine.cached_tokens - engine.loaded_tokens
            queries.add_metric(labels, engine.prompt_tokens - on_gpu)
            hits.add_metric(labels, engine.loaded_tokens)
            sources.add_metric([*labels, "device"], on_gpu)
            sources.add_metric([*labels, "host"], engine.loaded_tokens)
            info.add_metric([*labels, str(chunks), "1", str(chunks * settings.block_size)], 1)
        yield from (queries, hits, sources, info)

    def _http_metrics(self) -> Iterator[Metric]:
        responses = CounterMetricFamily("http_requests", "responses", labels=["handler", "method", "status"])
        for labels, count in self._responses.items():
            responses.add_metric(labels, count)
        rejected = CounterMetricFamily(
            "vllm:admission_rejections", "refused", labels=["model_name", "reason"]
        )
        rejected.add_metric([self._settings.model, "max_num_queued_reqs"], self._inference.rejected)
        rejected.add_metric([self._settings.model, "max_num_queued_tokens"], 0)
        yield from (responses, rejected)

    def _cache_config(self) -> Metric:
        info = GaugeMetricFamily("vllm:cache_config_info", "cache config")
        settings = self._settings
        for rank in range(settings.ranks):
            labels = {
                "block_size": settings.block_size,
                "enable_prefix_caching": True,
                "engine": rank,
                "kv_cache_size_tokens": settings.block_size * settings.num_blocks,
                "num_gpu_blocks": settings.num_blocks,
                "sliding_window": None,
            }
            info.add_sample(info.name, {name: str(value) for name, value in labels.items()}, 1)
        return info

    def _adapters_in_use(self) -> Metric:
        """vLLM keeps old series, whose values are times, so the greatest value marks the present one.

        Both of its labels list every adapter that has a running or a waiting request, and all ranks
        write to the same series.
        """
        names = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        info = GaugeMetricFamily("vllm:lora_requests_info", "adapters in use", labels=names)
        reports = [report for rank in self._ranks for report in rank.slots.reports.items()]
        for adapters, when in dict(sorted(reports, key=lambda report: report[1])).items():
            info.add_metric([str(self._settings.max_loras), adapters, adapters], when)
        return info
