"""The part of a rank's health that tells an idle engine from one whose KV events do not reach us.

An event socket has no heartbeat, so silence alone means nothing. But an engine announces every full block
that it computes. If its counters show such blocks and no batch follows, events are overdue. A step can take
minutes, so that time counts only up to the last poll that found the engine idle or moving.

SGLang's counters prove less. They can trail its events by a whole step, and it announces a page only once,
however often it computes it. So there, several of our own requests must have gone unannounced as well.
"""

import math

from extproc.engines.adapter import RankWork
from extproc.events.stream import Received
from extproc.fleet.health.signals import Polled

_MISSING_BLOCKS = 4
_UNANNOUNCED_REQUESTS = 3
# Until an event gives the block size, counters alone must exceed a large one.
_SMALL_BLOCK, _LARGE_BLOCK = 16, 256
_UNHEARD_SECONDS = 2.0
_UNREACHED_SECONDS = 5.0


class EventWatch:
    def __init__(self) -> None:
        self.overdue_seconds = 0.0
        self.is_unheard = False
        """Whether events have been overdue for long, and none has come since."""
        self.is_unreached = False
        """Whether we cannot connect to its event socket, although the engine is healthy."""
        self._overdue_since = self._dialling_since = math.inf
        self._received = Received()
        self._work: RankWork | None = None
        self._has_counters = False
        self._tokens = self._requests = self._unannounced = self._stored_before = 0

    def unannounced(self) -> None:
        self._unannounced += 1

    def probed(self) -> None:
        """Our probe's tokens must not bear out requests that the engine has refused."""
        self._unannounced = 0

    def pause(self) -> None:
        self._dialling_since = math.inf

    def polled(self, polled: Polled, is_between_steps: bool, now: float) -> None:
        before, self._received = self._received, polled.received
        received = polled.received
        if (received.batches, received.restarts) != (before.batches, before.restarts):
            self.is_unheard &= received.batches == before.batches
            self._forget()
        # An event can arrive before the poll that counts its tokens, so two polls' worth are taken off.
        stored = received.stored_tokens - before.stored_tokens
        if polled.work:
            self._count(polled.work, stored + self._stored_before)
        self._stored_before = stored
        self._judge(now)
        if is_between_steps:
            self.overdue_seconds = max(now - self._overdue_since, 0)
        self.is_unheard |= self.overdue_seconds > _UNHEARD_SECONDS
        self._dialling_since = min(self._dialling_since, now) if polled.is_dialling else math.inf
        self.is_unreached = now - self._dialling_since > _UNREACHED_SECONDS

    def _count(self, work: RankWork, announced: int) -> None:
        before, self._work, self._has_counters = self._work or work, work, True
        tokens = work.uncached_tokens - before.uncached_tokens
        requests = work.started_requests - before.started_requests
        if tokens < 0:
            # The engine restarted, or one of the two answers was wrong. Neither can serve as a base.
            self._work = None
            self._forget()
        elif requests < 0:
            self._forget()  # A client has left, so its prompt may never be computed.
        elif requests or self._received.is_radix:
            # vLLM also counts the tokens of a request that goes on waiting, or that was aborted.
            self._tokens += max(tokens - announced, 0)
            self._requests += requests
            if self._missing_tokens(_SMALL_BLOCK) <= 0:
                self._tokens = self._requests = 0

    def _missing_tokens(self, assumed_block: int, spare_blocks: int = 0) -> int:
        """Each request may end in a partial block, which is never announced."""
        return self._tokens - (self._requests + spare_blocks) * (self._received.block_size or assumed_block)

    def _judge(self, now: float) -> None:
        # The engine may have refused the unannounced requests, so its counters must bear them out.
        is_borne_out = self._tokens >= _SMALL_BLOCK * self._unannounced or not self._has_counters
        if (
            self._received.is_garbled
            or (self._unannounced >= _UNANNOUNCED_REQUESTS and is_borne_out)
            or (not self._received.is_radix and self._missing_tokens(_LARGE_BLOCK, _MISSING_BLOCKS) > 0)
        ):
            self._overdue_since = min(self._overdue_since, now)

    def _forget(self) -> None:
        self._tokens = self._requests = self._unannounced = 0
        self._overdue_since, self.overdue_seconds = math.inf, 0.0
