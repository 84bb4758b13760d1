"""The requests that this router has open, and the blocks that they are about to store.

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
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from scorer.events import Event, Stored
from scorer.index.block_index import Applied, BlockIndex
from scorer.index.holder import Holder
from scorer.index.keys import TOKEN_BYTES, chain, key_at, root_key
from scorer.load import Charge
from scorer.match import Column, Match, slots_of
from scorer.request import Request, TokenIds
from scorer.scores import common_tokens

# This is vLLM's default on a GPU. It stands in until a holder's events tell its own.
_ASSUMED_BLOCK_SIZE = 16
# This bounds a pick's time. Earlier prompts of a longer list count as not cached.
_MAX_PROMPTS_MATCHED = 32
_MAX_SIBLINGS_COMPARED = 32
_MAX_ORIGINS_TRIED = 256
# A short request can end before its event arrives, so the last few that ended are kept.
_MAX_ENDED = 256
_MAX_KEPT_BYTES = 64 << 20
_MAX_REANNOUNCING = 1024
# A reannouncement is recognised by this many of its first bytes.
_HEAD_BYTES = 256 * TOKEN_BYTES


@dataclass(slots=True, eq=False)
class Booking:
    """One request on one holder, from `Router.book` until `Router.release`."""

    holder: Holder
    charge: Charge | None
    """What it adds to the holder's load. None once it has ended."""
    prefix: int | None = None
    """The `Decision.prefix` that it was booked with."""
    request: Request | None = None
    """Kept only while blocks are still to be announced, and while there is room."""
    awaited_key: int | None = None
    confirmed_tokens: int = 0

    @property
    def is_unannounced(self) -> bool:
        """Whether the engine has yet to announce blocks of this prompt. Read it just before `release`."""
        return self.awaited_key is not None

    @property
    def is_open(self) -> bool:
        return self.charge is not None


Progress = tuple[Charge, int | None]
"""The charge of a booking whose blocks were announced, and its tokens still to compute, if we can tell."""


class Bookings:
    """Finds bookings by the block that they wait for. It is also the index's `RequestHints`."""

    def __init__(self, index: BlockIndex) -> None:
        self._index = index
        # A dict whose values are None serves as an ordered set.
        self._waiting: dict[int, dict[Booking, None]] = {}
        self._unannounced: defaultdict[Holder, dict[Booking, None]] = defaultdict(dict)
        self._ended: dict[Booking, None] = {}
        self._kept: dict[Booking, int] = {}
        self._kept_bytes = 0
        self._reannouncing: dict[Booking, bytes] = {}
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
        _add_confirmed(matches[-1], expected)
        if self._waiting:
            self._add_booked(request, matches[-1], expected)
        for match in matches[:-1]:
            _add_confirmed(match, expected)
        return matches, expected

    def apply(self, holder: Holder, events: Sequence[Event]) -> tuple[Applied, list[Progress]]:
        """Applies a batch to the index, and moves on the bookings whose blocks it announced."""
        block_size = holder.block_size
        applied = self._index.apply(holder, events, hints=self)
        progress: list[Progress] = []
        if not (unannounced := self._unannounced.get(holder)):
            return applied, progress
        is_resized = holder.block_size != block_size
        for booking in list(unannounced) if is_resized else self._confirmed_by(holder, applied):
            if booking.charge and (request := booking.request):
                self._wait(booking, request, self._index.match(request))
                last = request.prompts[-1]
                is_done = not booking.is_unannounced
                progress.append(
                    (
                        booking.charge,
                        last.unknown_tokens if is_done else last.length - booking.confirmed_tokens,
                    )
                )
            else:
                self._forget(booking)
                if booking.charge:
                    progress.append((booking.charge, None))
        return applied, progress

    def open(self, booking: Booking, request: Request | None, match: Match | None) -> None:
        if booking.prefix is not None:
            self._requests_by_prefix[booking.prefix] = self.requests_on(booking.prefix) + 1
        if request is None or booking.holder.is_removed:
            return
        if request.reannounces:
            self._reannouncing[booking] = request.prompts[-1].tokens.data.cast("B")[:_HEAD_BYTES].tobytes()
            if len(self._reannouncing) > _MAX_REANNOUNCING:
                del self._reannouncing[next(iter(self._reannouncing))]
        self._wait(booking, request, match or self._index.match(request))

    def hand_over(self, booking: Booking, successor: Booking) -> None:
        """Expects nothing more of a booking whose request went to another holder."""
        self._forget(booking)
        if (head := self._reannouncing.pop(booking, None)) is not None:
            self._reannouncing[successor] = head

    def _wait(self, booking: Booking, request: Request, match: Match) -> None:
        """Files the booking under the first block that `match` lacks, if there is one."""
        self._forget(booking)
        level = match.level(booking.holder)
        size = booking.holder.block_size or _ASSUMED_BLOCK_SIZE
        booking.confirmed_tokens = level.blocks * size if level else 0
        parent = level.last_key if level else root_key(request.adapter, request.salt)
        key = key_at(request.prompts[-1].tokens, booking.confirmed_tokens, size, parent)
        if key is None:
            return
        booking.request, booking.awaited_key = request, key
        self._waiting.setdefault(key, {})[booking] = None
        self._unannounced[booking.holder][booking] = None
        self._kept[booking] = kept = sum([each.tokens.nbytes for each in request.prompts])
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
        booking.charge = None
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
            booking.awaited_key = None

    def drop_holder(self, holder: Holder) -> None:
        for booking in list(self._unannounced[holder]):
            self._forget(booking)
        del self._unannounced[holder]
        self._reannouncing = {
            booking: head for booking, head in self._reannouncing.items() if booking.holder is not holder
        }

    def _confirmed_by(self, holder: Holder, applied: Applied) -> list[Booking]:
        """The holder's bookings whose awaited block the batch stored."""
        if applied.inferred:
            # Ended bookings are not filed by key, and one of them may have given the prefix.
            keys = set(applied.confirmed)
            return [each for each in self._unannounced[holder] if each.awaited_key in keys]
        awaited = self._waiting.keys() & applied.confirmed
        return [each for key in awaited for each in self._waiting[key] if each.holder is holder]

    def _add_booked(self, request: Request, match: Match, expected: Column) -> None:
        """Raises `expected`, in tokens by slot, where a booked request shares more than is confirmed."""
        tokens = request.prompts[-1].tokens
        root = root_key(request.adapter, request.salt)
        edges = [(0, size or _ASSUMED_BLOCK_SIZE, root) for size in self._index.block_sizes]
        edges += [(each.blocks * each.block_size, each.block_size, each.last_key) for each in match.levels]
        for start, size, parent in edges:
            key = key_at(tokens, start, size, parent)
            if key is None or key not in self._waiting:
                continue
            for booking in islice(reversed(self._waiting[key]), _MAX_SIBLINGS_COMPARED):
                if booking.request and booking.request.model == request.model:
                    shared = start + common_tokens(tokens[start:], booking.request.prompts[-1].tokens[start:])
                    slot = booking.holder.slot
                    expected[slot] = max(expected[slot], match.reusable(shared // size, size))

    def inferred_prefix(self, holder: Holder, orphan: Stored) -> list[int] | None:
        if orphan.opaque:
            return None
        size = orphan.block_size
        announced = np.frombuffer(orphan.tokens, np.uint32)
        prefix: list[int] | None = None
        for booking in islice(reversed(self._unannounced[holder]), _MAX_ORIGINS_TRIED):
            request = booking.request
            if request is None or request.adapter != orphan.adapter:
                continue
            tokens = request.prompts[-1].tokens
            starts = _starts_of(announced, tokens, size)
            if not starts:
                continue
            keys = chain(root_key(request.adapter, request.salt), tokens[: starts[0]].tobytes(), size)
            # A guess between two prefixes could credit one that is not cached.
            if len(starts) > 1 or (prefix and prefix[-1] != keys[-1]):
                return None
            prefix = keys
        return prefix

    def is_reannouncement(self, holder: Holder, event: Stored) -> bool:
        if not self._reannouncing or event.parent is not None or not holder.position_of(event.hashes[-1]):
            return False
        for booking, head in self._reannouncing.items():
            if booking.holder is holder and head.startswith(event.tokens[:_HEAD_BYTES]):
                del self._reannouncing[booking]
                return True
        return False

    def _stop_waiting(self, booking: Booking) -> None:
        if booking.is_open and booking.awaited_key is not None:
            waiting = self._waiting[booking.awaited_key]
            del waiting[booking]
            if not waiting:
                del self._waiting[booking.awaited_key]

    def _drop_request(self, booking: Booking) -> None:
        self._kept_bytes -= self._kept.pop(booking, 0)
        booking.request = None


def _add_confirmed(match: Match, expected: Column) -> None:
    for level in match.levels:
        tokens = match.reusable(level.blocks, level.block_size) * level.weighted_blocks / level.blocks
        if level.mask & (level.mask - 1):
            expected[slots_of(level.mask)] += tokens
        else:
            expected[level.mask.bit_length() - 1] += tokens


def _starts_of(announced: TokenIds, tokens: TokenIds, block_size: int) -> list[int]:
    """Up to two block edges after the first block at which `announced` continues `tokens`.

    At least one whole block must overlap. What lies past the prompt's end is output.
    """
    blocks = tokens[: len(tokens) - len(tokens) % block_size].reshape(-1, block_size)[1:]
    likely = np.flatnonzero(blocks[:, -1] == announced[block_size - 1])
    equal = likely[(blocks[likely] == announced[:block_size]).all(axis=1)]
    if len(equal) > _MAX_SIBLINGS_COMPARED:
        return [block_size, block_size]  # Text that repeats so often proves nothing.
    starts = ((block + 1) * block_size for block in equal.tolist())
    fitting = (
        at for at in starts if common_tokens(tokens[at:], announced) == min(len(tokens) - at, len(announced))
    )
    return list(islice(fitting, 2))
