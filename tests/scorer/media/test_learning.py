"""Learning what an engine makes of images, in the shapes of several model families."""

from dataclasses import dataclass

import numpy as np
import pytest

from scorer import Candidates, MediaItem, Prompt, Request, Router, cached_tokens
from scorer.events import MediaRange
from scorer.media import learner, table
from tests.blocks import MODEL, ids, stored

NEWLINE, TWO_NEWLINES, THREE_NEWLINES, START, PAD, END = range(1, 7)
BEFORE, AFTER = ids(40), ids(60, start=100)


def plain(before, after):
    """Each family gives the ids before the item's range, those in it, and those after it."""
    return before, [PAD] * 50, after


def framed(before, after):
    """As Qwen2-VL, if the marker is taken to include the tokens around the pad."""
    return [*before, START], [PAD] * 50, [END, *after]


def tiled(before, after):
    """As SmolVLM, whose run has newlines of its own."""
    return before, [START, *[PAD] * 6, NEWLINE] * 6 + [END], after


def merging(before, after):
    """As Gemma 3, whose outer newlines merge with those of the text."""
    first, last = before[-1] == NEWLINE, after[0] == NEWLINE
    edges = [THREE_NEWLINES if merges else TWO_NEWLINES for merges in (first, last)]
    return before[: len(before) - first], [edges[0], START, *[PAD] * 46, END, edges[1]], after[last:]


@dataclass
class Chat:
    fingerprint: int
    identifier: str
    before: list
    after: list
    family: object = plain
    session_id: str | None = None

    def request(self, **line):
        item = MediaItem(self.fingerprint, np.array(self.after, np.uint32))
        prompt = Prompt(np.array(self.before, np.uint32), 500 + len(self.after), (item,))
        return Request(MODEL, (prompt,), session_id=self.session_id, **line)

    def tokens(self):
        return [token for part in self.family(self.before, self.after) for token in part]

    def event(self, first=0, end=None):
        before, run, _ = self.family(self.before, self.after)
        event = stored(self.tokens(), first, end, seed=self.identifier, session_id=self.session_id)
        start, size = len(before) - first * 16, len(event.hashes) * 16
        if start < size and start + len(run) > 0:
            event.media = [MediaRange(self.identifier, start, min(-(-(start + len(run)) // 16) * 16, size))]
        return event


@pytest.fixture
def router():
    return Router()


@pytest.fixture
def holder(router):
    return router.add_holder("a:1", MODEL)


def send(router, holders, chat):
    return router.book(router.decide(chat.request(), Candidates(holders), 0), 0)


def cached(router, holder, chat, **line):
    return cached_tokens(router.index, chat.request(**line), [holder])[holder]


def whole(chat):
    return (len(chat.tokens()) - 1) // 16 * 16


@pytest.mark.parametrize("family", [plain, framed, tiled, merging])
@pytest.mark.parametrize("newlines", [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_from_the_second_sight_the_match_runs_through_the_item(family, newlines):
    for length in range(32, 48):
        router = Router()
        holder = router.add_holder("a:1", MODEL)
        chat = Chat(1, "a", ids(length) + [NEWLINE] * newlines[0], [NEWLINE] * newlines[1] + AFTER, family)
        booking = send(router, [holder], chat)
        for block in range(len(chat.tokens()) // 16):
            router.apply(holder, [chat.event(block, block + 1)], 0)
        request = chat.request()
        assert cached_tokens(router.index, request, [holder]) == {holder: whole(chat)}
        decision = router.decide(request, Candidates([holder]), 0)
        assert (decision.prompt_tokens, booking.is_unannounced) == (len(chat.tokens()), False)
        assert request.prompts[0].tokens.tolist() == chat.before
        assert request.prompt_tokens == chat.request().prompt_tokens


def test_another_item_under_the_same_words_or_another_salt_never_matches(router, holder):
    seen, other = Chat(1, "a", BEFORE, AFTER), Chat(2, "b", BEFORE, AFTER)
    elsewhere = router.add_holder("b:1", MODEL)
    for where, chat in ((holder, seen), (elsewhere, other)):
        assert cached(router, holder, other) <= 32
        send(router, [where], chat)
        router.apply(where, [chat.event()], 0)
    assert [cached(router, holder, chat) for chat in (seen, other)] == [144, 32]
    assert cached(router, holder, seen, salt="s") == 0


@pytest.mark.parametrize("tagged", [True, False])
def test_two_open_requests_with_the_same_text_are_told_apart_by_session_or_teach_nothing(
    router, holder, tagged
):
    chats = [
        Chat(at, name, BEFORE, AFTER, session_id=name if tagged else None) for at, name in enumerate("ab")
    ]
    for chat in chats:
        send(router, [holder], chat)
    router.apply(holder, [chats[1].event(), chats[0].event(end=5)], 0)
    assert [cached(router, holder, chat) for chat in chats] == ([80, 144] if tagged else [32, 32])


def test_another_clients_request_teaches_nothing(router, holder):
    ours = Chat(1, "a", BEFORE, AFTER, session_id="ours")
    send(router, [holder], ours)
    router.apply(
        holder,
        [Chat(2, "b", BEFORE, AFTER, session_id="theirs").event(), Chat(3, "c", BEFORE, AFTER).event()],
        0,
    )
    assert (cached(router, holder, ours), len(router.index.media)) == (32, 0)


def test_new_content_behind_a_url_replaces_the_old(router, holder):
    old, new = Chat(1, "a", BEFORE, AFTER), Chat(1, "b", BEFORE, AFTER, tiled)
    elsewhere = router.add_holder("b:1", MODEL)
    for where, chat in ((holder, old), (elsewhere, new)):
        booking = send(router, [where], chat)
        router.apply(where, [chat.event()], 0)
        assert not booking.is_unannounced
        router.release(booking)
    assert [cached(router, where, new) for where in (holder, elsewhere)] == [32, 144]


def test_an_unknown_item_is_expected_where_it_was_last_sent_but_is_not_confirmed(router):
    holders = [router.add_holder(f"pod:{number}", MODEL) for number in range(3)]
    chat = Chat(1, "a", BEFORE, AFTER)
    router.release(send(router, holders[1:2], chat))
    assert [send(router, holders, chat).holder for _ in range(3)] == [holders[1]] * 3
    assert cached(router, holders[1], chat) == 0
    assert router.decide(Chat(2, "b", BEFORE, AFTER).request(), Candidates(holders), 0).expected.max() == 32


def test_the_table_is_bounded_and_stores_each_run_once(router, holder, monkeypatch):
    monkeypatch.setattr(table, "_MAX_ITEMS", 20)
    monkeypatch.setattr(table, "_MAX_RUN_BYTES", 50 * 4)
    chats = [Chat(number, str(number), BEFORE, AFTER) for number in range(30)]
    for chat in chats:
        send(router, [holder], chat)
        router.apply(holder, [chat.event()], 0)
    assert [cached(router, holder, chat) for chat in chats] == [32] * 10 + [144] * 20
    router.index.media.forget(MODEL, [29])
    assert (cached(router, holder, chats[29]), len(router.index.media)) == (32, 19)


def test_the_followed_requests_are_bounded_in_bytes(router, holder, monkeypatch):
    monkeypatch.setattr(learner, "_MAX_FOLLOWED_BYTES", 20_000)
    chats = [Chat(number, str(number), BEFORE, AFTER, session_id=str(number)) for number in range(5)]
    for chat in chats:
        send(router, [holder], chat)
    router.apply(holder, [chat.event() for chat in chats], 0)
    assert [cached(router, holder, chat) for chat in chats] == [32, 32, 32, 144, 144]
