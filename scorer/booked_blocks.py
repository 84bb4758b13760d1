"""The blocks that open requests are about to store.

Theory of operation

An engine announces a prompt's blocks only after it has computed them. Until then they count as expected on
that holder, so requests that arrive together with a new prefix go to one engine, which computes it once.
A booking waits under the key of its first unconfirmed block. The event that stores this block finds it there,
and so does a later request whose confirmed match ends at the same block.

Invariants

- Booked blocks never enter the index.
- A booking is in `_waiting` exactly while it is open and has an `awaited_key`.
- A booking keeps its request, and so its token ids, only while it has an `awaited_key`.
- Together the kept requests take at most `_MAX_KEPT_BYTES`. Past that, ended bookings give theirs up first,
  and then the oldest open ones.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from scorer.booking import Booking
from scorer.events import Event
from scorer.index import Applied, BlockIndex
from scorer.index.hints import SentRequests
from scorer.index.holder import Holder
from scorer.index.keys import chain, count_equal, key_at, key_of, root_key
from scorer.index.tokens.cache import TOKENS_A_BLOCK, TokenCache
from scorer.match import Column, Match, slots_of
from scorer.media.learner import MediaLearner
from scorer.request import Request, common_tokens

# This is vLLM's default on a GPU. It stands in until a holder's events tell its own.
_ASSUMED_BLOCK_SIZE = 16
# This bounds a pick's time. Earlier prompts of a longer list count as not cached.
_MAX_PROMPTS_MATCHED = 32
_MAX_SIBLINGS_COMPARED = 32
# A short request can end before its event arrives, so the last few that ended are kept.
_MAX_ENDED = 256
_MAX_KEPT_BYTES = 64 << 20


Progress = tuple[Booking, int | None]
"""An open booking whose blocks were announced, and its tokens still to compute, if we can tell."""


class BookedBlocks:
    """Finds bookings by the block that they wait for."""

    def __init__(self, index: BlockIndex) -> None:
        self._index = index
        # A dict whose values are None serves as an ordered set.
        self._waiting: dict[int, dict[Booking, None]] = {}
        self._unannounced: defaultdict[Holder, dict[Booking, None]] = defaultdict(dict)
        self._ended: dict[Booking, None] = {}
        self._unawaited: dict[Holder, tuple[int, float, int]] = {}
        """The last key, the start time and the length of the latest run of blocks that no booking awaited."""
        self._kept: dict[Booking, int] = {}
        self._kept_bytes = 0
        self._hints = SentRequests(self._unannounced_requests)
        self._media = MediaLearner(index.media)
        self._requests_by_prefix: dict[int | None, int] = {}

    def requests_on(self, prefix: int | None) -> int:
        """How many open bookings have this prefix."""
        return self._requests_by_prefix.get(prefix, 0)

    def expect(self, request: Request | None) -> tuple[list[Match], Column]:
        """The matches of the request's prompts, and by slot the tokens that are confirmed or booked."""
        expected = np.zeros(len(self._index.holders))
        if not request or not request.reads_cache:
            return [], expected
        matches = [self._index.match(request, each) for each in request.prompts[-_MAX_PROMPTS_MATCHED:]]
        _set_confirmed(matches[-1], expected)
        if self._waiting:
            self._add_booked(request, matches[-1], expected)
        if request.prompts[-1].media and request.prompts[-1].unknown_tokens:
            self._media.add_expected(request, expected)
        for match in matches[:-1]:
            expected += _set_confirmed(match, np.zeros(len(expected)))
        return matches, expected

    def apply(self, holder: Holder, events: Sequence[Event], now: float) -> tuple[Applied, list[Progress]]:
        """Applies a batch to the index, and moves on the bookings whose blocks it announced."""
        keying = holder.layout.keying
        applied = self._index.apply(holder, events, hints=self._hints)
        taught = self._media.learn(holder, applied.announcements)
        unannounced = self._unannounced.get(holder)
        if not unannounced and not taught:
            return applied, []
        moved_on: dict[Booking, None] = {}
        if unannounced:
            self._note_evictions(holder, applied, now)
            if holder.layout.keying != keying:
                moved_on.update(unannounced)
            elif holder.token_cache:
                moved_on = {each: None for each in unannounced if _has_moved(each, holder.token_cache)}
            elif applied.confirmed:
                moved_on = dict.fromkeys(self._confirmed_by(holder, applied))
        if taught:
            moved_on.update((each, None) for each in taught if isinstance(each, Booking))
        progress = []
        for booking in moved_on:
            before = booking.confirmed_tokens
            tokens_left = self._move_on(booking, applied.confirmed)
            # Another request that happens to go on with the same word says nothing of the engine's pace.
            is_slight = holder.token_cache and booking.confirmed_tokens - before < TOKENS_A_BLOCK
            if booking.is_open and not (is_slight and booking.is_unannounced):
                progress.append((booking, tokens_left))
        return applied, progress

    def open(self, booking: Booking, request: Request | None, match: Match | None) -> None:
        if booking.prefix is not None:
            self._requests_by_prefix[booking.prefix] = self.requests_on(booking.prefix) + 1
        if request is None or booking.holder.is_removed:
            return
        match = match or self._index.match(request)
        if request.salt is not None:
            self._index.note_salt()
        if request.reannounces or not request.reads_cache:
            self._hints.expect_repeat(booking, booking.holder, request)
        if request.prompts[-1].media:
            self._media.follow(booking, booking.holder, request)
        self._wait_after(booking, request, match)

    def hand_over(self, booking: Booking, successor: Booking) -> None:
        """Expects nothing more of a booking whose request went to another holder."""
        self._forget(booking)
        self._media.cancel(booking)
        if not successor.holder.is_removed:
            self._hints.move(booking, successor, successor.holder)

    def _note_evictions(self, holder: Holder, applied: Applied, now: float) -> None:
        """An engine announces a prompt from the end of its hit. So it had lost what precedes the awaited key.

        A long prompt takes several steps, of which only the last may reach that key.
        """
        for _, parent, keys in applied.announcements:
            if len(keys) > 1 and holder.shows_hits:
                last_key, since, blocks = self._unawaited.get(holder, (None, now, 0))
                since, blocks = (since, blocks) if last_key == parent else (now, 0)
                awaited = self._waiting.keys() & keys
                for key in awaited:
                    for booking in self._waiting[key]:
                        if booking.holder is holder and booking.request and not booking.request.reannounces:
                            lost = keys.index(key) + blocks * (since > booking.sent_at)
                            booking.evicted_tokens += lost * holder.block_size
                self._unawaited[holder] = keys[-1], since, 0 if awaited else blocks + len(keys)

    def _move_on(self, booking: Booking, confirmed: list[int]) -> int | None:
        """Files the booking under its next unannounced block. Returns the tokens left, if we can tell."""
        request, holder, key = booking.request, booking.holder, booking.awaited_key
        if request is None or not booking.is_open:
            self._forget(booking)
            return None
        request = self._index.media.spliced(request)
        prompt = request.prompts[-1]
        if holder.is_plain and not holder.drops_block:
            self._wait_after(booking, request, self._index.match(request))
        elif booking.last_key in confirmed and not prompt.unknown_tokens:
            self._forget(booking)
        else:
            # Such a holder computes more than a repeat could hit, so the match does not show its progress.
            match = self._index.match(request)
            if key is None or key not in confirmed:
                self._wait_after(booking, request, match)
                key = booking.awaited_key
            if key is not None and key in confirmed:
                size, lookahead = holder.layout.keying
                at, start = confirmed.index(key), booking.confirmed_tokens + size
                rest = memoryview(prompt.tokens[start + lookahead :].tobytes())
                more = count_equal(key, rest, size, confirmed[at + 1 :])
                self._wait(booking, request, start + more * size, confirmed[at + more])
        return prompt.length - booking.confirmed_tokens if booking.is_unannounced else prompt.unknown_tokens

    def _wait_after(self, booking: Booking, request: Request, match: Match) -> None:
        if level := match.level(booking.holder):
            self._wait(booking, request, level.blocks * level.block_size, level.last_key)
        else:
            root = root_key(request.adapter, request.salt)
            self._wait(
                booking,
                request,
                0,
                booking.holder.layout.keying.first_parent(root, request.prompts[-1].tokens),
            )

    def _wait(self, booking: Booking, request: Request, start: int, parent: int) -> None:
        """Files the booking under the block at token `start`, if the engine will store one there."""
        self._forget(booking)
        layout, tokens = booking.holder.layout, request.prompts[-1].tokens
        if layout.spare_tokens:
            tokens = tokens[: request.prompts[-1].length - layout.spare_tokens]
        end = len(tokens) - len(tokens) % (layout.alignment or 1)
        if start < booking.confirmed_tokens and (booking.holder.shows_hits or not booking.holder.blocks):
            booking.evicted_tokens += booking.confirmed_tokens - start
        booking.confirmed_tokens, booking.confirmed_key = start, parent
        size, lookahead = layout.keying
        if booking.holder.token_cache:
            key = _key_after(tokens.data, start + lookahead, parent)
        else:
            key = key_at(tokens.data, start + lookahead, size or _ASSUMED_BLOCK_SIZE, parent)
        if key is None or start >= end:
            return
        if size and not booking.holder.is_plain:
            booking.last_key = chain(parent, tokens[start + lookahead : end + lookahead].tobytes(), size)[-1]
        booking.request, booking.awaited_key = request, key
        self._waiting.setdefault(key, {})[booking] = None
        self._unannounced[booking.holder][booking] = None
        self._kept[booking] = kept = request.kept_bytes
        self._kept_bytes += kept
        while self._kept_bytes > _MAX_KEPT_BYTES:
            if self._ended:
                self._forget(next(iter(self._ended)))
            else:
                self._drop_request(next(iter(self._kept)))

    def end(self, booking: Booking) -> None:
        if booking.prefix is not None and (others := self._requests_by_prefix.pop(booking.prefix) - 1):
            self._requests_by_prefix[booking.prefix] = others
        self._stop_waiting(booking)
        self._media.end(booking)
        booking.is_open = False
        if booking.request is None:
            self._forget(booking)
        else:
            self._ended[booking] = None
            if len(self._ended) > _MAX_ENDED:
                self._forget(next(iter(self._ended)))

    def _forget(self, booking: Booking) -> None:
        """Stops expecting the booking's blocks."""
        if booking.awaited_key is not None:
            self._stop_waiting(booking)
            self._drop_request(booking)
            self._ended.pop(booking, None)
            del self._unannounced[booking.holder][booking]
            booking.awaited_key = booking.last_key = None

    def drop_holder(self, holder: Holder) -> None:
        for booking in list(self._unannounced[holder]):
            self._forget(booking)
        del self._unannounced[holder]
        self._unawaited.pop(holder, None)
        self._media.drop_holder(holder)

    def _unannounced_requests(self, holder: Holder) -> Iterator[Request]:
        return (each.request for each in reversed(self._unannounced.get(holder, {})) if each.request)

    def _confirmed_by(self, holder: Holder, applied: Applied) -> list[Booking]:
        """The holder's bookings whose awaited block the batch stored."""
        if applied.inferred or not holder.is_plain:
            # Ended bookings are not filed by key, and one of them may have explained an event.
            keys = set(applied.confirmed)
            return [
                each
                for each in self._unannounced[holder]
                if each.awaited_key in keys or each.last_key in keys
            ]
        awaited = self._waiting.keys() & applied.confirmed
        return [each for key in awaited for each in self._waiting[key] if each.holder is holder]

    def _add_booked(self, request: Request, match: Match, expected: Column) -> None:
        """Raises `expected`, in tokens by slot, where a booked request shares more than is confirmed."""
        tokens = request.prompts[-1].tokens
        root = root_key(request.adapter, request.salt)
        edges = [
            (0, each.block_size or _ASSUMED_BLOCK_SIZE, each.lookahead, each.first_parent(root, tokens))
            for each in self._index.keyings
        ]
        edges += [
            (each.blocks * each.block_size, each.block_size, each.lookahead, each.last_key)
            for each in match.levels
        ]
        view = tokens.data
        for start, size, lookahead, parent in edges:
            key = key_at(view, start + lookahead, size, parent)
            if size == 1 and key not in self._waiting:
                key = _key_after(view, start + lookahead, parent)
            if key is None or key not in self._waiting:
                continue
            for booking in islice(reversed(self._waiting[key]), _MAX_SIBLINGS_COMPARED):
                if booking.request and booking.request.model == request.model:
                    shared = start + common_tokens(tokens[start:], booking.request.prompts[-1].tokens[start:])
                    slot = booking.holder.slot
                    expected[slot] = max(expected[slot], match.reusable(shared // size, size))

    def _stop_waiting(self, booking: Booking) -> None:
        if booking.is_open and booking.awaited_key is not None:
            waiting = self._waiting[booking.awaited_key]
            del waiting[booking]
            if not waiting:
                del self._waiting[booking.awaited_key]

    def _drop_request(self, booking: Booking) -> None:
        self._kept_bytes -= self._kept.pop(booking, 0)
        booking.request = None


def _key_after(tokens: memoryview, start: int, parent: int) -> int | None:
    """The key to wait under where a page is one token. One token would make too many prompts siblings."""
    return key_of(tokens[start : start + TOKENS_A_BLOCK], parent) if start < len(tokens) else None


def _has_moved(booking: Booking, cache: TokenCache) -> bool:
    """Whether the holder now has the booking's next token. One that gave up its ids cannot tell any more."""
    if booking.request is None:
        return True
    start = booking.confirmed_tokens + booking.holder.layout.keying.lookahead
    token = booking.request.prompts[-1].tokens.data[start : start + 1].cast("B")
    return bool(token) and cache.has_passed(booking.confirmed_key, not booking.confirmed_tokens, token)


def _set_confirmed(match: Match, expected: Column) -> Column:
    for level in match.levels:
        tokens = match.reusable(level.blocks, level.block_size)
        if level.mask & (level.mask - 1):
            expected[slots_of(level.mask)] = tokens
        else:
            expected[level.mask.bit_length() - 1] = tokens
    return expected
