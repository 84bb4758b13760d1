"""Replays a workload in virtual time: requests, routers, engines, and the delays between them."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, TypeVar

from fleetsim.engine.block_cache import BlockCache
from fleetsim.engine.job import Job
from fleetsim.engine.scheduler import Engine
from fleetsim.simulate.outcome import Outcome, Timing, summarize
from fleetsim.simulate.policy import MODEL, Arrival, Policy
from fleetsim.simulate.workload import Call, Workload
from scorer.events import Event
from scorer.load import EngineReport
from scorer.request import Prompt, Request

_Subject = TypeVar("_Subject")
_Turn = tuple[Call, int, Sequence[Call]]
"""A request, the number of its conversation, and the turns that come after it."""

# Its multiples spread evenly over the scrape interval, so each seed scrapes at other moments.
_GOLDEN_RATIO = 0.618034


@dataclass(slots=True)
class _SimulatedRequest:
    job: Job
    arrival: Arrival
    router: Policy | None
    timing: Timing
    later_turns: Sequence[Call]
    prefill_job: Job | None = None


def simulate(
    workload: Workload,
    policy: type[Policy],
    speed: float = 1.0,
    seed: int = 0,
    on_answer: Callable[[], None] | None = None,
) -> Outcome:
    """`speed` multiplies the rate at which conversations start. `on_answer` is called as requests end."""
    return Simulation(workload, policy, speed, seed, on_answer).run()


def pooled_hit_rate(workload: Workload, speed: float = 1.0) -> float:
    """The hit rate of one cache as large as all the fleet's, with requests served one at a time."""
    settings = workload.deployment.engine
    size = settings.block_size
    blocks = max(settings.num_blocks - 1, settings.host_tokens // size)
    cache = BlockCache(blocks * workload.deployment.endpoints + 1)
    cached = total = 0
    for _, call in sorted(workload.turns(speed), key=lambda turn: turn[0]):
        job = call.job(size)
        hit = cache.find(job.hashes[: (job.prompt_length - 1) // size])
        new = job.hashes[len(hit) : (len(job.tokens) - 1) // size]
        cache.hold(hit)
        cache.take(len(new))
        cache.release(hit + cache.seal(new), 0)
        cached += len(hit) * size
        total += job.prompt_length
    return cached / total


class Simulation:
    def __init__(
        self,
        workload: Workload,
        policy: type[Policy],
        speed: float = 1.0,
        seed: int = 0,
        on_answer: Callable[[], None] | None = None,
    ) -> None:
        deployment = self._deployment = workload.deployment
        self.engines = [
            Engine(deployment.engine.faster(0.5 if number < deployment.slow else 1))
            for number in range(deployment.endpoints)
        ]
        self.timings: list[Timing] = []
        """One for each request, in order of arrival."""
        self._rng = random.Random(seed)
        self._routers = [
            policy(deployment, random.Random(f"{seed} {number}"), self._send)
            for number in range(deployment.routers)
        ]
        self._active_routers = self._routers[:1] if deployment.standby else self._routers
        self._on_answer = on_answer
        self._warm_up_s = workload.warm_up_s / speed
        self._at_router: dict[Arrival, _SimulatedRequest] = {}
        self._at_engine: dict[Job, _SimulatedRequest] = {}
        self._agenda: list[tuple[float, int, Callable[[Any], None], object]] = []
        self._order = itertools.count()
        self._now = 0.0
        if deployment.joins_at:
            self._set_ready(max(1, deployment.endpoints - 1))
            joins_at = deployment.joins_at * workload.calls[-1].at_s / speed
            self._at(joins_at, self._set_ready, deployment.endpoints)
        for number, call in enumerate(workload.calls):
            self._at(call.at_s / speed, self._arrive, (call, number, call.later_turns))
        self._scraping: set[Policy] = set()
        self._reports = [EngineReport(0, 0, 0.0)] * len(self.engines)
        self._changed = set(range(len(self.engines)))
        """The engines whose gauges may differ from their last report."""
        # Replicas do not scrape in step with each other.
        self._phases = {
            router: (number / deployment.routers + seed * _GOLDEN_RATIO) % 1
            for number, router in enumerate(self._routers)
        }

    def run(self) -> Outcome:
        agenda = self._agenda
        while agenda:
            self._now, _, act, subject = heappop(agenda)
            act(subject)
        return summarize(self.timings, self._deployment.engine, self._warm_up_s)

    def _at(self, time: float, act: Callable[[_Subject], None], subject: _Subject) -> None:
        heappush(self._agenda, (time, next(self._order), act, subject))

    def _set_ready(self, endpoints: int) -> None:
        for router in self._routers:
            router.ready = endpoints

    def _arrive(self, turn: _Turn) -> None:
        call, conversation, later_turns = turn
        deployment, rng = self._deployment, self._rng
        job = call.job(deployment.engine.block_size)
        arrival = Arrival(
            None, call.prompt_length, (), call.tenant, conversation, not later_turns, call.target_s
        )
        if rng.random() >= deployment.unscored:
            prompt = Prompt(job.tokens[: call.prompt_length])
            arrival.request = Request(MODEL, (prompt,), call.adapter, call.salt)
            arrival.blocks = job.hashes[: call.prompt_length // deployment.engine.block_size]
        router = rng.choice(self._active_routers) if rng.random() >= deployment.unrouted else None
        timing = Timing(call.tenant, self._now, prompt_tokens=call.prompt_length, conversation=conversation)
        self.timings.append(timing)
        self._at_router[arrival] = _SimulatedRequest(job, arrival, router, timing, later_turns)
        if router is None:
            self._send(arrival, 0)
            return
        if router.report_interval_s and router not in self._scraping:
            self._scrape(router)
        router.arrive(arrival, self._now)

    def _send(self, arrival: Arrival, endpoint: int | None) -> None:
        request = self._at_router.pop(arrival)
        if endpoint is None:
            self._end(request)
            return
        arrival.endpoint = endpoint
        job = request.job
        self._at_engine[job] = request
        if arrival.prefiller is None:
            self._submit((endpoint, job))
            return
        length = job.remote_tokens = job.prompt_length
        leg = Job(job.tokens[: length + 1], length, job.hashes, job.adapter, job.salt, keeps_blocks=True)
        request.prefill_job, self._at_engine[leg] = leg, request
        self._submit((arrival.prefiller, leg))

    def _submit(self, placed: tuple[int, Job]) -> None:
        self._tell_engine(Engine.submit, *placed)

    def _tell_engine(self, act: Callable[[Engine, Job, float], None], endpoint: int, job: Job) -> None:
        engine = self.engines[endpoint]
        due = engine.due
        act(engine, job, self._now)
        self._changed.add(endpoint)
        if engine.due != due:
            self._at(engine.due, self._finish_step, endpoint)

    def _finish_step(self, endpoint: int) -> None:
        engine, now = self.engines[endpoint], self._now
        if engine.due != now:
            return  # An arrival ended this run of decode steps early.
        step = engine.finish_step()
        self._changed.add(endpoint)
        if engine.due != math.inf:
            self._at(engine.due, self._finish_step, endpoint)
        if step.events and self._routers[0].reads_events and endpoint >= self._deployment.silent:
            self._at(now + self._deployment.event_delay_s, self._deliver, (endpoint, step.events))
        for job in step.pulled:
            request = self._at_engine[job]
            if request.prefill_job and request.arrival.prefiller is not None:
                self._tell_engine(Engine.free, request.arrival.prefiller, request.prefill_job)
        for job in step.started:
            request = self._at_engine[job]
            if job is request.job:
                request.timing.first_token_at = now
                if request.router:
                    request.router.first_token(request.arrival, now)
        for job in step.finished:
            request = self._at_engine.pop(job)
            if job is request.job:
                self._answered(request)
            elif request.router:
                self._at(
                    now + self._deployment.handover_s, self._submit, (request.arrival.endpoint, request.job)
                )
                request.router.prefilled(request.arrival, now)

    def _answered(self, request: _SimulatedRequest) -> None:
        job, timing = request.job, request.timing
        timing.output_tokens = request.arrival.output_tokens = len(job.tokens) - job.prompt_length
        timing.cached_tokens = request.arrival.cached_tokens = (request.prefill_job or job).cached_tokens or 0
        timing.is_split = request.prefill_job is not None
        if request.router:
            request.router.ended(request.arrival, self._now)
        self._end(request)

    def _end(self, request: _SimulatedRequest) -> None:
        """A conversation goes on after a refusal too, so that every policy is offered the same requests."""
        request.timing.ended_at = self._now
        if turns := request.later_turns:
            turn = turns[0], request.arrival.conversation, turns[1:]
            self._at(self._now + turns[0].at_s, self._arrive, turn)
        if self._on_answer:
            self._on_answer()

    def _deliver(self, batch: tuple[int, list[Event]]) -> None:
        for router in self._routers:
            router.events(*batch, self._now)

    def _scrape(self, router: Policy) -> None:
        """Scraping pauses while no request is open, so that the gaps of a trace take no time to simulate."""
        for number in range(len(self.engines)) if router.reads_totals else self._changed:
            engine = self.engines[number]
            self._reports[number] = EngineReport(
                len(engine.running),
                engine.num_waiting,
                engine.kv_usage,
                engine.longest_job,
                output_tokens=engine.output_tokens_at(self._now),
                finished_requests=engine.finished_requests,
            )
        self._changed.clear()
        router.reports(self._reports.copy(), self._now)
        if (self._at_engine or self._at_router) and (interval := router.report_interval_s):
            self._scraping.add(router)
            phase = self._phases[router]
            self._at((round(self._now / interval - phase) + 1 + phase) * interval, self._scrape, router)
        else:
            self._scraping.discard(router)
