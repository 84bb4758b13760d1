import pytest

from scorer import Candidates
from scorer.queue import Ticket
from tests.blocks import request_of, stored
from tests.scorer.queue.fleet import RATE, HandFleet


def roles(decoders, prefillers, must_split=False):
    return Candidates(
        decoders, dict.fromkeys(decoders, Candidates(prefillers)), decoders if must_split else ()
    )


class SplitFleet(HandFleet):
    def __init__(self, decoders=1, prefillers=1, must_split=False):
        super().__init__(decoders + prefillers)
        self.decoders, self.prefillers = self.holders[:decoders], self.holders[decoders:]
        self.roles = roles(self.decoders, self.prefillers, must_split)
        self.sent = []

    def cache(self, holder, tokens):
        self.router.apply(holder, [stored(tokens)], self.now)

    def decoding(self, holder, requests):
        """Returns the bookings of requests that are past their prefill."""
        bookings = []
        for _ in range(requests):
            bookings.append(self.occupy(holder, self.text(160)))
            self.prefill(holder)
        return bookings

    def decide(self, tokens):
        return self.router.plan(
            self.router.decide(tokens and request_of(tokens), self.roles, self.now), self.now
        )

    def legs(self, tokens):
        plan = self.decide(tokens)
        return self.router.settle(plan, plan.lead, self.now)

    def offer(self, tokens):
        """The request's legs are in `sent` once it has passed the queue."""
        ticket = Ticket(lambda: self.roles, lambda _, plan: self.sent.append(plan))
        if plan := self.queue.admit(ticket, self.decide(tokens), self.now):
            self.sent.append(plan)


def holders(legs):
    return legs.decode.holder, legs.prefill and legs.prefill.holder


def test_a_long_prompt_is_split_only_if_it_would_stall_others():
    fleet = SplitFleet()
    idle = fleet.legs(fleet.text(8000))
    assert idle.prefill is None
    assert idle.costs.split.transfer > 0
    assert idle.costs.split.total - idle.costs.split.transfer == pytest.approx(idle.costs.local.total)
    fleet.decoding(fleet.decoders[0], 10)
    assert holders(fleet.legs(fleet.text(8000))) == tuple(fleet.holders)
    assert fleet.legs(fleet.text(32)).prefill is None


def test_a_next_turn_stays_on_its_decoder_unless_a_prefiller_has_the_conversation():
    fleet = SplitFleet(2, 2)
    decoder, prefiller = fleet.decoders[1], fleet.prefillers[1]
    history = fleet.text(32_000)
    fleet.cache(decoder, history)
    fleet.decoding(decoder, 20)
    turn = history + fleet.text(1600)
    assert holders(fleet.legs(turn)) == (decoder, None)
    fleet.cache(prefiller, history)
    assert holders(fleet.legs(turn)) == (decoder, prefiller)
    fleet.occupy(prefiller, fleet.text(60_000))
    assert holders(fleet.legs(turn)) == (decoder, None)


def test_decoders_that_cannot_serve_alone_always_get_a_prefiller():
    fleet = SplitFleet(must_split=True)
    fleet.occupy(fleet.prefillers[0], fleet.text(60_000))
    assert holders(fleet.legs(fleet.text(3))) == tuple(fleet.holders)
    assert holders(fleet.legs(None)) == tuple(fleet.holders)


def test_without_prefillers_it_is_the_routers_own_decision():
    fleet = SplitFleet()
    fleet.decoding(fleet.decoders[0], 10)
    for candidates in (Candidates(fleet.decoders), roles(fleet.decoders, [])):
        fleet.roles = candidates
        legs = fleet.legs(fleet.text(8000))
        assert (holders(legs), legs.costs) == ((fleet.decoders[0], None), None)


def test_an_engine_of_both_roles_is_not_its_own_prefiller():
    fleet = SplitFleet(1, 0)
    fleet.roles = roles(fleet.holders, fleet.holders, must_split=True)
    assert holders(fleet.legs(fleet.text(8000))) == (fleet.holders[0], None)


def test_each_leg_is_load_until_its_own_release_and_pulled_blocks_teach_no_speed():
    fleet = SplitFleet(must_split=True)
    loads, (decoder, prefiller) = fleet.router.loads, fleet.holders
    tokens = fleet.text(8000)
    decode, prefill = fleet.router.book_plan(fleet.legs(tokens), fleet.now)
    assert (list(loads.requests), list(loads.queued_tokens)) == ([1, 1], [0, 8000])
    assert fleet.legs(tokens + fleet.text(16)).decode.expected[0] == 8000
    fleet.router.apply(prefiller, [stored(tokens)], fleet.now + 8000 / RATE)
    fleet.router.release(prefill)
    assert (list(loads.requests), list(loads.queued_tokens)) == ([1, 0], [0, 0])
    speed = loads.traffic(decoder.slot).speed
    fleet.router.apply(decoder, [stored(tokens)], fleet.now + 30)
    assert loads.traffic(decoder.slot).speed == speed
    assert not decode.is_unannounced
    fleet.router.release(decode)
    assert not loads.table[:3].any()


def test_the_queue_holds_a_request_for_its_prefiller_and_gives_it_the_first_with_room():
    fleet = SplitFleet(1, 2, must_split=True)
    for prefiller in fleet.prefillers:
        fleet.occupy(prefiller)
    fleet.offer(fleet.text(8000))
    fleet.wait(0.5)
    assert not fleet.sent
    fleet.prefill(fleet.prefillers[1])
    assert [holders(legs) for legs in fleet.sent] == [(fleet.decoders[0], fleet.prefillers[1])]


def test_the_queue_holds_a_request_while_no_decoder_has_kv_room():
    fleet = SplitFleet(2, 1, must_split=True)
    bookings = [fleet.decoding(decoder, 5) for decoder in fleet.decoders]
    fleet.kv_use |= dict.fromkeys(fleet.decoders, 1.0)
    fleet.report()
    fleet.offer(fleet.text(8000))
    fleet.wait(0.2)
    assert not fleet.sent
    fleet.kv_use[fleet.decoders[1]] = 0.5
    fleet.router.release(bookings[1][0])
    fleet.wait(0.1)
    assert [holders(legs) for legs in fleet.sent] == [(fleet.decoders[1], fleet.prefillers[0])]


def test_a_decoder_that_the_queue_moves_to_gets_a_prefiller_of_its_own():
    fleet = SplitFleet(2, 2)
    pairs = {
        decoder: Candidates([prefiller])
        for decoder, prefiller in zip(fleet.decoders, fleet.prefillers, strict=True)
    }
    fleet.roles = Candidates(fleet.decoders, pairs, fleet.decoders)
    plan = fleet.decide(fleet.text(8000))._replace(is_led_by_prefill=False)
    for position in (0, 1):
        moved = fleet.router.settle(plan, plan.decode._replace(position=position), fleet.now)
        assert holders(moved) == (fleet.decoders[position], fleet.prefillers[position])


def test_requests_that_wait_for_a_prefiller_make_splitting_dearer():
    fleet = SplitFleet()
    fleet.decoding(fleet.decoders[0], 20)
    fleet.occupy(fleet.prefillers[0])
    for _ in range(30):
        fleet.offer(fleet.text(8000))
        if fleet.sent:
            break
    assert len(fleet.queue) > 0
    assert [holders(legs) for legs in fleet.sent] == [(fleet.decoders[0], None)]


def test_a_split_turn_pauses_its_session_once_and_on_its_decoder():
    fleet = SplitFleet(must_split=True)
    legs = fleet.router.book_plan(fleet.legs(fleet.text(8000)), fleet.now)
    for booking in reversed(legs):
        fleet.cache(booking.holder, booking.request.prompts[0].tokens.tolist())
        fleet.router.release(booking)
    states = fleet.router.loads.holders
    assert [len(states[each.holder.slot].paused._sessions) for each in legs] == [1, 0]


def test_a_target_leaves_a_warm_prefiller_on_which_it_would_be_late():
    fleet = SplitFleet(prefillers=2, must_split=True)
    (warm, idle), history = fleet.prefillers, fleet.text(12_000)
    fleet.cache(warm, history)
    fleet.occupy(warm, fleet.text(40_000))
    request, router = request_of(history + fleet.text(100)), fleet.router
    for seconds, prefiller in ((60, warm), (3, idle)):
        decision = router.decide(request, fleet.roles, fleet.now, due=fleet.now + seconds)
        assert router.plan(decision, fleet.now).prefill.holder is prefiller
