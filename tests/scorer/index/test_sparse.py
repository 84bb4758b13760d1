"""What the events of a model with no full-attention group cannot tell, and what we make of it."""

from dataclasses import replace

import pytest

from scorer import Attention, Candidates, Router, cached_tokens
from tests.blocks import MODEL, hashes_of, ids, request_of, stored

TOKENS = ids(12 * 16 + 1)
HASHES = hashes_of(TOKENS)
WINDOW = {"attention": Attention.WINDOW, "window": 33}


@pytest.fixture
def router():
    return Router()


@pytest.fixture
def holder(router):
    return router.add_holder("a:1", MODEL)


def event(first, end, kept):
    return replace(stored(TOKENS, first, end, **WINDOW), hashes=[HASHES[at] for at in kept])


def cached(router, holder, blocks, **line):
    return cached_tokens(router.index, request_of(TOKENS[: blocks * 16 + 1], **line), [holder])[holder] // 16


def send(router, holder, length, **line):
    router.book(router.decide(request_of(TOKENS[:length], **line), Candidates([holder]), 0), 0)


# A prompt of 8 blocks and a token keeps blocks 6 and 7. One of exactly 8 blocks keeps 5 and 6.
@pytest.mark.parametrize(("length", "kept", "hits"), [(129, [6, 7], [0, 8]), (128, [5, 6], [7, 7])])
def test_the_end_of_a_window_shows_only_in_the_request_or_its_next_event(router, holder, length, kept, hits):
    assert replace(event(0, 8, kept), hashes=[]) == event(0, 8, [])
    router.apply(holder, [event(0, 8, kept)], 0)
    assert [cached(router, holder, blocks) for blocks in (7, 9)] == [0, 7]
    router.apply(holder, [event(8, 9, [])], 0)
    assert [cached(router, holder, blocks) for blocks in (7, 9)] == hits

    router.clear(holder)
    send(router, holder, length)
    router.apply(holder, [event(0, 8, kept)], 0)
    assert [cached(router, holder, blocks) for blocks in (7, 9)] == hits


def test_another_requests_output_delays_a_confirmation_but_does_not_undo_it(router, holder):
    other = replace(stored(ids(64, start=500), 3, **WINDOW), hashes=[])
    for events in ([event(0, 8, [6, 7])], [other], [other, event(8, 9, [])], [other]):
        router.apply(holder, events, 0)
    assert cached(router, holder, 9) == 8


def test_chunks_of_a_prefill_are_joined_among_the_output_of_others(router, holder):
    other = replace(stored(ids(64, start=500), 3, **WINDOW), hashes=[])
    for events in ([event(0, 4, [])], [other, event(4, 8, [6, 7])], [event(8, 9, [])]):
        router.apply(holder, events, 0)
    assert cached(router, holder, 9) == 8


def test_a_guess_is_withdrawn_when_more_prefill_follows_under_an_unlisted_parent(router, holder):
    for events in ([event(0, 6, [2, 3])], [event(6, 10, [8, 9])], [event(10, 11, [])]):
        router.apply(holder, events, 0)
    assert [cached(router, holder, blocks) for blocks in (5, 6, 10)] == [0, 0, 10]


def test_once_periodic_checkpoints_have_shown_a_guess_earns_nothing_without_proof(router, holder):
    other = ids(8 * 16, start=500)
    router.apply(holder, [replace(stored(other, **WINDOW), hashes=hashes_of(other)[2:6])], 0)
    router.apply(holder, [event(0, 8, [2, 3])], 0)
    assert [cached(router, holder, blocks) for blocks in (7, 8)] == [0, 0]
    # A later prompt hits the checkpoint, and so names it as its parent.
    branch = TOKENS[:64] + ids(64, start=900)
    router.apply(holder, [replace(stored(branch, 4, **WINDOW), hashes=hashes_of(branch)[6:])], 0)
    assert [cached(router, holder, blocks) for blocks in (7, 8)] == [0, 0]


def test_hashes_from_two_checkpoints_are_not_taken_for_one_window(router, holder):
    send(router, holder, 192 + 1)
    router.apply(holder, [event(0, 8, [2, 3, 7])], 0)
    router.apply(holder, [event(8, 12, [8, 10, 11])], 0)
    assert [cached(router, holder, blocks) for blocks in (8, 12)] == [0, 12]


def test_an_event_without_block_0_has_no_salt_so_it_takes_the_requests(router, holder):
    send(router, holder, 129, salt="a")
    router.apply(holder, [event(0, 8, [6, 7])], 0)
    assert [cached(router, holder, 9, salt=salt) for salt in ("a", "b", None)] == [8, 0, 0]


def test_blocks_of_unknown_salt_count_as_unsalted_only_until_a_salt_is_seen(router, holder):
    batches = [event(0, 8, [6, 7])], [event(8, 9, [])]
    for events in batches:
        router.apply(holder, events, 0)
    assert [cached(router, holder, 9, salt=salt) for salt in ("a", None)] == [0, 8]
    send(router, router.add_holder("b:1", MODEL), 129, salt="a")
    assert cached(router, holder, 9) == 0
    assert sum(router.apply(holder, events, 0).orphaned for events in batches) == 2
    assert (cached(router, holder, 9), router.index.blocks) == (0, 0)


def test_a_full_report_does_not_credit_the_windows_that_it_lists(router, holder):
    full = stored(TOKENS, end=8, group=1)
    router.apply(holder, [event(0, 8, [6, 7]), full], 0)
    send(router, holder, 129, reannounces=True)
    router.apply(holder, [event(0, 8, range(8)), full], 0)
    assert [cached(router, holder, blocks) for blocks in (5, 8)] == [0, 8]
