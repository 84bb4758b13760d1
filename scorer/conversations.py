"""Tells conversations by their prefixes, and estimates the KV cache that they need between their turns.

Each booked prompt leaves a mark a little before its end, and a later prompt with the same tokens up to that
mark is the next turn. Marks lie on a grid of eight lengths to each doubling, so a few hashes find one.

A request with no token ids is told by a hash of its leading messages instead.

An engine evicts what was used longest ago. So a conversation finds its blocks again only if the running
requests, and all the conversations that paused after it did, fit in the cache together.
"""

from collections import deque
from dataclasses import dataclass, field

from cachetools import FIFOCache

from scorer.index.keys import prefix_name
from scorer.request import Request

_SHORTEST_TOKENS = 1024
# A chat template may write the last few tokens of a prompt differently in the next turn.
_UNSETTLED_TOKENS = 32
_GRID_BITS = 3
# This finds a conversation whose prompt has grown to about 2.8 times its length in one turn.
_MARKS_TRIED = 12
# A conversation has up to two names, and a third while a trace is recorded.
_MAX_NAMES = 98_304
_MAX_PAUSED = 16_384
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
    protected: "deque[Turn]" = field(default_factory=deque)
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
class Residents:
    """The conversations in one cache. A reset replaces it, so no total outlives the blocks."""

    slot: int
    model: str | None = None
    protected_tokens: int = 0
    is_lost: bool = False


@dataclass(slots=True, eq=False)
class Turn:
    """A conversation as of its latest turn."""

    residents: Residents
    prompt_tokens: int
    habits: _Habits | None = None
    """None if the prompt is unscored, or too short to be worth protecting."""
    shared_tokens: int = 0
    """What was already cached at its first turn, such as a system prompt."""
    paused_at: float | None = None
    own_tokens: int = 0
    is_protected: bool = False
    has_next_turn: bool = False


class Conversations:
    def __init__(self) -> None:
        self.by_name: FIFOCache[int, object] = FIFOCache(_MAX_NAMES)
        """The one table of conversations. The recorder keeps its sessions here too, under its own names."""
        self._paused: deque[Turn] = deque()
        self._habits: dict[str | None, _Habits] = {}

    def last_turn(self, name: int) -> Turn | None:
        """The last turn with these leading messages, unless its cache has been emptied since."""
        turn = self.by_name.get(name)
        return turn if isinstance(turn, Turn) and not turn.residents.is_lost else None

    def protected_tokens(self, residents: Residents, prefill_rate: float) -> float:
        """The cached tokens that no request uses now, and that are worth keeping."""
        habits = self._habits.get(residents.model) if residents.protected_tokens else None
        return residents.protected_tokens * habits.weight(prefill_rate) if habits else 0.0

    def open(
        self, turn: Turn, request: Request | None, name: int | None, cached_tokens: int, now: float
    ) -> None:
        if name is not None:
            self.by_name[name] = turn
        length = len(request.prompts[-1].tokens) if request else 0
        if not request or length < _SHORTEST_TOKENS + _UNSETTLED_TOKENS:
            return
        mark = _mark_before(length - _UNSETTLED_TOKENS + 1)
        turn.shared_tokens = cached_tokens
        if earlier := self._take_earlier_turn(request, mark):
            turn.shared_tokens, earlier.has_next_turn = earlier.shared_tokens, True
            if earlier.paused_at is not None:
                self._settle(earlier, now - earlier.paused_at)
        model = turn.residents.model
        turn.habits = self._habits.get(model) or self._habits.setdefault(model, _Habits())
        turn.own_tokens = max(0, length - turn.shared_tokens)
        self.by_name[prefix_name(request, mark)] = turn

    def end(self, turn: Turn, now: float) -> None:
        if turn.habits is None or turn.has_next_turn or turn.residents.is_lost:
            return
        turn.paused_at, turn.is_protected = now, True
        turn.residents.protected_tokens += turn.own_tokens
        self._paused.append(turn)
        turn.habits.protected.append(turn)
        if len(self._paused) > _MAX_PAUSED:
            self._settle(self._paused.popleft(), None)

    def expire(self, now: float) -> None:
        for habits in self._habits.values():
            before = now - habits.protected_seconds
            while habits.protected and _paused_before(habits.protected[0], before):
                _unprotect(habits.protected.popleft())
        while self._paused and _paused_before(self._paused[0], now - _RETURN_SECONDS):
            self._settle(self._paused.popleft(), None)

    def _take_earlier_turn(self, request: Request, mark: int) -> Turn | None:
        for _ in range(_MARKS_TRIED):
            if mark < _SHORTEST_TOKENS:
                break
            if isinstance(earlier := self.by_name.pop(prefix_name(request, mark), None), Turn):
                return earlier
            mark = _mark_before(mark)
        return None

    def _settle(self, turn: Turn, pause_s: float | None) -> None:
        """Learns from a pause that has ended, or has gone on for too long."""
        if turn.habits and turn.paused_at is not None:
            turn.paused_at = None
            turn.habits.add(turn.own_tokens, pause_s)
            _unprotect(turn)


def _unprotect(turn: Turn) -> None:
    if turn.is_protected:
        turn.residents.protected_tokens -= turn.own_tokens
    turn.is_protected = False


def _paused_before(turn: Turn, time: float) -> bool:
    """Also true of one whose pause is over."""
    return turn.paused_at is None or turn.paused_at < time


def _mark_before(length: int) -> int:
    """The greatest length on the grid that is less than `length`."""
    step_bits = (length - 1).bit_length() - 1 - _GRID_BITS
    return (length - 1) >> step_bits << step_bits
