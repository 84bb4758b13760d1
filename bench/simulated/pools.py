"""Simulates a large fleet as several pools, behind the hashing of envoy/pools.yaml, and prints the hit rates.

python -m bench.simulated.pools
"""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from hashlib import blake2b

import click

from bench.routing_table import head, row, seconds
from fleetsim.simulate.policy import Arrival, Policy, Send
from fleetsim.simulate.production import Production
from fleetsim.simulate.simulation import pooled_hit_rate, simulate
from fleetsim.simulate.workload import Deployment, Workload
from fleetsim.simulate.workloads import FLEET, WORKLOADS, built_in
from scorer.events import Event
from scorer.load import EngineReport

# The `hash_balance_factor` of envoy/pools.yaml.
_MOST_OVER_MEAN = 1.5
# Coarse blocks are faster to simulate.
_BLOCK_SIZE = 256


class HashedPools(Policy):
    """A proxy before equal pools, each with its own router. Rendezvous hashing stands in for Maglev."""

    reads_events = True
    pools = 5
    lost_at_s = math.inf
    """From then on the last pool gets no new requests."""

    def __init__(self, deployment: Deployment, rng: random.Random, send: Send) -> None:
        super().__init__(deployment, rng, send)
        self._size = deployment.endpoints // self.pools
        one_pool = replace(deployment, endpoints=self._size)
        self._routers = [Production(one_pool, rng, partial(self._send, pool)) for pool in range(self.pools)]
        self.report_interval_s = self._routers[0].report_interval_s
        self._open = [0] * self.pools

    def rank(self, arrival: Arrival, pool: int) -> float:
        return int.from_bytes(blake2b(f"{arrival.conversation} {pool}".encode(), digest_size=6).digest())

    def arrive(self, arrival: Arrival, now: float) -> None:
        alive = range(self.pools - (now >= self.lost_at_s))
        most = math.ceil((sum(self._open) + 1) * _MOST_OVER_MEAN / len(alive))
        pool = min((each for each in alive if self._open[each] <= most), key=partial(self.rank, arrival))
        self._open[pool] += 1
        self._routers[pool].arrive(arrival, now)

    def ended(self, arrival: Arrival, now: float) -> None:
        pool = arrival.endpoint // self._size
        self._open[pool] -= 1
        self._routers[pool].ended(arrival, now)

    def events(self, endpoint: int, events: Sequence[Event], now: float) -> None:
        self._routers[endpoint // self._size].events(endpoint % self._size, events, now)

    def reports(self, reports: Sequence[EngineReport], now: float) -> None:
        for pool, router in enumerate(self._routers):
            router.reports(reports[pool * self._size : (pool + 1) * self._size], now)

    def _send(self, pool: int, arrival: Arrival, endpoint: int | None) -> None:
        self.send(arrival, None if endpoint is None else pool * self._size + endpoint)


def set_ups(count: int, lost_at: float) -> dict[str, type[Policy]]:
    class Hashed(HashedPools):
        pools = count

    class OneLost(Hashed):
        lost_at_s = lost_at

    class AtRandom(Hashed):
        def rank(self, arrival: Arrival, pool: int) -> float:
            return self.rng.random()

    return {
        "One pool": Production,
        f"{count} pools, hashed": Hashed,
        f"{count} pools, hashed, and one is lost": OneLost,
        f"{count} pools, at random": AtRandom,
    }


@click.command(help=__doc__)
@click.option("--workload", "name", type=click.Choice(list(WORKLOADS)), default="agents", show_default=True)
@click.option("--endpoints", type=click.IntRange(2), default=1000, show_default=True)
@click.option("--pools", type=click.IntRange(2), default=5, show_default=True)
@click.option("--requests", type=click.IntRange(100), default=24_000, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(name: str, endpoints: int, pools: int, requests: int, seed: int) -> None:
    if endpoints % pools:
        raise click.UsageError(f"{endpoints} engines do not make {pools} equal pools")
    engine = FLEET.engine.with_cache(block_size=_BLOCK_SIZE)
    workload = Workload(built_in(name, seed, requests).calls, Deployment(endpoints, engine))
    # Conversations start as often for each engine as they do on the workload's own fleet.
    speed = endpoints / FLEET.endpoints
    click.echo(f"{workload.requests:,} requests of `{name}` on {endpoints:,} engines.")
    click.echo(head("Set-up", "Hit rate", "TTFT mean", "p99"))
    for title, policy in set_ups(pools, workload.calls[-1].at_s / speed).items():
        each = simulate(workload, policy, speed, seed)
        click.echo(row(title, f"{each.hit_rate:.1%}", seconds(each.ttft_mean_s), seconds(each.ttft_p99_s)))
    click.echo(row("One cache as large as all", f"{pooled_hit_rate(workload, speed):.1%}", "", ""))


if __name__ == "__main__":
    main()
