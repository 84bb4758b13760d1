"""Engines that keep a radix tree, as SGLang does, held to a plain twin that has an entry for each page."""

import random
from collections import Counter
from hashlib import blake2b

import numpy as np
import pytest

from scorer import BlockIndex, Candidates, Cleared, Removed, Router, Stored, cached_tokens
from scorer.index.tokens import runs, tree
from tests.blocks import MODEL, ids, request_of

LINES = [(None, None), (None, "a"), (None, "b"), ("sql", None)]
WEIGHTS = {"gpu": 1.0, "cpu": 0.5}


def packed(tokens):
    return np.array(tokens, np.uint32).tobytes()


class RadixTwin:
    """An engine's cache. `pages` has a (tier, extra key, hash) for each page, with its parent's hash."""

    def __init__(self, page=1, lookahead=0):
        self.page, self.lookahead = page, lookahead
        self.pages = {}

    def hashes(self, tokens, line):
        digest, hashes = repr(line).encode(), []
        for start in range(0, len(tokens) - self.lookahead - self.page + 1, self.page):
            covered = tokens[start : start + self.page + self.lookahead]
            digest = blake2b(digest + repr(covered).encode(), digest_size=8).digest()
            hashes.append(int.from_bytes(digest))
        return hashes

    def store(self, tokens, line=(None, None), tier="gpu", extra_key=0, chunk=10_000):
        hashes = self.hashes(tokens, line)
        parents = [None, *hashes]
        held = sum((tier, extra_key, each) in self.pages for each in hashes)
        self.pages.update(((tier, extra_key, each), parents[at]) for at, each in enumerate(hashes))
        events = []
        for start in range(held, len(hashes), chunk):
            part = hashes[start : start + chunk]
            end = (start + len(part)) * self.page
            text, after = packed(tokens[start * self.page : end]), packed(tokens[end : end + self.lookahead])
            events.append(
                Stored(
                    part, parents[start], text, self.page, *line, tier=tier, lookahead=after, is_radix=True
                )
            )
        return events

    def evict(self, rng, tier):
        """Takes a few leaves, each with some of the pages before it, and names them in one event."""
        children = Counter((*page[:2], parent) for page, parent in self.pages.items())
        gone = []
        for _ in range(rng.randint(1, 3)):
            if leaves := [page for page in self.pages if page[0] == tier and not children[page]]:
                page, node = rng.choice(leaves), []
                for _ in range(rng.choice([1, 5, 40, 500])):
                    if page not in self.pages or children[page]:
                        break
                    node.insert(0, page[2])
                    page = (*page[:2], self.pages.pop(page))
                    children[page] -= 1
                gone += node
        return [Removed(gone, tier)]

    def hit(self, tokens, line):
        """The pages that a prompt would reuse, plain and weighted by tier."""
        weights = []
        for each in self.hashes(tokens[: len(tokens) - self.lookahead], line):
            tiers = [tier for tier in WEIGHTS for key in range(3) if (tier, key, each) in self.pages]
            if not tiers:
                break
            weights.append(WEIGHTS[tiers[0]])
        return len(weights), sum(weights)


def next_prompt(rng, prompts):
    tokens, line = rng.choice(prompts) if prompts and rng.random() < 0.8 else ([], rng.choice(LINES))
    kept = rng.choice([len(tokens), rng.randint(0, len(tokens))])
    more = [rng.randrange(3) for _ in range(rng.choice([1, 2, 10, 90]))]
    return tokens[:kept] + more, line if rng.random() < 0.9 else rng.choice(LINES)


@pytest.fixture
def small_tables(monkeypatch):
    """Short prompts then fill segments and generations, too."""
    monkeypatch.setattr(runs, "_GENERATION_TOKENS", 120)
    monkeypatch.setattr(tree, "_LEAST_CUT_TOKENS", 4)
    monkeypatch.setattr(tree, "_OFFSET_BITS", 6)
    monkeypatch.setattr(tree, "_SEGMENT_TOKENS", 64)
    monkeypatch.setattr(tree.TokenTree, "offset_bits", 6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("page", "lookahead"), [(1, 0), (1, 1), (4, 0), (4, 1)])
def test_matches_equal_those_of_the_twin(small_tables, page, lookahead, seed):
    rng, index, prompts = random.Random(seed), BlockIndex(), []
    twins = {index.add_holder(f"e:{each}", MODEL): RadixTwin(page, lookahead) for each in range(2)}
    hits = 0
    for _ in range(150):
        holder, twin = rng.choice(list(twins.items()))
        if (action := rng.random()) < 0.6:
            prompts.append(next_prompt(rng, prompts))
            events = twin.store(*prompts[-1], "gpu", rng.choice([0, 0, 0, 1, 2]), rng.choice([3, 50, 1000]))
            if seed % 2 and rng.random() < 0.4:
                events += twin.store(*prompts[-1], "cpu", chunk=rng.choice([7, 1000]))
        elif action < 0.99:
            events = twin.evict(rng, rng.choice(["gpu", "gpu", "cpu"]))
        else:
            events, twin.pages = [Cleared()], {}
        assert index.apply(holder, events).orphaned == 0
        for tokens, line in (next_prompt(rng, prompts), *rng.sample(prompts, min(2, len(prompts)))):
            match = index.match(request_of(tokens, adapter=line[0], salt=line[1]))
            for each, its_twin in twins.items():
                assert (match.blocks(each), match.weighted_blocks(each)) == its_twin.hit(tokens, line)
                hits += match.blocks(each) > 0
    assert hits > 100
    for holder, twin in twins.items():
        while twin.pages:
            index.apply(holder, twin.evict(rng, "gpu") + twin.evict(rng, "cpu"))
    assert (index.blocks, index.segments) == (0, 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_router_that_joins_late_never_credits_too_much(small_tables, seed):
    rng, router, twin, prompts = random.Random(seed), Router(), RadixTwin(1, seed % 2), []
    holder, inferred = router.add_holder("a:1", MODEL), 0
    for step in range(150):
        if rng.random() < 0.3:
            router.apply(holder, twin.evict(rng, "gpu") if step >= 30 else [], 0)
            continue
        tokens, line = next_prompt(rng, prompts)
        prompts.append((tokens := tokens + [rng.randrange(1000) for _ in range(20)], line))
        events = twin.store(tokens, line)
        if step >= 30:
            request = request_of(tokens, adapter=line[0], salt=line[1])
            if rng.random() < 0.5:
                router.book(router.decide(request, Candidates([holder]), 0), 0)
            inferred += router.apply(holder, events, 0).inferred
        for tokens, line in rng.sample(prompts, min(3, len(prompts))):
            match = router.index.match(request_of(tokens, adapter=line[0], salt=line[1]))
            assert match.blocks(holder) <= twin.hit(tokens, line)[0]
    assert inferred
    while twin.pages:
        router.apply(holder, twin.evict(rng, "gpu"), 0)
    assert (router.index.blocks, router.index.segments) == (0, 0)


def cached(router, holder, tokens):
    return cached_tokens(router.index, request_of(tokens), [holder])[holder]


@pytest.fixture
def router():
    return Router()


def test_a_long_prompt_takes_few_segments_and_counts_16_tokens_a_block(router):
    holder, prompt = router.add_holder("a:1", MODEL), ids(16_000)
    router.apply(holder, RadixTwin().store(prompt, chunk=3000), 0)
    assert (router.index.blocks, router.index.segments) == (1000, 4)
    assert [cached(router, holder, each) for each in (prompt, [*prompt[:9001], 7, 7])] == [15_999, 9001]


def test_a_full_index_leaves_tokens_out():
    index, twin = BlockIndex(max_blocks=10), RadixTwin()
    holder = index.add_holder("a:1", MODEL)
    assert index.apply(holder, twin.store(ids(320), chunk=160)).over_cap == 10
    assert index.match(request_of(ids(320))).blocks(holder) == 160


def test_orphans_count_once_a_request_shows_their_prefix(router):
    holder, twin, system = router.add_holder("a:1", MODEL), RadixTwin(), ids(100)
    first, second = system + ids(50, start=1000), system + ids(50, start=2000)
    twin.store(system)
    assert router.apply(holder, twin.store(first), 0).orphaned == 4
    assert cached(router, holder, first) == 0
    router.book(router.decide(request_of(second), Candidates([holder]), 0), 0)
    assert router.apply(holder, twin.store(second), 0).inferred == 7
    assert [cached(router, holder, each) for each in (first, second)] == [149, 149]


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_booking_draws_its_siblings_and_follows_the_chunks(router, lookahead):
    holders, twin = [router.add_holder(f"e:{each}", MODEL) for each in range(2)], RadixTwin(1, lookahead)
    for holder in holders:
        router.apply(holder, RadixTwin(1, lookahead).store(ids(30)), 0)
    twin.store(ids(30))
    prompt = ids(1000)
    booking = router.book(router.decide(request_of(prompt), Candidates(holders[1:]), 0), 0)
    sibling = router.decide(request_of([*prompt[:700], 5, 5]), Candidates(holders), 0)
    assert sibling.expected.tolist() == [30 - lookahead, pytest.approx(700, abs=lookahead)]
    first, last = twin.store(prompt, chunk=500)
    router.apply(holders[1], [first], 1)
    assert (booking.is_unannounced, booking.confirmed_tokens) == (True, 530 - lookahead)
    router.apply(holders[1], [last], 2)
    assert not booking.is_unannounced
    assert router.loads.queued_tokens[holders[1].slot] == 0


def test_both_kinds_of_engine_share_a_pool(router):
    by_token, by_page = router.add_holder("a:1", MODEL), router.add_holder("b:1", MODEL)
    router.apply(by_token, RadixTwin().store(ids(75)), 0)
    router.apply(by_page, RadixTwin(16).store(ids(75)), 0)
    assert [cached(router, each, ids(100)) for each in (by_token, by_page)] == [75, 64]
