"""A router that starts after the engine's replay buffer has dropped the system prompt's batch."""

from dataclasses import replace

import pytest

from scorer import Attention, Candidates, Removed, Router, cached_tokens
from scorer.index import block_index
from tests.blocks import MODEL, hashes_of, ids, request_of, stored

SYSTEM = ids(160)
CHATS = [SYSTEM + ids(100, start=1000 * number) for number in range(1, 5)]


@pytest.fixture
def router():
    return Router()


@pytest.fixture
def holder(router):
    """It has replayed two turns of every chat."""
    holder = router.add_holder("a:1", MODEL)
    for chat in CHATS:
        assert router.apply(holder, [stored(chat, 10, 13), stored(chat, 13)], 0).orphaned == 6
    return holder


def cached(router, holder, chats=CHATS, **line):
    return [cached_tokens(router.index, request_of(chat, **line), [holder])[holder] for chat in chats]


def serve(router, holder, prompt, *events, **line):
    router.book(router.decide(request_of(prompt, **line), Candidates([holder]), 0), 0)
    return router.apply(holder, events, 0)


NEW_CHAT = SYSTEM + ids(40, start=9000)
NEXT_TURN = CHATS[0] + ids(40, start=9000)


@pytest.mark.parametrize(
    ("prompt", "event"),
    [
        (NEW_CHAT, stored(NEW_CHAT, 10)),
        (NEXT_TURN, stored(NEXT_TURN, 16)),
        (CHATS[0], stored(NEXT_TURN, 16, 17)),
    ],
    ids=["a new chat", "a next turn", "the output of a repeat"],
)
def test_orphans_count_once_a_request_shows_their_prefix(router, holder, prompt, event):
    assert cached(router, holder) == [0] * 4
    applied = serve(router, holder, prompt, event)
    assert (applied.inferred, applied.orphaned) == (10, 0)
    assert (cached(router, holder), holder.orphans.size) == ([256] * 4, 0)


def test_orphans_take_the_salt_of_that_request(router, holder):
    serve(router, holder, NEW_CHAT, stored(NEW_CHAT, 10), salt="a")
    assert (cached(router, holder, salt="a"), cached(router, holder)) == ([256] * 4, [0] * 4)


def test_orphans_count_once_their_parent_is_stored_but_for_those_removed_meanwhile(router, holder):
    router.apply(holder, [Removed(hashes_of(CHATS[0])[14:]), Removed(hashes_of(CHATS[1])[10:])], 0)
    router.apply(holder, [stored(SYSTEM)], 0)
    assert cached(router, holder) == [224, 160, 256, 256]
    router.apply(holder, [Removed(hashes_of(chat)) for chat in CHATS], 0)
    assert (router.index.blocks, router.index.segments) == (0, 0)


def test_a_window_group_is_kept_with_its_orphans(router):
    holder = router.add_holder("b:1", MODEL)
    for chat in (CHATS[0], NEW_CHAT):
        window = stored(chat, 40, len(chat) // 16 * 4, size=4, group=1, attention=Attention.WINDOW, window=5)
        full = stored(chat, 10)
        events = replace(window, parent=full.parent, hashes=full.hashes[-1:]), full
        serve(router, holder, chat, *events) if chat is NEW_CHAT else router.apply(holder, events, 0)
    assert cached(router, holder, [CHATS[0], CHATS[0][:250]]) == [256, 0]


def test_orphans_are_bounded_in_bytes_and_the_newest_stay(router, monkeypatch):
    monkeypatch.setattr(block_index, "_MAX_ORPHAN_BYTES", 4000)
    holder = router.add_holder("b:1", MODEL)
    router.apply(holder, [stored(chat, 10) for chat in CHATS], 0)
    assert holder.orphans.size <= 4000
    router.apply(holder, [stored(SYSTEM)], 0)
    assert cached(router, holder) == [160, 160, 256, 256]
