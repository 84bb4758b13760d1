"""Runs of vLLM's own cache manager with many group layouts, through the decoder and the router."""

import base64
from dataclasses import replace

import pytest

from extproc.engines.vllm.kv_wire import decode_batch
from scorer import Candidates, Router, cached_tokens
from tests.blocks import MODEL, request_of
from tests.recordings import DATA, records

TOLD_BY_EVENTS = [
    *("mla-256-windows", "window-16-full-64", "window-only", "mamba-only", "only-mamba", "only-window-dense"),
    "uneven-window",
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
TOLD_BY_REQUESTS = [
    *("only-window", "window-and-mamba", "only-window-salted", "only-mamba-salted"),
    *("window-and-small-mamba", "small-window-and-mamba"),
]


def errors(name, routed, audited=False, drops_block=False, has_seen_salt=False):
    """Each request's predicted cached tokens less vLLM's. Unless `routed`, the router sees only events."""
    router = Router()
    holder = router.add_holder("engine:8000", MODEL)
    holder.drops_block = drops_block
    if has_seen_salt:
        router.index.note_salt()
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
        ("only-window-rare-checkpoints", False),
        ("only-window-rare-checkpoints", True),
        ("window-and-small-mamba", False),
        ("small-window-and-mamba", False),
        ("small-window-and-mamba2", False),
        ("small-window-and-mamba2", True),
    ],
)
def test_where_events_cannot_tell_the_prediction_is_low(name, routed):
    found = errors(name, routed)
    assert min(found) < 0 == max(found)


def twin_run(name):
    """The run's batches, and the request that follows them."""
    _, _, *steps, probe = records(name, DATA / "cache-layouts" / "twins")
    return [decode_batch(base64.b64decode(each["frames"][2])).events for each in steps], probe


def without_hash_values(batches):
    """Numbers the hashes in the order in which they appear. Their values are opaque to a router."""
    numbers = {None: None}

    def number(block_hash):
        return numbers.setdefault(block_hash, len(numbers))

    return [
        [replace(each, parent=number(each.parent), hashes=list(map(number, each.hashes))) for each in events]
        for events in batches
    ]


def twins(name, has_seen_salt=False):
    """Checks that two runs sent the same events. Returns our prediction, and vLLM's hit in each."""
    (first, probe), (second, other_probe) = twin_run(f"{name}-1"), twin_run(f"{name}-2")
    assert without_hash_values(first) == without_hash_values(second) != []
    assert probe["prompt_token_ids"] == other_probe["prompt_token_ids"]
    assert probe["cache_salt"] is other_probe["cache_salt"] is None
    router = Router()
    holder = router.add_holder("engine:8000", MODEL)
    if has_seen_salt:
        router.index.note_salt()
    for events in second:
        router.apply(holder, events, 0)
    predicted = cached_tokens(router.index, request_of(probe["prompt_token_ids"]), [holder])[holder]
    salted = request_of(probe["prompt_token_ids"], salt="b")
    assert cached_tokens(router.index, salted, [holder]) == {holder: 0}
    return predicted, [probe["cached_tokens"], other_probe["cached_tokens"]]


@pytest.mark.parametrize(
    ("name", "hits"),
    [("window-edge", [64, 56]), ("window-and-mamba-edge", [96, 64]), ("checkpoint-place", [40, 0])],
)
def test_of_two_caches_with_the_same_events_the_lower_hit_is_predicted(name, hits):
    assert twins(name) == (min(hits), hits)


def test_with_only_mamba_a_prompt_that_ends_at_a_block_edge_looks_like_a_longer_one():
    assert twins("mamba-edge") == (96, [96, 64])


def test_an_engines_first_periodic_checkpoint_looks_like_the_end_of_a_prompt():
    assert twins("first-checkpoint") == (88, [96, 64])


@pytest.mark.parametrize(("name", "predicted"), [("window-salt", 56), ("mamba-salt", 64)])
def test_a_salted_prompt_can_send_the_events_of_an_unsalted_one(name, predicted):
    assert twins(name) == (predicted, [64, 0])
    assert twins(name, has_seen_salt=True) == (0, [64, 0])


@pytest.mark.parametrize("name", ["window-only", "mamba-only"])
def test_exactness_from_events_alone_needs_blocks_of_unknown_salt(name):
    assert min(errors(name, routed=False, has_seen_salt=True)) < 0
    assert not any(errors(name, routed=True, has_seen_salt=True))


@pytest.mark.parametrize("name", ["dropped-block", "dropped-block-window"])
def test_audits_teach_the_block_that_speculative_decoding_drops(name):
    unaudited, audited = errors(name, routed=True), errors(name, routed=True, audited=True)
    assert sum(map(bool, unaudited)) > sum(map(bool, audited))
    assert not any(audited[len(audited) // 2 :])


def test_beside_mamba_the_dropped_block_seldom_shows_but_is_exact_once_known():
    assert any(errors("dropped-block-mamba", routed=True))
    assert not any(errors("dropped-block-mamba", routed=True, drops_block=True))
