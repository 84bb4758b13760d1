"""Reads vLLM's `/metrics`."""

import math
import re

from extproc.config.values import MAX_RANKS
from extproc.engines.adapter import EngineMetrics
from scorer.load import EngineReport

_GAUGE = re.compile(
    rb"\nvllm:(num_requests_running|num_requests_waiting|kv_cache_usage_perc|gpu_cache_usage_perc"
    rb"|cache_config_info)(?:\{([^\n]*)\})? (\S+)"
)
_LABEL = re.compile(rb'\b(engine|block_size|num_gpu_blocks|kv_cache_size_tokens)="(\d{1,12})"')


def read_metrics(text: bytes) -> EngineMetrics:
    """Picks out the few lines that we need. A full parser would take milliseconds at every scrape."""
    by_rank: dict[int, dict[bytes, float]] = {}
    cache: dict[bytes, int] = {}
    for name, label_text, value in _GAUGE.findall(b"\n" + text):
        labels = {label: int(number) for label, number in _LABEL.findall(label_text)}
        try:
            number = float(value)
        except ValueError:
            continue
        if name == b"cache_config_info":
            cache = labels
        elif math.isfinite(number) and number >= 0 and len(by_rank) <= MAX_RANKS:
            by_rank.setdefault(labels.get(b"engine", 0), {})[name] = number
    block_size = cache.get(b"block_size")
    capacity = cache.get(b"kv_cache_size_tokens") or cache.get(b"num_gpu_blocks", 0) * (block_size or 0)
    reports = {
        rank: EngineReport(
            running=int(gauges[b"num_requests_running"]),
            waiting=int(gauges.get(b"num_requests_waiting", 0)),
            kv_use=min(gauges.get(b"kv_cache_usage_perc", gauges.get(b"gpu_cache_usage_perc", 0)), 1),
            kv_capacity_tokens=capacity or None,
        )
        for rank, gauges in by_rank.items()
        if b"num_requests_running" in gauges
    }
    return EngineMetrics(reports, block_size)
