"""The built-in workloads. Each is made from a seed, and has about `requests` requests."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from fleetsim.engine.job import EngineSettings
from fleetsim.simulate.workload import Call, Deployment, Piece, Workload

REQUESTS = 6000
FLEET = Deployment(endpoints=8, engine=EngineSettings().with_cache(block_size=128))
# The stages of llm-d's benchmark, as (requests a second, seconds). The first warms the caches up.
_RAMP_STAGES = (
    *((15, 50), (3, 20), (10, 20), (15, 20), (20, 38), (22, 34), (25, 30), (30, 25), (35, 21)),
    *((40, 38), (43, 36), (46, 33), (49, 30), (52, 29), (55, 27), (57, 26), (60, 25)),
)
RAMP_REQUESTS = sum(rate * seconds for rate, seconds in _RAMP_STAGES)


class WorkloadMaker:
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
        calls[0].later_turns = calls[1:]
        return calls[0]


def _llm_d_calls(make: WorkloadMaker, times: Iterator[float]) -> list[Call]:
    prefixes = [make.text(6000) for _ in range(150)]
    prompts = [[prefix, make.text(1200)] for prefix in prefixes for _ in range(5)]
    return [Call.of(at_s, make.rng.choice(prompts), make.text(1000)) for at_s in times]


def shared_prefix(make: WorkloadMaker, requests: int) -> Workload:
    """llm-d's benchmark: 150 prefixes of 6,000 tokens, each with 5 endings of 1,200; 1,000 out."""
    return Workload(_llm_d_calls(make, make.arrivals(requests, 10)), FLEET)


def shared_prefix_ramp(make: WorkloadMaker, requests: int) -> Workload:
    """The same prompts at llm-d's rising rates, with no pauses. The stages are scaled to fit `requests`."""
    times: list[float] = []
    for rate, seconds in _RAMP_STAGES:
        count = math.ceil(rate * seconds * requests / RAMP_REQUESTS)
        times += make.arrivals(count, rate, times[-1] if times else 0)
    return Workload(_llm_d_calls(make, iter(times)), FLEET)


def full_caches(make: WorkloadMaker, requests: int) -> Workload:
    """The same prefixes, each time with a new ending. Running requests just fill the KV caches."""
    prefixes = [make.text(6000) for _ in range(150)]
    calls = [
        Call.of(at_s, [make.rng.choice(prefixes), make.text(1200)], make.text(1000))
        for at_s in make.arrivals(requests, 10)
    ]
    return Workload(calls, FLEET)


def hot_prefix(make: WorkloadMaker, requests: int) -> Workload:
    """One prefix of 12,000 tokens, about 200 own tokens and about 1,000 out."""
    prefix = make.text(12_000)
    times = make.arrivals(requests, 6)
    return Workload(
        [Call.of(at_s, [prefix, make.about(200)], make.about(1000, 0.3)) for at_s in times], FLEET
    )


def agents(make: WorkloadMaker, requests: int) -> Workload:
    """Sessions of 4 to 20 turns on 4 system prompts. A turn adds about 1,000 tokens and gets 150."""
    systems = [make.text(4000) for _ in range(4)]
    rng = make.rng
    calls = [
        make.conversation(at_s, [rng.choice(systems)], rng.randint(4, 20), 1000, 150, pause_s=2)
        for at_s in make.arrivals(max(1, requests // 12), 1)
    ]
    return Workload(calls, FLEET)


def burst(make: WorkloadMaker, requests: int) -> Workload:
    """Unrelated requests, and as many in bursts of 50 within a second, each on a new 16,000-token prefix."""
    calls = [Call.of(at_s, [make.about(1500)], make.about(200)) for at_s in make.arrivals(requests // 2, 10)]
    for start_s in make.arrivals(max(1, requests // 100), 0.2):
        prefix = make.text(16_000)
        calls += (
            Call.of(start_s + make.rng.random(), [prefix, make.about(200)], make.about(200))
            for _ in range(50)
        )
    return Workload(sorted(calls, key=lambda call: call.at_s), FLEET)


def no_sharing(make: WorkloadMaker, requests: int) -> Workload:
    """Unrelated prompts of about 2,000 tokens, about 300 out."""
    times = make.arrivals(requests, 15)
    return Workload([Call.of(at_s, [make.about(2000, 0.9)], make.about(300)) for at_s in times], FLEET)


def chats(make: WorkloadMaker, requests: int) -> Workload:
    """Chats of 1 to 5 turns on 40 system prompts of about 3,000 tokens, a few of them popular."""
    systems = [make.about(3000) for _ in range(40)]
    popularity = [1 / rank for rank in range(1, len(systems) + 1)]
    rng = make.rng
    calls = [
        make.conversation(at_s, rng.choices(systems, popularity), rng.randint(1, 5), 800, 250, pause_s=3)
        for at_s in make.arrivals(max(1, requests // 3), 8)
    ]
    return Workload(calls, FLEET)


def long_documents(make: WorkloadMaker, requests: int) -> Workload:
    """One to three questions on a new document of about 20,000 tokens, with answers of about 300."""
    rng = make.rng
    calls = [
        make.conversation(at_s, [make.about(20_000, 0.5)], rng.randint(1, 3), 100, 300, pause_s=5)
        for at_s in make.arrivals(max(1, requests // 2), 1.5)
    ]
    return Workload(calls, FLEET)


def joining_engine(make: WorkloadMaker, requests: int) -> Workload:
    """The chats. An empty engine joins the other seven a third of the way in."""
    return Workload(chats(make, requests).calls, replace(FLEET, joins_at=1 / 3))


def slow_engine(make: WorkloadMaker, requests: int) -> Workload:
    """The chats, with one engine at half speed."""
    return Workload(chats(make, requests).calls, replace(FLEET, slow=1))


def quiet_tenant(make: WorkloadMaker, requests: int) -> Workload:
    """The unrelated prompts, from two tenants. `noisy` sends 250 a second, ten times the fleet's capacity.
    `quiet` sends two a second, until the fleet can have served them all."""
    noisy = requests * 25 // 27
    calls = [
        Call.of(at_s, [make.about(2000, 0.9)], make.about(300), tenant)
        for tenant, count, rate in (("noisy", noisy, 250), ("quiet", requests - noisy, 2))
        for at_s in make.arrivals(count, rate)
    ]
    return Workload(sorted(calls, key=lambda call: call.at_s), FLEET)


WORKLOADS: dict[str, Callable[[WorkloadMaker, int], Workload]] = {
    workload.__name__.replace("_", "-"): workload
    for workload in (
        *(shared_prefix, shared_prefix_ramp, full_caches, hot_prefix, agents, burst),
        *(no_sharing, chats, joining_engine, slow_engine, quiet_tenant, long_documents),
    )
}


def built_in(name: str, seed: int = 0, requests: int = REQUESTS) -> Workload:
    return WORKLOADS[name](WorkloadMaker(seed), requests)
