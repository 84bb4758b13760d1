"""Programs written against 7eb84b6. A name that still exists must also still do its job."""

from dataclasses import replace

import numpy as np

from scorer import BlockIndex, Candidates, Cleared, Prompt, Removed, Request, Router, Stored
from scorer.bookings import Booking
from scorer.index import Applied
from scorer.load import EngineReport, Loads
from scorer.match import Level, Match
from scorer.router import Decision

TOKENS = np.arange(70, dtype=np.uint32)
REQUEST = Request("model", (Prompt(TOKENS),))
TWO_BLOCKS = Stored([1, 2], None, TOKENS[:32].tobytes(), 16)
TWO_MORE = Stored([3, 4], 2, TOKENS[32:64].tobytes(), 16)


def two_engines():
    router = Router(index=BlockIndex(max_blocks=1000))
    cold, warm = router.add_holder("a:1", "model"), router.add_holder(endpoint="b:1", model="model", rank=1)
    assert router.apply(holder=warm, events=[TWO_BLOCKS], now=0) == Applied(0, 0, 0)
    return router, cold, warm


def test_a_decision_describes_the_pick():
    router, cold, warm = two_engines()
    candidates = Candidates([cold, warm])
    decision = router.decide(REQUEST, candidates, 0)
    assert (decision.holder, decision.position, decision.prompt_tokens) == (warm, 1, 70)
    assert (decision.request, decision.candidates) == (REQUEST, candidates)
    assert decision.expected.tolist() == [0, 32]
    assert decision.costs[1] < decision.costs[0]
    assert (decision.cached_tokens(cold), decision.best_cached_tokens()) == (0, 32)
    assert list(decision.runners_up()) == [cold]
    assert (candidates.slots.tolist(), candidates.mask) == ([cold.slot, warm.slot], 0b11)

    (match,) = decision.matches
    assert (match.blocks(warm), match.weighted_blocks(warm), match.longest_tokens) == (2, 2, 32)
    assert match.level(cold) is None
    level = match.level(warm)
    assert Match(70, [Level(1 << warm.slot, 16, 2, 2.0, level.last_key)]).cached_tokens(warm) == 32


def test_a_program_may_overrule_the_pick():
    router, cold, warm = two_engines()
    old = router.decide(REQUEST, Candidates([cold, warm]), 0)
    own = Decision(REQUEST, old.candidates, 0, 70, old.matches, old.expected, old.costs, old.prefix)
    bookings = [router.book(own, 0), router.book(replace(old, position=0), 0), router.book(old, 0, cold)]
    assert [booking.holder for booking in bookings] == [cold] * 3
    assert router.running(cold) == 3


def test_a_booking_is_load_until_it_is_released():
    router, cold, warm = two_engines()
    loads, slot = router.loads, warm.slot
    booking = router.book(router.decide(REQUEST, Candidates([cold, warm]), 0), 0)
    assert isinstance(booking, Booking)
    assert (booking.holder, booking.request, booking.confirmed_tokens) == (warm, REQUEST, 32)
    assert (booking.charge.slot, booking.charge.prompt_tokens, booking.charge.queued_tokens) == (slot, 70, 38)
    assert (router.running(warm), loads.requests[slot], loads.context_tokens[slot]) == (1, 1, 70)
    assert loads.queued_tokens[slot] == loads.own_queued_tokens(slot) == 38
    assert loads.table[:3, slot].tolist() == [1, 70, 38]

    router.apply(warm, [TWO_MORE], 0.1)
    assert (booking.confirmed_tokens, loads.queued_tokens[slot]) == (64, 0)
    router.report(cold, EngineReport(3, 2, 0.5, 1000), 0.1)
    assert loads.requests[cold.slot] == 5

    router.release(booking)
    router.release(booking)
    assert (booking.charge, router.running(warm), loads.requests[slot]) == (None, 0, 0)


def test_loads_work_without_a_router():
    loads = Loads()
    loads.open(0)
    charge = loads.charge(0, 100, 60, True, 0)
    assert (loads.requests[0], loads.context_tokens[0], loads.queued_tokens[0]) == (1, 100, 60)
    loads.prefilled(charge, 20, 1)
    assert loads.own_queued_tokens(0) == 20
    loads.report(0, EngineReport(running=3, waiting=0, kv_use=0.1), 1)
    assert loads.requests[0] == 3
    loads.drop_stale_reports(100)
    loads.release(charge)
    assert (loads.requests[0], loads.context_tokens[0], loads.queued_tokens[0]) == (0, 0, 0)


def test_the_index_may_be_changed_under_a_router():
    router, cold, warm = two_engines()
    index = router.index
    assert (index.blocks, index.runs, index.holders, warm.blocks) == (2, 1, [cold, warm], 2)
    index.apply(warm, [Removed([2])])
    assert index.match(REQUEST).cached_tokens(warm) == 16
    index.apply(warm, [Cleared(), TWO_BLOCKS])
    index.clear(warm)
    assert router.decide(REQUEST, Candidates([cold, warm]), 0).best_cached_tokens() == 0
    router.remove_holder(warm)
    assert router.decide(None, Candidates([cold]), 0, unscored_tokens=9).prompt_tokens == 9


def test_the_index_consults_a_programs_own_witness():
    class Witness:
        def __init__(self):
            self.keys, self.orphans = [], []

        def prefix_before(self, holder, orphan):
            self.orphans.append(orphan)

        def is_echo(self, holder, event):
            return False

        def saw(self, holder, keys):
            self.keys += keys

    index, witness = BlockIndex(), Witness()
    holder = index.add_holder("a:1", "model")
    assert index.apply(holder, [TWO_MORE], witness).orphaned == 2
    index.apply(holder, [TWO_BLOCKS], witness=witness)
    assert (witness.orphans, len(witness.keys)) == ([TWO_MORE], 2)
