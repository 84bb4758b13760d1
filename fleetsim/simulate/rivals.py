"""Other projects' routing rules, each with its own defaults. Ties are broken at random.

For one endpoint, `cached` is the prompt's tokens that its events have confirmed, `queued` the uncached
tokens sent to it that have not had a first token, and `running` the requests sent to it that have not ended.
"""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from fleetsim.simulate.pickers import MODEL, Picker, Production, Sent
from scorer.events import Event
from scorer.index.block_index import BlockIndex
from scorer.load import EngineReport


class Rival(Picker):
    def __init__(self, endpoints: int, block_size: int, rng: random.Random) -> None:
        super().__init__(endpoints, block_size, rng)
        self.running = [0] * endpoints
        self.queued = [0] * endpoints
        self.reports = [EngineReport(0, 0, 0.0)] * endpoints
        self._new_tokens: dict[Sent, int] = {}
        self._index = BlockIndex()
        self._holders = [self._index.add_holder(str(number), MODEL) for number in range(endpoints)]

    def costs(self, sent: Sent, cached: list[int]) -> Sequence[float]:
        """One for each ready endpoint."""
        raise NotImplementedError

    def pick(self, sent: Sent, ready: int, now: float) -> int:
        cached = [0] * ready
        if self.reads_events and sent.request:
            cached = list(map(self._index.match(sent.request).cached_tokens, self._holders[:ready]))
        costs = self.costs(sent, cached)
        lowest = min(costs)
        endpoint = self.rng.choice([number for number, cost in enumerate(costs) if cost == lowest])
        self.running[endpoint] += 1
        self._new_tokens[sent] = sent.prompt_tokens - cached[endpoint]
        self.queued[endpoint] += self._new_tokens[sent]
        return endpoint

    def first_token(self, sent: Sent) -> None:
        self.queued[sent.endpoint] -= self._new_tokens.pop(sent)

    def ended(self, sent: Sent) -> None:
        self.running[sent.endpoint] -= 1

    def events(self, endpoint: int, events: Sequence[Event], now: float) -> None:
        self._index.apply(self._holders[endpoint], events)

    def report(self, endpoint: int, report: EngineReport, now: float) -> None:
        self.reports[endpoint] = report

    def prefill(self, sent: Sent, cached: list[int]) -> list[int]:
        """Queued tokens, and this request's new ones."""
        return [self.queued[number] + sent.prompt_tokens - hit for number, hit in enumerate(cached)]


class Random(Picker):
    def pick(self, sent: Sent, ready: int, now: float) -> int:
        return self.rng.randrange(ready)


class RoundRobin(Picker):
    _last = -1

    def pick(self, sent: Sent, ready: int, now: float) -> int:
        self._last = (self._last + 1) % ready
        return self._last


class LeastRequest(Rival):
    def costs(self, sent: Sent, cached: list[int]) -> Sequence[float]:
        return self.running[: len(cached)]


class PrefixOnly(Rival):
    """llm-d's precise scorer alone."""

    reads_events = True

    def costs(self, sent: Sent, cached: list[int]) -> Sequence[float]:
        return [-hit for hit in cached]


class Weighted(Rival):
    """llm-d's built-in default: 3 x cached share + 2 x short waiting queue + 2 x free KV."""

    reads_events = True
    report_interval_s = 0.05

    def costs(self, sent: Sent, cached: list[int]) -> Sequence[float]:
        reports = self.reports[: len(cached)]
        waiting = [report.waiting for report in reports]
        span = max(waiting) - min(waiting) or 1
        return [
            -3 * hit / sent.prompt_tokens + 2 * report.waiting / span + 2 * report.kv_use
            for hit, report in zip(cached, reports, strict=True)
        ]


class Sticky(Rival):
    """llm-d's guide: stay with those that hold 80% of the prompt, until they have 18 s more queued."""

    reads_events = True
    _MOST_EXTRA_TOKENS = 18 * 15_928

    def costs(self, sent: Sent, cached: list[int]) -> Sequence[float]:
        prefill = self.prefill(sent, cached)
        warm = [hit >= 0.8 * sent.prompt_tokens for hit in cached]
        if any(warm) and not all(warm):
            least_warm = min(self.queued[number] for number, is_warm in enumerate(warm) if is_warm)
            least_cold = min(self.queued[number] for number, is_warm in enumerate(warm) if not is_warm)
            if least_warm - least_cold <= self._MOST_EXTRA_TOKENS:
                return [
                    cost if is_warm else float("inf") for cost, is_warm in zip(prefill, warm, strict=True)
                ]
        return prefill


class Dynamo(Rival):
    """Prefill, plus the KV tokens of the prompts in flight. A block that they share counts once."""

    reads_events = True

    def __init__(self, endpoints: int, block_size: int, rng: random.Random) -> None:
        super().__init__(endpoints, block_size, rng)
        self._held: list[Counter[int]] = [Counter() for _ in range(endpoints)]

    def costs(self, sent: Sent, cached: list[int]) -> Sequence[float]:
        prefill = self.prefill(sent, cached)
        return [cost + len(self._held[number]) * self.block_size for number, cost in enumerate(prefill)]

    def pick(self, sent: Sent, ready: int, now: float) -> int:
        endpoint = super().pick(sent, ready, now)
        self._held[endpoint].update(sent.blocks)
        return endpoint

    def ended(self, sent: Sent) -> None:
        super().ended(sent)
        held = self._held[sent.endpoint]
        for block in sent.blocks:
            if users := held.pop(block) - 1:
                held[block] = users


class LMetric(Rival):
    reads_events = True

    def costs(self, sent: Sent, cached: list[int]) -> Sequence[float]:
        return [cost * (self.running[number] + 1) for number, cost in enumerate(self.prefill(sent, cached))]


class SGLang(Rival):
    """`cache_aware`. It matches on what it has routed, not on events."""

    def __init__(self, endpoints: int, block_size: int, rng: random.Random) -> None:
        super().__init__(endpoints, block_size, rng)
        self._routed: list[set[int]] = [set() for _ in range(endpoints)]

    def costs(self, sent: Sent, cached: list[int]) -> Sequence[float]:
        running, routed = self.running[: len(cached)], self._routed[: len(cached)]
        if max(running) - min(running) > 64 and max(running) > 1.5 * min(running):
            return running
        matches = [len(list(takewhile(blocks.__contains__, sent.blocks))) for blocks in routed]
        if max(matches) * self.block_size > 0.3 * sent.prompt_tokens:
            return [-match for match in matches]
        return [len(blocks) for blocks in routed]

    def pick(self, sent: Sent, ready: int, now: float) -> int:
        endpoint = super().pick(sent, ready, now)
        self._routed[endpoint].update(sent.blocks)
        return endpoint


POLICIES: dict[str, type[Picker]] = {
    "default": Production,
    "random": Random,
    "round-robin": RoundRobin,
    "least-request": LeastRequest,
    "prefix-only": PrefixOnly,
    "weighted": Weighted,
    "sticky": Sticky,
    "dynamo": Dynamo,
    "lmetric": LMetric,
    "sglang": SGLang,
}
