"""The health of one rank, as a state machine with no I/O and no clock.

A client can provoke any status, timeout or retry. So these only raise a doubt, which a probe settles: a
one-token request of our own. A probe that fails or hangs counts only if a peer passes.

    HEALTHY   -> SUSPECT    two probes fail
    SUSPECT   -> FAILING    a peer passes; if none does, back to HEALTHY
    FAILING   -> ON_TRIAL   a probe passes, or the peers fail it too; soon after, HEALTHY
    HEALTHY  <-> HUNG       a probe stays open, and nothing moves for far longer than a step should take
    HEALTHY  <-> ASLEEP     its metrics say so
    any       -> SILENT, UNREADY or DOWN    its health check fails; when it passes, HEALTHY
"""

import math
from collections import deque

from extproc.fleet.health import signals
from extproc.fleet.health.event_watch import EventWatch
from extproc.fleet.health.signals import EJECTIONS, FAILED_CHECKS, State
from scorer.prompts import Api

FULL_STATUSES = (429, 503)
QUIET_SECONDS = 1.0
_REQUESTS_BEFORE_DOUBT = 3
_PROBE_PAUSE_SECONDS, _LONGEST_PROBE_PAUSE_SECONDS = 1.0, 8.0
_TRIAL_SECONDS, _TRIAL_GAP_SECONDS = 3.0, 1.0
# A failed probe, an ejection and a full queue are remembered for this long.
_MEMORY_SECONDS = 30.0
# No counter moves during a step. An engine batches prompts into one up to about the larger number of
# tokens. We allow for the smaller one at least, since others may send it prompts too.
_LEAST_STEP_TOKENS, _BATCHED_STEP_TOKENS = 2048, 16_384
_STEP_MARGIN, _GRACE_SECONDS = 4, 2.0
_TRY_SECONDS, _UNTRIED = 0.25, (0, -math.inf)
_MAX_PROMPTS = 64
_PROBE_APIS = {Api.RESPONSES: Api.CHAT, Api.MESSAGES: Api.CHAT} | dict.fromkeys(
    (Api.GENERATE, Api.TOKENS), Api.COMPLETIONS
)


class Health:
    def __init__(self, state: State) -> None:
        self.state = state
        self.events = EventWatch()
        self.max_requests: float | None = None
        """Its load when its full queue last refused our probe."""
        self.is_probing = self.needs_peer = False
        self._is_in_doubt = False
        self._used_api = Api.COMPLETIONS
        self._served_apis: set[Api] = set()
        self._polled: signals.Polled | None = None
        self._has_counters = False
        self._unaccepted = 0
        """The requests that we have sent since it last began one."""
        self._tries: dict[int, tuple[int, float]] = {}
        """How often, and when last, each unanswered prompt was sent since the last sign of life."""
        self._uncached: deque[int] = deque(maxlen=_MAX_PROMPTS)
        self._step_tokens = 0
        self._longest_answer = 0.0
        self._hung_after = self._waiting_since = math.inf
        self._quiet_since = self._sent_at = self._accepted_at = self._polled_at = self._full_at = -math.inf
        self._probe_at = self._probed_at = self._failed_at = self._returned_at = -math.inf
        self._pause = 0.0

    @property
    def probe_api(self) -> Api:
        """The API that clients use, unless the rank is only known to serve another."""
        served = self._served_apis
        return self._used_api if self._used_api in served or not served else min(served)

    @property
    def is_throttled(self) -> bool:
        return self.state is State.ON_TRIAL or self.max_requests is not None

    def wants_probe(self, now: float) -> bool:
        is_open = self.state is State.FAILING or (self._is_in_doubt and self._is_serving)
        return is_open and not self.is_probing and now >= self._probe_at

    def wants_timing(self, now: float) -> bool:
        """Whether it may be hung, which takes a `PeerTimed` to tell."""
        return self._is_serving and self._hung_after == math.inf and now - self._quiet_since >= QUIET_SECONDS

    def must_rest(self, now: float) -> bool:
        return self.state is State.ON_TRIAL and now - self._sent_at < _TRIAL_GAP_SECONDS

    def is_full(self, open_requests: float) -> bool:
        return self.max_requests is not None and open_requests >= self.max_requests

    def is_retried(self, prompt: int) -> bool:
        return self._tries.get(prompt, _UNTRIED)[0] > 1

    def failed_tries(self, prompt: int) -> int:
        """How often the prompt was sent, and a later poll still found no sign of life."""
        tries, tried_at = self._tries.get(prompt, _UNTRIED)
        return tries if self._polled_at > tried_at + _TRY_SECONDS else tries - 1

    def observe(self, signal: signals.Signal, now: float) -> None:
        match signal:
            case signals.Sent():
                self._sent(signal, now)
            case signals.Answered():
                self._answered(signal, now)
            case signals.Ended(None):
                self._is_in_doubt |= not self._has_counters and self._unaccepted > 1
            case signals.Ended(seconds) if seconds and not self._has_counters:
                self._longest_answer = max(seconds, 0.99 * self._longest_answer)
            case signals.Polled():
                self._saw_metrics(signal, now)
                self._pass_time(now)
            case signals.Unannounced():
                self.events.unannounced()
                self._is_in_doubt |= not self._has_counters and self._unaccepted > 1
            case signals.Checked(state) if state in FAILED_CHECKS or self.state in FAILED_CHECKS:
                self.events.pause()
                self._start_afresh(state)
            case signals.ProbeSent():
                self.is_probing, self._is_in_doubt, self._probed_at = True, False, now
                self._begin_step(now)
            case signals.Probed():
                self._probed(signal, now)
            case signals.PeerProbed(has_passed) if self.needs_peer:
                self._compared(has_passed, now)
            case signals.PeerTimed(probe_seconds, seconds_per_token) if self.wants_timing(now):
                # Without counters a full batch looks just like a hang, until one of its requests ends.
                wait = probe_seconds + (0 if self._has_counters else self._longest_answer)
                step = self._step_tokens * seconds_per_token
                self._hung_after = self._quiet_since + _GRACE_SECONDS + _STEP_MARGIN * (step + wait)
            case signals.Pardoned() if self.state not in FAILED_CHECKS:
                self._start_afresh(State.HEALTHY)

    @property
    def _is_serving(self) -> bool:
        return self.state is State.HEALTHY or self.state is State.ON_TRIAL

    def _sent(self, sent: signals.Sent, now: float) -> None:
        self._sent_at = now
        if sent.api is None:
            return
        self._used_api = _PROBE_APIS.get(sent.api, sent.api)
        self._unaccepted += 1
        self._uncached.append(sent.uncached_tokens)
        self._waiting_since = min(self._waiting_since, now)
        if sent.prompt is not None and (sent.prompt in self._tries or len(self._tries) < _MAX_PROMPTS):
            tries = max(self.failed_tries(sent.prompt), 0)
            self._tries[sent.prompt] = tries + 1, now
            self._is_in_doubt |= tries > 0 and not self._has_counters

    def _answered(self, answer: signals.Answered, now: float) -> None:
        if answer.status >= 400:
            self._tries.pop(answer.prompt or 0, None)
            # One 400 raises no doubt. A run of them does, since a broken engine may refuse everything.
            is_run = self._unaccepted >= _REQUESTS_BEFORE_DOUBT
            self._is_in_doubt |= answer.status >= 500 or answer.status in FULL_STATUSES or is_run
        elif answer.api:
            self._served_apis.add(_PROBE_APIS.get(answer.api, answer.api))
            self._accepted_at = now
            # A stream gets its status before the engine core has seen it, so counters are the better sign.
            if not self._has_counters:
                self._unaccepted = 0
                self._showed_life(now)

    def _saw_metrics(self, polled: signals.Polled, now: float) -> None:
        before, self._polled = self._polled or polled, polled
        polled_before, self._polled_at = self._polled_at, now
        report, has_events = polled.report, polled.received.batches != before.received.batches
        had_counters, self._has_counters = self._has_counters, polled.progress is not None
        # During a chunked prefill no token counter moves, but the KV cache fills.
        has_filled = report and before.report and report.kv_use != before.report.kv_use
        has_counted = had_counters and self._has_counters and polled.progress != before.progress
        has_moved = bool(has_events or has_filled or has_counted)
        is_busy = bool(report and (report.running or report.waiting))
        self.events.polled(polled, has_moved or not is_busy, now)
        if polled.begun != before.begun or (has_events and not self._has_counters):
            self._unaccepted, self._accepted_at = 0, now
        if has_moved:
            self._showed_life(now)
        elif self._has_counters:
            # If it says that it is idle, it may have lost a request that we sent before the last poll.
            since = self._quiet_since if is_busy else self._waiting_since
            self._is_in_doubt |= since < min(polled_before, now - QUIET_SECONDS)
        if self._has_counters and not (report and report.waiting):
            is_on_trial = self.state is State.ON_TRIAL
            self._is_in_doubt |= self._unaccepted >= (1 if is_on_trial else _REQUESTS_BEFORE_DOUBT)
        self._is_in_doubt |= polled.has_new_errors and self._sent_at > self._probed_at
        if polled.is_asleep != (self.state is State.ASLEEP) and self.state not in FAILED_CHECKS:
            self._start_afresh(State.ASLEEP if polled.is_asleep else State.HEALTHY)

    def _pass_time(self, now: float) -> None:
        if self.is_probing and self._is_serving and now > self._hung_after:
            self.state = State.HUNG
        elif self.state is State.ON_TRIAL and now - self._returned_at > _TRIAL_SECONDS:
            self.state = State.HEALTHY
        if now - self._full_at > _MEMORY_SECONDS:
            self.max_requests = None

    def _showed_life(self, now: float) -> None:
        self._tries.clear()
        self._waiting_since = math.inf
        self._quiet_since = now
        if self.is_probing:
            self._begin_step(now)
        if self.state is State.HUNG:
            self.state = State.HEALTHY

    def _begin_step(self, now: float) -> None:
        batched = min(sum(self._uncached), _BATCHED_STEP_TOKENS)
        self._step_tokens = max(_LEAST_STEP_TOKENS, batched, *self._uncached)
        self._quiet_since, self._hung_after = now, math.inf

    def _probed(self, probed: signals.Probed, now: float) -> None:
        status, is_ejected = probed.status, self.state is State.FAILING
        if self.state is State.HUNG:
            self.state = State.HEALTHY
        # A 4xx may be the probe's own fault, as with a wrong `api_key`. It counts if clients fare no better.
        has_stopped = self._unaccepted > 1 and now - self._accepted_at > 2 * _TRY_SECONDS
        refuses_clients = has_stopped or self.state is not State.HEALTHY
        if status < 400:
            self._served_apis.add(probed.api)
            self._unaccepted = 0
            self.events.probed()
            self._showed_life(now)
            self._acquit(now)
        elif status in FULL_STATUSES and probed.load:
            self.max_requests, self._full_at = min(probed.load, self.max_requests or math.inf), now
            self._acquit(now)
        elif status < 500 and status not in FULL_STATUSES and not refuses_clients:
            self._acquit(now, _TRY_SECONDS)
        elif is_ejected or now - self._failed_at < _MEMORY_SECONDS:
            self.state, self.needs_peer = State.FAILING if is_ejected else State.SUSPECT, True
        else:
            self.is_probing, self._is_in_doubt, self._failed_at = False, True, now

    def _compared(self, has_peer_passed: bool, now: float) -> None:
        if not has_peer_passed:
            self._failed_at = -math.inf
            self._acquit(now)
            return
        is_forgiven = self.state not in EJECTIONS and now - self._returned_at > _MEMORY_SECONDS
        self._pause = min(2 * self._pause, _LONGEST_PROBE_PAUSE_SECONDS)
        self._pause = _PROBE_PAUSE_SECONDS if is_forgiven else self._pause
        self._start_afresh(State.FAILING)
        self._failed_at, self._probe_at = now, now + self._pause

    def _acquit(self, now: float, pause: float = _PROBE_PAUSE_SECONDS) -> None:
        self.is_probing = self.needs_peer = False
        self._unaccepted = min(self._unaccepted, _REQUESTS_BEFORE_DOUBT - 1)
        self._waiting_since, self._probe_at = math.inf, now + pause
        if self.state is State.FAILING:
            self.state, self._returned_at, self._probe_at = State.ON_TRIAL, now, now
        elif self.state is State.SUSPECT:
            self.state = State.HEALTHY

    def _start_afresh(self, state: State) -> None:
        self.state, self.max_requests = state, None
        self.is_probing = self.needs_peer = self._is_in_doubt = False
        self._unaccepted, self._waiting_since = 0, math.inf
