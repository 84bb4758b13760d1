"""A real vLLM's requests and raw events, through the decoder, the tokenizer and the router."""

import base64
import json

import pytest

from extproc.engines.vllm.kv_wire import decode_batch
from extproc.engines.vllm.metrics import read_metrics
from scorer import Candidates, Router, cached_tokens
from scorer.prompts import parse_body
from tests.recordings import FOLDER, SCENARIOS, model_for, records


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "rejected"])
def test_cached_tokens_equal_vllms(scenario):
    meta, *steps = records(scenario)
    model = model_for(meta)
    router = Router()
    holder = router.add_holder("engine:8000", model.name)
    predicted, actual = [], []
    is_after_silent_reset = False
    for step in steps:
        if step["kind"] == "event":
            batch = decode_batch(base64.b64decode(step["frames"][2]))
            assert batch.counts.keys() <= {"stored", "removed", "cleared"}
            assert router.apply(holder, batch.events, 0).orphaned == 0
            is_after_silent_reset = False
        elif step["kind"] == "reset":
            is_after_silent_reset = True
        elif step["kind"] == "request":
            body = parse_body(step["path"], json.dumps(step["body"]).encode())
            request = model.read(body, body.model if body.model in meta.get("lora_adapters", ()) else None)
            # An idle engine announces a reset only with its next step.
            if not is_after_silent_reset:
                predicted.append(cached_tokens(router.index, request, [holder])[holder])
                actual.append(step["cached_tokens"])
            router.release(router.book(router.decide(request, Candidates([holder]), 0), 0))
    assert actual
    assert predicted == actual


def test_reads_vllms_metrics():
    metrics = read_metrics((FOLDER / "metrics.txt").read_bytes())
    assert metrics.block_size == 32
    assert [(rank, each.running, each.kv_capacity_tokens) for rank, each in metrics.reports.items()] == [
        (0, 0, 2048)
    ]
