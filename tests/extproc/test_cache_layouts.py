"""Runs of vLLM's own cache manager with many group layouts, through the decoder and the router."""

import base64

import pytest

from extproc.engines.vllm.kv_wire import decode_batch
from scorer import Candidates, Router, cached_tokens
from tests.blocks import MODEL, request_of
from tests.recordings import DATA, records

TOLD_BY_EVENTS = [
    *("mla-256-windows", "window-16-full-64", "window-only", "mamba-only", "only-mamba", "only-window-dense"),
    *("small-windows", "small-windows-dense", "small-windows-periodic", "small-windows-salted"),
    *(
        "three-window-sizes",
        "large-window",
        "two-full-sizes",
        "full-and-mamba",
        "lookahead",
        "lookahead-window",
    ),
]
TOLD_BY_REQUESTS = ["only-window", "window-and-mamba", "only-window-salted", "only-mamba-salted"]


def errors(name, routed, audited=False, drops_block=False):
    """Each request's predicted cached tokens less vLLM's. Unless `routed`, the router sees only events."""
    router = Router()
    holder = router.add_holder("engine:8000", MODEL)
    holder.drops_block = drops_block
    found, booking = [], None
    for step in records(name, DATA / "cache-layouts")[1:]:
        if step["kind"] == "event":
            router.apply(holder, decode_batch(base64.b64decode(step["frames"][2])).events, 0)
            continue
        if booking:
            # A booking that stays unannounced would count against the engine.
            assert found[-1] < 0 or not booking.is_unannounced
            router.release(booking)
        request = request_of(step["prompt_token_ids"], salt=step.get("cache_salt"))
        predicted = cached_tokens(router.index, request, [holder])[holder]
        found.append(predicted - step["cached_tokens"])
        if audited:
            router.index.note_usage(holder, predicted, step["cached_tokens"])
        if routed:
            booking = router.book(router.decide(request, Candidates([holder]), 0), 0)
    router.remove_holder(holder)
    assert (router.index.blocks, router.index.segments) == (0, 0)
    assert len(found) >= 18
    return found


@pytest.mark.parametrize("name", TOLD_BY_EVENTS)
def test_events_alone_give_exact_predictions(name):
    assert not any(errors(name, routed=False))


@pytest.mark.parametrize("name", TOLD_BY_EVENTS + TOLD_BY_REQUESTS)
def test_the_routers_own_requests_are_predicted_exactly_and_audits_change_nothing(name):
    assert not any(errors(name, routed=True, audited=True))


@pytest.mark.parametrize(
    ("name", "routed"),
    [
        ("only-window", False),
        ("window-and-mamba", False),
        ("only-window-periodic", False),
        ("only-window-periodic", True),
    ],
)
def test_where_events_cannot_tell_the_prediction_is_low(name, routed):
    found = errors(name, routed)
    assert min(found) < 0 == max(found)


@pytest.mark.parametrize("name", ["dropped-block", "dropped-block-window"])
def test_audits_teach_the_block_that_speculative_decoding_drops(name):
    unaudited, audited = errors(name, routed=True), errors(name, routed=True, audited=True)
    assert sum(map(bool, unaudited)) > sum(map(bool, audited))
    assert not any(audited[len(audited) // 2 :])


def test_beside_mamba_the_dropped_block_seldom_shows_but_is_exact_once_known():
    assert any(errors("dropped-block-mamba", routed=True))
    assert not any(errors("dropped-block-mamba", routed=True, drops_block=True))
