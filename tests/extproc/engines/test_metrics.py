import time

from extproc.engines.adapter import RankWork
from extproc.engines.vllm.metrics import read_metrics
from tests.recordings import FOLDER

RUNNING = b'vllm:num_requests_running{engine="0"} 2\nvllm:generation_tokens_total{engine="0"} 5\n'


def test_a_real_engines_counters():
    metrics = read_metrics((FOLDER / "metrics.txt").read_bytes())
    # Its calls to /v1/models and /reset_prefix_cache are no inference.
    assert (metrics.totals.responses, metrics.totals.processed_tokens) == (
        {"2xx": 5, "3xx": 0, "4xx": 0, "5xx": 0},
        362,
    )
    assert metrics.work == {0: RankWork(352 - metrics.totals.cached_tokens, 5)}
    assert not metrics.is_asleep


def test_the_newest_adapter_series_counts():
    series = [
        b'vllm:lora_requests_info{max_lora="2",running_lora_adapters="%b",waiting_lora_adapters=""} %d\n'
        % each
        for each in ((b"old", 10), (b"north,south", 30), (b"older", 5))
    ]
    report = read_metrics(RUNNING + b"".join(series)).reports[0]
    assert (report.adapters, report.max_adapters) == ({"north", "south"}, 2)
    assert read_metrics(RUNNING).reports[0].adapters is None


def test_times_that_several_api_servers_have_added_up_tell_no_adapters():
    line = b'vllm:lora_requests_info{max_lora="2",running_lora_adapters="%b",waiting_lora_adapters=""} %d\n'
    now = time.time()
    report = read_metrics(RUNNING + line % (b"old", 2 * (now - 600)) + line % (b"new", now)).reports[0]
    assert (report.adapters, report.max_adapters) == (None, 2)


def test_an_engine_with_no_token_counters_has_no_totals():
    assert read_metrics(b'vllm:num_requests_running{engine="0"} 2\n').totals is None
