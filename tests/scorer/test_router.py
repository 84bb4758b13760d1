"""Bookings, and what they let the router infer. The policy's own choices are in test_policy.py."""

import weakref

import numpy as np
import pytest

from scorer import BlockIndex, Candidates, EngineReport, Prompt, Removed, Request, Router, cached_tokens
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
    assert (confirmed(router, holder, FIRST), router.index.segments) == (0, 0)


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


@pytest.mark.parametrize(("skips_cache", "left"), [(False, 0), (True, 224)])
def test_a_repeated_prompt_is_a_second_copy_only_if_our_request_skipped_the_cache(
    router, holders, skips_cache, left
):
    holder = holders[0]
    router.apply(holder, [stored(FIRST)], 0)
    if skips_cache:
        send(router, [holder], FIRST, reads_cache=False)
    router.apply(holder, [stored(FIRST), Removed(hashes_of(FIRST))], 0)
    assert confirmed(router, holder, FIRST) == left


def test_a_removed_holder_never_touches_the_heir_of_its_slot(router, holders):
    old = holders[0]
    late = router.decide(request_of(FIRST), Candidates([old]), 0)
    router.remove_holder(old)
    heir = router.add_holder("pod:9", MODEL)
    router.apply(heir, [stored(FIRST)], 0)
    send(router, [heir], SECOND)

    for remove in (router.remove_holder, router.index.remove_holder, router.clear):
        remove(old)
    router.set_model(old, "other")
    router.report(old, EngineReport(5, 5, 0.5), 0)
    router.release(router.book(late, 0))
    assert (heir.slot, confirmed(router, heir, FIRST)) == (old.slot, 224)
    assert (router.running(heir), router.loads.requests[heir.slot], router.running(old)) == (1, 1, 0)
    assert router.last_report(heir, 0) is None
    assert router.index.match(request_of(FIRST)).blocks(old) == 0


def test_a_router_follows_the_holders_of_an_index_that_it_is_given():
    index = BlockIndex()
    before = index.add_holder("pod:1", MODEL)
    index.apply(before, [stored(FIRST)])
    router = Router(index)
    after = index.add_holder("pod:2", MODEL)
    index.apply(after, [stored(SECOND)])
    assert [send(router, [before, after], tokens).holder for tokens in (FIRST, SECOND)] == [before, after]
    index.remove_holder(before)
    assert router.running(index.add_holder("pod:3", MODEL)) == 0


def test_a_report_is_kept_until_it_is_stale(router, holders):
    report = EngineReport(1, 2, 0.5)
    router.report(holders[0], report, 10)
    assert [router.last_report(holders[0], now) for now in (11, 13)] == [report, None]
    router.decide(None, Candidates(holders), 13)
    assert router.last_report(holders[0], 13) is None


def test_a_moved_booking_takes_its_load_and_its_expected_blocks_along(router, holders):
    first, second, _ = holders
    router.apply(second, [stored(FIRST, end=4)], 0)
    booking = send(router, [first], FIRST)
    moved = router.move(booking, second, 0)
    assert router.loads.queued_tokens.tolist() == [0, len(FIRST) - 64, 0]
    assert expected(router, holders, FIRST) == [0, 224, 0]
    assert (booking.request, moved.is_unannounced) == (None, True)
    router.apply(second, [stored(FIRST, 4)], 0)
    assert (moved.request, moved.is_unannounced) == (None, False)

    back = router.move(moved, first, 0)
    assert router.loads.queued_tokens.tolist() == [len(FIRST), 0, 0]
    router.release(back)
    router.move(back, second, 0)
    assert not router.loads.table[:3].any()


@pytest.mark.parametrize(("ended", "reannounces"), [(False, False), (True, False), (True, True)])
def test_the_token_ids_that_bookings_keep_are_bounded_in_bytes(router, holders, ended, reannounces):
    router.apply(holders[0], [stored(SYSTEM)], 0)
    arrays, bookings = [], []
    for number in range(256):
        tokens = np.full(200_000, number, np.uint32)
        arrays.append(weakref.ref(tokens))
        request = Request(MODEL, (Prompt(tokens),), reannounces=reannounces)
        bookings.append(router.book(router.decide(request, Candidates(holders[:1]), 0), 0))
        if ended:
            router.release(bookings[-1])
    assert sum(each().nbytes for each in arrays if each() is not None) <= 64 << 20
    if not ended:
        # The oldest has lost its ids, and still knows its first block.
        assert (bookings[0].request, bookings[0].is_unannounced) == (None, True)
        router.apply(holders[0], [stored([0] * 32)], 0)
        assert (bookings[0].is_unannounced, router.loads.queued_tokens[0]) == (False, 255 * 200_000)
