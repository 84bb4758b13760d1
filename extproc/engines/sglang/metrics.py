"""Reads SGLang's `/v1/loads` and `/metrics`.

The load comes from `/v1/loads` where a release has it, since that needs no flag and is the fresher of the
two. The running totals are only in `/metrics`, which needs `--enable-metrics`.
"""

from collections import Counter, defaultdict
from typing import Annotated

import msgspec

from extproc.config import MAX_RANKS
from extproc.engines.adapter import EngineMetrics, RankWork, Totals
from extproc.engines.samples import Labels, Series, labels_of
from scorer import EngineReport

_OF_SCHEDULERS = (
    b"num_running_reqs",
    b"num_queue_reqs",
    b"token_usage",
    b"max_total_num_tokens",
    b"page_size",
    b"realtime_tokens_total",
)
_OF_THE_SERVER = rb"(?:prompt|generation|cached)_tokens_total|num_requests_total|http_responses_total"
_SERIES = Series(b"sglang[:_]", b"|".join((*_OF_SCHEDULERS, _OF_THE_SERVER)))

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Values = dict[bytes, float]


class _Load(msgspec.Struct):
    num_running_reqs: _Count
    num_waiting_reqs: _Count
    dp_rank: _Count | None = None
    num_unreceived_reqs: _Count = 0
    """Requests that the scheduler has not seen yet, because it is in the middle of a step."""
    token_usage: float = 0.0
    num_used_tokens: _Count = 0
    max_total_num_tokens: _Count = 0
    total_prefill_uncached_tokens: _Count | None = None
    total_received_reqs: _Count | None = None


class _Loads(msgspec.Struct):
    loads: list[_Load]


def read_metrics(loads_json: bytes | None, text: bytes | None) -> EngineMetrics:
    by_rank, sums, responses = _read_text(text or b"")
    loads = _read_loads(loads_json) or [
        _load_in_metrics(rank, values) for rank, values in by_rank.items() if b"num_running_reqs" in values
    ]
    page_size = max((int(values.get(b"page_size", 0)) for values in by_rank.values()), default=0)
    work = {
        load.dp_rank or 0: RankWork(load.total_prefill_uncached_tokens, load.total_received_reqs)
        for load in loads
        if load.total_prefill_uncached_tokens is not None and load.total_received_reqs is not None
    }
    # Only the server counts answers, so each rank gets an equal share.
    answers = int(sums.get(b"num_requests_total", 0)) // max(len(loads), 1)
    return EngineMetrics(
        {load.dp_rank or 0: _report(load, by_rank.get(load.dp_rank or 0, {}), answers) for load in loads},
        page_size or None,
        work,
        _totals(list(by_rank.values()), sums, responses) if by_rank or sums else None,
        is_asleep=False,
        progress={load.dp_rank or 0: _progress(load, by_rank.get(load.dp_rank or 0, {})) for load in loads},
    )


def _progress(load: _Load, values: _Values) -> int:
    counted = int(values.get(b"prefill_compute", 0) + values.get(b"decode", 0))
    return counted + load.num_used_tokens + (load.total_prefill_uncached_tokens or 0)


def _read_loads(answer: bytes | None) -> list[_Load]:
    try:
        return msgspec.json.decode(answer, type=_Loads).loads[:MAX_RANKS] if answer else []
    except (ValueError, RecursionError):
        return []


def _read_text(text: bytes) -> tuple[dict[int, _Values], _Values, Counter[bytes]]:
    """Returns each rank's values, the server's sums, and the responses to inference requests by status."""
    by_rank: defaultdict[int, _Values] = defaultdict(dict)
    sums: defaultdict[bytes, float] = defaultdict(float)
    responses: Counter[bytes] = Counter()
    for name, label_text, value in _SERIES.samples(text):
        labels = labels_of(label_text)
        if name == b"http_responses_total":
            if _is_inference(labels):
                responses[labels.get(b"status_code", b"")] += int(value)
        elif name not in _OF_SCHEDULERS:
            sums[name] += value
        elif (rank := labels.get(b"dp_rank", b"0")).isdigit() and len(rank) < 9 and int(rank) < MAX_RANKS:
            # Each GPU of a rank may repeat a value, and each priority adds a part of it. So we take the most.
            values, key = by_rank[int(rank)], labels.get(b"mode", name)
            values[key] = max(values.get(key, 0), value)
    return by_rank, sums, responses


def _is_inference(labels: Labels) -> bool:
    route = labels.get(b"endpoint", b"")
    is_generation = route == b"/generate" or (route.startswith(b"/v1/") and not route.endswith(b"tokenize"))
    return is_generation and labels.get(b"method") == b"POST"


def _load_in_metrics(rank: int, values: _Values) -> _Load:
    return _Load(
        int(values[b"num_running_reqs"]),
        int(values.get(b"num_queue_reqs", 0)),
        rank,
        token_usage=values.get(b"token_usage", 0),
        max_total_num_tokens=int(values.get(b"max_total_num_tokens", 0)),
    )


def _report(load: _Load, values: _Values, answers: int) -> EngineReport:
    return EngineReport(
        running=load.num_running_reqs,
        waiting=load.num_waiting_reqs + load.num_unreceived_reqs,
        kv_use=min(max(load.token_usage, 0), 1),
        kv_capacity_tokens=load.max_total_num_tokens or None,
        output_tokens=int(values[b"decode"]) if b"decode" in values else None,
        finished_requests=answers,
    )


def _totals(ranks: list[_Values], sums: _Values, responses: Counter[bytes]) -> Totals:
    computed, cached, decoded = (
        int(sum(values.get(mode, 0) for values in ranks))
        for mode in (b"prefill_compute", b"prefill_cache", b"decode")
    )
    output = int(sums.get(b"generation_tokens_total", 0))
    if not computed:
        # An older release counts tokens only when their request ends.
        cached, decoded = int(sums.get(b"cached_tokens_total", 0)), output
        computed = max(int(sums.get(b"prompt_tokens_total", 0)) - cached, 0)
    return Totals(
        processed_tokens=computed + cached + decoded,
        prompt_tokens=computed + cached,
        cached_tokens=cached,
        responses={
            f"{digit}xx": sum(count for status, count in responses.items() if status[:1] == b"%d" % digit)
            for digit in (2, 3, 4, 5)
        },
        finished_requests=int(sums.get(b"num_requests_total", 0)),
    )
