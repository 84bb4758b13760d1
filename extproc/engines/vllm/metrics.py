"""Reads vLLM's `/metrics`."""

import time

from extproc.config import MAX_RANKS
from extproc.engines.adapter import EngineMetrics, RankWork, Totals, Usage
from extproc.engines.samples import Labels, Series, labels_of
from scorer import EngineReport

_PER_RANK = (
    rb"num_requests_(?:running|waiting)|(?:kv|gpu)_cache_usage_perc|prefix_cache_(?:queries|hits)_total"
    rb"|(?:prompt|generation)_tokens_total|request_success_total|prompt_tokens_(?:cached|by_source)_total"
)
_OTHERS = rb"cache_config_info|engine_sleep_state|lora_requests_info"
_SERIES = Series(rb"(?:vllm:|(?=http_))", b"|".join((_PER_RANK, _OTHERS, b"http_requests_total")))
_STATUS_CLASSES = {b"2": "2xx", b"3": "3xx", b"4": "4xx", b"5": "5xx"}


def read_metrics(text: bytes) -> EngineMetrics:
    by_rank: dict[int, dict[bytes, float]] = {}
    responses = dict.fromkeys(_STATUS_CLASSES.values(), 0)
    cache: Labels = {}
    # Old label sets of this metric stay. Its value is a Unix time, so the greatest is the current one.
    adapters, adapters_at = b"", -1.0
    is_asleep = False
    for name, label_text, value in _SERIES.samples(text):
        if name == b"http_requests_total":
            labels = labels_of(label_text)
            is_inference = labels.get(b"method") == b"POST" and labels.get(b"handler", b"").startswith(
                (b"/v1/", b"/inference/v1/")
            )
            if is_inference and (status := _STATUS_CLASSES.get(labels.get(b"status", b"")[:1])):
                responses[status] += int(value)
        elif name == b"cache_config_info":
            cache = labels_of(label_text)
        elif name == b"engine_sleep_state":
            is_asleep |= b'sleep_state="awake"' in label_text and not value
        elif name == b"lora_requests_info":
            if value > adapters_at:
                adapters, adapters_at = label_text, value
        elif len(by_rank) <= MAX_RANKS and b'source="local_' not in label_text:
            values = by_rank.setdefault(_number(labels_of(label_text), b"engine"), {})
            values[name] = values.get(name, 0) + value

    by_rank = {rank: values for rank, values in by_rank.items() if b"num_requests_running" in values}
    block_size = _number(cache, b"block_size")
    capacity = _number(cache, b"kv_cache_size_tokens") or _number(cache, b"num_gpu_blocks") * block_size
    lora = labels_of(adapters)
    # With several API servers, vLLM adds up their times, and the greatest sum is no longer the latest.
    is_current = adapters_at < 1.5 * time.time()
    return EngineMetrics(
        {rank: _report(values, capacity, lora, is_current) for rank, values in by_rank.items()},
        block_size or None,
        {rank: _work(values) for rank, values in by_rank.items() if b"prefix_cache_queries_total" in values},
        _totals(list(by_rank.values()), responses),
        is_asleep,
        {
            rank: _processed(values)
            for rank, values in by_rank.items()
            if b"generation_tokens_total" in values
        },
    )


def _number(labels: Labels, name: bytes) -> int:
    text = labels.get(name, b"")
    return int(text) if text.isdigit() and len(text) <= 12 else 0


def _report(values: dict[bytes, float], capacity: int, lora: Labels, is_current: bool) -> EngineReport:
    names = b",".join(lora.get(key, b"") for key in (b"running_lora_adapters", b"waiting_lora_adapters"))
    adapters = frozenset(filter(None, names.decode(errors="replace").split(",")))
    return EngineReport(
        running=int(values[b"num_requests_running"]),
        waiting=int(values.get(b"num_requests_waiting", 0)),
        kv_use=min(values.get(b"kv_cache_usage_perc", values.get(b"gpu_cache_usage_perc", 0)), 1),
        kv_capacity_tokens=capacity or None,
        adapters=adapters if lora and is_current else None,
        max_adapters=_number(lora, b"max_lora") or None,
        output_tokens=int(values.get(b"generation_tokens_total", 0)),
        finished_requests=int(values.get(b"request_success_total", 0)),
    )


def _processed(values: dict[bytes, float]) -> int:
    return int(values.get(b"prompt_tokens_total", 0) + values.get(b"generation_tokens_total", 0))


def _work(values: dict[bytes, float]) -> RankWork:
    return RankWork(
        int(values[b"prefix_cache_queries_total"] - values.get(b"prefix_cache_hits_total", 0)),
        int(values.get(b"request_success_total", 0) + values[b"num_requests_running"]),
    )


def _totals(ranks: list[dict[bytes, float]], responses: dict[str, int]) -> Totals | None:
    sums = (
        ranks[0]
        if len(ranks) == 1
        else {name: sum(each.get(name, 0) for each in ranks) for name in set().union(*ranks)}
    )
    if b"generation_tokens_total" not in sums and b"prompt_tokens_total" not in sums:
        return None
    cached = sums.get(b"prompt_tokens_cached_total")
    return Totals(
        processed_tokens=_processed(sums),
        prompt_tokens=int(sums.get(b"prefix_cache_queries_total", 0)),
        cached_tokens=int(sums.get(b"prefix_cache_hits_total", 0)),
        responses=responses,
        finished_requests=int(sums.get(b"request_success_total", 0)),
        usage=None if cached is None else Usage(int(sums.get(b"prompt_tokens_total", 0)), int(cached)),
        pulled_tokens=int(sums.get(b"prompt_tokens_by_source_total", 0)),
    )
