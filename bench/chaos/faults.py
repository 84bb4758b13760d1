"""The faults of the chaos run: a plan that every setup shares, and how each fault is caused and ended."""

import asyncio
import random
import signal
import time
from dataclasses import dataclass

from bench.chaos.load import PATIENCE_SECONDS, Clients
from fleetsim.stack import Fake, Process, RouterProcess, fetch

ENGINES = 4
FLOOD_PER_SECOND = 300
ROUTER_ENDS = ("kill router", "stop router")
_HANG_SECONDS = (2 * PATIENCE_SECONDS, 2.5 * PATIENCE_SECONDS)
# The shortest and the longest time that each fault lasts. For a process that ends, it is the time until its
# restart begins.
FAULTS: dict[str, tuple[float, float]] = {
    "kill router": (0, 3),
    "stop router": (0, 3),
    "freeze router": (1, 6),
    "overload": (2, 4),
    "kill engine": (0, 3),
    "freeze engine": (1, 6),
    "failing engine": (3, 6),
    "paused engine": (3, 6),
    "full engine": (3, 6),
    "hung engine": _HANG_SECONDS,
    "sleeping engine": _HANG_SECONDS,
    "drop events": (0, 0),
}
# The routes of the fake engine that begin and end a fault.
_SWITCHES = {
    "failing engine": ("/fake/fault?kind=status&status={status}", "/fake/fault?kind=none"),
    "paused engine": ("/pause", "/resume"),
    "full engine": ("/fake/fault?kind=full", "/fake/fault?kind=none"),
    "hung engine": ("/fake/fault?kind=hung", "/fake/fault?kind=none"),
    "sleeping engine": ("/sleep", "/wake_up"),
    "drop events": ("/fake/drop_events?batches={batches}", None),
}


@dataclass(frozen=True)
class PlannedFault:
    fault: str
    engine: int
    seconds: float
    calm_seconds: float
    """How long nothing is done after the fault has ended."""
    status: int = 500
    batches: int = 1


def rounds(faults: list[str], seconds: float, rng: random.Random) -> list[PlannedFault]:
    """Every fault in random order, again and again until they fill the time, and at least once."""
    steps: list[PlannedFault] = []
    while faults and (not steps or sum(step.seconds + step.calm_seconds for step in steps) < seconds):
        steps += [
            PlannedFault(
                fault,
                engine=rng.randrange(ENGINES),
                seconds=rng.uniform(*FAULTS[fault]),
                calm_seconds=rng.uniform(1, 3),
                status=rng.choice((500, 401)),
                batches=rng.choice((1, 5, 50)),
            )
            for fault in rng.sample(faults, len(faults))
        ]
    return steps


@dataclass
class Occurrence:
    fault: str
    began_at: float
    engine: str | None = None
    """The address of the engine that it struck."""
    struck_at: float = 0.0
    """The time by which it had taken effect."""


class Havoc:
    """Causes faults, one at a time. Where there is no router, a fault of the router only lets time pass."""

    def __init__(self, router: RouterProcess | None, fakes: list[Fake], clients: Clients) -> None:
        self.occurrences: list[Occurrence] = []
        self._router, self._fakes, self._clients = router, fakes, clients

    async def run(self, steps: list[PlannedFault]) -> None:
        for step in steps:
            self.occurrences.append(Occurrence(step.fault, time.monotonic()))
            await self._cause(step)
            await asyncio.sleep(step.calm_seconds)

    async def _cause(self, step: PlannedFault) -> None:
        fake = self._fakes[step.engine]
        victim = self._router if step.fault.endswith("router") else fake
        if victim is None:
            await asyncio.sleep(step.seconds)
        elif step.fault == "overload":
            await self._clients.flood(FLOOD_PER_SECOND, step.seconds)
        elif step.fault in _SWITCHES:
            begin, end = _SWITCHES[step.fault]
            await _post(fake, begin.format(status=step.status, batches=step.batches))
            await self._let_last(step, victim)
            if end:
                await _post(fake, end)
        elif step.fault.startswith("freeze"):
            victim.send(signal.SIGSTOP)
            await self._let_last(step, victim)
            victim.send(signal.SIGCONT)
        else:
            victim.send(signal.SIGTERM if step.fault == "stop router" else signal.SIGKILL)
            while victim.exit_code() is None:
                await asyncio.sleep(0.002)
            await self._let_last(step, victim)
            await asyncio.to_thread(victim.start().wait_ready)

    async def _let_last(self, step: PlannedFault, victim: Process) -> None:
        self.occurrences[-1].struck_at = time.monotonic()
        if isinstance(victim, Fake) and step.fault != "drop events":
            self.occurrences[-1].engine = victim.address
        await asyncio.sleep(step.seconds)


async def _post(fake: Fake, path: str) -> None:
    await asyncio.to_thread(fetch, f"http://{fake.address}{path}", {})
