"""A pool of two kinds of engine, which read one body as different token ids."""

from scorer import Candidates, Router
from scorer.speed import GUESS
from tests.blocks import MODEL, ids, request_of, stored

OURS, THEIRS = ids(400), ids(16) + ids(500, 5000)


def pool(theirs=THEIRS):
    router = Router()
    holders = [router.add_holder(f"pod:{number}", MODEL) for number in range(3)]
    request = request_of(OURS, readings=((0b110, theirs and request_of(theirs)),))
    return router, holders, lambda: router.decide(request, Candidates(holders), 0)


def test_each_holder_is_matched_on_its_own_reading():
    router, holders, decide = pool()
    for holder, tokens in zip(holders, (THEIRS, OURS, THEIRS[:320]), strict=True):
        router.apply(holder, [stored(tokens)], 0)
    decision = decide()
    assert decision.expected.tolist() == list(map(decision.cached_tokens, holders)) == [16, 16, 320]
    assert (decision.holder, decision.best_cached_tokens()) == (holders[2], 320)


def test_a_booking_waits_for_the_blocks_of_its_holders_reading():
    router, holders, decide = pool()
    router.apply(holders[2], [stored(THEIRS[:320])], 0)
    booking = router.book(decide(), 0)
    assert (booking.holder, router.loads.queued_tokens[2]) == (holders[2], len(THEIRS) - 320)
    assert decide().expected.tolist() == [0, 0, 512]
    router.apply(holders[2], [stored(THEIRS, first=20)], 0)
    assert not booking.is_unannounced


def test_a_longer_reading_costs_more():
    _, _, decide = pool()
    costs = decide().costs
    assert costs[1] - costs[0] > GUESS.prefill_seconds(len(THEIRS) - len(OURS))


def test_estimates_follow_the_reading_too():
    router, holders, decide = pool()
    for holder in holders:
        router.set_estimated(holder, True)
        router.release(router.book(decide(), 0, holder))
    assert decide().view.estimated.tolist() == [384, 512, 512]


def test_a_holder_whose_reading_is_unknown_gets_the_request_unscored():
    router, holders, decide = pool(theirs=None)
    router.apply(holders[1], [stored(OURS)], 0)
    decision = decide()
    assert not decision.expected.any() and decision.as_read_by(holders[1]).request is None
    booking = router.book(decision, 0, holders[1])
    assert not booking.is_unannounced and router.loads.context_tokens[1] == len(OURS)


def test_a_match_under_a_hidden_key_steers_the_request_but_is_only_an_estimate():
    router, holders, _ = pool()
    router.apply(holders[0], [stored(OURS[:64])], 0)
    router.apply(holders[2], [stored(OURS)], 0)
    hidden = request_of(OURS, has_hidden_key=True)
    for request, exact in ((hidden, [0, 0, 0]), (request_of(OURS, readings=((0b110, hidden),)), [64, 0, 0])):
        decision = router.decide(request, Candidates(holders), 0)
        assert (decision.holder, decision.estimated_tokens) == (holders[2], 384)
        assert decision.view.known.tolist() == list(map(decision.cached_tokens, holders)) == exact
