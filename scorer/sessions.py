"""Sessions that pause between turns, and the cache that they will need again. See docs/routing.md.

An engine evicts what has been idle for longest, so a session finds its blocks again only if the running
requests, and all the sessions that paused after it did, fit in the cache together. Nothing announces the end
of a session, so we learn how pauses are spread, and how many never end.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from scorer.conversations import Conversations
from scorer.index.keys import prefix_name
from scorer.request import Request

# Without a header, a session is named by its prompt up to one of these lengths. Shorter ones cost little.
_LENGTHS = [round(2 ** (step / 8)) for step in range(11 * 8, 24 * 8)]
# The next turn may write the end of a prompt differently, and may be up to four times as long.
_SETTLED_SHARE, _LENGTHS_TRIED = 0.96, 16
# Pauses are counted in bins that end at these seconds. About the last 2,000 matter.
_BIN_ENDS = [2 ** (step / 4) for step in range(48)]
_BIN_SECONDS = np.diff(_BIN_ENDS, prepend=0)
_MEMORY, _PAUSES_A_FIT = 0.9995, 16
# Keeping a whole cache for a second costs this many seconds of its engine.
_RENT = 1.0
# The first sessions have had no time to return, so until this many have paused, all are taken to.
_LEAST_PAUSES = 256
_MOST_PAUSED = 512
# A session stays protected while its next turn is held, but the client may have left.
_AWAITED_SECONDS = 60.0
# A holder that has this share of a session, or of its prompt, need not make room for it.
_WARM_SHARE = 0.8


@dataclass(slots=True)
class Pauses:
    """How long one model's sessions pause, weighted by their tokens."""

    chances: list[float] = field(default_factory=lambda: [1.0] * len(_BIN_ENDS) + [0.0])
    """By bin, the chance that a session which has paused for so long comes back."""
    protected_seconds: float = 0.0
    has_returns: bool = False
    """Whether any session has come back. Until one does, the traffic may have none."""
    _count: int = 0
    _paused: float = 0.0
    _returned: np.ndarray = field(default_factory=lambda: np.zeros(len(_BIN_ENDS)))

    def add_pause(self, tokens: int, refill_seconds: float) -> None:
        """`refill_seconds` is the prefill that a whole cache of such sessions stands for."""
        self._paused += tokens
        self._count += 1
        if not self._count % _PAUSES_A_FIT and self._count >= _LEAST_PAUSES:
            returned = self._returned.cumsum() / max(self._paused, self._returned.sum(), 1)
            before = np.append(0, returned[:-1])
            self.chances[:-1] = ((returned[-1] - before) / (1 - before).clip(1e-9)).tolist()
            # Protection ends where the prefill that it saves most exceeds the rent for those still away.
            gains = refill_seconds * returned - _RENT * ((1 - before) * _BIN_SECONDS).cumsum()
            self.protected_seconds = _BIN_ENDS[gains.argmax()] if gains.max() > 0 else 0.0
            self._paused *= _MEMORY**_PAUSES_A_FIT
            self._returned *= _MEMORY**_PAUSES_A_FIT

    def add_return(self, tokens: int, seconds: float) -> None:
        if seconds <= _BIN_ENDS[-1]:
            self.has_returns = True
            self._returned[bisect_left(_BIN_ENDS, seconds)] += tokens


@dataclass(slots=True, eq=False)
class Session:
    """A session's latest turn."""

    name: int
    shared_tokens: int
    """The start of its prompt, which was cached for others when it first came."""
    tokens: int
    """The rest of its prompt."""
    paused: "Paused | None" = None
    """Where it has paused. None while it runs, and once it has gone on."""
    paused_at: float = 0.0
    returned_at: float = math.inf
    """When its next turn arrived, if that had to wait."""
    is_awaited: bool = False
    """Whether that turn found it cached."""

    def wait(self, prompt_tokens: int, cached_tokens: int, now: float) -> None:
        """Its next turn is held, and the warmest holder has `cached_tokens` of that."""
        self.returned_at = min(self.returned_at, now)
        self.is_awaited = not is_cold(self, prompt_tokens, cached_tokens)

    def resume(self, pauses: Pauses, now: float) -> None:
        if self.paused:
            self.paused.remove(self)
            self.paused = None
            pauses.add_return(self.tokens, min(self.returned_at, now) - self.paused_at)


@dataclass(slots=True)
class Paused:
    """The paused sessions that one holder may still have."""

    _sessions: dict[Session, None] = field(default_factory=dict)
    """The oldest comes first."""

    def add(self, session: Session, now: float) -> None:
        self._sessions[session], session.paused, session.paused_at = None, self, now
        if len(self._sessions) > _MOST_PAUSED:
            self.remove(next(iter(self._sessions)))

    def remove(self, session: Session) -> None:
        self._sessions.pop(session, None)

    def weigh(self, pauses: Pauses, idle_tokens: float, now: float) -> tuple[float, float]:
        """Returns the tokens that are protected, and those that are likely to be used again."""
        protected = likely = 0.0
        for session in reversed(self._sessions):
            if idle_tokens <= 0:
                break
            is_awaited = session.is_awaited and now < session.returned_at + _AWAITED_SECONDS
            seconds, tokens = 0 if is_awaited else now - session.paused_at, min(session.tokens, idle_tokens)
            protected += tokens if seconds < pauses.protected_seconds else 0
            likely += tokens * pauses.chances[bisect_left(_BIN_ENDS, seconds)]
            idle_tokens -= tokens
        return protected, likely


def is_cold(last: Session | None, prompt_tokens: int, cached_tokens: float) -> bool:
    """Whether a request brings its session to a holder that has so much of its prompt."""
    if last and cached_tokens >= last.shared_tokens + _WARM_SHARE * last.tokens:
        return False
    return cached_tokens < _WARM_SHARE * prompt_tokens


def last_turn_of(request: Request, table: Conversations) -> Session | None:
    """The paused turn that the request goes on from."""
    for name in _names(request, len(request.prompts[-1].tokens), _LENGTHS_TRIED):
        if type(session := table.by_name.get(name)) is Session and session.paused:
            return session
    return None


def next_turn_of(request: Request, last: Session | None, cached_tokens: int) -> Session | None:
    shared = min(last.shared_tokens if last else cached_tokens, request.prompt_tokens)
    for name in _names(request, _SETTLED_SHARE * len(request.prompts[-1].tokens), 1):
        return None if request.ends_session else Session(name, shared, request.prompt_tokens - shared)
    return None


def _names(request: Request, longest: float, count: int) -> Iterator[int]:
    end = bisect_right(_LENGTHS, longest)
    if end and request.session is not None:
        yield hash((Session, request.session))
    else:
        yield from (prefix_name(request, length) for length in reversed(_LENGTHS[max(0, end - count) : end]))
