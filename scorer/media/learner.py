"""Learns what an engine makes of each media item, from the events of the requests that we send it.

Theory of operation

We follow each request that has media. Its expansion starts as what the table knows, and grows with every
event that continues it: one whose parent is a block of the expansion, and whose ids fit the request's
texts. What the grown expansion shows of each item goes into the table. Requests with known items are
followed too, since the content behind a URL can change.

Two requests with the same text and different images look alike, and that is the usual case. Events repeat a
request's session id, which tells them apart. Without one, an event teaches only if all the requests that
fit it best have the same items.

Invariants

- Only announced ids enter the table, and nothing here enters the index.
- The followed requests are bounded in number and in bytes. The oldest go first.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from cachetools import FIFOCache

from scorer.events import Stored
from scorer.index.holder import Holder
from scorer.index.keys import Announcement, Keying, key_of, mark_of, root_key
from scorer.match import Column
from scorer.media.runs import Sight, read_runs
from scorer.media.table import Expansion, MediaTable, Placed
from scorer.request import Request, TokenIds

_MAX_FOLLOWED = 2048
_MAX_FOLLOWED_BYTES = 32 << 20
# Beside the request, each id is kept in the expansion, and each block has an entry in a dict.
_BYTES_A_TOKEN = 12
# A short request can end before its event arrives.
_MAX_ENDED = 64
_MAX_UNKNOWN_ITEMS = 16_384


@dataclass(slots=True, eq=False)
class _Followed:
    """A request with media, and what has been announced of it."""

    ticket: Hashable
    holder: Holder
    model: str
    root: int
    session_id: str | None
    fingerprints: tuple[int, ...]
    texts: list[TokenIds]
    expansion: Expansion
    size: int
    keying: Keying | None = None
    blocks_by_key: dict[int, int] = field(default_factory=dict)
    """For each key of the expansion, how many blocks end with it."""
    is_due: bool = False
    """Whether it has had an event, or a later request has been sent since it ended."""

    def start_of(self, event: Stored, parent_key: int) -> int | None:
        """The token of the expansion at which the event's range starts, if it continues the expansion."""
        if event.parent is None:
            return 0 if parent_key == self.root else None
        keying = self.holder.layout.keying
        if keying != self.keying:
            keys = keying.keys_before(self.root, self.expansion.marked(), len(self.expansion.ids))
            self.keying, self.blocks_by_key = keying, {key: at for at, key in enumerate(keys, 1)}
        blocks = self.blocks_by_key.get(parent_key)
        return blocks and blocks * keying.block_size


class _Fit(NamedTuple):
    """How an event would continue a followed request."""

    surprises: tuple[int, int]
    """How many of the event's items contradict the expansion, and how many are new to it."""
    followed: _Followed
    grown: Expansion
    sights: list[Sight]


class MediaLearner:
    """A caller names each request by a ticket of its own choosing."""

    def __init__(self, table: MediaTable) -> None:
        self._table = table
        self._followed: dict[Hashable, _Followed] = {}
        self._by_holder: defaultdict[Holder, dict[_Followed, None]] = defaultdict(dict)
        self._ended: dict[_Followed, None] = {}
        self._bytes = 0
        self._repeats_sessions: set[Holder] = set()
        self._sent_to: FIFOCache[int, Holder] = FIFOCache(_MAX_UNKNOWN_ITEMS)

    def follow(self, ticket: Hashable, holder: Holder, request: Request) -> None:
        """Starts on a request whose last prompt has media, and has been spliced."""
        prompt = request.prompts[-1]
        if holder not in self._repeats_sessions:
            # An ended request can be confused with later ones, so it waits for its event only past the next.
            for ended in [each for each in self._ended if each.holder is holder]:
                if ended.is_due:
                    self._drop(ended)
                ended.is_due = True
        followed = self._followed[ticket] = _Followed(
            ticket,
            holder,
            request.model,
            root_key(request.adapter, request.salt),
            request.session_id,
            tuple(each.fingerprint for each in prompt.media),
            [prompt.head, *(each.following for each in prompt.media)],
            self._table.expand(request.model, prompt.head, prompt.media),
            prompt.length * _BYTES_A_TOKEN + request.kept_bytes,
        )
        self._by_holder[holder][followed] = None
        self._bytes += followed.size
        self._keep_in_bounds()
        if prompt.unknown_tokens:
            self._sent_to[_unknown_item_name(request, followed.expansion.whole_items)] = holder

    def end(self, ticket: Hashable) -> None:
        if followed := self._followed.get(ticket):
            self._ended[followed] = None
            self._keep_in_bounds()

    def cancel(self, ticket: Hashable) -> None:
        if followed := self._followed.get(ticket):
            self._drop(followed)

    def drop_holder(self, holder: Holder) -> None:
        for followed in list(self._by_holder.get(holder, ())):
            self._drop(followed)
        self._repeats_sessions.discard(holder)

    def add_expected(self, request: Request, expected: Column) -> None:
        """Expects an unknown item on the holder that last got it. An item that is cached causes no event."""
        prompt = request.prompts[-1]
        whole_items = self._table.expand(request.model, prompt.head, prompt.media).whole_items
        holder = self._sent_to.get(_unknown_item_name(request, whole_items))
        if holder and not holder.is_removed:
            tokens = len(prompt.tokens) + min(
                prompt.unknown_tokens - 1, self._table.usual_tokens(request.model)
            )
            expected[holder.slot] = max(expected[holder.slot], tokens)

    def learn(self, holder: Holder, announcements: Sequence[Announcement]) -> list[Hashable]:
        """Reads a batch's events. Returns the tickets of the requests whose items they showed."""
        taught: list[Hashable] = []
        for event, parent_key, _ in announcements if holder in self._by_holder else ():
            if event.session_id is not None:
                self._repeats_sessions.add(holder)
            fits = [
                fit for each in self._by_holder.get(holder, ()) if (fit := self._fit(each, event, parent_key))
            ]
            fewest = min((fit.surprises for fit in fits), default=(0, 0))
            best = [fit for fit in fits if fit.surprises == fewest]
            for fit in best:
                fit.followed.is_due = True
            if any(fewest) and len({fit.followed.fingerprints[: len(fit.grown.items)] for fit in best}) > 1:
                continue
            for fit in best:
                self._accept(fit)
                if fit.sights:
                    taught.append(fit.followed.ticket)
        return taught

    def _fit(self, followed: _Followed, event: Stored, parent_key: int) -> _Fit | None:
        if followed.session_id != event.session_id and followed.holder in self._repeats_sessions:
            return None
        if (start := followed.start_of(event, parent_key)) is None:
            return None
        old = followed.expansion
        items = {at: each for at, each in old.items.items() if at < start}
        contradictions = new = 0
        for identifier, offset, listed_until in event.media:
            mark, known = mark_of(identifier), old.items.get(start + offset)
            items[start + offset] = Placed(mark, start + listed_until)
            new += known is None
            contradictions += known is not None and known.mark != mark
        items = dict(sorted(items.items()))
        ids = np.concatenate([old.ids[:start], np.frombuffer(event.tokens + event.lookahead, np.uint32)])
        sights = read_runs(ids, items, followed.texts, event.block_size)
        if sights is None:
            return None
        grown = Expansion(ids, items, sum([each.run.is_whole for each in sights]))
        return _Fit((contradictions, new), followed, grown, sights)

    def _accept(self, fit: _Fit) -> None:
        followed, grown = fit.followed, fit.grown
        for fingerprint, sight in zip(followed.fingerprints, fit.sights, strict=False):
            self._table.learn(followed.model, fingerprint, *sight)
        # Until a block follows the last item, what looks like the text after it may still be its run.
        is_past_items = all(each.end < len(grown.ids) for each in grown.items.values())
        if grown.whole_items == len(followed.fingerprints) and is_past_items:
            self._drop(followed)
        elif any(fit.surprises) or not np.array_equal(grown.ids, followed.expansion.ids[: len(grown.ids)]):
            followed.expansion, followed.keying = grown, None
            more = max(0, len(grown.ids) * _BYTES_A_TOKEN - followed.size)
            followed.size += more
            self._bytes += more
            self._keep_in_bounds()

    def _keep_in_bounds(self) -> None:
        while len(self._ended) > _MAX_ENDED:
            self._drop(next(iter(self._ended)))
        while len(self._followed) > _MAX_FOLLOWED or self._bytes > _MAX_FOLLOWED_BYTES:
            self._drop(next(iter(self._ended or self._followed.values())))

    def _drop(self, followed: _Followed) -> None:
        if self._followed.pop(followed.ticket, None):
            self._ended.pop(followed, None)
            self._bytes -= followed.size
            del self._by_holder[followed.holder][followed]
            if not self._by_holder[followed.holder]:
                del self._by_holder[followed.holder]


def _unknown_item_name(request: Request, whole_items: int) -> int:
    """Identifies the prompt up to the end of its first unknown item."""
    prompt = request.prompts[-1]
    item = prompt.media[min(whole_items, len(prompt.media) - 1)]
    return key_of(prompt.tokens.data, root_key(request.adapter, request.salt) ^ item.fingerprint)
