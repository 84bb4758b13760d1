"""Thousands of random requests, evictions and resets: the fake engine must never prove a prediction wrong."""

import math
import random
from functools import partial

import numpy as np
import pytest

from extproc.engines.vllm.kv_wire import decode_batch
from fleetsim.engine.block_cache import block_hashes
from fleetsim.engine.job import Job
from fleetsim.engine.scheduler import Engine
from fleetsim.server.publisher import encode_batch
from fleetsim.server.settings import FakeSettings
from scorer import Candidates, Router, cached_tokens
from tests.blocks import MODEL, request_of

settings_with_adapter = partial(FakeSettings, adapters=("a",))
POOL = [
    settings_with_adapter(block_size=4, num_blocks=300),
    settings_with_adapter(block_size=16, num_blocks=120, hash_seed=1, byte_hashes=True),
    settings_with_adapter(
        block_size=16, num_blocks=90, hash_seed=2, array_events=True, max_step_tokens=64, max_running=8
    ),
]


class Server:
    def __init__(self, settings):
        self.settings, self.engine, self.has_unsent_reset = settings, Engine(settings.engine), False

    def run(self, tokens, output, line):
        """Returns the cached tokens and the event batches."""
        whole = np.array(tokens + output, np.uint32)
        hashes = block_hashes(whole, self.settings.block_size, seed=self.settings.hash_seed, **line)
        job = Job(whole, len(tokens), hashes, **line)
        self.engine.submit(job, 0)
        batches = []
        while self.engine.due < math.inf:
            batches.append(decode_batch(encode_batch(self.engine.finish_step().events, self.settings)))
        self.has_unsent_reset = False
        return job.cached_tokens, batches


def traffic(rng, count):
    """Conversations that grow, branch and repeat."""
    seen = [[rng.randrange(50_000) for _ in range(64)]]
    for _ in range(count):
        stem = rng.choice(seen[-8:])
        tokens = stem[: rng.choice([len(stem), len(stem), rng.randrange(len(stem)), 64])][:500]
        tokens += [rng.randrange(50_000) for _ in range(rng.choice([0, 0, 1, 16, 40, 90]) or not tokens)]
        output = [7] * rng.choice([1, 5, 20])
        seen.append(tokens + output)
        yield (
            tokens,
            output,
            rng.choice([{}] * 6 + [{"salt": "a"}, {"adapter": "a"}, {"adapter": "a", "salt": "b"}]),
        )


@pytest.mark.parametrize("seed", range(3))
def test_no_wrong_prediction(seed):
    rng, router = random.Random(seed), Router()
    servers = {router.add_holder(f"pod:{at}", MODEL): Server(each) for at, each in enumerate(POOL)}
    hits = removals = 0
    for tokens, output, line in traffic(rng, 2000):
        holder, server = rng.choice(list(servers.items()))
        predicted = cached_tokens(router.index, request_of(tokens, **line), [holder])[holder]
        is_knowable = not server.has_unsent_reset
        actual, batches = server.run(tokens, output, line)
        assert predicted == actual or not is_knowable
        for batch in batches:
            router.apply(holder, batch.events, 0)
            removals += batch.counts.get("removed", 0)
        hits += actual > 0
        if rng.random() < 0.005:
            server.has_unsent_reset = server.engine.reset_cache()
    assert hits > 1000
    assert removals > 1000


@pytest.mark.parametrize("seed", range(3))
def test_a_router_that_keeps_restarting_never_predicts_too_much(seed):
    rng, server = random.Random(seed), Server(POOL[1])
    inferred = 0
    for at, (tokens, output, line) in enumerate(traffic(rng, 2000)):
        if at % 25 == 0:
            router = Router()
            holder = router.add_holder("pod:1", MODEL)
        decision = router.decide(request_of(tokens, **line), Candidates([holder]), 0)
        booking = router.book(decision, 0)
        actual, batches = server.run(tokens, output, line)
        assert decision.cached_tokens(holder) <= actual
        inferred += sum(router.apply(holder, batch.events, 0).inferred for batch in batches)
        router.release(booking)
    assert inferred > 500
