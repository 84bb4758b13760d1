"""Thousands of random requests, evictions and resets: the fake engine must never prove a prediction wrong."""

import math
import random
from functools import partial

import numpy as np
import pytest

from extproc.engines.vllm.kv_wire import decode_batch
from fleetsim.engine.block_cache import block_hashes
from fleetsim.engine.job import Job, JobItem
from fleetsim.engine.scheduler import Engine
from fleetsim.server.publisher import encode_batch
from fleetsim.server.settings import FakeSettings
from scorer import Candidates, MediaItem, Prompt, Request, Router, cached_tokens
from tests.blocks import MODEL, request_of

settings_with_adapter = partial(FakeSettings, adapters=("a",))
POOL = [
    settings_with_adapter(block_size=4, num_blocks=300),
    settings_with_adapter(block_size=16, num_blocks=120, hash_seed=1, byte_hashes=True),
    settings_with_adapter(
        block_size=16, num_blocks=90, hash_seed=2, array_events=True, max_step_tokens=64, max_running=8
    ),
]
WINDOWED = [
    settings_with_adapter(block_size=16, num_blocks=120, window=48, window_block_size=4, window_blocks=150),
    settings_with_adapter(
        block_size=32,
        num_blocks=60,
        window=8,
        window_block_size=8,
        window_blocks=12,
        max_step_tokens=64,
        max_running=8,
    ),
    settings_with_adapter(block_size=16, num_blocks=90, window=64, window_block_size=16, window_blocks=40),
    settings_with_adapter(block_size=16, num_blocks=120, window=40, window_block_size=4, window_blocks=150),
    settings_with_adapter(block_size=32, num_blocks=200, window=40, window_block_size=2, window_blocks=900),
]


class Server:
    def __init__(self, settings):
        self.settings, self.engine, self.has_unsent_reset = settings, Engine(settings.engine), False

    def run(self, tokens, output, line, **more):
        """Returns the cached tokens and the event batches."""
        whole = np.array(tokens + output, np.uint32)
        hashes = partial(
            block_hashes, whole, seed=self.settings.hash_seed, media=more.get("media", ()), **line
        )
        job = Job(whole, len(tokens), hashes(self.settings.block_size), **line, **more)
        if self.settings.window:
            job.window_hashes = hashes(self.settings.window_block_size)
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


def play(router, holder, server, request, tokens, output, line, **more):
    """Routes one request. Returns the cached tokens that were predicted, and the engine's."""
    decision = router.decide(request, Candidates([holder]), 0)
    booking = router.book(decision, 0)
    actual, batches = server.run(tokens, output, line, **more)
    for batch in batches:
        router.apply(holder, batch.events, 0)
    router.release(booking)
    return decision.cached_tokens(holder), actual


@pytest.mark.parametrize(
    "settings", WINDOWED, ids=lambda each: f"{each.window}-by-{each.window_block_size}-in-{each.block_size}"
)
def test_groups_of_unequal_block_size(settings):
    rng, router, server = random.Random(0), Router(), Server(settings)
    holder = router.add_holder("pod:1", MODEL)
    results = [
        play(router, holder, server, request_of(tokens, **line), tokens, output, line)
        for tokens, output, line in traffic(rng, 600)
    ]
    assert all(predicted == actual for predicted, actual in results)
    assert sum(actual > 0 for _, actual in results) > 200
    router.remove_holder(holder)
    assert (router.index.blocks, router.index.segments) == (0, 0)


def chats_with_images(rng, count):
    """Lists of texts and image numbers, which grow, branch, and swap an image under the same words."""

    def text():
        return [rng.randrange(50_000) for _ in range(rng.choice([1, 5, 30]))]

    seen = [[text()]]
    for _ in range(count):
        parts = list(rng.choice(seen[-6:]))[: rng.choice([1, 3, 7])]
        if len(parts) > 1 and rng.random() < 0.3:
            parts[rng.randrange(1, len(parts), 2)] = rng.randrange(40)
        if rng.random() < 0.3:
            parts[-1] = rng.choice([[], parts[-1]]) if len(parts) > 1 else parts[-1]
            parts += rng.randrange(40), text()
        parts[-1] = parts[-1][:90] + rng.choice([[], text()])
        if not parts[-1]:
            parts[-1] = text()
        seen.append(parts)
        yield parts


@pytest.mark.parametrize("settings", [*POOL, WINDOWED[0]], ids=["4", "16", "chunked", "windowed"])
def test_images_are_predicted_once_their_blocks_have_been_announced(settings):
    rng, router, server = random.Random(0), Router(), Server(settings)
    holder = router.add_holder("pod:1", MODEL)
    through_images = misses = 0
    for number, parts in enumerate(chats_with_images(rng, 500)):
        tokens, items, media = list(parts[0]), [], []
        for image, following in zip(parts[1::2], parts[2::2], strict=True):
            run = ([60_001] + [60_002] * 20) * (1 + image % 4)
            items.append(JobItem(f"digest of {image}", len(tokens), len(tokens) + len(run)))
            media.append(MediaItem(image, np.array(following, np.uint32)))
            tokens += run + following
        prompt = Prompt(np.array(parts[0], np.uint32), 500 * len(media), tuple(media))
        session_id = None if settings.array_events else str(number)
        request = Request(MODEL, (prompt,), session_id=session_id)
        output = [7] * rng.choice([1, 20])
        predicted, actual = play(
            router, holder, server, request, tokens, output, {}, media=tuple(items), session_id=session_id
        )
        assert predicted <= actual
        misses += predicted < actual
        assert prompt.unknown_tokens or prompt.length == len(tokens)
        through_images += bool(items) and actual >= items[0].end
    assert through_images > 50
    # Old engines repeat no session id, so an event can also fit the request that ended just before.
    assert misses <= (5 if settings.array_events else 0)
