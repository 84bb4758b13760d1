"""Bookings, and what they let the router infer. The policy's own choices are in test_policy.py."""

import pytest

from scorer import Candidates, Removed, Router, cached_tokens
from tests.blocks import MODEL, hashes_of, ids, request_of, stored

SYSTEM = ids(160)
FIRST = SYSTEM + ids(70, start=1000)
SECOND = SYSTEM + ids(70, start=2000)


@pytest.fixture
def router():
    return Router()


@pytest.fixture
def holders(router):
    return [router.add_holder(f"pod:{number}", MODEL) for number in range(3)]


def send(router, holders, tokens, **details):
    return router.book(router.decide(request_of(tokens, **details), Candidates(holders), 0), 0)


def expected(router, holders, tokens, **details):
    return router.decide(request_of(tokens, **details), Candidates(holders), 0).expected.tolist()


def confirmed(router, holder, tokens):
    return cached_tokens(router.index, request_of(tokens), [holder])[holder]


def test_the_holder_of_the_prefix_is_picked(router, holders):
    for number, holder in enumerate(holders):
        tokens = ids(200, start=number * 1000)
        router.apply(holder, [stored(tokens)], 0)
        assert router.decide(request_of(tokens), Candidates(holders), 0).holder is holder


def test_ties_go_in_rotation_and_deciding_changes_nothing(router, holders):
    assert len({router.decide(None, Candidates(holders), 0).holder for _ in range(5)}) == 1
    picked = []
    for _ in range(6):
        booking = router.book(router.decide(None, Candidates(holders), 0), 0)
        router.release(booking)
        picked.append(booking.holder)
    assert picked == holders * 2


def test_booked_blocks_count_until_the_request_ends_and_never_as_confirmed(router, holders):
    booking = send(router, holders[1:2], FIRST)
    assert expected(router, holders, SECOND) == [0, 160, 0]
    assert expected(router, holders, SECOND, salt="other") == [0, 0, 0]
    assert confirmed(router, holders[1], SECOND) == 0
    router.release(booking)
    assert expected(router, holders, SECOND) == [0, 0, 0]


def test_a_booking_follows_its_chunks_and_frees_its_queued_tokens(router, holders):
    holder = holders[0]
    send(router, [holder], FIRST)
    router.apply(holder, [stored(FIRST, end=4)], 0)
    assert router.loads.queued_tokens[holder.slot] == len(FIRST) - 64
    assert expected(router, [holder], FIRST) == [224]
    router.apply(holder, [stored(FIRST, 4)], 0)
    assert (router.loads.queued_tokens[holder.slot], router.running(holder)) == (0, 1)


def test_counts_stay_exact_over_a_long_request_a_second_release_and_a_reused_slot(router, holders):
    long, stale = send(router, holders[:1], FIRST), send(router, holders[1:2], FIRST)
    router.remove_holder(holders[1])
    heir = router.add_holder("pod:1", MODEL)
    router.decide(None, Candidates(holders[:1]), 600)
    assert router.running(holders[0]) == 1
    for booking in (long, long, stale):
        router.release(booking)
    assert (router.running(holders[0]), router.running(heir)) == (0, 0)
    assert not router.loads.queued_tokens.any()


@pytest.mark.parametrize("ends_first", [False, True])
def test_an_orphan_that_fits_a_request_proves_its_prefix(router, holders, ends_first):
    holder = holders[0]
    booking = send(router, [holder], FIRST)
    if ends_first:
        router.release(booking)
    assert router.apply(holder, [stored(FIRST + ids(20, start=9000), 10)], 0).inferred == 10
    assert (confirmed(router, holder, FIRST), confirmed(router, holder, SECOND)) == (224, 160)


def test_an_inferred_prefix_stays_only_while_a_proof_does(router, holders):
    holder = holders[0]
    send(router, [holder], FIRST)
    router.apply(holder, [stored(FIRST, 10), stored(SECOND, 10), Removed(hashes_of(FIRST)[10:])], 0)
    assert confirmed(router, holder, FIRST) == 160
    router.apply(holder, [Removed(hashes_of(SECOND)[10:])], 0)
    assert (confirmed(router, holder, FIRST), router.index.runs) == (0, 0)


def test_an_inferred_prefix_goes_with_its_last_block(router, holders):
    send(router, holders[:1], FIRST)
    router.apply(holders[0], [stored(FIRST, 10), Removed(hashes_of(FIRST)[9:10])], 0)
    assert confirmed(router, holders[0], FIRST) == 0


def test_an_orphan_that_fits_two_prefixes_or_another_holders_request_proves_nothing(router, holders):
    send(router, holders[:1], FIRST)
    send(router, holders[:1], ids(160, start=5000) + FIRST[160:])
    for holder in holders[:2]:
        assert router.apply(holder, [stored(FIRST, 10)], 0).orphaned == 4
        assert confirmed(router, holder, FIRST) == 0


def test_blocks_announced_again_for_a_full_report_are_not_a_second_copy(router, holders):
    holder = holders[0]
    router.apply(holder, [stored(FIRST)], 0)
    send(router, [holder], FIRST, reannounces=True)
    router.apply(holder, [stored(FIRST), Removed(hashes_of(FIRST))], 0)
    assert confirmed(router, holder, FIRST) == 0
