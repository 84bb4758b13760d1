"""Nothing that the router has counted for a holder outlives the holder's reset or removal."""

import random

import pytest

from scorer import Candidates, Cleared, EngineReport, Removed, Router
from scorer.adapters import adapter_cost
from tests.blocks import MODEL, hashes_of, ids, request_of, stored


def change_model(router, holder):
    router.set_model(holder, "other")
    router.set_model(holder, MODEL)


RESETS = {
    "Router.clear": lambda router, holder: router.clear(holder),
    "BlockIndex.clear": lambda router, holder: router.index.clear(holder),
    "a Cleared event": lambda router, holder: router.apply(holder, [Cleared()], 0),
    "another model": change_model,
}
each_reset = pytest.mark.parametrize("reset", RESETS.values(), ids=RESETS)


def book(router, holder, tokens, now, **details):
    return router.book(router.decide(request_of(tokens, **details), Candidates([holder]), now), now)


@each_reset
def test_a_holder_whose_cache_was_reset_expects_no_chats_back(reset):
    router = Router()
    holder = router.add_holder("pod:1", MODEL)
    router.apply(holder, [stored(ids(3000))], 0)
    router.release(book(router, holder, ids(3100), 0))
    assert router.loads.followers[holder.slot] > 0 and router.loads.stretch[holder.slot] > 1
    reset(router, holder)
    assert (router.loads.followers[holder.slot], router.loads.stretch[holder.slot]) == (0, 1)


@each_reset
def test_a_reset_holder_starts_as_a_new_one_but_for_its_open_requests(reset):
    router = Router()
    fast, slow = (router.add_holder(f"pod:{number}", MODEL) for number in range(2))
    for holder, seconds in ((fast, 0.1), (slow, 3)):
        tokens = ids(3000, holder.slot * 5000)
        booking = book(router, holder, tokens, 0, adapter="lora")
        router.apply(holder, [stored(tokens, adapter="lora")], seconds)
        router.release(booking)
    unscored = router.book(router.decide(None, Candidates([slow]), 3, 500, conversation=7), 3)

    def advantages():
        turn = router.decide(None, Candidates([slow]), 3, 600, conversation=7)
        return turn.expected[0] > 0, adapter_cost(router.loads, slow.slot, "lora", 3) == 0

    assert (router.loads.prefill_factor[slow.slot] > 1.5, *advantages()) == (True, True, True)
    reset(router, slow)
    assert (router.loads.prefill_factor[slow.slot], *advantages()) == (1, False, False)
    assert (unscored.is_open, router.running(slow), router.loads.context_tokens[slow.slot]) == (True, 1, 500)


class RandomUse:
    """Calls a router in any order, also for holders that are gone and bookings that have ended."""

    def __init__(self, seed):
        self.rng, self.router, self.now = random.Random(seed), Router(), 0.0
        self.holders = [self.router.add_holder(f"pod:{number}", MODEL) for number in range(3)]
        self.sent = []
        self.book()

    @property
    def live(self):
        return [each for each in self.holders if not each.is_removed]

    def any_holder(self):
        return self.rng.choice(self.live if self.rng.random() < 0.9 else self.holders)

    def any_sent(self):
        return self.rng.choice(self.sent[-8:])

    def book(self):
        rng, chat = self.rng, self.rng.randrange(6)
        tokens = ids(rng.choice([20, 1200, 1500, 2000]), chat * 5000)
        request = request_of(tokens, adapter=rng.choice([None, None, "lora"])) if chat else None
        decision = self.router.decide(request, Candidates(self.live), self.now, len(tokens), rng.randrange(3))
        booking = self.router.book(decision, self.now, rng.choice([None, self.any_holder()]))
        self.sent.append((booking, tokens, request and request.adapter))

    def announce(self):
        booking, tokens, adapter = self.any_sent()
        event = stored(tokens, end=self.rng.randint(1, len(tokens) // 16), adapter=adapter, seed=str(adapter))
        self.router.apply(booking.holder, [event], self.now)

    def evict(self):
        booking, tokens, adapter = self.any_sent()
        self.router.apply(booking.holder, [Removed(hashes_of(tokens, seed=str(adapter))[-20:])], self.now)

    def report(self):
        rng = self.rng
        report = EngineReport(rng.randrange(5), rng.randrange(3), rng.choice([0, 0.5, 1]), 10_000)
        self.router.report(self.any_holder(), report, self.now)

    def release(self):
        self.router.release(self.any_sent()[0])

    def detach(self):
        self.router.detach(self.any_sent()[0], self.now)

    def move(self):
        booking, *rest = self.any_sent()
        self.sent.append((self.router.move(booking, self.any_holder(), self.now), *rest))

    def reset(self):
        self.rng.choice([*RESETS.values()])(self.router, self.any_holder())

    def replace(self):
        self.router.remove_holder(self.rng.choice(self.live))
        self.holders.append(self.router.add_holder("new:1", MODEL))

    def set_estimated(self):
        self.router.set_estimated(self.any_holder(), self.rng.random() < 0.3)

    def step(self):
        usual = [self.book, self.announce, self.report, self.release]
        rare = [self.evict, self.detach, self.move, self.reset, self.replace, self.set_estimated]
        self.now += self.rng.choice([0, 0.1, 0.1, 1])
        self.rng.choice(usual * 8 + rare)()


@pytest.mark.parametrize("seed", range(20))
def test_no_count_is_ever_negative_and_all_end_at_zero(seed):
    use = RandomUse(seed)
    router, loads = use.router, use.router.loads

    def totals():
        backlogs = [each.intake.backlog_tokens for each in loads.holders]
        columns = (
            loads.running,
            loads.requests,
            loads.context_tokens,
            loads.queued_tokens,
            loads.queued_attended,
        )
        return [*backlogs, *(number for column in columns for number in column)]

    for _ in range(500):
        use.step()
        assert min(totals()) >= 0
        for holder in use.live:
            assert router.running(holder) == sum(b.is_open and b.holder is holder for b, *_ in use.sent)
    for booking, *_ in use.sent:
        router.release(booking)
    router.expire(use.now + 100)
    assert not any(totals())
    assert (loads.saturated, loads.reserved, loads.kv_full, set(loads.prefill_factor)) == (0, 0, 0, {1})
    assert not any(each.intake.unstarted for each in loads.holders)
