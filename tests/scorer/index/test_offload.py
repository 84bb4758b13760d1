"""Offload tiers, with events in the shapes that vLLM's connectors send."""

import msgspec
import pytest

from extproc.engines.vllm.kv_wire import decode_batch
from scorer import BlockIndex, Removed, cached_tokens, score
from tests.blocks import MODEL, hashes_of, ids, request_of, stored

TOKENS = ids(8 * 16 + 5)


@pytest.fixture
def index():
    return BlockIndex()


@pytest.fixture
def holder(index):
    return index.add_holder("a:1", MODEL)


def cached(index, holder, tokens=TOKENS, **line):
    return cached_tokens(index, request_of(tokens, **line), [holder])[holder]


def on_cpu(hashes, parent=None, tokens=(), block_size=0):
    """No offload event has `extra_keys`."""
    fields = {
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": tokens,
        "block_size": block_size,
    }
    return decode_batch(
        msgspec.msgpack.encode([0.0, [{"type": "BlockStored", "medium": "CPU", **fields}]])
    ).events[0]


def self_describing(hashes):
    return [on_cpu(hashes[:4], None, TOKENS[:64], 16), on_cpu(hashes[4:], hashes[3], TOKENS[64:128], 16)]


def last_hash_only(hashes):
    return [on_cpu(hashes[3:4], None, TOKENS[:64], 64), on_cpu(hashes[7:], hashes[3], TOKENS[64:128], 64)]


def lmcache(hashes):
    own = [-(each >> 1) for each in hashes[:3]]
    chunks = [on_cpu(own[:1], None, TOKENS[:64], 64), on_cpu(own[1:2], own[0], TOKENS[64:128], 64)]
    return [*chunks, on_cpu(own[2:], own[1], TOKENS[128:], 5)]


connectors = pytest.mark.parametrize("connector", [self_describing, last_hash_only, lmcache])


def offload(index, holder, connector, salt=None):
    """Stores the prompt on the GPU, offloads it, and evicts it from the GPU. Returns the offload's events."""
    hashes = hashes_of(TOKENS, seed=salt or "")
    index.apply(holder, [stored(TOKENS, seed=salt or "", salt=salt)])
    index.apply(holder, events := connector(hashes))
    index.apply(holder, [Removed(hashes)])
    return events


@connectors
def test_chunks_are_credited_whole_or_not_at_all(index, holder, connector):
    events = offload(index, holder, connector)
    assert [cached(index, holder, TOKENS[:length]) for length in (60, 65, 120, 133)] == [0, 64, 64, 128]
    assert score(index, request_of(TOKENS), [holder]) == {holder: 0.5}
    assert not holder.offload_needs_tokens
    index.apply(holder, [Removed(events[1].hashes, "cpu")])
    assert cached(index, holder) == 64
    index.apply(holder, [Removed(events[0].hashes, "cpu")])
    assert (index.blocks, index.segments) == (0, 0)


@connectors
def test_chunks_that_we_never_saw_on_the_gpu_are_credited(index, holder, connector):
    index.apply(holder, [stored(ids(16, start=500))])
    index.apply(holder, connector(hashes_of(TOKENS)))
    assert cached(index, holder) == 128


@connectors
def test_an_offloaded_prompt_keeps_its_salt(index, holder, connector):
    index.apply(holder, [stored(TOKENS[:16] + ids(64, start=500), seed="b", salt="b")])
    offload(index, holder, connector, salt="a")
    assert [cached(index, holder, salt=salt) for salt in ("a", None)] == [128, 0]
    assert cached(index, holder, salt="b") == 16


@connectors
@pytest.mark.parametrize("salt_first", [True, False])
def test_once_salts_are_in_use_a_chunk_of_unknown_origin_earns_nothing(index, holder, connector, salt_first):
    batches = [[stored(ids(16, start=500), salt="b")], connector(hashes_of(TOKENS, seed="a"))]
    index.apply(holder, [stored(ids(16, start=900))])
    for events in batches if salt_first else reversed(batches):
        index.apply(holder, events)
    assert (cached(index, holder), index.blocks) == (0, 2)


@connectors
def test_before_any_salt_is_seen_a_salted_chunk_of_unknown_origin_counts_as_unsalted(
    index, holder, connector
):
    index.apply(holder, [stored(ids(16, start=500))])
    index.apply(holder, connector(hashes_of(TOKENS, seed="a")))
    assert [cached(index, holder, salt=salt) for salt in (None, "a", "b")] == [128, 0, 0]
    index.note_salt()
    assert cached(index, holder) == 0


def test_a_chunk_with_its_own_hash_that_fits_two_salts_earns_nothing(index, holder):
    index.apply(holder, [stored(TOKENS)])
    offload(index, holder, lmcache, salt="a")
    index.apply(holder, [Removed(hashes_of(TOKENS))])
    assert [cached(index, holder, salt=salt) for salt in ("a", None)] == [0, 0]


@pytest.mark.parametrize(("chunk_blocks", "tokens"), [(1, 128), (4, 0)])
def test_placeholders_serve_only_for_chunks_of_one_block(index, holder, chunk_blocks, tokens):
    offload(
        index, holder, lambda hashes: [on_cpu([each]) for each in hashes[chunk_blocks - 1 :: chunk_blocks]]
    )
    assert (cached(index, holder), holder.offload_needs_tokens) == (tokens, not tokens)


def test_in_a_full_index_chunks_that_are_never_removed_make_way_for_gpu_blocks():
    index = BlockIndex(max_blocks=20)
    holder = index.add_holder("a:1", MODEL)
    offload(index, holder, lmcache)
    assert index.blocks == 8
    prompt = ids(16 * 16 + 1, start=500)
    assert index.apply(holder, [stored(prompt)]).over_cap == 0
    assert (cached(index, holder, prompt), cached(index, holder), index.blocks) == (256, 0, 16)
    assert index.apply(holder, []).over_cap == 8
