"""Estimates, through the router. tests/fleetsim judges them on whole workloads."""

import random
from collections import Counter

import pytest

from fleetsim.engine.block_cache import BlockCache
from scorer import Candidates, EngineReport, Router, conversations
from scorer.estimates import sent
from tests.blocks import MODEL, hashes_of, ids, request_of, stored


class Eventless:
    def __init__(self, size, cache_tokens=None):
        self.router = Router()
        self.holders = [self.router.add_holder(f"pod:{number}", MODEL) for number in range(size)]
        self.cache_tokens = cache_tokens
        for holder in self.holders:
            self.router.set_estimated(holder, True)

    def decide(self, request, among=None, **details):
        return self.router.decide(request, Candidates(among or self.holders), 0, **details)

    def send(self, request, among=None, **details):
        booking = self.router.book(self.decide(request, among, **details), 0)
        if self.cache_tokens:
            self.router.report(booking.holder, EngineReport(0, 0, 0.0, self.cache_tokens), 0)
        return booking

    def serve(self, request, among=None, **details):
        booking = self.send(request, among, **details)
        self.router.release(booking)
        return booking.holder

    def estimates(self, request):
        return self.decide(request).view.estimated.tolist()


def test_each_chat_stays_where_it_began_and_the_index_stays_empty():
    pool = Eventless(4)
    homes = [pool.serve(request_of(ids(500, chat * 10_000))) for chat in range(24)]
    assert Counter(homes) == dict.fromkeys(pool.holders, 6)
    for chat in reversed(range(24)):
        decision = pool.decide(request_of(ids(900, chat * 10_000)))
        assert (decision.holder, decision.estimated_tokens) == (homes[chat], 480)
        assert decision.cached_tokens(decision.holder) == decision.view.known.max() == 0
    assert pool.router.index.blocks == 0


@pytest.mark.parametrize("other", [{"salt": "b"}, {"salt": None}, {"adapter": "a"}, {"model": "other"}])
def test_an_estimate_crosses_no_salt_adapter_or_model(other):
    pool = Eventless(1)
    pool.serve(request_of(ids(300), salt="a"))
    assert pool.estimates(request_of(ids(300), salt="a")) == [288]
    assert pool.estimates(request_of(ids(300), **{"salt": "a"} | other)) == [0]


@pytest.mark.parametrize("seed", range(5))
def test_estimates_equal_the_hits_of_an_engines_cache(seed):
    """Up to 256 tokens the marks are as fine as blocks."""
    rng = random.Random(seed)
    pool, caches = Eventless(3, cache_tokens=1024), [BlockCache(65) for _ in range(3)]
    prompts, evicted = [[1]], 0
    for _ in range(400):
        start = rng.choice(prompts[-30:])[: rng.randrange(256)]
        tokens = (start + ids(rng.randrange(1, 200), rng.randrange(10**6)))[:256]
        prompts.append(tokens)
        hashes = hashes_of(tokens[:-1])
        assert pool.estimates(request_of(tokens)) == [16 * len(cache.find(hashes)) for cache in caches]
        number = rng.randrange(3)
        pool.serve(request_of(tokens), [pool.holders[number]])
        cache = caches[number]
        cache.hold(hit := cache.find(hashes))
        cache.take(len(hashes) - len(hit))
        cache.release(hit + cache.seal(hashes[len(hit) :]), 0)
        evicted += not any(each.find(hashes_of(prompts[-20:][0])) for each in caches)
    assert evicted > 10


def test_a_running_request_is_not_evicted_and_leaves_less_room_for_the_others():
    pool = Eventless(1, cache_tokens=5000)
    running, first, second = (request_of(ids(2049, start)) for start in (0, 10_000, 20_000))
    pool.send(running)
    pool.serve(first)
    pool.serve(second)
    assert [pool.estimates(each) for each in (running, first, second)] == [[2048], [896], [2048]]


def test_audits_that_find_less_shrink_the_memory_and_those_that_agree_restore_it():
    pool = Eventless(1, cache_tokens=100_000)
    [holder] = pool.holders
    requests = [request_of(ids(2049, number * 10_000)) for number in range(40)]

    def remembered():
        for request in requests:
            pool.serve(request)
        return sum(pool.estimates(request) == [2048] for request in requests)

    assert remembered() == 40
    for _ in range(3):
        pool.router.correct_estimates(holder, 0.9, 0.0)
    assert remembered() == int(40 * 0.75**3)
    for _ in range(20):
        pool.router.correct_estimates(holder, 0.9, 0.95)
    assert remembered() == 40


def test_prompts_sent_before_a_holder_is_known_to_lack_events_count_and_events_end_the_estimates():
    pool = Eventless(1)
    router, [holder], request = pool.router, pool.holders, request_of(ids(300))
    router.set_estimated(holder, False)
    pool.serve(request)
    assert not pool.decide(request).expected.any()
    router.set_estimated(holder, True)
    assert pool.estimates(request) == [288]

    router.set_estimated(holder, False)
    router.apply(holder, [stored(ids(16, 5000))], 0)
    pool.serve(request)
    router.set_estimated(holder, True)
    assert pool.estimates(request) == [0]


def test_a_retried_request_counts_where_it_was_served():
    pool = Eventless(2)
    first, second = pool.holders
    pool.serve(request_of(ids(129)), [first])
    pool.router.release(pool.router.move(pool.send(request_of(ids(257)), [first]), second, 0))
    assert pool.estimates(request_of(ids(300))) == [128, 256]


def test_the_next_holder_in_a_slot_inherits_nothing():
    pool = Eventless(1)
    booking = pool.send(request_of(ids(300)), conversation=1)
    pool.router.remove_holder(booking.holder)
    pool.holders = [pool.router.add_holder("new:0", MODEL)]
    assert not pool.router.is_estimated(pool.holders[0])
    pool.router.set_estimated(pool.holders[0], True)
    pool.router.release(booking)
    assert pool.estimates(request_of(ids(300))) == [0]
    assert pool.decide(None, unscored_tokens=300, conversation=1).view.estimated is None


@pytest.mark.parametrize("is_scored", [True, False])
def test_a_hot_prefix_still_spreads(is_scored):
    pool = Eventless(4)
    picks = Counter()
    for number in range(80):
        request = request_of(ids(8000) + ids(100, 10_000 + 100 * number)) if is_scored else None
        booking = pool.send(request, unscored_tokens=8100, conversation=1)
        pool.router.loads.dequeue(booking)
        picks[booking.holder] += 1
    assert min(picks[holder] for holder in pool.holders) >= 10


def test_an_unscored_turn_follows_its_conversation_whether_that_was_scored_or_not():
    pool = Eventless(4)
    for holder in pool.holders:
        pool.router.set_estimated(holder, False)
    homes = [
        pool.serve(
            request_of(ids(500, chat * 1000)) if chat % 3 else None, unscored_tokens=500, conversation=chat
        )
        for chat in range(24)
    ]
    again = [pool.serve(None, unscored_tokens=900, conversation=chat) for chat in reversed(range(24))]
    assert again[::-1] == homes and len(set(homes)) == 4


def test_both_memories_are_bounded(monkeypatch):
    monkeypatch.setattr(sent, "_MAX_MARKS", 200)
    monkeypatch.setattr(conversations, "_MAX_NAMES", 10)
    pool = Eventless(2)
    for number in range(100):
        (pool.serve if number % 2 else pool.send)(request_of(ids(300, number * 1000)), conversation=number)
    assert 100 < len(pool.router._sent) <= 200
    known = [
        pool.decide(None, unscored_tokens=9, conversation=each).view.estimated is not None
        for each in range(100)
    ]
    assert known == [False] * 90 + [True] * 10
