"""vLLM on a GPU schedules one step ahead, so a busy one announces a step's blocks when the step starts."""

import random

import pytest

from fleetsim.engine.job import EngineSettings
from fleetsim.engine.scheduler import Engine
from fleetsim.simulate.production import Production
from fleetsim.simulate.simulation import Simulation
from fleetsim.simulate.workload import Call, Deployment, Workload


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    ("block_size", "longest_prompt", "gap_s"),
    [(16, 4000, 0.3), (64, 4000, 1.5), (16, 40_000, 2.0)],
    ids=["many decode", "few decode large blocks", "prompts of several steps"],
)
def test_the_speed_is_learned_whenever_blocks_are_announced(
    monkeypatch, is_early, block_size, longest_prompt, gap_s
):
    finish_step = Engine.finish_step

    def finish_with_the_next_steps_events(engine):
        step = finish_step(engine)
        step.events += engine._events
        engine._events = []
        return step

    if is_early:
        monkeypatch.setattr(Engine, "finish_step", finish_with_the_next_steps_events)
    rng, engine = random.Random(0), EngineSettings().with_cache(block_size=block_size)
    calls = [
        Call.of(at_s, [(2 * number, rng.randint(300, longest_prompt))], (2 * number + 1, 100))
        for number, at_s in enumerate(sorted(rng.uniform(0, 100 * gap_s) for _ in range(100)))
    ]
    simulation = Simulation(Workload(calls, Deployment(endpoints=1, engine=engine)), Production)
    simulation.run()

    traffic, tokens = simulation._routers[0]._router.loads.traffic(0), longest_prompt // 2
    assert traffic.announces_early == is_early
    assert traffic.speed.prefill_seconds(tokens) == pytest.approx(engine.seconds_alone(tokens), rel=0.15)
    assert traffic.speed.step_seconds(tokens) == pytest.approx(engine.step_seconds(0, 0, 1, tokens), rel=0.15)
