"""The two workloads that NVIDIA ran on four engines of two H100s each, and what it measured.

The source is ai-dynamo/dynamo at d9e92375, `notes/learned-routing/campaign/report/LIVE.md`. Both workloads
are cut from Mooncake's traces. Use `dataclasses.replace` on a `Cut` for another window, speed or fleet.
"""

import random
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from fleetsim.engine.job import GPUS, EngineSettings
from fleetsim.simulate.outcome import Outcome
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.simulation import simulate
from fleetsim.simulate.traces import read_trace
from fleetsim.simulate.workload import Deployment, Workload

_LONGEST_REQUEST = 131_072


@dataclass(frozen=True)
class Cut:
    """A window of a trace, and the fleet that serves it."""

    file: str
    start_s: float
    end_s: float
    speed: float
    warm_up_s: float
    """Counts from the window's start, at the trace's own speed."""
    spread_s: float = 0.0
    """Requests with equal timestamps are spread evenly over this time."""
    endpoints: int = 4
    engine: EngineSettings = GPUS["h100"]


CONVERSATION = Cut("mooncake-conversation.jsonl", 1768.4995, 2357.999, 0.801696, 292 * 0.801696, spread_s=3)
SYNTHETIC = Cut("mooncake-synthetic.jsonl", 0, 510, 0.694551, 259 * 0.694551)


class Measured(NamedTuple):
    goodput: float
    ttft_p50_s: float
    ttft_p90_s: float


MEASURED = {
    CONVERSATION: {"round-robin": Measured(0.891, 4.380, 39.110), "dynamo": Measured(0.896, 1.500, 8.809)},
    SYNTHETIC: {"round-robin": Measured(1.541, 1.792, 6.765), "dynamo": Measured(1.894, 1.021, 3.612)},
}

read_once = lru_cache(read_trace)


@lru_cache(maxsize=4)
def workload(cut: Cut, traces: Path, seed: int = 0) -> Workload:
    """`traces` is the folder that has the cut's file. The order of requests with equal timestamps means
    nothing, so NVIDIA shuffled it. Seed 0 keeps the file's order, and the others shuffle it."""
    rng = random.Random(seed)
    trace = read_once(traces / cut.file)
    inside = [
        call
        for call in trace.calls
        if cut.start_s <= call.at_s <= cut.end_s and call.longest_turn <= _LONGEST_REQUEST
    ]
    calls = []
    for at_s, group in groupby(inside, lambda call: call.at_s - cut.start_s):
        together = list(group)
        if seed:
            rng.shuffle(together)
        gap_s = cut.spread_s / len(together)
        calls += [replace(call, at_s=at_s + place * gap_s) for place, call in enumerate(together)]
    calls.sort(key=lambda call: call.at_s)
    engine = cut.engine.with_cache(block_size=trace.block_size)
    return Workload(calls, Deployment(cut.endpoints, engine), cut.warm_up_s)


def run(cut: Cut, traces: Path, policy: str = "default", seed: int = 0) -> Outcome:
    return simulate(workload(cut, traces, seed), POLICIES[policy], cut.speed, seed)
