"""Replays a workload in virtual time: requests, routers, engines, and the delays between them."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from typing import Any

import numpy as np

from fleetsim.engine.block_cache import BlockCache
from fleetsim.engine.job import EngineSettings, Job
from fleetsim.engine.scheduler import Engine
from fleetsim.simulate.pickers import MODEL, Picker, Sent
from fleetsim.simulate.workload import Call, Workload
from scorer.events import Event
from scorer.load import EngineReport
from scorer.request import Prompt, Request


@dataclass(frozen=True, slots=True)
class Outcome:
    hit_rate: float
    """Cached prompt tokens as a share of all prompt tokens, as the engines count them."""
    ttft_mean_s: float
    ttft_p90_s: float
    e2e_mean_s: float
    output_tokens_per_s: float
    """From the start of the trace to the end of its last answer."""


@dataclass(slots=True)
class _Flight:
    call: Call
    sent: Sent
    picker: Picker | None
    sent_at: float


def simulate(
    workload: Workload,
    policy: type[Picker],
    speed: float = 1.0,
    seed: int = 0,
    on_answer: Callable[[], None] | None = None,
) -> Outcome:
    """`speed` multiplies the arrival rate. `on_answer` is called as each request ends."""
    return Simulation(workload, policy, speed, seed, on_answer).run()


def pooled_hit_rate(workload: Workload) -> float:
    """The hit rate of one cache as large as all the fleet's, with requests served one at a time."""
    settings = workload.fleet.engine
    size = settings.block_size
    cache = BlockCache((settings.num_blocks - 1) * workload.fleet.endpoints + 1)
    cached = total = 0
    for _, call in sorted(workload.turns(), key=lambda turn: turn[0]):
        job = call.job(size)
        hit = cache.find(job.hashes[: (job.prompt_length - 1) // size])
        new = job.hashes[len(hit) : (len(job.tokens) - 1) // size]
        cache.hold(hit)
        cache.take(len(new))
        cache.release(hit + cache.seal(new), 0)
        cached += len(hit) * size
        total += job.prompt_length
    return cached / total


def _half_speed(settings: EngineSettings) -> EngineSettings:
    return replace(
        settings,
        prefill_rate=settings.prefill_rate / 2,
        step_s=settings.step_s * 2,
        context_s=settings.context_s * 2,
    )


class Simulation:
    def __init__(
        self,
        workload: Workload,
        policy: type[Picker],
        speed: float = 1.0,
        seed: int = 0,
        on_answer: Callable[[], None] | None = None,
    ) -> None:
        fleet = self._fleet = workload.fleet
        self.engines = [
            Engine(_half_speed(fleet.engine) if number < fleet.slow else fleet.engine)
            for number in range(fleet.endpoints)
        ]
        self.answered_at: list[float] = []
        self.first_token_s: list[float] = []
        self._end_to_end_s: list[float] = []
        self._rng = random.Random(seed)
        self._pickers = [
            policy(fleet.endpoints, fleet.engine.block_size, random.Random(f"{seed} {number}"))
            for number in range(fleet.routers)
        ]
        self._on_answer = on_answer
        self._joins_at = fleet.joins_at * workload.calls[-1].at_s / speed
        self._flights: dict[Job, _Flight] = {}
        self._agenda: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()
        self._now = 0.0
        for call in workload.calls:
            self._at(call.at_s / speed, self._arrive, call)
        # Replicas do not poll in step with each other.
        self._polling: set[Picker] = set()
        self._phases = {picker: number / fleet.routers for number, picker in enumerate(self._pickers)}

    def run(self) -> Outcome:
        agenda = self._agenda
        while agenda:
            self._now, _, act, subject = heappop(agenda)
            act(subject)
        engines = self.engines
        return Outcome(
            hit_rate=sum(each.cached_tokens for each in engines)
            / sum(each.prompt_tokens for each in engines),
            ttft_mean_s=float(np.mean(self.first_token_s)),
            ttft_p90_s=float(np.percentile(self.first_token_s, 90)),
            e2e_mean_s=float(np.mean(self._end_to_end_s)),
            output_tokens_per_s=sum(each.output_tokens for each in engines) / self.answered_at[-1],
        )

    def _at(self, time: float, act: Callable[[Any], None], subject: object) -> None:
        heappush(self._agenda, (time, next(self._order), act, subject))

    def _arrive(self, call: Call) -> None:
        fleet, now, rng = self._fleet, self._now, self._rng
        job = call.job(fleet.engine.block_size)
        sent = Sent(None, call.prompt_length, ())
        if rng.random() >= fleet.unscored:
            sent.request = Request(
                MODEL, (Prompt(job.tokens[: call.prompt_length]),), call.adapter, call.salt
            )
            sent.blocks = job.hashes[: call.prompt_length // fleet.engine.block_size]
        picker = rng.choice(self._pickers) if rng.random() >= fleet.unrouted else None
        self._flights[job] = _Flight(call, sent, picker, now)
        if picker:
            if picker.report_interval_s and picker not in self._polling:
                self._poll(picker)
            sent.endpoint = picker.pick(sent, max(1, fleet.endpoints - (now < self._joins_at)), now)
        engine = self.engines[sent.endpoint]
        due = engine.due
        engine.submit(job, now)
        if engine.due != due:
            self._at(engine.due, self._finish_step, sent.endpoint)

    def _finish_step(self, endpoint: int) -> None:
        engine, now = self.engines[endpoint], self._now
        if engine.due != now:
            return  # An arrival cut this run short.
        step = engine.finish_step()
        if engine.due != math.inf:
            self._at(engine.due, self._finish_step, endpoint)
        if step.events and self._pickers[0].reads_events and endpoint >= self._fleet.silent:
            self._at(now + self._fleet.event_delay_s, self._deliver, (endpoint, step.events))
        for job in step.started:
            flight = self._flights[job]
            self.first_token_s.append(now - flight.sent_at)
            if flight.picker:
                flight.picker.first_token(flight.sent)
        for job in step.finished:
            flight = self._flights.pop(job)
            self._end_to_end_s.append(now - flight.sent_at)
            self.answered_at.append(now)
            if flight.picker:
                flight.picker.ended(flight.sent)
            if following := flight.call.next_turn:
                self._at(now + following.at_s, self._arrive, following)
            if self._on_answer:
                self._on_answer()

    def _deliver(self, batch: tuple[int, list[Event]]) -> None:
        for picker in self._pickers:
            picker.events(*batch, self._now)

    def _poll(self, picker: Picker) -> None:
        """Polling rests while the fleet is idle, so that the gaps of a trace cost nothing."""
        for endpoint, engine in enumerate(self.engines):
            report = EngineReport(
                len(engine.running), len(engine.waiting), engine.kv_usage, engine.longest_job
            )
            picker.report(endpoint, report, self._now)
        if self._flights and (interval := picker.report_interval_s):
            self._polling.add(picker)
            phase = self._phases[picker]
            self._at((round(self._now / interval - phase) + 1 + phase) * interval, self._poll, picker)
        else:
            self._polling.discard(picker)
