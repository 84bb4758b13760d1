"""The short cuts for busy engines and large pools, held to the long way."""

import random

import pytest

from scorer import Attention, BlockIndex, Candidates, Cleared, Removed, Router, Stored
from scorer.index import block_index, writer
from tests.blocks import MODEL, hashes_of, request_of, stored

SIZE = 2


def history(seed):
    """Runs decode steps, prompts, copies, lost events and evictions. Yields all that can be observed."""
    rng = random.Random(seed)
    router = Router(BlockIndex(max_blocks=rng.choice([700, 100_000])))
    holders = [router.add_holder(f"e:{each}", MODEL) for each in range(2)]
    system = [rng.randrange(1000) for _ in range(SIZE * 250)]
    running, bookings = [], []
    for _ in range(250):
        holder, events = rng.choice(holders), []
        if len(running) < 6 or rng.random() < 0.1:
            start = rng.choice([0, 3, 250])
            tokens = system[: SIZE * start] + [rng.randrange(2) for _ in range(SIZE * 20)]
            running = [*running[-9:], [holder, tokens, rng.choice([0, start, start])]]
            bookings.append(router.book(router.decide(request_of(tokens), Candidates([holder]), 0), 0))
        for request in rng.sample(running, min(len(running), 5)):
            its_holder, tokens, done = request
            if its_holder is holder:
                request[2] = end = min(
                    done + (rng.choice([1, 1, 1, 5]) if done else 252), len(tokens) // SIZE
                )
                if end > done and rng.random() < 0.97:
                    events.append(stored(tokens, done, end, SIZE))
                tokens += [rng.randrange(2) for _ in range(SIZE)]
                if rng.random() < 0.05:
                    events.append(Removed(hashes_of(tokens, SIZE)[: -rng.choice([3, 9, 40]) : -1]))
        if rng.random() < 0.01:
            events.insert(rng.randint(0, len(events)), Cleared())
        applied = router.apply(holder, events, 0)
        matches = [router.index.match(request_of(tokens)) for _, tokens, _ in running]
        yield applied, applied.confirmed, router.index.blocks, router.index.segments
        yield [match.blocks(each) for match in matches for each in holders]
        yield [(each.is_unannounced, each.confirmed_tokens) for each in bookings]


@pytest.mark.parametrize("seed", range(4))
def test_the_short_way_changes_nothing(monkeypatch, seed):
    written = []

    def counted(*arguments):
        written.append(writer.write_usual(*arguments))
        return written[-1]

    monkeypatch.setattr(block_index, "write_usual", counted)
    short = list(history(seed))
    monkeypatch.setattr(block_index, "write_usual", lambda *_: 0)
    assert short == list(history(seed))
    assert sum(written) > 20


@pytest.mark.parametrize("seed", range(4))
def test_layered_holders_match_in_a_pool_as_each_does_alone(seed):
    """The pool lets one holder answer for all that have the same shape and blocks."""
    rng, pool = random.Random(seed), BlockIndex()
    alone = {pool.add_holder(f"e:{each}", MODEL): BlockIndex() for each in range(8)}
    twins = {holder: index.add_holder("e:0", MODEL) for holder, index in alone.items()}
    tokens, hits = list(range(SIZE * 300)), set()
    hashes = hashes_of(tokens, SIZE)
    for _ in range(40):
        end, window = rng.choice([20, 256, 300]), rng.choice([5, 30])
        event = rng.choice(
            [
                stored(tokens, 0, end, SIZE),
                stored(tokens, 0, end, SIZE, group=1, attention=Attention.WINDOW, window=window),
                Stored(hashes[:end], None, b"", SIZE, tier=rng.choice(["cpu", "storage"])),
                Removed(hashes[end - 4 : end], rng.choice(["gpu", "cpu"]), rng.randrange(2)),
            ]
        )
        for holder in rng.sample(list(alone), rng.choice([1, 4, 8])):
            pool.apply(holder, [event])
            alone[holder].apply(twins[holder], [event])
        request = request_of(tokens[: rng.choice([41, 513, 600])])
        match = pool.match(request)
        for holder, index in alone.items():
            own = index.match(request)
            hits.add(hit := (own.blocks(twins[holder]), own.weighted_blocks(twins[holder])))
            assert (match.blocks(holder), match.weighted_blocks(holder)) == hit
    assert len(hits) > 3
