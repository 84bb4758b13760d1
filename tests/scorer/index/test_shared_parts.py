"""A window of 40 tokens in blocks of 4, beside full attention in blocks of 16."""

from dataclasses import replace
from itertools import permutations

import pytest

from scorer import Attention, BlockIndex, Removed, cached_tokens
from tests.blocks import MODEL, hashes_of, ids, request_of, stored

# The two prompts share their first block and 8 tokens of the second.
LONG = ids(64)
SHORT = LONG[:24] + ids(8, start=500)
PROBE = request_of(LONG[:49])


def batch(tokens, kept, **details):
    small = hashes_of(tokens, 4, details.get("seed", ""))
    window = stored(tokens, size=4, group=1, attention=Attention.WINDOW, window=40, **details)
    return [
        replace(window, hashes=[small[at] for at in kept]),
        replace(stored(tokens, **details), hashes=small[3::4]),
    ]


# A hit of 48 tokens needs small blocks 2 to 11. The long prompt keeps only those from 6 on.
@pytest.mark.parametrize("batches", list(permutations([batch(LONG, range(6, 16)), batch(SHORT, range(8))])))
def test_a_block_is_whole_when_another_prompt_stored_its_first_parts(batches):
    index = BlockIndex()
    holder = index.add_holder("a:1", MODEL)
    for events in batches:
        index.apply(holder, events)
    assert cached_tokens(index, PROBE, [holder]) == {holder: 48}
    index.apply(holder, [Removed(hashes_of(SHORT, 4)[5:6], group=1)])
    assert cached_tokens(index, PROBE, [holder]) == {holder: 16}


@pytest.mark.parametrize(
    ("other", "hit"),
    [(batch(LONG[:23] + ids(9, start=500), range(8)), 16), (batch(SHORT, range(8), seed="a", salt="a"), 0)],
)
def test_parts_with_another_token_or_salt_are_not_shared(other, hit):
    index = BlockIndex()
    holder = index.add_holder("a:1", MODEL)
    for events in (batch(LONG, range(6, 16)), other):
        index.apply(holder, events)
    assert cached_tokens(index, PROBE, [holder]) == {holder: hit}
