"""Other projects' routing rules and queues, each with its own defaults. Ties are broken at random.

For one endpoint, `cached` is the prompt's tokens that its events have confirmed, `queued` the uncached
tokens sent to it that have not had a first token, and `running` the requests sent to it that have not ended.
A token that only the CPU tier has counts as `host_weight` of a cached one.
"""

import math
import random
from collections import Counter, deque
from collections.abc import Container, Sequence
from heapq import heappop, heappush
from itertools import count, takewhile

from fleetsim.simulate.policy import Arrival, Policy, Send
from fleetsim.simulate.production import Production, WithoutQueue
from fleetsim.simulate.thunder_agent import ThunderAgent
from fleetsim.simulate.workload import Deployment
from scorer.events import GPU, Event, Removed, Stored
from scorer.load import EngineReport

_LLM_D_HOST_WEIGHT = 0.8
_DYNAMO_HOST_WEIGHT = 0.75


class Random(Policy):
    def pick(self, arrival: Arrival) -> int:
        return self.rng.randrange(self.ready)


class RoundRobin(Policy):
    _last = -1

    def pick(self, arrival: Arrival) -> int:
        self._last = (self._last + 1) % self.ready
        return self._last


class LowestCost(Policy):
    """Keeps the counts that the rivals' rules use, and picks the endpoint with the lowest of `costs`."""

    host_weight = 1.0

    def __init__(self, deployment: Deployment, rng: random.Random, send: Send) -> None:
        super().__init__(deployment, rng, send)
        self.block_size = deployment.engine.block_size
        self.running = [0] * self.ready
        self.queued = [0] * self.ready
        self.last_reports: Sequence[EngineReport] = [EngineReport(0, 0, 0.0)] * self.ready
        self._new_tokens: dict[Arrival, int] = {}
        self._on_gpu: list[Counter[int]] = [Counter() for _ in range(self.ready)]
        self._on_host: list[Counter[int]] = [Counter() for _ in range(self.ready)]

    def costs(self, arrival: Arrival, cached: list[int]) -> Sequence[float]:
        """One cost for each ready endpoint."""
        raise NotImplementedError

    def cached(self, arrival: Arrival) -> list[int]:
        # An engine always computes the last token, so it cannot reuse the block that ends a prompt.
        reusable = arrival.blocks[: (arrival.prompt_tokens - 1) // self.block_size]
        cached = []
        for on_gpu, on_host in zip(self._on_gpu[: self.ready], self._on_host, strict=False):
            blocks = _leading(reusable, on_gpu)
            loaded = _leading(reusable[blocks:], on_host) if on_host else 0
            cached.append(round((blocks + self.host_weight * loaded) * self.block_size))
        return cached

    def pick(self, arrival: Arrival) -> int:
        cached = self.cached(arrival)
        costs = self.costs(arrival, cached)
        lowest = min(costs)
        endpoint = self.rng.choice([number for number, cost in enumerate(costs) if cost == lowest])
        self.running[endpoint] += 1
        self._new_tokens[arrival] = arrival.prompt_tokens - cached[endpoint]
        self.queued[endpoint] += self._new_tokens[arrival]
        return endpoint

    def first_token(self, arrival: Arrival, now: float) -> None:
        self.queued[arrival.endpoint] -= self._new_tokens.pop(arrival)

    def ended(self, arrival: Arrival, now: float) -> None:
        self.running[arrival.endpoint] -= 1

    def events(self, endpoint: int, events: Sequence[Event], now: float) -> None:
        for event in events:
            if isinstance(event, Stored | Removed):
                held = (self._on_gpu if event.tier == GPU else self._on_host)[endpoint]
                if isinstance(event, Stored):
                    held.update(event.hashes)
                else:
                    _take_out(held, event.hashes)

    def reports(self, reports: Sequence[EngineReport], now: float) -> None:
        self.last_reports = reports

    def prefill(self, arrival: Arrival, cached: list[int]) -> list[int]:
        """Each endpoint's queued tokens, plus this request's uncached ones."""
        return [self.queued[number] + arrival.prompt_tokens - hit for number, hit in enumerate(cached)]


def _leading(blocks: Sequence[int], held: Container[int]) -> int:
    return len(list(takewhile(held.__contains__, blocks)))


def _take_out(copies: Counter[int], blocks: Sequence[int]) -> None:
    for block in blocks:
        if left := copies.pop(block) - 1:
            copies[block] = left


class LeastRequest(LowestCost):
    def costs(self, arrival: Arrival, cached: list[int]) -> Sequence[float]:
        return self.running[: self.ready]


class PrefixOnly(LowestCost):
    """llm-d's precise scorer alone."""

    reads_events = True
    host_weight = _LLM_D_HOST_WEIGHT

    def costs(self, arrival: Arrival, cached: list[int]) -> Sequence[float]:
        return [-hit for hit in cached]


class Weighted(LowestCost):
    """llm-d's built-in default: 3 x cached share + 2 x short waiting queue + 2 x free KV."""

    reads_events = True
    host_weight = _LLM_D_HOST_WEIGHT
    report_interval_s = 0.05
    reads_totals = False

    def costs(self, arrival: Arrival, cached: list[int]) -> Sequence[float]:
        reports = self.last_reports[: self.ready]
        waiting = [report.waiting for report in reports]
        span = max(waiting) - min(waiting) or 1
        return [
            -3 * hit / arrival.prompt_tokens + 2 * report.waiting / span + 2 * report.kv_use
            for hit, report in zip(cached, reports, strict=True)
        ]


class Sticky(LowestCost):
    """llm-d's guide: stay with the endpoints that hold 80% of the prompt until they have 18 s more queued."""

    reads_events = True
    host_weight = _LLM_D_HOST_WEIGHT
    _MOST_EXTRA_TOKENS = 18 * 15_928

    def costs(self, arrival: Arrival, cached: list[int]) -> Sequence[float]:
        prefill = self.prefill(arrival, cached)
        warm = [hit >= 0.8 * arrival.prompt_tokens for hit in cached]
        if any(warm) and not all(warm):
            least_warm = min(self.queued[number] for number, is_warm in enumerate(warm) if is_warm)
            least_cold = min(self.queued[number] for number, is_warm in enumerate(warm) if not is_warm)
            if least_warm - least_cold <= self._MOST_EXTRA_TOKENS:
                return [cost if is_warm else math.inf for cost, is_warm in zip(prefill, warm, strict=True)]
        return prefill


class DynamoRule(LowestCost):
    """Prefill, plus the KV tokens of the prompts in flight and of this one. A shared block counts once."""

    reads_events = True
    host_weight = _DYNAMO_HOST_WEIGHT
    prefill_load_scale = 1
    overlap_score_credit = 1

    def __init__(self, deployment: Deployment, rng: random.Random, send: Send) -> None:
        super().__init__(deployment, rng, send)
        self._in_use: list[Counter[int]] = [Counter() for _ in range(self.ready)]

    def costs(self, arrival: Arrival, cached: list[int]) -> Sequence[float]:
        prefill = self.prefill(arrival, [self.overlap_score_credit * hit for hit in cached])
        blocks = [len(used) + len(arrival.blocks) - _leading(arrival.blocks, used) for used in self._in_use]
        return [
            self.prefill_load_scale * max(0, tokens) + blocks[number] * self.block_size
            for number, tokens in enumerate(prefill)
        ]

    def pick(self, arrival: Arrival) -> int:
        endpoint = super().pick(arrival)
        self._in_use[endpoint].update(arrival.blocks)
        return endpoint

    def ended(self, arrival: Arrival, now: float) -> None:
        super().ended(arrival, now)
        _take_out(self._in_use[arrival.endpoint], arrival.blocks)


class DynamoTuned(DynamoRule):
    """Dynamo's rule with the settings that did best for it on coding agents. Both tiers get the credit."""

    prefill_load_scale = 32
    overlap_score_credit = 2


class LMetric(LowestCost):
    """The product of prefill and batch size, from arXiv 2603.15202."""

    reads_events = True

    def costs(self, arrival: Arrival, cached: list[int]) -> Sequence[float]:
        prefill = self.prefill(arrival, cached)
        return [cost * (self.running[number] + 1) for number, cost in enumerate(prefill)]


class TwoTier(LowestCost):
    """Dynamo's two tiers: the best match if it is long enough and the load is even, else the least load."""

    reads_events = True
    host_weight = _DYNAMO_HOST_WEIGHT
    balance_abs_threshold = 32
    balance_rel_threshold = 1.1
    cache_threshold = 0.5

    def costs(self, arrival: Arrival, cached: list[int]) -> Sequence[float]:
        running, best = self.running[: self.ready], max(cached)
        most, least = max(running), min(running)
        is_uneven = most - least > self.balance_abs_threshold and most > self.balance_rel_threshold * least
        if is_uneven or best <= self.cache_threshold * arrival.prompt_tokens:
            return running
        return [load if hit == best else math.inf for load, hit in zip(running, cached, strict=True)]


class SGLang(TwoTier):
    """SGLang's `cache_aware`. It has the same tiers, but matches prompts against what it has routed."""

    reads_events = False
    balance_abs_threshold = 64
    balance_rel_threshold = 1.5
    cache_threshold = 0.3

    def __init__(self, deployment: Deployment, rng: random.Random, send: Send) -> None:
        super().__init__(deployment, rng, send)
        self._routed: list[set[int]] = [set() for _ in range(self.ready)]

    def cached(self, arrival: Arrival) -> list[int]:
        return [_leading(arrival.blocks, blocks) * self.block_size for blocks in self._routed[: self.ready]]

    def pick(self, arrival: Arrival) -> int:
        endpoint = super().pick(arrival)
        self._routed[endpoint].update(arrival.blocks)
        return endpoint


class ThreeConstants(LowestCost):
    """A baseline of our own, to show what a longer rule buys. It skips the endpoints with more than
    1.25 x the mean + 8 requests, and then takes the least queued + 8 x uncached tokens."""

    reads_events = True

    def costs(self, arrival: Arrival, cached: list[int]) -> Sequence[float]:
        most = 1.25 * sum(self.running) / self.ready + 8
        return [
            self.queued[number] + 8 * (arrival.prompt_tokens - hit)
            if self.running[number] <= most
            else math.inf
            for number, hit in enumerate(cached)
        ]


class FlowControl(Weighted):
    """llm-d's flow control before its default scorers: first come, first served, while the pool's mean of
    max(waiting / 5, KV use / 0.8) is under 1. It refuses a request after 60 s, or when 5,000 wait."""

    _LONGEST_WAIT_S = 60
    _MAX_WAITING = 5000
    # Its loop releases a request each millisecond.
    _RELEASES_PER_SCRAPE = 50

    def __init__(self, deployment: Deployment, rng: random.Random, send: Send) -> None:
        super().__init__(deployment, rng, send)
        self._waiting: deque[tuple[float, Arrival]] = deque()

    def arrive(self, arrival: Arrival, now: float) -> None:
        if len(self._waiting) >= self._MAX_WAITING:
            self.send(arrival, None)
        elif self._waiting or self._is_saturated():
            self._waiting.append((now, arrival))
        else:
            super().arrive(arrival, now)

    def reports(self, reports: Sequence[EngineReport], now: float) -> None:
        super().reports(reports, now)
        while self._waiting and now - self._waiting[0][0] > self._LONGEST_WAIT_S:
            self.send(self._waiting.popleft()[1], None)
        if self._waiting and not self._is_saturated():
            for _ in range(min(len(self._waiting), self._RELEASES_PER_SCRAPE)):
                super().arrive(self._waiting.popleft()[1], now)

    def _is_saturated(self) -> bool:
        reports = self.last_reports[: self.ready]
        return sum(max(report.waiting / 5, report.kv_use / 0.8) for report in reports) >= self.ready


class DynamoQueue(DynamoRule):
    """Dynamo's router queue: first come, first served, while every endpoint has more than four full
    batches queued. Dynamo now ships with the queue off, and four was its default before that."""

    router_queue_threshold = 4

    def __init__(self, deployment: Deployment, rng: random.Random, send: Send) -> None:
        super().__init__(deployment, rng, send)
        self._waiting: list[tuple[int, int, Arrival]] = []
        self._order = count()

    def rank(self, arrival: Arrival) -> int:
        """The lowest goes first, and equals go in order of arrival."""
        return 0

    def arrive(self, arrival: Arrival, now: float) -> None:
        heappush(self._waiting, (self.rank(arrival), next(self._order), arrival))
        self._release(now)

    def first_token(self, arrival: Arrival, now: float) -> None:
        super().first_token(arrival, now)
        self._release(now)

    def _release(self, now: float) -> None:
        busy = self.router_queue_threshold * self.deployment.engine.max_step_tokens
        while self._waiting and min(self.queued[: self.ready]) <= busy:
            super().arrive(heappop(self._waiting)[-1], now)


class DynamoShortestFirst(DynamoQueue, DynamoTuned):
    """The tuned rule behind Dynamo's `wspt` queue, which releases the fewest uncached tokens first. It holds
    requests while every endpoint is prefilling, which did best of the thresholds from 0 to 2."""

    router_queue_threshold = 0

    def rank(self, arrival: Arrival) -> int:
        return arrival.prompt_tokens - max(self.cached(arrival))


POLICIES: dict[str, type[Policy]] = {
    "default": Production,
    "random": Random,
    "round-robin": RoundRobin,
    "least-request": LeastRequest,
    "prefix-only": PrefixOnly,
    "weighted": Weighted,
    "sticky": Sticky,
    "dynamo": DynamoRule,
    "dynamo-tuned": DynamoTuned,
    "two-tier": TwoTier,
    "lmetric": LMetric,
    "sglang": SGLang,
    "three-constants": ThreeConstants,
    "llm-d-queue": FlowControl,
    "dynamo-queue": DynamoQueue,
    "dynamo-wspt": DynamoShortestFirst,
    "thunderagent": ThunderAgent,
    "no-queue": WithoutQueue,
}
