"""A real vLLM's requests and raw events, through the decoder, the tokenizer and the router."""

import pytest

from extproc.engines.vllm.metrics import read_metrics
from tests.recordings import FOLDER, SCENARIOS, predictions, records


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "rejected"])
def test_cached_tokens_equal_vllms(scenario):
    meta, *steps = records(scenario)
    predicted, actual = predictions(meta, steps)
    assert actual
    assert predicted == actual


def test_reads_vllms_metrics():
    metrics = read_metrics((FOLDER / "metrics.txt").read_bytes())
    assert metrics.block_size == 32
    assert [(rank, each.running, each.kv_capacity_tokens) for rank, each in metrics.reports.items()] == [
        (0, 0, 2048)
    ]
