"""Tells an engine that is idle from one whose events do not reach us. It does no I/O and has no clock.

An event socket has no heartbeat, so silence alone means nothing. But an engine announces every full block
that it computes. If its own counters show such blocks and no batch follows, events are overdue.

SGLang's counters prove less. They can trail its events by a whole step, and it announces a page only once,
however often it computes it. So there, several of our own requests must have gone unannounced as well.
"""

_MISSING_BLOCKS = 4
_UNANNOUNCED_REQUESTS = 3
# Until an event gives the block size we assume a large one, so that short prompts raise no alarm.
_ASSUMED_BLOCK_SIZE = 256


class StallWatch:
    def __init__(self) -> None:
        self.overdue_since: float | None = None
        self._has_counters = False
        self._totals: tuple[int, int] | None = None
        self._block_size = _ASSUMED_BLOCK_SIZE
        self._missing_tokens = 0
        self._unannounced_requests = 0
        # An event can arrive before the scrape that counts its tokens, so two scrapes' worth are kept.
        self._announced_tokens = self._announced_tokens_before = 0

    def heard(self, stored_tokens: int = 0) -> None:
        """A batch arrived, so nothing is overdue."""
        self.overdue_since = None
        self._missing_tokens = self._unannounced_requests = 0
        self._announced_tokens += stored_tokens

    def missed(self, now: float) -> None:
        if self.overdue_since is None:
            self.overdue_since = now

    def saw_unannounced_request(self, now: float) -> None:
        """The engine may have refused such a request, so this counts only where it has no counters."""
        self._unannounced_requests += 1
        if not self._has_counters and self._unannounced_requests >= _UNANNOUNCED_REQUESTS:
            self.missed(now)

    def saw_work(
        self, uncached_tokens: int, started_requests: int, block_size: int, is_radix: bool, now: float
    ) -> None:
        """Takes the engine's running totals, once for each scrape. `block_size` is 0 while it is unknown."""
        self._block_size = block_size = block_size or self._block_size
        before, self._totals, self._has_counters = self._totals, (uncached_tokens, started_requests), True
        announced = self._announced_tokens + self._announced_tokens_before
        self._announced_tokens_before, self._announced_tokens = self._announced_tokens, 0
        if before is None:
            return
        if uncached_tokens < before[0]:
            # The engine restarted, or one of the two answers was wrong. Neither can serve as a base.
            self._totals = None
            self.heard()
            return
        # Each request may end in a partial block, which is never announced.
        partial = block_size * max(0, started_requests - before[1])
        self._missing_tokens += max(0, uncached_tokens - before[0] - partial - announced)
        is_borne_out = not is_radix or self._unannounced_requests >= _UNANNOUNCED_REQUESTS
        if is_borne_out and self._missing_tokens > _MISSING_BLOCKS * block_size:
            self.missed(now)
