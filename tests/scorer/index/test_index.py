import gc
import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from scorer import BlockIndex, Cleared, Removed, Scale, Stored, cached_tokens, score
from scorer.events import Attention
from tests.blocks import MODEL, hashes_of, ids, request_of, stored

TOKENS = ids(8 * 16 + 5)
HASHES = hashes_of(TOKENS)


@pytest.fixture
def index():
    return BlockIndex()


@pytest.fixture
def holder(index):
    return index.add_holder("a:1", MODEL)


def cached(index, holder, *prompts, **details):
    return cached_tokens(index, request_of(*(prompts or [TOKENS]), **details), [holder])[holder]


def sparse(kept, size=16, **details):
    """As a window or Mamba group announces: all the tokens, and only the hashes that it keeps."""
    return replace(stored(TOKENS, size=size, **details), hashes=[hashes_of(TOKENS, size)[at] for at in kept])


@pytest.mark.parametrize(("length", "expected"), [(15, 0), (16, 0), (17, 16), (64, 48), (65, 64)])
def test_the_last_token_is_always_computed(index, holder, length, expected):
    index.apply(holder, [stored(TOKENS)])
    assert cached(index, holder, TOKENS[:length]) == expected


def test_a_match_ends_at_the_first_hole_and_resumes_once_it_is_filled(index, holder):
    index.apply(holder, [stored(TOKENS), Removed([HASHES[3]])])
    assert cached(index, holder) == 48
    index.apply(holder, [stored(TOKENS, 3, 4)])
    assert cached(index, holder) == 128


def test_scores(index):
    holders = [index.add_holder(f"pod:{blocks}", MODEL) for blocks in range(4)]
    for holder, blocks in zip(holders[1:], (2, 4, 6), strict=True):
        index.apply(holder, [stored(TOKENS, end=blocks)])
    assert list(score(index, request_of(TOKENS), holders).values()) == [0, 0.25, 0.5, 0.75]
    assert list(score(index, request_of(TOKENS), holders, Scale.MIN_MAX).values()) == [0, 0, 0.5, 1]
    assert list(score(index, request_of(TOKENS[:5]), holders).values()) == [0, 0, 0, 0]
    assert score(index, None, holders) == {}


def test_models_never_share_blocks(index, holder):
    other = index.add_holder("b:1", "other")
    index.apply(other, [stored(TOKENS)])
    index.apply(holder, [stored(TOKENS, end=1)])
    assert cached_tokens(index, request_of(TOKENS), [holder, other]) == {holder: 16, other: 0}
    index.set_model(other, MODEL)
    assert cached(index, other) == 0


def test_blocks_may_come_before_the_model_is_known(index):
    holder = index.add_holder("a:1", None)
    index.apply(holder, [stored(TOKENS)])
    index.set_model(holder, MODEL)
    assert cached(index, holder) == 128


def test_block_sizes_and_hash_seeds_differ_within_a_pool(index):
    tokens = ids(1700)
    holders = {size: index.add_holder(f"pod:{size}", MODEL) for size in (16, 64, 768)}
    for size, holder in holders.items():
        index.apply(holder, [stored(tokens, size=size, seed=str(size))])
    assert [cached(index, holder, tokens) for holder in holders.values()] == [1696, 1664, 1536]


def test_adapters_and_salts_are_separate_lines():
    lines = [
        {},
        {"salt": "a"},
        {"salt": "b"},
        {"adapter": "a"},
        {"adapter": "b"},
        {"adapter": "a", "salt": "a"},
    ]
    for held in lines:
        index = BlockIndex()
        holder = index.add_holder("a:1", MODEL)
        index.apply(holder, [stored(TOKENS, end=2, **held), stored(TOKENS, 2, adapter=held.get("adapter"))])
        assert [cached(index, holder, **asked) for asked in lines] == [128 * (each == held) for each in lines]


def test_credit_ends_at_a_block_with_an_image(index, holder):
    index.apply(holder, [stored(TOKENS, opaque={2: b"image"})])
    assert cached(index, holder) == 32


def test_copies_are_counted(index, holder):
    index.apply(holder, [stored(TOKENS), stored(TOKENS, 7), Removed(HASHES[7:])])
    assert cached(index, holder) == 128
    index.apply(holder, [Removed(HASHES[7:])])
    assert cached(index, holder) == 112


def test_one_block_under_two_hashes_stays_until_both_are_gone(index, holder):
    index.apply(holder, [stored(TOKENS), stored(TOKENS, seed="lookahead"), Removed(HASHES)])
    assert cached(index, holder) == 128
    index.apply(holder, [Removed(hashes_of(TOKENS, seed="lookahead"))])
    assert (cached(index, holder), index.blocks, index.segments) == (0, 0, 0)


def test_clearing_one_holder_leaves_the_others(index, holder):
    other = index.add_holder("a:1", MODEL, rank=1)
    index.apply(other, [stored(TOKENS)])
    index.apply(holder, [stored(TOKENS), Cleared(), stored(TOKENS, end=1)])
    assert (cached(index, holder), cached(index, other)) == (16, 128)


def test_a_cpu_copy_named_by_hash_outlives_the_gpu_one_at_its_weight(index, holder):
    copies = [Stored([each], None, b"", 0, tier="cpu") for each in HASHES]
    index.apply(holder, [stored(TOKENS), *copies, Removed(HASHES[4:])])
    assert cached(index, holder) == 128
    assert score(index, request_of(TOKENS), [holder]) == {holder: (4 + 4 * 0.5) / 8}
    index.apply(holder, [Removed(HASHES[6:], "cpu")])
    assert cached(index, holder) == 96


def test_a_window_group_must_hold_the_last_window(index, holder):
    window = {"group": 0, "attention": Attention.WINDOW, "window": 33}
    index.apply(holder, [sparse([1, 2, 6, 7], **window), stored(TOKENS, group=1)])
    assert [cached(index, holder, TOKENS[: blocks * 16 + 1]) for blocks in (2, 3, 7, 8)] == [0, 48, 48, 128]
    index.apply(holder, [Removed([HASHES[6]], group=0)])
    assert cached(index, holder) == 48


def test_groups_may_come_in_any_order():
    mamba = {"attention": Attention.STATE}
    events = [sparse([3, 5], group=0, **mamba), sparse([3, 6], group=1, **mamba), stored(TOKENS, group=3)]
    for order in itertools.permutations(events):
        index = BlockIndex()
        holder = index.add_holder("a:1", MODEL)
        index.apply(holder, order)
        assert cached(index, holder) == 64


def test_groups_of_other_block_sizes_neither_add_nor_take_credit():
    window = {"attention": Attention.WINDOW, "window": 8}
    side = [sparse([0, 1], size, group=group, **window) for group, size in enumerate((16, 16, 4, 8), 1)]
    full = stored(TOKENS, end=1, size=64)
    for events in ([full, *side], [*side, full]):
        index = BlockIndex()
        holder = index.add_holder("a:1", MODEL)
        index.apply(holder, events)
        index.apply(holder, [Removed(full.hashes, group=1)])
        assert cached(index, holder) == 64


def test_a_model_with_only_a_window_group(index, holder):
    index.apply(holder, [stored(TOKENS, attention=Attention.WINDOW, window=33), Removed(HASHES[:5])])
    assert (cached(index, holder), cached(index, holder, TOKENS[:100])) == (128, 0)


def test_partial_blocks_do_not_change_the_block_size(index, holder):
    index.apply(holder, [stored(TOKENS, end=2, size=64), stored(TOKENS, size=4)])
    assert (holder.block_size, cached(index, holder)) == (64, 128)


def test_lists_samples_and_skipped_reads(index, holder):
    index.apply(holder, [stored(TOKENS, end=1)])
    assert cached(index, holder, TOKENS[:70], TOKENS) == 64
    assert cached(index, holder, samples=2) == 128
    assert cached(index, holder, reads_cache=False) == 0


def test_orphans_are_counted_and_earn_nothing(index, holder):
    assert index.apply(holder, [stored(TOKENS, 2)]).orphaned == 6
    assert cached(index, holder, TOKENS[32:]) == 0


def test_the_cap_holds_and_room_comes_back():
    index = BlockIndex(max_blocks=10)
    holder = index.add_holder("a:1", MODEL)
    other = ids(64, start=500)
    assert index.apply(holder, [stored(TOKENS), stored(other)]).over_cap == 4
    assert index.apply(holder, [Removed(HASHES[4:]), stored(other)]).over_cap == 0
    assert index.blocks == 8


def test_churn_leaves_nothing_behind(index):
    for cycle in range(1000):
        holder = index.add_holder(f"pod:{cycle}", MODEL)
        index.apply(holder, [stored(ids(48, start=cycle))])
        index.remove_holder(holder)
        index.apply(holder, [stored(TOKENS)])
    assert (index.blocks, index.segments, index.holders) == (0, 0, [None])


def objects_the_collector_walks():
    # Nested tuples of numbers leave its care one level at a time.
    for _ in range(3):
        gc.collect()
    return len(gc.get_objects())


def test_neither_blocks_nor_past_holders_give_the_collector_work(index):
    holders = [index.add_holder(f"pod:{number}", MODEL) for number in range(2)]
    before = objects_the_collector_walks()
    for start in range(1000):
        tokens = ids(48, start=start)
        passing = index.add_holder("passing:1", MODEL)
        for holder in (*holders, passing):
            index.apply(holder, [stored(tokens)])
        index.remove_holder(passing)
        assert cached(index, holders[0], tokens) == 32
    assert index.segments == 1000
    assert objects_the_collector_walks() - before < 300


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_a_plain_twin(seed):
    """Blocks of one token make prompts cross many runs; removals in any order make holes."""
    rng = random.Random(seed)
    index = BlockIndex()
    holders = [index.add_holder(f"pod:{number}", MODEL) for number in range(70)][::23]
    held = {holder: Counter() for holder in holders}
    prompts = [[rng.randrange(3) for _ in range(700)]]
    for _ in range(12):
        stem = rng.choice(prompts)[: rng.choice([1, 100, 255, 256, 257, 512, 600])]
        prompts.append(stem + [rng.randrange(3) for _ in range(rng.choice([1, 30, 300]))])
    hashes = [hashes_of(prompt, 1) for prompt in prompts]
    whole = [stored(prompt, size=1) for prompt in prompts]

    for _ in range(400):
        holder, which = rng.choice(holders), rng.randrange(len(prompts))
        chain, copies = hashes[which], held[holder]
        first, end = sorted(rng.choice([0, len(chain), rng.randrange(len(chain))]) for _ in range(2))
        if rng.random() < 0.02:
            index.apply(holder, [Cleared()])
            copies.clear()
        elif rng.random() < 0.5:
            gone = chain[first:end][:: rng.choice([1, -1, 3])]
            index.apply(holder, [Removed(gone)])
            copies -= Counter(gone)
        elif not first or copies[chain[first - 1]]:
            content = whole[which].tokens[first * 4 : end * 4]
            index.apply(holder, [Stored(chain[first:end], chain[first - 1] if first else None, content, 1)])
            copies.update(chain[first:end])

        asked = rng.randrange(len(prompts))
        length = rng.randrange(1, len(prompts[asked]) + 1)
        match = index.match(request_of(prompts[asked][:length]))
        for each in holders:
            assert match.blocks(each) == len(
                list(itertools.takewhile(held[each].get, hashes[asked][:length]))
            )
        assert index.blocks == sum(map(len, held.values()))

    for holder in holders:
        index.apply(holder, [Removed(list(held[holder].elements()))])
    assert (index.blocks, index.segments) == (0, 0)


@pytest.mark.parametrize("healthy_prompts", [2, 7])
def test_in_a_full_index_only_the_holder_that_never_removes_loses(healthy_prompts):
    index = BlockIndex(max_blocks=100)
    healthy, hoarder = index.add_holder("a:1", MODEL), index.add_holder("b:1", MODEL)
    prompts = [ids(8 * 16 + 1, start=1000 * number) for number in range(60)]
    over_cap = {healthy: 0, hoarder: 0}
    for prompt in prompts[:healthy_prompts]:
        index.apply(healthy, [stored(prompt)])
    for evicted, prompt in zip(prompts, prompts[healthy_prompts:], strict=False):
        index.apply(healthy, [Removed(hashes_of(evicted))])
        over_cap[hoarder] += index.apply(hoarder, [stored(prompt), stored(prompt[1:])]).over_cap
        over_cap[healthy] += index.apply(healthy, [stored(prompt)]).over_cap
        assert cached(index, healthy, prompt) == 128
        assert index.blocks == healthy.blocks + hoarder.blocks <= 100
    assert over_cap[healthy] == 0
    assert over_cap[hoarder] == 16 * (60 - healthy_prompts) - hoarder.blocks - hoarder.unreported_over_cap


def test_a_window_group_is_found_though_the_start_of_its_prompt_is_evicted(index, holder):
    tokens = ids(600 * 16 + 1)
    index.apply(
        holder, [stored(tokens, attention=Attention.WINDOW, window=33), Removed(hashes_of(tokens)[:598])]
    )
    assert cached(index, holder, tokens) == 600 * 16


def test_audits_teach_a_dropped_block_only_when_they_agree_and_can_unteach_it(index, holder):
    index.apply(holder, [stored(TOKENS)])
    for actual in (112, 112, 128, 112, 0, 112):
        index.note_usage(holder, 128, actual)
    assert cached(index, holder) == 128
    index.note_usage(holder, 128, 112)
    assert [cached(index, holder, TOKENS[:length]) for length in (17, 49, 64, 133)] == [0, 32, 32, 112]
    for _ in range(3):
        index.note_usage(holder, 112, 128)
    assert cached(index, holder) == 128
