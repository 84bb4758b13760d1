import itertools

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.engines.kv_batch import MalformedBatch
from extproc.engines.sglang.kv_wire import decode_batch
from scorer import BlockIndex, cached_tokens, score
from tests.blocks import MODEL, hashes_of, ids, request_of

TOKENS = ids(70)
PAGES = pytest.mark.parametrize("page", [1, 16])


def signed_hashes(tokens, page, seed=""):
    return [each - (each >> 63 << 64) for each in hashes_of(tokens, page, seed)]


def store(page, first=0, end=64, tokens=TOKENS, **more):
    """Announces tokens `first` to `end`."""
    hashes = signed_hashes(tokens, page, more.get("cache_salt", ""))
    return {
        "type": "BlockStored",
        "block_hashes": hashes[first // page : end // page],
        "parent_block_hash": hashes[first // page - 1] if first else None,
        "token_ids": tokens[first:end],
        "block_size": page,
        "lora_id": None,
        "medium": "GPU",
    } | more


def remove(page, first=0, end=64, **more):
    hashes = signed_hashes(TOKENS, page)[first // page : end // page]
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"} | more


def decode(*events):
    return decode_batch(msgspec.msgpack.encode([1.5, events, 0]))


def filled(*events):
    index = BlockIndex()
    holder = index.add_holder("a:1", MODEL)
    index.apply(holder, decode(*events).events)
    return index, holder


def cached(*events, prompt=TOKENS, **line):
    index, holder = filled(*events)
    return cached_tokens(index, request_of(prompt, **line), [holder])[holder]


@PAGES
def test_the_arrays_of_old_releases_have_a_page_each_and_equal_the_map(page):
    arrays = [list(store(page, at, at + page).values()) for at in range(0, 64, page)]
    assert decode(*arrays).events == decode(store(page)).events
    assert decode(*arrays).counts == {"stored": 64 // page}
    assert cached(*arrays, list(remove(page, 32).values())) == 32
    assert cached(*arrays, ["AllBlocksCleared"]) == 0


@PAGES
def test_a_removal_between_two_stores_keeps_its_place(page):
    assert cached(store(page, 0, 32), remove(page, 32), store(page, 32)) == 64


@pytest.mark.parametrize("hashes", [[0, 1], [-5, 2**63 - 1], [-(2**63), 2**40], [-(2**40), -(2**41)]])
def test_hashes_of_every_width_and_sign(hashes):
    (event,) = decode(store(1, 0, 2, block_hashes=hashes, parent_block_hash=-1)).events
    assert (list(event.hashes), event.parent) == ([each % 2**64 for each in hashes], 2**64 - 1)


@PAGES
def test_salts_and_adapters_are_separate_lines(page):
    lines = [{}, {"salt": "a"}, {"adapter": "a"}]
    events = [store(page), store(page, cache_salt="a"), store(page, lora_name="a")]
    for held, event in zip(lines, events, strict=True):
        assert [cached(event, **asked) for asked in lines] == [64 * (each == held) for each in lines]
    with_metadata = [*store(page).values(), {"cache_salt": "a"}]
    assert [cached(with_metadata, **asked) for asked in lines] == [0, 64, 0]


@PAGES
def test_a_second_cache_line_with_equal_hashes_is_a_copy(page):
    assert cached(store(page), store(page), remove(page)) == 64
    assert cached(store(page), store(page, 0, 32), remove(page, 32), remove(page, 0, 32)) == 32


@PAGES
@pytest.mark.parametrize(("medium", "weight"), [("CPU_PINNED", 0.5), ("DISK", 0.25), ("EXTERNAL", 0.25)])
def test_a_slower_copy_outlives_the_gpu_one_at_its_weight(page, medium, weight):
    events = [store(page), store(page, medium=medium), remove(page, 32)]
    index, holder = filled(*events)
    assert score(index, request_of(TOKENS[:64]), [holder]) == {holder: (1 + weight) / 2}
    assert cached(*events) == 64
    assert cached(*events, remove(page, 48, medium=medium)) == 48


@PAGES
def test_the_events_of_a_storage_backend_are_skipped(page):
    events = [store(page, 0, 32), store(page, 32, ownership="kvcr"), remove(page, ownership="kvcr")]
    assert decode(*events).counts == {"stored": 1, "unknown": 2}
    assert cached(*events) == 32


@PAGES
def test_with_eagle_a_page_needs_the_token_after_it(page):
    pairs = list(itertools.pairwise(TOKENS))
    events = [store(page, 0, 32, pairs), store(page, 32, 64, pairs)]
    assert cached(*events) == 64
    assert cached(*events, prompt=[*TOKENS[:64], 1, 2]) == 63 // page * page
    assert cached(*events, prompt=[1, *TOKENS[1:]]) == 0


@PAGES
def test_credit_ends_at_an_image(page):
    with_image = [*TOKENS[:40], *[each + 2**62 for each in TOKENS[40:]]]
    assert decode(store(page, tokens=with_image)).counts == {"stored": 1}
    assert cached(store(page, tokens=with_image)) == 40 // page * page


def test_only_an_unreadable_removal_loses_the_batch():
    bad_stores = [{"token_ids": [-1] * 64}, {"token_ids": [1]}, {"block_hashes": "x"}, {"block_size": 0}]
    batch = decode(*[store(1) | each for each in bad_stores], {"type": "New"}, store(1))
    assert (batch.counts, batch.lost_removal) == ({"malformed": 4, "unknown": 1, "stored": 1}, False)
    for hashes in ("x", [1.5], None, [[1]]):
        assert decode(remove(1) | {"block_hashes": hashes}).lost_removal
    with pytest.raises(MalformedBatch):
        decode_batch(b"\xc1")


_VALUES = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.integers(0, 3) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=6,
)
_FIELDS = [*store(1), "cache_salt", "lora_name", "ownership"][1:]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.dictionaries(st.sampled_from(_FIELDS), _VALUES, max_size=2))))
def test_no_event_raises(changes):
    events = [(store(1, 0, 2) if is_store else remove(1, 0, 2)) | change for is_store, change in changes]
    assert sum(decode(*events).counts.values()) == len(events)
    assert 0 <= cached(*events) <= 3
