"""What the requests that were sent to a holder tell the index, beyond what its events say."""

from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from scorer.events import Stored
from scorer.index.holder import Holder
from scorer.index.keys import TOKEN_BYTES, event_tokens, root_key
from scorer.index.tokens.cache import TOKENS_A_BLOCK
from scorer.request import Request, TokenIds, common_tokens

_MAX_REQUESTS_TRIED = 256
_MAX_EQUAL_BLOCKS = 32
_MAX_REPEATING = 1024
# A repeat is recognised by this many of its first tokens, and no more of its prompt is kept.
_HEAD_TOKENS = 256


class Sender(NamedTuple):
    """What is known of the request that caused an event."""

    root: int
    prefix: list[int]
    """The keys from block 0 up to the event's range."""
    reusable_blocks: int | None
    """How many blocks from the range's start a repeat of the prompt could hit, if its length is known."""


class _Repeating(NamedTuple):
    """A request whose events list blocks that are already held, and the groups that have done so."""

    holder: Holder
    head: bytes
    is_copy: bool
    """True if it skips the cache, and False if it only has `kv_cache_report_mode: full`."""
    groups: set[int]


class SentRequests:
    """The requests whose blocks a holder has not announced yet."""

    def __init__(self, unannounced: Callable[[Holder], Iterable[Request]]) -> None:
        """`unannounced` gives a holder's requests, the newest first."""
        self._unannounced = unannounced
        self._repeating: dict[Hashable, _Repeating] = {}

    def expect_repeat(self, ticket: Hashable, holder: Holder, request: Request) -> None:
        head = request.prompts[-1].tokens[:_HEAD_TOKENS].tobytes()
        self._repeating[ticket] = _Repeating(holder, head, not request.reads_cache, set())
        if len(self._repeating) > _MAX_REPEATING:
            del self._repeating[next(iter(self._repeating))]

    def move(self, ticket: Hashable, new_ticket: Hashable, holder: Holder) -> None:
        if found := self._repeating.pop(ticket, None):
            self._repeating[new_ticket] = found._replace(holder=holder, groups=set())

    def is_reannouncement(self, holder: Holder, event: Stored) -> bool:
        """Whether the event only repeats blocks that a request reused, and so stores no second copy."""
        if event.parent is not None or not holder.position_of(event.hashes[-1]):
            return False
        head = event_tokens(event)[:_HEAD_TOKENS].tobytes()
        for ticket, each in reversed(self._repeating.items()):
            if each.holder is holder and event.group not in each.groups and each.head.startswith(head):
                each.groups.add(event.group)
                if len(each.groups) >= len(holder.layout.groups):
                    del self._repeating[ticket]
                return not each.is_copy
        # Another router's request may be of either kind. A copy that never was would outlive its eviction.
        # Any request can compute a lone block again, and SGLang repeats pages only as copies.
        is_one_chain = holder.is_plain and not event.is_radix and len(event.hashes) > 1
        return is_one_chain and all(map(holder.position_of, event.hashes))

    def inferred_prefix(self, holder: Holder, orphan: Stored) -> list[int] | None:
        """The keys from block 0 up to the event's unknown parent, if exactly one prefix fits."""
        sender = None if orphan.opaque else self.sender(holder, orphan)
        return sender.prefix if sender else None

    def tokens_before(self, holder: Holder, orphan: Stored) -> TokenIds | None:
        """Like `inferred_prefix` for pages of one token: the ids that the keys before the event cover."""
        if len(orphan.hashes) < TOKENS_A_BLOCK:
            return None  # Many prompts end in the same few tokens.
        announced, found = event_tokens(orphan), None
        for request in islice(self._unannounced(holder), _MAX_REQUESTS_TRIED):
            tokens = request.prompts[-1].tokens
            if (request.adapter, request.salt) == (orphan.adapter, orphan.salt):
                for start in _token_starts_of(announced, tokens):
                    before = tokens[: start + holder.layout.keying.lookahead]
                    if found is not None and not np.array_equal(found, before):
                        return None
                    found = before
        return found

    def sender(self, holder: Holder, event: Stored) -> Sender | None:
        """The request whose tokens fit the event, unless several fit with different prefixes or salts."""
        size, announced = event.block_size, None
        found: Sender | None = None
        for request in islice(self._unannounced(holder), _MAX_REQUESTS_TRIED):
            if request.adapter != event.adapter:
                continue
            if announced is None:
                announced = event_tokens(event)
            prompt = request.prompts[-1]
            tokens = prompt.tokens
            if event.parent is not None:
                starts = _starts_of(announced, tokens, size)
            else:
                starts = [0] if len(tokens) >= size and _continues(announced, tokens) else []
            if not starts:
                continue
            root = root_key(request.adapter, request.salt)
            prefix = holder.layout.keying.keys_before(root, tokens, starts[0])
            # A guess between two prefixes could credit one that is not cached.
            if len(starts) > 1 or (found and (found.root, found.prefix[-1:]) != (root, prefix[-1:])):
                return None
            reusable = None if prompt.unknown_tokens else (len(tokens) - 1 - starts[0]) // size
            found = Sender(root, prefix, reusable if not found or found.reusable_blocks == reusable else None)
        return found


def _starts_of(announced: TokenIds, tokens: TokenIds, block_size: int) -> list[int]:
    """Up to two block edges after the first block at which `announced` continues `tokens`.

    At least one whole block must overlap.
    """
    blocks = tokens[: len(tokens) - len(tokens) % block_size].reshape(-1, block_size)[1:]
    likely = np.flatnonzero(blocks[:, -1] == announced[block_size - 1])
    equal = likely[(blocks[likely] == announced[:block_size]).all(axis=1)]
    if len(equal) > _MAX_EQUAL_BLOCKS:
        return [block_size, block_size]  # Text that repeats so often proves nothing.
    starts = ((block + 1) * block_size for block in equal.tolist())
    return list(islice((at for at in starts if _continues(announced, tokens[at:])), 2))


def _token_starts_of(announced: TokenIds, tokens: TokenIds) -> list[int]:
    """Like `_starts_of`, for an event that can start at any token but the first."""
    text, head = tokens.tobytes(), announced[:TOKENS_A_BLOCK].tobytes()
    starts: list[int] = []
    at = TOKEN_BYTES - 1
    for _ in range(_MAX_EQUAL_BLOCKS):
        if (at := text.find(head, at + 1)) < 0:
            return starts
        if not at % TOKEN_BYTES and _continues(announced, tokens[at // TOKEN_BYTES :]):
            starts.append(at // TOKEN_BYTES)
    return [1, 2]  # Text that repeats so often proves nothing.


def _continues(announced: TokenIds, tokens: TokenIds) -> bool:
    """Whether the two are equal as far as both go. What lies past the prompt's end is output."""
    return common_tokens(tokens, announced) == min(len(tokens), len(announced))
