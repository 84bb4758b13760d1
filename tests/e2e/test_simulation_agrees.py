"""One workload, simulated and then run through Envoy, the router and fake servers."""

import asyncio
import time
from dataclasses import asdict

import aiohttp
import pytest

from fleetsim.engine.job import EngineSettings
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.simulation import simulate
from fleetsim.simulate.workload import Call, Deployment, Workload
from fleetsim.simulate.workloads import WorkloadMaker
from fleetsim.stack import MODEL
from tests.stack import Stack

FLEET = Deployment(endpoints=4, engine=EngineSettings(num_blocks=1024, prefill_rate=50_000, step_s=0.005))
STALL_SECONDS = 0.02


def shared_prefix():
    """llm-d's benchmark in small: the prefixes do not quite fit the fleet, so eviction plays a part."""
    make = WorkloadMaker(0)
    prefixes = [make.text(1200) for _ in range(40)]
    prompts = [[prefix, make.text(240)] for prefix in prefixes for _ in range(5)]
    answer = make.text(20)
    return Workload([Call.of(at, make.rng.choice(prompts), answer) for at in make.arrivals(800, 25)], FLEET)


async def cached_tokens(session, call):
    prompt = call.ids[:-1].repeat(call.repeats[:-1]).tolist()
    body = {"model": MODEL, "prompt": prompt, "max_tokens": call.output_length}
    async with session.post("/v1/completions", json=body) as response:
        return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]


async def send_all(session, calls):
    """A stall here delays the later calls, since catching up would send a burst that was not simulated."""
    started, sent = time.monotonic(), []
    for call in calls:
        await asyncio.sleep(started + call.at_s - time.monotonic())
        started = max(started, time.monotonic() - call.at_s - STALL_SECONDS)
        sent.append(asyncio.create_task(cached_tokens(session, call)))
    return await asyncio.gather(*sent)


async def test_the_live_hit_rate_is_within_three_points_of_the_simulated_one():
    workload = shared_prefix()
    simulated = simulate(workload, POLICIES["default"]).hit_rate
    assert simulate(workload, POLICIES["random"]).hit_rate + 0.3 < simulated
    with Stack() as stack:
        fakes = stack.start_fakes(FLEET.endpoints, **asdict(FLEET.engine))
        envoy = stack.start_envoy(stack.start_router(fakes))
        async with aiohttp.ClientSession(envoy.url, raise_for_status=True) as session:
            cached = await send_all(session, workload.calls)
    live = sum(cached) / sum(call.prompt_length for call in workload.calls)
    print(f"hit rate: live {live:.1%}, simulated {simulated:.1%}")
    assert live == pytest.approx(simulated, abs=0.03)
