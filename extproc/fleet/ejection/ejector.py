"""Outlier ejection: takes an endpoint out of the picks while it cannot answer, and lets it return.

A client's bad requests can look just like a sick engine. So symptoms only lead to a probe, a one-token
request of our own, and the probe decides:

- It fails twice: the endpoint is ejected for `errors`.
- It gets no answer, and the engine shows no life for longer than its prefill could take: `hung`.
- It passes: the endpoint stays, unless it fails far more of its clients' requests than its peers do.

An endpoint is ejected only while a peer of the same model is left that is doing well. An ejected one is
probed after a growing pause, and returns when a probe passes.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from extproc.engines.calls import EngineError
from extproc.fleet.ejection.standing import Ejection
from extproc.fleet.endpoint import Endpoint, Health
from extproc.logs import fields, log
from scorer import Router

_PROBE_SECONDS = 30.0
_PROBE_PAUSE_SECONDS = 1.0
_HUNG_SECONDS = 3.0
_HUNG_SECONDS_ONCE_CLIENTS_GIVE_UP = 1.0
_LONGEST_STEP_SECONDS = 120.0
# No counter moves during a step. We allow four times the measured time for its prompt tokens, and assume a
# CPU's speed until the engine has sent enough events for a measurement.
_STEP_MARGIN = 4
_UNMEASURED_RATE, _MOST_RATE = 200.0, 2000.0
_BATCHES_FOR_A_RATE = 20
# Where probes pass, it takes about this many recent failures, and this share of the responses.
_OUTLIER_FAILURES, _OUTLIER_SHARE, _OUTLIER_TIMES_PEERS = 4.0, 0.3, 4
_HEALTHY_SHARE = 0.5


class _Verdict(Enum):
    PASSED = auto()
    FAILED = auto()
    UNCLEAR = auto()
    UNANSWERED = auto()


@dataclass(slots=True)
class _Probe:
    task: asyncio.Task[None]
    started_at: float
    step_seconds: float
    """How long the engine's present step may take."""


class Ejector:
    def __init__(self, endpoints: Mapping[str, Endpoint], router: Router) -> None:
        self._endpoints = endpoints
        self._router = router
        self.is_enabled = True
        self._probes: dict[Endpoint, _Probe] = {}

    def forget(self, endpoint: Endpoint) -> None:
        if probe := self._probes.pop(endpoint, None):
            probe.task.cancel()

    def review(self, endpoint: Endpoint, now: float) -> None:
        """Call it after each scrape and each failed request."""
        symptoms, standing = endpoint.symptoms, endpoint.standing
        if not self.is_enabled:
            self.forget(endpoint)
            symptoms.forget()
            standing.reset()
            return
        if self._endpoints.get(endpoint.address) is not endpoint or endpoint.health is not Health.UP:
            return
        if endpoint.counters.batches or (endpoint.engine.kind == "vllm" and endpoint.expects_events):
            symptoms.saw_events(endpoint.counters.batches, endpoint.counters.unannounced, now)
        else:
            symptoms.saw_no_events(now)
        probe = self._probes.get(endpoint)
        if standing.ejection is Ejection.ASLEEP:
            if not symptoms.is_asleep:
                self._readmit(endpoint, now)
        elif standing.ejection is Ejection.HUNG and symptoms.alive_at > standing.ejected_at:
            self._readmit(endpoint, now)
        elif standing.ejection:
            if not self._healthy_peer(endpoint):
                standing.probe_at = min(standing.probe_at, now + _PROBE_PAUSE_SECONDS)
            if now >= standing.probe_at and not probe:
                self._start_probe(endpoint, now)
        elif symptoms.is_asleep:
            self._eject(endpoint, Ejection.ASLEEP, now)
        elif self._is_outlier(endpoint) and not (probe and now - probe.started_at < _PROBE_PAUSE_SECONDS):
            self._eject(endpoint, Ejection.ERRORS, now, passes_probes=True)
        elif probe:
            if self._is_hung(endpoint, probe, now):
                self._eject(endpoint, Ejection.HUNG, now)
        elif (
            symptoms.is_in_doubt or (standing.is_on_trial and symptoms.unaccepted)
        ) and now >= standing.probe_at:
            self._start_probe(endpoint, now)
        standing.expire(now)

    def _peers(self, endpoint: Endpoint) -> list[Endpoint]:
        """Those that could take over its work. A vLLM decoder can do a prefiller's, but not the reverse."""
        prefills = endpoint.spec.role == "prefill"
        return [
            each
            for each in self._endpoints.values()
            if each is not endpoint
            and each.model is endpoint.model
            and each.health is Health.UP
            and not each.spec.drain
            and ((each.spec.role == "prefill") == prefills or (prefills and each.engine.kind == "vllm"))
        ]

    def _healthy_peer(self, endpoint: Endpoint) -> Endpoint | None:
        for peer in self._peers(endpoint):
            symptoms = peer.symptoms
            if not (peer.standing.ejection or symptoms.is_asleep or symptoms.failure_share > _HEALTHY_SHARE):
                return peer
        return None

    def _is_outlier(self, endpoint: Endpoint) -> bool:
        """No probe confirms this, so it never takes out more than half of the pool."""
        symptoms = endpoint.symptoms
        if symptoms.failures < (1 if endpoint.standing.is_on_trial else _OUTLIER_FAILURES):
            return False
        peers = self._peers(endpoint)
        serving = [peer.symptoms for peer in peers if not peer.standing.ejection]
        failures, successes = sum(each.failures for each in serving), sum(each.successes for each in serving)
        if not successes or 2 * len(serving) <= len(peers):
            return False
        return symptoms.failure_share >= max(
            _OUTLIER_SHARE, _OUTLIER_TIMES_PEERS * failures / (failures + successes)
        )

    def _is_hung(self, endpoint: Endpoint, probe: _Probe, now: float) -> bool:
        symptoms = endpoint.symptoms
        if symptoms.alive_at > probe.started_at:
            # The probe is only waiting behind other work. Should that work stall, a new one starts.
            self.forget(endpoint)
            symptoms.is_in_doubt = False
            return False
        if symptoms.given_up >= 2:
            return now - probe.started_at > _HUNG_SECONDS_ONCE_CLIENTS_GIVE_UP
        return now - probe.started_at > _HUNG_SECONDS + probe.step_seconds

    def _step_seconds(self, endpoint: Endpoint) -> float:
        rate = _UNMEASURED_RATE
        if endpoint.counters.batches >= _BATCHES_FOR_A_RATE:
            measured = self._router.loads.traffic(endpoint.holders[0].slot).prefill_rate
            rate = min(measured / _STEP_MARGIN, _MOST_RATE)
        return min(endpoint.symptoms.step_tokens / rate, _LONGEST_STEP_SECONDS)

    def _start_probe(self, endpoint: Endpoint, now: float) -> None:
        task = asyncio.create_task(self._probe(endpoint))
        self._probes[endpoint] = _Probe(task, now, self._step_seconds(endpoint))

    async def _probe(self, endpoint: Endpoint) -> None:
        symptoms, standing = endpoint.symptoms, endpoint.standing
        verdict = await self._ask(endpoint)
        if verdict is _Verdict.FAILED and not standing.ejection:
            verdict = await self._ask(endpoint)
        del self._probes[endpoint]
        now = time.monotonic()
        if standing.ejection:
            if verdict in (_Verdict.FAILED, _Verdict.UNANSWERED):
                standing.failed_probe(now)
            elif now >= standing.probe_at and standing.ejection is not Ejection.ASLEEP:
                self._readmit(endpoint, now)
            return
        symptoms.was_probed()
        standing.probe_at = now + _PROBE_PAUSE_SECONDS
        if verdict is _Verdict.FAILED:
            self._eject(endpoint, Ejection.ERRORS, now)
        elif verdict is _Verdict.PASSED:
            symptoms.showed_life(now)

    async def _ask(self, endpoint: Endpoint) -> _Verdict:
        error = await _send_probe(endpoint, endpoint.symptoms.gets_chats)
        if error is None:
            return _Verdict.PASSED
        if error.status is None:
            return _Verdict.UNANSWERED if error.timed_out else _Verdict.FAILED
        symptoms, now = endpoint.symptoms, time.monotonic()
        is_working = now - symptoms.alive_at < _HUNG_SECONDS
        load = symptoms.reported_requests if symptoms.totals else endpoint.open_requests
        if error.status in (429, 503) and is_working and load:
            if not endpoint.standing.is_throttled:
                endpoint.standing.refused_at(max(load, endpoint.open_requests), now)
            return _Verdict.UNCLEAR
        if error.status >= 500 or error.status == 429:
            return _Verdict.FAILED
        # The probe itself may be wrong, as without `api_key`. It counts only if the engine takes none of our
        # clients' requests either, and a peer takes the same probe.
        peer = self._healthy_peer(endpoint)
        refuses_clients = (
            endpoint.standing.ejection or endpoint.standing.is_on_trial or symptoms.unaccepted >= 2
        )
        if peer and refuses_clients and await _send_probe(peer, symptoms.gets_chats) is None:
            return _Verdict.FAILED
        return _Verdict.UNCLEAR

    def _eject(self, endpoint: Endpoint, reason: Ejection, now: float, passes_probes: bool = False) -> None:
        if self._healthy_peer(endpoint):
            endpoint.standing.eject(reason, passes_probes, now)
            log.warning("endpoint is ejected", extra=fields(endpoint=endpoint.address, reason=reason))

    def _readmit(self, endpoint: Endpoint, now: float) -> None:
        self.forget(endpoint)
        endpoint.symptoms.forget()
        endpoint.standing.readmit(now)
        endpoint.standing.probe_at = now
        log.info("endpoint is back in service", extra=fields(endpoint=endpoint.address))


async def _send_probe(endpoint: Endpoint, as_chat: bool) -> EngineError | None:
    try:
        await endpoint.engine.probe(endpoint.target, endpoint.base_name, _PROBE_SECONDS, as_chat)
    except EngineError as error:
        return error
    return None
