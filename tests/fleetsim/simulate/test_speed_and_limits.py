"""The router learns an engine's speed, and believes a limit only while the engine confirms it."""

import random
from dataclasses import replace

import pytest

from fleetsim.engine.job import EngineSettings
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.simulation import Simulation
from fleetsim.simulate.workload import Call, Deployment, Workload


def call(number, at_s, prompt_tokens, output_tokens):
    return Call.of(at_s, [(2 * number + 1, prompt_tokens)], (2 * number + 2, output_tokens))


def run(calls, engine, edit_report=lambda report: report, **deployment):
    """Returns the router, and each request's time to its first token."""
    routers = []

    class Watched(POLICIES["default"]):
        def reports(self, reports, now):
            routers.append(self._router)
            super().reports([*map(edit_report, reports)], now)

    simulation = Simulation(Workload(calls, Deployment(engine=engine, **deployment)), Watched)
    simulation.run()
    return routers[0], [each.first_token_at - each.arrived_at for each in simulation.timings]


def predicted_seconds(router, tokens):
    return router.loads.traffic(0).speed.prefill_seconds(tokens)


@pytest.mark.parametrize("sees_ends", [True, False], ids=["sidecar", "gateway"])
@pytest.mark.parametrize("factor", [4, 1 / 20])
def test_after_200_requests_a_prefill_is_predicted_within_15_percent(factor, sees_ends):
    rng, engine, at_s, calls = random.Random(1), EngineSettings().faster(factor), 0, []
    for number in range(200):
        at_s += rng.expovariate(0.6 * factor)
        calls.append(call(number, at_s, round(rng.lognormvariate(8.5, 0.9)), rng.randrange(20, 300)))
    router, _ = run(calls, engine, endpoints=2, sees_ends=sees_ends)
    for tokens in (1000, 8000, 30_000):
        assert predicted_seconds(router, tokens) == pytest.approx(engine.seconds_alone(tokens), rel=0.15)


def test_a_wait_for_a_batch_slot_is_not_learned_as_prefill():
    chats = [call(number, number / 100, 60, 30) for number in range(14)]
    for chat in chats:
        first = 100 * chat.ids[0]
        chat.later_turns = [call(first + turn, 0, 60, 30) for turn in range(30)]
    engine = replace(EngineSettings(), max_running=4)
    prompts = [call(50 + number, 20 + 3 * number, 2000 * (1 + number % 3), 30) for number in range(9)]
    router, waits = run([*chats, *prompts], engine, endpoints=1)
    assert max(waits) < 10
    assert predicted_seconds(router, 2000) == pytest.approx(engine.seconds_alone(2000), rel=0.15)


@pytest.mark.parametrize(("gauge", "value"), [("waiting", 4), ("kv_use", 1.0)])
def test_a_stuck_gauge_is_noticed_and_holds_nothing_for_long(gauge, value):
    calls = [call(number, number / 4, 2000, 1000) for number in range(32)]
    router, waits = run(calls, EngineSettings(), lambda each: replace(each, **{gauge: value}), endpoints=1)
    assert max(waits) < 2 and max(waits[16:]) < 0.3
    assert getattr(router.loads.holders[0].intake, gauge).is_stuck
