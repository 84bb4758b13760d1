"""`/metrics` and `/v1/loads`, with SGLang's names and labels."""

from collections.abc import Callable, Iterator

from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fleetsim.server.exposition import MetricsCollector
from fleetsim.server.live_engine import LiveEngine
from fleetsim.server.replies import Json

_GAUGES = {
    "num_running_reqs": "num_running_reqs",
    "num_queue_reqs": "num_waiting_reqs",
    "token_usage": "token_usage",
    "max_total_num_tokens": "max_total_num_tokens",
}
"""Each gauge, and the field of `/v1/loads` that has its value."""
_TOKENS_BY_MODE: dict[str, Callable[[LiveEngine], int]] = {
    "prefill_compute": lambda rank: rank.engine.computed_tokens,
    "prefill_cache": lambda rank: rank.engine.cached_tokens,
    "decode": lambda rank: rank.output_tokens,
}
_SERVER_COUNTERS: dict[str, Callable[[LiveEngine], int]] = {
    "prompt_tokens": lambda rank: rank.engine.prompt_tokens,
    "cached_tokens": lambda rank: rank.engine.cached_tokens,
    # Unlike vLLM, SGLang adds a request's output here only when the request ends.
    "generation_tokens": lambda rank: rank.finished_output_tokens,
    "num_requests": lambda rank: rank.finished.total(),
}


class SglangCollector(MetricsCollector):
    def count_response(self, request: web.Request, status: int) -> None:
        resource = request.match_info.route.resource
        if resource and not resource.canonical.startswith("/fake/"):
            self._responses[resource.canonical, request.method, str(status)] += 1

    def loads(self) -> list[Json]:
        capacity = self._settings.block_size * self._settings.num_blocks
        return [
            {
                "dp_rank": number,
                "num_running_reqs": len(rank.engine.running),
                "num_waiting_reqs": rank.waiting,
                "num_used_tokens": round(rank.engine.kv_usage * capacity),
                "max_total_num_tokens": capacity,
                "token_usage": rank.engine.kv_usage,
                "total_prefill_uncached_tokens": rank.engine.computed_tokens,
                "total_received_reqs": rank.received,
            }
            for number, rank in enumerate(self._ranks)
        ]

    def collect(self) -> Iterator[Metric]:
        settings, loads = self._settings, self.loads()
        server = {"model_name": settings.model}
        labels = [
            server | {"tp_rank": "0", "pp_rank": "0"} | ({"dp_rank": str(number)} if len(loads) > 1 else {})
            for number in range(len(loads))
        ]
        values = {name: [load[field] for load in loads] for name, field in _GAUGES.items()}
        for name, by_rank in (values | {"page_size": [settings.block_size] * len(loads)}).items():
            gauge = GaugeMetricFamily(f"sglang:{name}", name)
            for of_rank, value in zip(labels, by_rank, strict=True):
                gauge.add_sample(gauge.name, of_rank, value)
            yield gauge
        if not settings.old_release:
            tokens = CounterMetricFamily("sglang:realtime_tokens", "tokens")
            # SGLang has a mode for each kind of step. The fake puts all its steps under one.
            steps = CounterMetricFamily("sglang:cuda_graph_passes", "steps")
            for of_rank, rank in zip(labels, self._ranks, strict=True):
                steps.add_sample(f"{steps.name}_total", of_rank | {"mode": "decode_cuda_graph"}, rank.steps)
                for mode, read in _TOKENS_BY_MODE.items():
                    tokens.add_sample(f"{tokens.name}_total", of_rank | {"mode": mode}, read(rank))
            yield from (tokens, steps)
        for name, read in _SERVER_COUNTERS.items():
            counter = CounterMetricFamily(f"sglang:{name}", name)
            counter.add_sample(f"{counter.name}_total", server, sum(map(read, self._ranks)))
            yield counter
        names = ["endpoint", "method", "status_code"]
        responses = CounterMetricFamily("sglang:http_responses", "responses", labels=names)
        for key, count in self._responses.items():
            responses.add_metric(key, count)
        yield responses
