"""Events that no engine should send, in every layout: nothing may raise, and nothing may be left behind."""

import random

import numpy as np
import pytest

from scorer import (
    Attention,
    BlockIndex,
    Candidates,
    Cleared,
    MediaItem,
    Prompt,
    Removed,
    Request,
    Router,
    Stored,
)
from scorer.events import MediaRange
from tests.blocks import MODEL


def some_ids(rng, count):
    return np.array([rng.choice([0, 0, 0, 1]) for _ in range(count)], np.uint32)


def some_event(rng, groups, lookahead):
    number = rng.randrange(len(groups))
    attention, size = groups[number]
    tier = rng.choice(["gpu"] * 5 + ["cpu"])
    if rng.random() < 0.25:
        return Removed([rng.randrange(25) for _ in range(rng.randrange(6))], tier, number)
    if rng.random() < 0.01:
        return Cleared()
    size = rng.choice([size] * 12 + [0, 1, size * 2 if tier == "cpu" else size])
    blocks = rng.randrange(6)
    listed = blocks if rng.random() < (0.9 if attention is Attention.FULL else 0.3) else rng.randrange(4)
    starts = [rng.randrange(-6, 14) for _ in range(rng.choice([0, 0, 1, 2]))]
    return Stored(
        [rng.randrange(25) for _ in range(listed)],
        rng.choice([None, rng.randrange(25), rng.randrange(25)]),
        some_ids(rng, blocks * size).tobytes(),
        size,
        salt="a" if rng.random() < 0.002 else None,
        tier=tier,
        group=number,
        attention=attention,
        window=rng.choice([0, 3, 9]),
        media=[MediaRange(rng.choice("ab"), start, rng.randrange(20)) for start in starts],
        lookahead=some_ids(rng, lookahead if rng.random() < 0.9 else 0).tobytes(),
        is_chunk=tier == "cpu",
    )


def some_request(rng):
    media = [
        MediaItem(rng.randrange(4), some_ids(rng, rng.randrange(7))) for _ in range(rng.choice([0, 0, 1, 2]))
    ]
    prompt = Prompt(some_ids(rng, rng.randrange(6 if media else 24)), 9 * len(media), tuple(media))
    return Request(MODEL, (prompt,), reannounces=rng.random() < 0.1)


def run(seed):
    rng = random.Random(seed)
    kinds = [Attention.FULL, Attention.FULL, Attention.WINDOW, Attention.STATE]
    groups = [(rng.choice(kinds), rng.choice([1, 2, 2, 3, 4])) for _ in range(rng.choice([1, 1, 2, 3]))]
    lookahead = rng.choice([0, 0, 0, 1])
    index = BlockIndex(max_blocks=rng.choice([30, 1000]))
    router = Router(index)
    holders = [router.add_holder(f"pod:{number}", MODEL) for number in range(2)]
    holders[1].drops_block = True
    bookings = []
    for _ in range(60):
        decision = router.decide(some_request(rng), Candidates(holders), 0)
        assert all(0 <= decision.cached_tokens(each) <= decision.prompt_tokens for each in holders)
        bookings.append(router.book(decision, 0))
        if rng.random() < 0.1:
            bookings.append(router.move(bookings.pop(), rng.choice(holders), 0))
        if rng.random() < 0.7:
            router.release(bookings.pop(rng.randrange(len(bookings))))
        router.apply(
            rng.choice(holders), [some_event(rng, groups, lookahead) for _ in range(rng.randrange(5))], 0
        )
        assert index.blocks == sum(each.count_blocks() for each in holders)
    for booking in bookings:
        router.release(booking)
    assert not router.loads.queued_tokens.any()
    for holder in holders:
        router.remove_holder(holder)
    assert (index.blocks, index.segments) == (0, 0)


@pytest.mark.parametrize("first_seed", [0, 40])
def test_no_events_break_the_router(first_seed):
    for seed in range(first_seed, first_seed + 40):
        run(seed)
