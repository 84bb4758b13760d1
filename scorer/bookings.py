"""Requests that were sent to a holder and whose blocks it has not announced yet.

Their blocks count as held, so that the siblings in a burst gather, but they never enter the index.
A booking waits under the key of its first unconfirmed block, where both its event and its siblings find it.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

import numpy as np

from scorer.events import Stored
from scorer.index.holder import Holder
from scorer.index.keys import TOKEN_BYTES, chain, digest, root_key
from scorer.load import Charge
from scorer.match import Column, Match
from scorer.request import Request, TokenIds
from scorer.scores import common_tokens

# Until a holder's events tell its own: vLLM's default on a GPU.
_ASSUMED_BLOCK_SIZE = 16
_MAX_SIBLINGS_COMPARED = 32
_MAX_ORIGINS_TRIED = 256
# A short request can end before its event arrives.
_MAX_ENDED = 256
_MAX_ENDED_TOKENS = 8_000_000


@dataclass(slots=True, eq=False)
class Booking:
    holder: Holder
    charge: Charge | None
    """None once the request has ended."""
    prefix: int | None = None
    request: Request | None = None
    """Kept only while blocks are still to be announced."""
    awaited_key: int | None = None
    confirmed_tokens: int = 0


class Bookings:
    def __init__(self) -> None:
        # Dicts serve as ordered sets.
        self._by_key: dict[int, dict[Booking, None]] = {}
        self._unannounced: defaultdict[Holder, dict[Booking, Request]] = defaultdict(dict)
        self._echoes: dict[Booking, Request] = {}
        self._ended: dict[Booking, int] = {}
        self._ended_tokens = 0
        self.touched: dict[Booking, None] = {}
        """Those whose blocks the last events may have confirmed. The router empties it."""

    def open(self, booking: Booking, request: Request, match: Match) -> None:
        if request.reannounces:
            self._echoes[booking] = request
            if len(self._echoes) > _MAX_ENDED:
                del self._echoes[next(iter(self._echoes))]
        self.wait(booking, request, match)

    def wait(self, booking: Booking, request: Request, match: Match) -> None:
        """Files the booking under the first block that `match` lacks, if there is one."""
        self.forget(booking)
        level = match.level(booking.holder)
        size = booking.holder.block_size or _ASSUMED_BLOCK_SIZE
        booking.confirmed_tokens = level.blocks * size if level else 0
        parent = level.last_key if level else root_key(request.adapter, request.salt)
        key = _key_at(request.prompts[-1].tokens, booking.confirmed_tokens, size, parent)
        if key is not None:
            booking.request, booking.awaited_key = request, key
            self._by_key.setdefault(key, {})[booking] = None
            self._unannounced[booking.holder][booking] = request

    def end(self, booking: Booking) -> None:
        self._stop_waiting(booking)
        if booking.request is None:
            return
        self._ended[booking] = tokens = booking.request.prompt_tokens
        self._ended_tokens += tokens
        while len(self._ended) > _MAX_ENDED or self._ended_tokens > _MAX_ENDED_TOKENS:
            self.forget(next(iter(self._ended)))

    def forget(self, booking: Booking) -> None:
        if booking.request is not None:
            self._stop_waiting(booking)
            self._ended_tokens -= self._ended.pop(booking, 0)
            del self._unannounced[booking.holder][booking]
            booking.request = None

    def drop_holder(self, holder: Holder) -> None:
        for booking in list(self._unannounced[holder]):
            self.forget(booking)
        del self._unannounced[holder]

    def unannounced(self, holder: Holder) -> list[Booking]:
        return list(self._unannounced.get(holder, ()))

    def add_expected(self, request: Request, match: Match, sizes: set[int], expected: Column) -> None:
        """Raises `expected`, in tokens by slot, where a booked request shares more than is confirmed."""
        if not self._by_key:
            return
        tokens = request.prompts[-1].tokens
        root = root_key(request.adapter, request.salt)
        edges = [(0, size or _ASSUMED_BLOCK_SIZE, root) for size in sizes]
        edges += [(each.blocks * each.block_size, each.block_size, each.last_key) for each in match.levels]
        for start, size, parent in edges:
            key = _key_at(tokens, start, size, parent)
            if key is None or key not in self._by_key:
                continue
            for booking in islice(reversed(self._by_key[key]), _MAX_SIBLINGS_COMPARED):
                if booking.request and booking.request.model == request.model:
                    shared = start + common_tokens(tokens[start:], booking.request.prompts[-1].tokens[start:])
                    slot = booking.holder.slot
                    expected[slot] = max(expected[slot], match.reusable(shared // size, size))

    def saw(self, holder: Holder, keys: list[int]) -> None:
        if self._by_key:
            for key in self._by_key.keys() & keys:
                self.touched.update((each, None) for each in self._by_key[key] if each.holder is holder)

    def prefix_before(self, holder: Holder, orphan: Stored) -> list[int] | None:
        if orphan.opaque:
            return None
        size = orphan.block_size
        announced = np.frombuffer(orphan.tokens, np.uint32)
        prefix: list[int] | None = None
        owners = []
        for booking, request in islice(reversed(self._unannounced[holder].items()), _MAX_ORIGINS_TRIED):
            if request.adapter != orphan.adapter:
                continue
            tokens = request.prompts[-1].tokens
            starts = _starts_of(announced, tokens, size)
            if not starts:
                continue
            root = root_key(request.adapter, request.salt)
            keys = chain(root, tokens[: starts[0]].tobytes(), size)
            # A guess between two prefixes could credit one that is not cached.
            if len(starts) > 1 or (prefix and prefix[-1] != keys[-1]):
                return None
            prefix = keys
            owners.append(booking)
        self.touched.update(dict.fromkeys(owners))
        return prefix

    def is_echo(self, holder: Holder, event: Stored) -> bool:
        if not self._echoes or event.parent is not None or not holder.place_of(event.hashes[-1]):
            return False
        for booking, request in self._echoes.items():
            if booking.holder is holder and request.prompts[-1].tokens.tobytes().startswith(event.tokens):
                del self._echoes[booking]
                return True
        return False

    def _stop_waiting(self, booking: Booking) -> None:
        if booking.awaited_key is not None:
            waiting = self._by_key[booking.awaited_key]
            del waiting[booking]
            if not waiting:
                del self._by_key[booking.awaited_key]
            booking.awaited_key = None


def _key_at(tokens: TokenIds, start: int, block_size: int, parent: int) -> int | None:
    if start + block_size > len(tokens):
        return None
    return digest(tokens.data.cast("B")[start * TOKEN_BYTES : (start + block_size) * TOKEN_BYTES], parent)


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
