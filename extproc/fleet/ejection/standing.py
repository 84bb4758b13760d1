"""Whether an endpoint is in service, ejected, on trial or at its limit. The time is an argument."""

import math
from collections.abc import Callable
from enum import StrEnum

_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0
# A probe costs no client anything, so an engine that fails them is tried more often.
_LONGEST_PROBE_PAUSE_SECONDS = 8.0
_TRIAL_SECONDS = 3.0
_TRIAL_GAP_SECONDS = 1.0
# An endpoint that has been back for this long starts again at the first pause.
_FORGIVEN_SECONDS = 30.0
_LIMIT_SECONDS = 30.0


class Ejection(StrEnum):
    """Why an endpoint was ejected. The values are metric labels."""

    ERRORS = "errors"
    HUNG = "hung"
    ASLEEP = "asleep"


class Standing:
    """It calls `changed` whenever the endpoint is ejected, returns, or starts or stops being throttled."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self.ejection: Ejection | None = None
        self.ejections = dict.fromkeys(map(str, Ejection), 0)
        self.ejected_at = self.probe_at = self._returned_at = self._sent_at = -math.inf
        self._pause = 0.0
        self._trial_until: float | None = None
        self._limit: float | None = None
        self._limit_until = -math.inf

    @property
    def is_on_trial(self) -> bool:
        return self._trial_until is not None

    @property
    def is_throttled(self) -> bool:
        return self._trial_until is not None or self._limit is not None

    def eject(self, reason: Ejection, passes_probes: bool, now: float) -> None:
        longest = _LONGEST_PAUSE_SECONDS if passes_probes else _LONGEST_PROBE_PAUSE_SECONDS
        is_forgiven = now - self._returned_at > _FORGIVEN_SECONDS
        self._pause = _FIRST_PAUSE_SECONDS if is_forgiven else min(2 * self._pause, longest)
        self.ejection, self.ejected_at, self.probe_at = reason, now, now + self._pause
        self.ejections[reason] += 1
        self._trial_until = self._limit = None
        self._changed()

    def failed_probe(self, now: float) -> None:
        self._pause = min(2 * self._pause, _LONGEST_PROBE_PAUSE_SECONDS)
        self.probe_at = now + self._pause

    def readmit(self, now: float) -> None:
        """After errors it gets a trickle of requests first, since a probe tries less than clients do."""
        self._trial_until = now + _TRIAL_SECONDS if self.ejection is Ejection.ERRORS else None
        self.ejection, self._returned_at = None, now
        self._changed()

    def reset(self) -> None:
        if self.ejection or self.is_throttled:
            self.ejection = self._trial_until = self._limit = None
            self._changed()

    def refused_at(self, open_requests: float, now: float) -> None:
        """The engine's queue was full with this many requests, so it gets no more than that for a while."""
        is_new = self._limit is None
        self._limit, self._limit_until = min(open_requests, self._limit or math.inf), now + _LIMIT_SECONDS
        if is_new:
            self._changed()

    def sent(self, now: float) -> None:
        self._sent_at = now

    def must_rest(self, now: float) -> bool:
        return self.is_on_trial and now - self._sent_at < _TRIAL_GAP_SECONDS

    def is_full(self, open_requests: float) -> bool:
        return self._limit is not None and open_requests >= self._limit

    def expire(self, now: float) -> None:
        if self._trial_until is not None and now > self._trial_until:
            self._trial_until = None
            self._changed()
        if self._limit is not None and now > self._limit_until:
            self._limit = None
            self._changed()
