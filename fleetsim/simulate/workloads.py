"""The built-in workloads. Each is made from a seed, and lasts about `requests` requests."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from fleetsim.engine.job import EngineSettings
from fleetsim.simulate.workload import Call, Fleet, Piece, Workload

REQUESTS = 6000
_BLOCK_SIZE = 128
# llm-d's benchmark fleet: 8 engines of 307,328 KV tokens.
FLEET = Fleet(endpoints=8, engine=EngineSettings(block_size=_BLOCK_SIZE, num_blocks=307_328 // _BLOCK_SIZE))
# Its stages, as (requests a second, seconds). The first warms the caches up.
_RAMP_STAGES = (
    *((15, 50), (3, 20), (10, 20), (15, 20), (20, 38), (22, 34), (25, 30), (30, 25), (35, 21)),
    *((40, 38), (43, 36), (46, 33), (49, 30), (52, 29), (55, 27), (57, 26), (60, 25)),
)
RAMP_REQUESTS = sum(rate * seconds for rate, seconds in _RAMP_STAGES)


class Writer:
    """Makes up texts and arrival times."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self._ids = itertools.count()

    def text(self, tokens: int) -> Piece:
        return next(self._ids), tokens

    def about(self, median: int, spread: float = 0.6) -> Piece:
        """A text of log-normal length, cut at ten times the median."""
        return self.text(math.ceil(median * min(10, self.rng.lognormvariate(0, spread))))

    def arrivals(self, count: int, rate: float, start_s: float = 0.0) -> Iterator[float]:
        for _ in range(count):
            start_s += self.rng.expovariate(rate)
            yield start_s

    def conversation(
        self, at_s: float, opening: list[Piece], turns: int, said: int, answered: int, pause_s: float
    ) -> Call:
        """Each turn holds all that came before it, and is sent a pause after the last answer ends."""
        history, calls = list(opening), []
        for turn in range(turns):
            history.append(self.about(said))
            answer = self.about(answered)
            calls.append(Call.of(self.rng.expovariate(1 / pause_s) if turn else at_s, history, answer))
            history.append(answer)
        for call, following in itertools.pairwise(calls):
            call.next_turn = following
        return calls[0]


def _llm_d_calls(writer: Writer, times: Iterator[float]) -> list[Call]:
    prefixes = [writer.text(6000) for _ in range(150)]
    prompts = [[prefix, writer.text(1200)] for prefix in prefixes for _ in range(5)]
    return [Call.of(at_s, writer.rng.choice(prompts), writer.text(1000)) for at_s in times]


def shared_prefix(writer: Writer, requests: int) -> Workload:
    """llm-d's benchmark: 150 prefixes of 6,000 tokens, each with 5 endings of 1,200; 1,000 out."""
    return Workload(_llm_d_calls(writer, writer.arrivals(requests, 10)), FLEET)


def shared_prefix_ramp(writer: Writer, requests: int) -> Workload:
    """The same in llm-d's stages, with no pause between them. They are shortened to give `requests`."""
    times: list[float] = []
    for rate, seconds in _RAMP_STAGES:
        count = math.ceil(rate * seconds * requests / RAMP_REQUESTS)
        times += writer.arrivals(count, rate, times[-1] if times else 0)
    return Workload(_llm_d_calls(writer, iter(times)), FLEET)


def hot_prefix(writer: Writer, requests: int) -> Workload:
    """One prefix of 12,000 tokens, about 200 own tokens and about 1,000 out."""
    prefix = writer.text(12_000)
    times = writer.arrivals(requests, 6)
    return Workload(
        [Call.of(at_s, [prefix, writer.about(200)], writer.about(1000, 0.3)) for at_s in times], FLEET
    )


def agents(writer: Writer, requests: int) -> Workload:
    """Sessions of 4 to 20 turns on 4 system prompts. A turn adds about 1,000 tokens and gets 150."""
    systems = [writer.text(4000) for _ in range(4)]
    rng = writer.rng
    calls = [
        writer.conversation(at_s, [rng.choice(systems)], rng.randint(4, 20), 1000, 150, pause_s=2)
        for at_s in writer.arrivals(max(1, requests // 12), 1)
    ]
    return Workload(calls, FLEET)


def burst(writer: Writer, requests: int) -> Workload:
    """Unrelated requests, and as many in bursts of 50 within a second, each on a new 16,000-token prefix."""
    calls = [
        Call.of(at_s, [writer.about(1500)], writer.about(200)) for at_s in writer.arrivals(requests // 2, 10)
    ]
    for start_s in writer.arrivals(max(1, requests // 100), 0.2):
        prefix = writer.text(16_000)
        calls += (
            Call.of(start_s + writer.rng.random(), [prefix, writer.about(200)], writer.about(200))
            for _ in range(50)
        )
    return Workload(sorted(calls, key=lambda call: call.at_s), FLEET)


def no_sharing(writer: Writer, requests: int) -> Workload:
    """Unrelated prompts of about 2,000 tokens, about 300 out."""
    times = writer.arrivals(requests, 15)
    return Workload([Call.of(at_s, [writer.about(2000, 0.9)], writer.about(300)) for at_s in times], FLEET)


def chats(writer: Writer, requests: int) -> Workload:
    """Chats of 1 to 5 turns on 40 system prompts of about 3,000 tokens, a few of them popular."""
    systems = [writer.about(3000) for _ in range(40)]
    popularity = [1 / rank for rank in range(1, len(systems) + 1)]
    rng = writer.rng
    calls = [
        writer.conversation(at_s, rng.choices(systems, popularity), rng.randint(1, 5), 800, 250, pause_s=3)
        for at_s in writer.arrivals(max(1, requests // 3), 8)
    ]
    return Workload(calls, FLEET)


def joining_engine(writer: Writer, requests: int) -> Workload:
    """The chats. An empty engine joins the other seven a third of the way in."""
    return Workload(chats(writer, requests).calls, replace(FLEET, joins_at=1 / 3))


def slow_engine(writer: Writer, requests: int) -> Workload:
    """The chats, with one engine at half speed."""
    return Workload(chats(writer, requests).calls, replace(FLEET, slow=1))


WORKLOADS: dict[str, Callable[[Writer, int], Workload]] = {
    make.__name__.replace("_", "-"): make
    for make in (
        *(shared_prefix, shared_prefix_ramp, hot_prefix, agents, burst),
        *(no_sharing, chats, joining_engine, slow_engine),
    )
}


def built_in(name: str, seed: int = 0, requests: int = REQUESTS) -> Workload:
    return WORKLOADS[name](Writer(seed), requests)
