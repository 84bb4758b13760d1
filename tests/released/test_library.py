"""A program that follows docs/library.md as it was released, and uses each name and argument there."""

import numpy as np
import pytest

import scorer
import scorer.prompts
from scorer import (
    BlockIndex,
    Candidates,
    Cleared,
    EngineReport,
    Prompt,
    Removed,
    Request,
    Router,
    Scale,
    Stored,
    Unscorable,
    cached_tokens,
    score,
)
from scorer.prompts import parse_body

EXPORTS = {
    scorer: """Applied Attention BlockIndex Booking Candidates Cleared Decision EngineReport Holder Match
        MediaItem Prompt Reason Removed Request Router Scale Stored Unscorable cached_tokens score""",
    scorer.prompts: "Api Body Model ModelError ModelSettings api_of parse_body",
}
TOKENS = np.arange(70, dtype=np.uint32)
REQUEST = Request("model", (Prompt(TOKENS),))
TWO_BLOCKS = Stored(hashes=[1, 2], parent=None, tokens=TOKENS[:32].tobytes(), block_size=16)


def two_engines():
    router = Router(index=BlockIndex())
    cold, warm = router.add_holder("a:1", "model"), router.add_holder(endpoint="b:1", model=None, rank=1)
    router.set_model(holder=warm, model="model")
    router.apply(holder=warm, events=[TWO_BLOCKS], now=0)
    return router, cold, warm


def test_every_name_is_still_exported():
    for module, names in EXPORTS.items():
        assert set(names.split()) <= set(module.__all__) & set(dir(module))


def test_a_body_that_cannot_be_read_gives_its_reason():
    with pytest.raises(Unscorable) as error:
        parse_body("/v1/completions", b"{")
    assert error.value.reason == "bad_json"


def test_the_index_scores_a_request():
    index = BlockIndex()
    holder = index.add_holder("a:1", "model")
    applied = index.apply(holder=holder, events=[TWO_BLOCKS])
    assert (applied.orphaned, applied.inferred, applied.over_cap) == (0, 0, 0)
    assert cached_tokens(index=index, request=REQUEST, holders=[holder]) == {holder: 32}
    assert score(index=index, request=REQUEST, holders=[holder], scale=Scale.SHARE) == {holder: 0.5}
    index.note_usage(holder, 32, 32)

    index.apply(holder, [Removed([2])])
    match = index.match(request=REQUEST)
    assert (match.blocks(holder), match.weighted_blocks(holder), match.cached_tokens(holder)) == (1, 1, 16)
    index.apply(holder, [Cleared()])
    assert index.match(REQUEST).blocks(holder) == 0


def test_a_decision_describes_the_pick():
    router, cold, warm = two_engines()
    decision = router.decide(request=REQUEST, candidates=Candidates(holders=[cold, warm]), now=0)
    assert (decision.holder, decision.holder.endpoint, list(decision.runners_up())) == (warm, "b:1", [cold])
    assert (decision.cached_tokens(holder=warm), list(decision.expected)) == (32, [0, 32])
    assert decision.costs[1] < decision.costs[0]
    assert (REQUEST.prompt_tokens, len(REQUEST.prompts[0].tokens), REQUEST.session_id) == (70, 70, None)
    assert not REQUEST.prompts[0].media

    router.clear(holder=warm)
    assert router.decide(REQUEST, Candidates([warm]), 0).cached_tokens(warm) == 0
    router.remove_holder(holder=warm)
    router.set_estimated(cold, True)
    unscored = router.decide(None, Candidates([cold]), 0, unscored_tokens=9, conversation=7)
    assert unscored.holder is cold


def test_a_booking_is_load_until_it_ends():
    router, cold, warm = two_engines()
    decision = router.decide(REQUEST, Candidates([cold, warm]), 0)
    booking = router.book(decision=decision, now=0, holder=cold)
    assert (booking.holder, booking.is_open, router.running(holder=cold)) == (cold, True, 1)
    booking = router.move(booking=booking, holder=warm, now=0)
    assert (router.running(cold), router.running(warm), booking.is_unannounced) == (0, 1, True)
    router.release(booking=booking)
    router.release(booking)
    assert (booking.is_open, router.running(warm)) == (False, 0)


def test_reports_end_a_detached_booking():
    router, _, warm = two_engines()
    ended = []
    booking = router.book(router.decide(REQUEST, Candidates([warm]), 0), 0)
    router.detach(booking=booking, now=0, on_end=ended.append)
    for now in range(1, 30):
        router.report(holder=warm, report=EngineReport(running=0, waiting=0, kv_use=0.1), now=now)
    assert (booking.is_open, len(ended)) == (False, 1)
    assert (router.last_report(holder=warm, now=30).kv_use, router.last_report(warm, 90)) == (0.1, None)
