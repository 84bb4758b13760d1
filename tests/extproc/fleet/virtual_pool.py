"""A real fleet, with its pollers and probes, over modelled engines and on a clock that jumps."""

import asyncio
import selectors
import time
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.adapter import EngineMetrics, ServedName, Totals
from extproc.engines.calls import EngineError
from extproc.fleet.eligibility import Need
from extproc.fleet.fleet import Fleet
from extproc.fleet.health import signals
from scorer import EngineReport
from scorer.prompts import Api


class _Jumping(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return []


def run(scenario):
    """Runs a coroutine. Wherever it would wait, the clock jumps."""
    selector = _Jumping()
    with (
        mock.patch.object(time, "monotonic", lambda: selector.now),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        return runner.run(scenario)


@dataclass
class ModelledRank:
    """It computes one prompt at a time, and no counter moves meanwhile."""

    is_hung: bool = False
    tokens: int = 0
    running: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class ModelledEngine:
    def __init__(self, rate=10_000, ranks=1, has_metrics=True, refusal=lambda api: None):
        self.rate, self.has_metrics, self.refusal = rate, has_metrics, refusal
        self.ranks = [ModelledRank() for _ in range(ranks)]
        self.health, self.is_asleep, self.max_requests = 200, False, 1000
        self.responses, self.probes = Counter(), []

    async def serve(self, api, position, tokens, own_fault=None):
        is_full = sum(rank.running for rank in self.ranks) >= self.max_requests
        status = self.refusal(api) or own_fault or (503 if is_full else 200)
        await asyncio.sleep(0.002)
        if status == 200:
            rank = self.ranks[position or 0]
            while rank.is_hung or self.is_asleep:
                await asyncio.sleep(0.25)
            rank.running += 1
            # A step runs to its end, also if its client leaves.
            await asyncio.shield(self._compute(rank, tokens))
        self.responses[f"{status // 100}xx"] += 1
        return status

    async def _compute(self, rank, tokens):
        async with rank.turn:
            await asyncio.sleep(0.01 + tokens / self.rate)
        rank.tokens, rank.running = rank.tokens + tokens, rank.running - 1

    async def probe(self, target, model, seconds, api, position, text):
        self.probes.append(api)
        try:
            status = await asyncio.wait_for(self.serve(api, position, len(text.split())), seconds)
        except TimeoutError:
            raise EngineError("timed out", timed_out=True) from None
        if status != 200:
            raise EngineError("refused", status)

    async def check_health(self, target):
        if self.health != 200:
            raise EngineError("unhealthy", self.health, was_sent=bool(self.health))

    async def names(self, target, seconds=2):
        return [ServedName("tiny", owned_by="vllm")]

    async def event_sources(self, target):
        return {}

    async def metrics(self, target):
        if not self.has_metrics:
            raise EngineError("no such route", 404)
        ranks, tokens = dict(enumerate(self.ranks)), sum(rank.tokens for rank in self.ranks)
        reports = {n: EngineReport(min(r.running, 1), max(r.running - 1, 0), 0) for n, r in ranks.items()}
        totals = Totals(tokens, tokens, 0, dict(self.responses))
        return EngineMetrics(reports, 16, {}, totals, self.is_asleep, {n: r.tokens for n, r in ranks.items()})


class VirtualPool:
    """In full duplex, `sees_responses` is False."""

    def __init__(self, engines, sees_responses=True, **settings):
        self.engines = {f"127.0.0.1:{port}": engine for port, engine in enumerate(engines, 1)}
        self._sees_responses, self._turn = sees_responses, 0
        models = [{"name": "tiny", "tokenizer": "unused"}]
        settings = {"models": models, "endpoints": list(self.engines), "expect_events": False, **settings}
        self.config = Config.model_validate(settings)

    async def __aenter__(self):
        self.fleet = Fleet(self.config, {})
        self.sync()
        self.endpoints = list(self.fleet.endpoints.values())
        for endpoint in self.endpoints:
            # No call may reach a real socket.
            endpoint.engine._calls.call = mock.AsyncMock(side_effect=EngineError("no such route", 404))
            for call in ("probe", "check_health", "names", "event_sources", "metrics"):
                setattr(endpoint.engine, call, getattr(self.engines[endpoint.address], call))
        await asyncio.sleep(2)
        return self

    async def __aexit__(self, *_):
        await self.fleet.close()

    def sync(self, **more):
        self.fleet.sync(
            [
                EndpointSpec(name, target=name, ranks=len(each.ranks), **more)
                for name, each in self.engines.items()
            ]
        )

    @property
    def ejections(self):
        return [dict(+Counter(each.counters.ejections)) for each in self.endpoints]

    def candidates(self, prompt=None):
        need = Need("tiny", given_up_on=self.fleet.given_up_on(prompt))
        return list(self.fleet.eligibility.of(need, time.monotonic()).candidates.holders)

    async def ask(self, home=None, prompt=None, tokens=100, api=Api.CHAT, patience=600, own_fault=None):
        """Goes to the rank `home` while that is eligible, else to each in turn. A timeout gives None."""
        self._turn += 1
        holders, sent_at = self.candidates(prompt := prompt or self._turn + 10**6), time.monotonic()
        holder = home if home in holders else holders[self._turn % len(holders)]
        endpoint = self.fleet.endpoints[holder.endpoint]
        self.fleet.sent(endpoint, holder, signals.Sent(api, prompt, tokens), sent_at)
        serving = self.engines[holder.endpoint].serve(api, holder.rank, tokens, own_fault)
        try:
            status = await asyncio.wait_for(serving, patience)
        except TimeoutError:
            status = None
        if self._sees_responses:
            now = time.monotonic()
            if status:
                endpoint.observe(signals.Answered(api, prompt, status), now, holder)
            endpoint.observe(signals.Ended(now - sent_at if status else None), now, holder)
        return status

    async def traffic(self, seconds, per_second=20, **request):
        asked = []
        for _ in range(int(seconds * per_second)):
            asked.append(asyncio.create_task(self.ask(**request)))
            await asyncio.sleep(1 / per_second)
        return await asyncio.gather(*asked)
