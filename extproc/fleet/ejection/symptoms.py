"""What has lately happened to one endpoint's requests. It does no I/O, and takes the time as an argument.

Nothing here ejects an endpoint. Symptoms only raise a doubt, which `Ejector` settles with a probe.
"""

import math
from collections import deque

from extproc.engines.adapter import EngineMetrics, Totals

# Each response makes the earlier ones count for this much less, so about the last ten matter.
_KEPT = 0.9
_REQUESTS_BEFORE_DOUBT = 3
_STALL_SECONDS = 1.0
_RETRY_GAP_SECONDS = 1.0
_MAX_PROMPTS = 64
# An engine batches prompts into a step up to about this many tokens.
_STEP_TOKENS = 16_384
# After a request whose response we will not see, the engine's own counts stand in for it for this long.
_UNSEEN_SECONDS = 30.0


class Symptoms:
    def __init__(self) -> None:
        self.failures = self.successes = 0.0
        self.is_in_doubt = False
        self.is_asleep = False
        self.gets_chats = False
        """Whether its last request was a chat. The probe is then one too, since a template can break."""
        self.reported_requests = 0
        """The running and waiting requests at the last scrape."""
        self.alive_at = -math.inf
        """When the engine last showed that it is computing."""
        self.given_up = 0
        """The clients that have left or asked again since then."""
        self.probes = 0
        self.unaccepted = 0
        """The requests that we have sent since the engine last began one."""
        self.totals: Totals | None = None
        """The engine's counters at the last scrape."""
        self._sent: dict[int, float] = {}
        """When each prompt was first sent since the last sign of life."""
        self._uncached: deque[int] = deque(maxlen=_MAX_PROMPTS)
        self._failed_prompt: int | None = None
        self._unseen_at = self._scraped_at = -math.inf
        self._progress: object = None
        self._batches = 0
        self._has_answered = False

    @property
    def failure_share(self) -> float:
        return self.failures / (self.failures + self.successes) if self.failures else 0.0

    @property
    def step_tokens(self) -> int:
        """The most prompt tokens that the engine's present step may have, going by our last requests."""
        return max([min(sum(self._uncached), _STEP_TOKENS), *self._uncached])

    def forget(self) -> None:
        self.failures = self.successes = 0.0
        self._clear_doubt()

    def sent(self, prompt: int, uncached_tokens: int, now: float) -> None:
        """`prompt` is a hash, by which a client's second try is recognised."""
        self.unaccepted += 1
        self._uncached.append(uncached_tokens)
        if prompt in self._sent:
            self.given_up += now - self._sent[prompt] > _RETRY_GAP_SECONDS
        elif len(self._sent) < _MAX_PROMPTS:
            self._sent[prompt] = now

    def lost_sight(self, now: float) -> None:
        self._unseen_at = now

    def succeeded(self) -> None:
        self._has_answered = True
        self._add(successes=1)

    def failed(self, prompt: int) -> None:
        """One prompt that fails again and again says no more about the engine than its first failure did."""
        self.is_in_doubt = True
        if prompt != self._failed_prompt:
            self._add(failures=1)
        self._failed_prompt = prompt

    def was_invalid(self, prompt: int) -> None:
        """One 400 raises no doubt. A run of them does, since a broken engine may refuse everything."""
        self._sent.pop(prompt, None)

    def abandoned(self) -> None:
        self.given_up += 1

    def saw_events(self, batches: int, unannounced: int, now: float) -> None:
        if batches != self._batches:
            self._batches = batches
            if self.totals is None:
                self.unaccepted = 0
            self.showed_life(now)
        elif self.totals is None:
            self.is_in_doubt |= unannounced + self.given_up >= _REQUESTS_BEFORE_DOUBT - 1 and bool(self._sent)

    def saw_no_events(self, now: float) -> None:
        """Takes the place of `saw_events` for an engine that sends none. Its answers show that it lives."""
        has_answered, self._has_answered = self._has_answered, False
        if self.totals is None:
            if has_answered:
                self.unaccepted = 0
                self.showed_life(now)
            self.is_in_doubt |= self.given_up >= _REQUESTS_BEFORE_DOUBT - 1 and bool(self._sent)

    def scraped(self, metrics: EngineMetrics, now: float) -> None:
        before, totals = self.totals, metrics.totals
        scraped_before, self._scraped_at = self._scraped_at, now
        self.totals, self.is_asleep = totals, metrics.is_asleep
        self.reported_requests = sum(report.running + report.waiting for report in metrics.reports.values())
        # During a chunked prefill no token counter moves, but the KV cache fills.
        counted = totals.processed_tokens if totals else metrics.progress
        progress = counted, [report.kv_use for report in metrics.reports.values()]
        has_moved, self._progress = progress != self._progress, progress
        if totals is None:
            if has_moved and scraped_before > -math.inf:
                self.showed_life(now)
            return
        if before and now - self._unseen_at < _UNSEEN_SECONDS:
            self._add_counted(before, totals)
        if not before or _begun(totals) != _begun(before):
            self.unaccepted = 0
        has_queue = any(report.waiting for report in metrics.reports.values())
        self.is_in_doubt |= self.unaccepted >= _REQUESTS_BEFORE_DOUBT and not has_queue
        if has_moved:
            self.showed_life(now)
        elif self.reported_requests:
            self.is_in_doubt |= now - self.alive_at > _STALL_SECONDS
        elif self._sent:
            # It says that it is idle, yet we sent it a request a while ago.
            self.is_in_doubt |= next(iter(self._sent.values())) < min(scraped_before, now - _STALL_SECONDS)

    def was_probed(self) -> None:
        # A probe that the engine began shows in its counters. After any other, the count goes on.
        unaccepted = min(self.unaccepted, _REQUESTS_BEFORE_DOUBT - 1)
        self._clear_doubt()
        self.probes, self.unaccepted = self.probes + 1, unaccepted if self.totals else 0

    def _clear_doubt(self) -> None:
        self.is_in_doubt, self.given_up, self.unaccepted = False, 0, 0
        self._sent.clear()

    def showed_life(self, now: float) -> None:
        self.alive_at, self.given_up = now, 0
        self._sent.clear()

    def _add_counted(self, before: Totals, after: Totals) -> None:
        def rise(status: str) -> int:
            return max(after.responses.get(status, 0) - before.responses.get(status, 0), 0)

        failures = max(rise("5xx") - max(after.rejections - before.rejections, 0), 0)
        self._add(failures, rise("2xx"))
        self.is_in_doubt |= failures > 0

    def _add(self, failures: int = 0, successes: int = 0) -> None:
        if count := failures + successes:
            kept = _KEPT**count
            weight = (1 - kept) / (1 - _KEPT) / count
            self.failures = self.failures * kept + failures * weight
            self.successes = self.successes * kept + successes * weight


def _begun(totals: Totals) -> int:
    """Rises when the engine begins a request. With prefix caching off, its cache counters stay at 0."""
    return totals.prompt_tokens or totals.processed_tokens
