"""What the events that follow a request tell of its first token, and of the hit that it really had."""

import pytest

from scorer import Candidates, Cleared, Removed, Router
from tests.blocks import MODEL, hashes_of, ids, request_of, stored

HISTORY = ids(160)
TURN = HISTORY + ids(70, start=1000)


@pytest.fixture
def router():
    router = Router()
    router.apply(router.add_holder("pod:1", MODEL), [stored(HISTORY)], 0)
    return router


def send(router, tokens, told=None):
    booking = router.book(router.decide(request_of(tokens), Candidates(router.index.holders), 1), 1)
    booking.on_prefilled = None if told is None else told.append
    return booking


def test_the_event_for_the_last_block_times_the_first_token(router):
    booking = send(router, TURN, told := [])
    router.apply(booking.holder, [stored(TURN, 10, 12)], 3)
    assert not told
    router.apply(booking.holder, [stored(TURN, 12)], 5)
    router.release(booking)
    assert told == [booking]
    assert (booking.is_timed, booking.first_token_at, booking.evicted_tokens) == (True, 5, 0)


def test_a_cached_prompt_keeps_its_prediction_which_counts_the_prompts_ahead(router):
    alone = send(router, [*HISTORY, 1], told := [])
    router.release(alone)
    send(router, ids(20_000, start=5000))
    behind = send(router, [*HISTORY, 1])
    assert told == [alone] and not alone.is_timed
    assert 1 < alone.first_token_at < 1.1 and behind.first_token_at > 2


def test_a_retried_request_is_told_once_and_of_its_last_engine(router):
    booking = send(router, TURN, told := [])
    moved = router.move(booking, router.add_holder("pod:2", MODEL), 2)
    router.apply(moved.holder, [stored(TURN)], 4)
    assert told == [moved] and moved.first_token_at == 4


LOST = Removed(hashes_of(HISTORY)[4:])


@pytest.mark.parametrize(
    ("batches", "evicted"),
    [
        ([[LOST], [stored(TURN, 4)]], 96),
        ([[LOST, stored(TURN, 4)]], 96),
        ([[LOST], [stored(TURN, 4, 7)], [stored(TURN, 7, 10)], [stored(TURN, 10)]], 96),
        ([[Cleared(), stored(TURN)]], 160),
        ([[Cleared()], [stored(ids(64, start=9000))], [stored(TURN)]], 160),
        ([[stored(TURN, 10)]], 0),
    ],
    ids=["earlier", "in the same step", "in chunks", "reset", "reset, and another goes first", "nothing"],
)
def test_events_show_what_was_evicted_while_a_request_waited(router, batches, evicted):
    booking = send(router, TURN)
    for batch in batches:
        router.apply(booking.holder, batch, 2)
    assert (booking.is_timed, booking.cached_tokens, booking.evicted_tokens) == (True, 160, evicted)


def test_a_prefix_that_another_client_brought_just_before_was_not_evicted(router):
    other, theirs = send(router, ids(99, start=7000)), ids(160, start=3000)
    router.apply(other.holder, [stored(theirs)], 0.5)
    booking = send(router, ours := theirs + ids(70, start=4000))
    router.apply(booking.holder, [stored(ours, 10)], 2)
    assert booking.is_timed and not booking.evicted_tokens
