"""A block in a store that engines share counts for each engine that can read it."""

import pytest

from scorer import BlockIndex, Candidates, Removed, Router, Stored, cached_tokens, score
from tests.blocks import MODEL, hashes_of, ids, request_of, stored

TOKENS = ids(8 * 16 + 5)
HASHES = hashes_of(TOKENS)
OTHER = TOKENS[::-1].copy()


def write(index, holder, tier, tokens=TOKENS, first=0, end=8):
    """Computes the prompt, copies some of its blocks to the tier, and evicts it from the GPU."""
    hashes = hashes_of(tokens)
    index.apply(holder, [stored(tokens), Stored(hashes[first:end], None, b"", 0, tier=tier), Removed(hashes)])


def fleet(index):
    """A writer, a peer, one that has only ever used its GPU, one that is new, and one of another model."""
    holders = [index.add_holder(name, MODEL) for name in "abcd"] + [index.add_holder("e", "other")]
    index.apply(holders[2], [stored(OTHER)])
    return holders


def blocks(index, holders, **line):
    return [tokens // 16 for tokens in cached_tokens(index, request_of(TOKENS, **line), holders).values()]


@pytest.mark.parametrize(
    ("tier", "shared_tiers", "expected"),
    [
        ("storage", (), [8, 0, 0, 0, 0]),
        ("remote storage", (), [8, 8, 0, 8, 0]),
        ("cpu", ("cpu",), [8, 8, 8, 8, 0]),
    ],
)
def test_who_reads_a_tier(tier, shared_tiers, expected):
    index = BlockIndex(shared_tiers=shared_tiers)
    holders = fleet(index)
    write(index, holders[0], tier)
    write(index, holders[1], tier, OTHER)
    assert blocks(index, holders) == expected
    assert blocks(index, holders, salt="another") == [0] * 5
    index.remove_holder(holders[0])
    assert blocks(index, holders[1:]) == [0] * 4


def test_the_parts_of_several_writers_join_and_a_gpu_prefix_keeps_its_weight():
    index = BlockIndex(shared_tiers=["cpu"])
    holders = fleet(index)[:4]
    write(index, holders[0], "cpu", end=5)
    write(index, holders[1], "cpu", first=5)
    index.apply(holders[2], [stored(TOKENS[:32])])
    match = index.match(request_of(TOKENS))
    assert [(match.blocks(each), match.weighted_blocks(each)) for each in holders] == [
        (8, weighted) for weighted in (4, 4, 5, 4)
    ]
    assert list(score(index, request_of(TOKENS), holders).values()) == [0.5, 0.5, 0.625, 0.5]
    index.apply(holders[0], [Removed(HASHES[3:4], "cpu")])
    assert blocks(index, holders) == [3] * 4


def test_a_new_engine_takes_a_prompt_from_the_store():
    router = Router()
    writer, new = (router.add_holder(name, MODEL) for name in "ab")
    write(router.index, writer, "remote storage")
    decision = router.decide(request_of(TOKENS), Candidates([new]), 0)
    booking = router.book(decision, 0)
    router.apply(new, [stored(TOKENS)], 1)
    router.release(booking)
    assert decision.cached_tokens(new) == 128
    assert router.index.match(request_of(TOKENS)).weighted_blocks(new) == 8
    assert router.loads.queued_tokens[new.slot] == 0
