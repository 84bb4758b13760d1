"""The CPU tier of the engine model, and what the index makes of its events."""

import math
import random
from dataclasses import replace

import pytest

from fleetsim.engine.job import EngineSettings
from fleetsim.engine.scheduler import Engine
from fleetsim.simulate.workload import Call
from scorer import BlockIndex, Prompt, Request

# The GPU holds 10 blocks, and the CPU tier 20.
SMALL = EngineSettings(num_blocks=11, host_tokens=20 * 16, host_rate=100)


def job_of(*pieces, output=1):
    return Call.of(0, pieces, (999, output)).job(16)


def serve(engine, job):
    """Returns the seconds that the job took, and its events."""
    engine.submit(job, now := 0.0)
    events = []
    while engine.due != math.inf:
        now = engine.due
        events += engine.finish_step().events
    return now, events


def test_a_prompt_that_left_the_gpu_is_loaded_and_counts_as_cached():
    engine = Engine(SMALL)
    for text in (1, 2):
        serve(engine, job_of((text, 129)))
    seconds, _ = serve(engine, job := job_of((1, 129)))
    assert (job.cached_tokens, engine.loaded_tokens, engine.computed_tokens) == (128, 7 * 16, 2 * 129 + 1)
    assert seconds == pytest.approx(7 * 16 / 100, abs=0.02)


def test_it_evicts_the_oldest_prompt_from_its_end_and_keeps_no_answer():
    engine = Engine(SMALL)
    jobs = [job_of((text, 112), output=40) for text in (1, 2, 1, 3)]
    for job in jobs:
        serve(engine, job)
    assert [engine.host.count_leading(job.hashes) for job in jobs] == [7, 6, 7, 7]


def test_the_index_predicts_each_hit_from_the_events():
    engine, index, rng = Engine(replace(SMALL, host_rate=1e6)), BlockIndex(), random.Random(0)
    holder = index.add_holder("a", "model")
    for _ in range(300):
        job = job_of(*((rng.randrange(3), rng.choice((16, 40))) for _ in range(3)), output=rng.randint(1, 30))
        match = index.match(Request("model", (Prompt(job.tokens[: job.prompt_length]),)))
        predicted = match.cached_tokens(holder)
        index.apply(holder, serve(engine, job)[1])
        assert job.cached_tokens == predicted
    assert 0 < engine.loaded_tokens < engine.cached_tokens
