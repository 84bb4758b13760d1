"""Tells conversations by their prefixes, and estimates the KV cache that they need between their turns.

Each booked prompt leaves a mark a little before its end, and a later prompt with the same tokens up to that
mark is the next turn. Marks lie on a grid of eight lengths to each doubling, so a few hashes find one.

An engine evicts what was used longest ago. So a conversation finds its blocks again only if the running
requests, and all the conversations that paused after it did, fit in the cache together.
"""

from collections import deque
from dataclasses import dataclass, field

from cachetools import FIFOCache

from scorer.index.holder import Holder
from scorer.index.keys import prefix_name
from scorer.load import Charge
from scorer.request import Request

_SHORTEST_TOKENS = 1024
# A chat template may write the last few tokens of a prompt differently in the next turn.
_UNSETTLED_TOKENS = 32
_GRID_BITS = 3
# This finds a conversation whose prompt has grown to about 2.8 times its length in one turn.
_MARKS_TRIED = 12
_MAX_CONVERSATIONS = 16_384
# A conversation that is silent for this long counts as one that did not return.
_RETURN_SECONDS = 60.0
# Its blocks are protected for this many usual pauses, and for at most this long.
_PROTECTED_PAUSES = 2.5
_PROTECTED_SECONDS = 30.0
# Conversations that can be computed again in less time than this are not worth making others wait.
_LEAST_RECOMPUTE_SECONDS = 0.5
_MEMORY = 0.995


@dataclass(slots=True)
class _Habits:
    """How one model's conversations have behaved. All are sums in which older ones count less and less."""

    paused_tokens: float = 0.0
    returned_tokens: float = 0.0
    returns: float = 0.0
    pause_seconds: float = 0.0
    protected: "deque[_Conversation]" = field(default_factory=deque)
    """In the order in which they paused."""

    def add(self, tokens: int, pause_s: float | None) -> None:
        """`pause_s` is None for a conversation that did not return."""
        self.paused_tokens = self.paused_tokens * _MEMORY + tokens
        self.returned_tokens *= _MEMORY
        self.returns *= _MEMORY
        self.pause_seconds *= _MEMORY
        if pause_s is not None:
            self.returned_tokens += tokens
            self.returns += 1
            self.pause_seconds += pause_s

    @property
    def protected_seconds(self) -> float:
        if not self.returns:
            return _PROTECTED_SECONDS
        return min(_PROTECTED_SECONDS, _PROTECTED_PAUSES * self.pause_seconds / self.returns)

    def weight(self, prefill_rate: float) -> float:
        """How much a paused token counts: fully once half of them return, and not at all if none do."""
        if self.returned_tokens <= self.returns * _LEAST_RECOMPUTE_SECONDS * prefill_rate:
            return 0.0
        return min(1.0, 2 * self.returned_tokens / self.paused_tokens)


@dataclass(slots=True, eq=False)
class _Conversation:
    """A conversation as of its latest turn."""

    holder: Holder
    resets: int
    """`Holder.resets` when the turn was sent."""
    habits: _Habits
    shared_tokens: int
    """What was already cached at its first turn, such as a system prompt."""
    own_tokens: int
    paused_at: float | None = None
    is_protected: bool = False
    has_next_turn: bool = False

    @property
    def has_lost_blocks(self) -> bool:
        return self.holder.is_removed or self.holder.resets != self.resets


class Conversations:
    def __init__(self) -> None:
        self._by_mark: FIFOCache[int, _Conversation] = FIFOCache(_MAX_CONVERSATIONS)
        self._running: dict[Charge, _Conversation] = {}
        self._paused: deque[_Conversation] = deque()
        self._habits: dict[str | None, _Habits] = {}
        self._protected_tokens: dict[Holder, int] = {}

    def protected_tokens(self, holder: Holder, prefill_rate: float) -> float:
        """The holder's cached tokens that no request uses now, and that are worth keeping."""
        tokens = self._protected_tokens.get(holder)
        habits = self._habits.get(holder.model)
        return tokens * habits.weight(prefill_rate) if tokens and habits else 0.0

    def open(self, charge: Charge, holder: Holder, request: Request, cached_tokens: int, now: float) -> None:
        length = len(request.prompts[-1].tokens)
        if length < _SHORTEST_TOKENS + _UNSETTLED_TOKENS:
            return
        mark = _mark_before(length - _UNSETTLED_TOKENS + 1)
        shared = cached_tokens
        if earlier := self._take_earlier_turn(request, mark):
            shared, earlier.has_next_turn = earlier.shared_tokens, True
            if earlier.paused_at is not None:
                self._settle(earlier, now - earlier.paused_at)
        if (habits := self._habits.get(holder.model)) is None:
            habits = self._habits[holder.model] = _Habits()
        conversation = _Conversation(holder, holder.resets, habits, shared, max(0, length - shared))
        self._running[charge] = self._by_mark[prefix_name(request, mark)] = conversation

    def move(self, charge: Charge, successor: Charge, holder: Holder) -> None:
        if conversation := self._running.pop(charge, None):
            conversation.holder, conversation.resets = holder, holder.resets
            self._running[successor] = conversation

    def end(self, charge: Charge, now: float) -> None:
        conversation = self._running.pop(charge, None)
        if conversation is None or conversation.has_next_turn or conversation.has_lost_blocks:
            return
        holder = conversation.holder
        conversation.paused_at, conversation.is_protected = now, True
        self._protected_tokens[holder] = self._protected_tokens.get(holder, 0) + conversation.own_tokens
        self._paused.append(conversation)
        conversation.habits.protected.append(conversation)
        if len(self._paused) > _MAX_CONVERSATIONS:
            self._settle(self._paused.popleft(), None)

    def expire(self, now: float) -> None:
        for habits in self._habits.values():
            before = now - habits.protected_seconds
            while habits.protected and _paused_before(habits.protected[0], before):
                self._unprotect(habits.protected.popleft())
        while self._paused and _paused_before(self._paused[0], now - _RETURN_SECONDS):
            self._settle(self._paused.popleft(), None)

    def reset(self, holder: Holder) -> None:
        self._protected_tokens.pop(holder, None)

    def _take_earlier_turn(self, request: Request, mark: int) -> _Conversation | None:
        for _ in range(_MARKS_TRIED):
            if mark < _SHORTEST_TOKENS:
                break
            if earlier := self._by_mark.pop(prefix_name(request, mark), None):
                return earlier
            mark = _mark_before(mark)
        return None

    def _settle(self, conversation: _Conversation, pause_s: float | None) -> None:
        """Learns from a pause that has ended, or has gone on for too long."""
        if conversation.paused_at is not None:
            conversation.paused_at = None
            conversation.habits.add(conversation.own_tokens, pause_s)
            self._unprotect(conversation)

    def _unprotect(self, conversation: _Conversation) -> None:
        if conversation.is_protected and not conversation.has_lost_blocks:
            self._protected_tokens[conversation.holder] -= conversation.own_tokens
        conversation.is_protected = False


def _paused_before(conversation: _Conversation, time: float) -> bool:
    """Also true of one whose pause is over."""
    return conversation.paused_at is None or conversation.paused_at < time


def _mark_before(length: int) -> int:
    """The greatest length on the grid that is less than `length`."""
    step_bits = (length - 1).bit_length() - 1 - _GRID_BITS
    return (length - 1) >> step_bits << step_bits
