"""Dynamo's ThunderAgent scheduler, with its defaults. It is told each session's id and end.

It pins a session to an endpoint, and counts the session's tokens there until it ends, also between turns.
Every 5 s it resumes the paused sessions that fit, and then pauses sessions on the endpoints that are too
full. A paused session has no endpoint, and its next request waits. Its priority boosts are left out, since
they act only in Dynamo's router queue, which is off by default.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from fleetsim.simulate.policy import Arrival, Policy, Send
from fleetsim.simulate.workload import Deployment
from scorer.load import EngineReport

# Shares of an endpoint's capacity.
_PAUSE_ABOVE, _PAUSE_DOWN_TO, _RESUME_UP_TO = 0.95, 0.80, 0.85
_LONGEST_WAIT_S = 1800
_SPARE_TOKENS = 100


@dataclass(slots=True, eq=False)
class _Session:
    tokens: int = 0
    turns: int = 0
    endpoint: int | None = None
    request: Arrival | None = None
    """None between turns."""
    since: float = 0.0
    """When its request came, or the last one ended."""
    pauses_after_turn: bool = False


class ThunderAgent(Policy):
    report_interval_s = 5.0

    def __init__(self, deployment: Deployment, rng: random.Random, send: Send) -> None:
        super().__init__(deployment, rng, send)
        self._capacity = deployment.engine.cache_tokens + deployment.engine.host_tokens
        self._sessions: dict[int, _Session] = {}
        self._used = [0] * self.ready
        self._paused: dict[_Session, None] = {}

    def arrive(self, arrival: Arrival, now: float) -> None:
        session = self._sessions.setdefault(arrival.conversation, _Session())
        session.request, session.since, session.turns = arrival, now, session.turns + 1
        self._resize(session, arrival.prompt_tokens)
        if session.endpoint is not None:
            self.send(arrival, session.endpoint)
        elif self._paused or self._used[self._emptiest()] + session.tokens > self._capacity:
            self._paused[session] = None
        else:
            self._place(session, self._emptiest())

    def ended(self, arrival: Arrival, now: float) -> None:
        session = self._sessions[arrival.conversation]
        session.request, session.since = None, now
        self._resize(session, arrival.prompt_tokens + arrival.output_tokens)
        if arrival.is_last_turn:
            self._used[arrival.endpoint] -= self._sessions.pop(arrival.conversation).tokens
        elif session.pauses_after_turn:
            self._pause(session, arrival.endpoint)

    def reports(self, reports: Sequence[EngineReport], now: float) -> None:
        for session in [each for each in self._paused if each.request]:
            if now - session.since >= _LONGEST_WAIT_S:
                self._place(session, self._emptiest_now(now))
        self._resume()
        for endpoint, used in enumerate(self._used):
            if used > _PAUSE_ABOVE * self._capacity:
                self._shed(endpoint)

    def _resume(self) -> None:
        """Waiting turns are chosen first, then new sessions, then the rest; the smallest first in each."""
        ceiling = _RESUME_UP_TO * self._capacity
        room = sum(max(0, ceiling - used) for used in self._used[: self.ready])
        chosen = []
        for session in sorted(
            self._paused, key=lambda each: (1 if each.turns == 1 else 0 if each.request else 2, each.tokens)
        ):
            if session.tokens <= room:
                room -= session.tokens
                chosen.append(session)
        for session in sorted(chosen, key=lambda each: -each.tokens):
            if self._used[self._emptiest()] + session.tokens <= ceiling:
                self._place(session, self._emptiest())

    def _shed(self, endpoint: int) -> None:
        """Pauses the smallest sessions that are between turns. If that is not enough, all others follow."""
        own = [each for each in self._sessions.values() if each.endpoint == endpoint]
        for session in sorted(own, key=lambda each: (each.request is not None, each.tokens)):
            if self._used[endpoint] <= _PAUSE_DOWN_TO * self._capacity:
                return
            if session.request:
                session.pauses_after_turn = True
            else:
                self._pause(session, endpoint)

    def _emptiest(self) -> int:
        return min(range(self.ready), key=self._used.__getitem__)

    def _emptiest_now(self, now: float) -> int:
        """Here a session's tokens count half as much for each second since its turn ended."""
        used = [0.0] * self.ready
        for each in self._sessions.values():
            if each.endpoint is not None:
                used[each.endpoint] += each.tokens * (1 if each.request else 2 ** (each.since - now))
        return used.index(min(used))

    def _resize(self, session: _Session, tokens: int) -> None:
        if session.endpoint is not None:
            self._used[session.endpoint] += tokens + _SPARE_TOKENS - session.tokens
        session.tokens = tokens + _SPARE_TOKENS

    def _place(self, session: _Session, endpoint: int) -> None:
        self._paused.pop(session, None)
        session.endpoint = endpoint
        self._used[endpoint] += session.tokens
        if session.request:
            self.send(session.request, endpoint)

    def _pause(self, session: _Session, endpoint: int) -> None:
        self._used[endpoint] -= session.tokens
        session.endpoint, session.pauses_after_turn = None, False
        self._paused[session] = None
