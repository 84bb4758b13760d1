import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.engines.kv_batch import MalformedBatch
from extproc.engines.vllm.kv_wire import decode_batch
from scorer import BlockIndex, Candidates, Cleared, Removed, Router, cached_tokens
from tests.blocks import MODEL, ids, request_of

TOKENS = ids(33)
STORE = {
    "type": "BlockStored",
    "block_hashes": [11, 12],
    "parent_block_hash": None,
    "token_ids": TOKENS[:32],
    "block_size": 16,
    "lora_id": None,
    "medium": "GPU",
    "lora_name": None,
}


def decode(*events):
    return decode_batch(msgspec.msgpack.encode([1.5, events, 0]))


def cached(*events, **line):
    index = BlockIndex()
    holder = index.add_holder("a:1", MODEL)
    index.apply(holder, decode(*events).events)
    return cached_tokens(index, request_of(TOKENS, **line), [holder])[holder]


def test_arrays_of_every_age_equal_the_map():
    as_array = list(STORE.values())
    for array in (as_array[:6], as_array[:7], as_array, [*as_array, None, 0, "full_attention", *[None] * 9]):
        assert decode(array).events == decode(STORE).events
    assert decode(["BlockRemoved", [12]], ["AllBlocksCleared"]).events == [Removed([12]), Cleared()]


def test_a_batch_without_a_rank():
    assert decode_batch(msgspec.msgpack.encode([1, [STORE]])).counts == {"stored": 1}


@pytest.mark.parametrize("hashes", [[0, 1], [-5, -(2**63)], [2**64 - 1, 2**63], [b"a" * 32, b"b" * 32]])
def test_every_kind_of_hash(hashes):
    store = STORE | {"block_hashes": hashes}
    assert cached(store) == 32
    assert cached(store, {"type": "BlockRemoved", "block_hashes": hashes[1:]}) == 16


def test_the_rest_of_a_batch_applies_around_bad_and_unknown_events():
    bad = [
        7,
        [],
        {},
        STORE | {"token_ids": [-1] * 32},
        STORE | {"block_hashes": "x"},
        STORE | {"block_size": -1},
    ]
    events = [*bad, {"type": "BlockPinned"}, ["BlockMoved", 1], STORE | {"new_field": {"a": 1}}]
    assert decode(*events).counts == {"malformed": 6, "unknown": 2, "stored": 1}
    assert cached(*events) == 32


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({"extra_keys": [["s"], None]}, {"salt": "s"}),
        ({"lora_name": "s", "lora_id": 4, "extra_keys": [["s"], ["s"]]}, {"adapter": "s"}),
        ({"lora_name": "s", "lora_id": 9, "extra_keys": [["s", "s"], ["s"]]}, {"adapter": "s", "salt": "s"}),
        ({"lora_name": "s", "lora_id": 9}, {"adapter": "s"}),
    ],
)
def test_adapter_and_salt_come_from_extra_keys(fields, line):
    assert cached(STORE | fields, **line) == 32
    assert cached(STORE | fields) == 0


def test_an_adapter_known_only_by_number_is_not_the_base_model():
    assert cached(STORE | {"lora_id": 1}) == 0


def test_an_image_ends_the_match_and_is_no_salt():
    assert cached(STORE | {"extra_keys": [None, [["image-id", 3]]]}) == 16
    assert cached(STORE | {"extra_keys": [["s"], ["image-id"]]}, salt="s") == 16


def test_a_placeholder_from_the_offloader_keeps_the_block():
    offload = STORE | {"block_hashes": [12], "token_ids": [], "block_size": 0, "medium": "CPU"}
    removal = {"type": "BlockRemoved", "block_hashes": [12], "medium": "GPU"}
    assert cached(STORE, offload, removal) == 32
    assert cached(STORE, offload, removal, removal | {"medium": "CPU"}) == 16


junk = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=4) | st.binary(max_size=9),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)
small = st.integers(0, 4)
plausible = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["BlockStored"] * 4 + ["BlockRemoved"] * 2 + ["AllBlocksCleared"]),
        "block_hashes": st.lists(small, max_size=2),
        "parent_block_hash": st.none() | small,
        "token_ids": st.lists(st.integers(0, 1), max_size=2),
        "block_size": st.sampled_from([1, 1, 1, 0, 2]),
        "medium": st.sampled_from(["GPU", "GPU", "CPU"]),
        "group_idx": st.sampled_from([0, 0, 1]),
        "kv_cache_spec_kind": st.sampled_from([None, None, "sliding_window", "mamba", "cross_attention"]),
    }
)
damaged = st.builds(
    dict.__or__, plausible, st.dictionaries(st.sampled_from([*STORE, "extra_keys"]), junk, max_size=1)
)


@settings(max_examples=400)
@given(st.lists(st.lists(damaged | junk, max_size=6), max_size=5))
def test_no_events_break_the_router(batches):
    router = Router()
    holder = router.add_holder("a:1", MODEL)
    for events in batches:
        router.book(router.decide(request_of([0, 1, 0, 0, 1]), Candidates([holder]), 0), 0)
        batch = decode(*events)
        assert sum(batch.counts.values()) == len(events)
        router.apply(holder, batch.events, 0)
    router.remove_holder(holder)
    assert (router.index.blocks, router.index.segments) == (0, 0)


@given(st.data())
def test_damaged_bytes_give_a_batch_or_one_error(data):
    payload = bytearray(msgspec.msgpack.encode([1.5, [STORE], 0]))
    payload[data.draw(st.integers(0, len(payload) - 1))] = data.draw(st.integers(0, 255))
    try:
        batch = decode_batch(bytes(payload))
    except MalformedBatch:
        return
    assert len(batch.events) <= sum(batch.counts.values())


@pytest.mark.parametrize(
    ("event", "is_lost"),
    [
        ({"type": "BlockRemoved", "block_hashes": "x"}, True),
        ({"type": "BlockRemoved", "block_hashes": [12], "medium": 5}, True),
        (["BlockRemoved", [1.5]], True),
        ({"block_hashes": [12]}, True),
        (7, True),
        (STORE | {"block_hashes": "x"}, False),
        ({"type": "BlockPinned"}, False),
        ({"type": "BlockRemoved", "block_hashes": [12]}, False),
    ],
)
def test_a_batch_says_when_an_unreadable_event_may_have_been_a_removal(event, is_lost):
    assert decode(STORE, event).lost_removal is is_lost


def test_the_chunks_of_lmcaches_mp_connector_lose_their_credit_when_it_removes_them():
    chunk = {"block_hashes": [b"c" * 32], "medium": "CPU"}
    offloaded = [
        STORE,
        STORE | chunk | {"block_size": 32},
        {"type": "BlockRemoved", "block_hashes": [11, 12]},
    ]
    assert cached(*offloaded) == 32
    assert cached(*offloaded, {"type": "BlockRemoved", **chunk}) == 0
