import base64
import math
import random
from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from fleetsim.engine.block_cache import block_hashes
from fleetsim.engine.job import EngineSettings, Job
from fleetsim.engine.scheduler import Engine
from scorer.events import Cleared, Removed, Stored
from tests import recordings


def make_job(engine, prompt, output, **options):
    tokens = np.array([*prompt, *output], dtype=np.uint32)
    hashes = block_hashes(tokens, engine.settings.block_size, 7, options.get("adapter"), options.get("salt"))
    return Job(tokens, len(prompt), hashes, **options)


def run(engine, arrivals):
    """Submit each (time, job), and return every (time, step) in which something showed."""
    steps = []
    for time, job in [*arrivals, (math.inf, None)]:
        while engine.due < time:
            steps.append((engine.due, engine.finish_step()))
        if job:
            engine.submit(job, time)
    return [(time, step) for time, step in steps if step.events or step.started or step.finished]


def events_of(steps):
    return [event for _, step in steps for event in step.events]


def recorded_requests(scenario):
    """The meta record, and each request or reset with the events that followed it."""
    meta, *records = recordings.records(scenario)
    requests = []
    for record in records:
        if record["kind"] != "event":
            requests.append({**record, "events": []})
        elif requests:
            requests[-1]["events"] += msgspec.msgpack.decode(base64.b64decode(record["frames"][2]))[1]
    return meta, requests


@pytest.mark.parametrize(
    "scenario",
    [
        *("chats", "completions", "eviction", "block-edges", "parts-block-edges", "duplicates"),
        *("output-blocks", "cache-salt", "lora", "reset", "report-full", "tools"),
    ],
)
def test_hits_stores_and_evicts_as_a_real_vllm_did(scenario):
    meta, requests = recorded_requests(scenario)
    engine = Engine(EngineSettings(block_size=meta["block_size"], num_blocks=meta["num_gpu_blocks"]))
    ours_by_theirs = {}
    for record in requests:
        if record["kind"] == "reset":
            assert engine.reset_cache()
            continue
        body = record["body"]
        job = make_job(
            engine,
            record["prompt_token_ids"],
            record["output_token_ids"],
            adapter=None if body.get("model", meta["model"]) == meta["model"] else body["model"],
            salt=body.get("cache_salt"),
            reannounces="vllm_xargs" in body,
        )
        events = events_of(run(engine, [(0, job)]))
        assert job.cached_tokens == record["cached_tokens"]

        def hashes(kind, recorded_kind, events=events, record=record):
            ours = [h for event in events if isinstance(event, kind) for h in event.hashes]
            return ours, [
                h for e in record["events"] if e["type"] == recorded_kind for h in e["block_hashes"]
            ]

        for ours, theirs in zip(*hashes(Stored, "BlockStored"), strict=True):
            assert ours_by_theirs.setdefault(theirs, ours) == ours
        removed, recorded = hashes(Removed, "BlockRemoved")
        assert removed == [ours_by_theirs[theirs] for theirs in recorded]


def test_prompts_of_one_list_hit_each_other_as_in_a_real_vllm():
    meta, requests = recorded_requests("batches")
    engine = Engine(EngineSettings(block_size=meta["block_size"], num_blocks=meta["num_gpu_blocks"]))
    for record in requests:
        prompts = record["prompt_token_ids"]
        prompts = prompts if isinstance(prompts[0], list) else [prompts] * record["body"].get("n", 1)
        jobs = [make_job(engine, prompt, record["output_token_ids"]) for prompt in prompts]
        run(engine, [(0, job) for job in jobs])
        assert jobs[-1].cached_tokens == record["cached_tokens"]
        assert sum(job.cached_tokens for job in jobs) == record["hit_counter_delta"]


def crowded_run(seed, longest_run_s):
    rng = random.Random(seed)
    settings = EngineSettings(block_size=8, num_blocks=60, max_step_tokens=64, max_running=6, context_s=1e-5)
    engine = Engine(settings, longest_run_s)
    arrivals, time = [], 0.0
    for number in range(80):
        time += rng.expovariate(4)
        prompt = [rng.randrange(4)] * rng.randrange(1, 150) + [100 + number] * rng.randrange(20)
        arrivals.append((time, make_job(engine, prompt, [9] * rng.randrange(1, 120))))
    return engine, [job for _, job in arrivals], run(engine, arrivals)


@pytest.mark.parametrize("seed", range(5))
def test_skipping_decode_steps_changes_nothing(seed):
    _, _, skipped = crowded_run(seed, math.inf)
    _, _, stepped = crowded_run(seed, 0)
    assert [time for time, _ in skipped] == pytest.approx([time for time, _ in stepped])
    assert events_of(skipped) == events_of(stepped)


@pytest.mark.parametrize("seed", range(5))
def test_a_crowded_engine_preempts_finishes_everything_and_announces_what_it_holds(seed):
    engine, jobs, steps = crowded_run(seed, math.inf)
    assert engine.preemptions > 0
    assert Counter(job for _, step in steps for job in step.started) == Counter(jobs)
    assert Counter(job for _, step in steps for job in step.finished) == Counter(jobs)
    assert engine.output_tokens == sum(len(job.tokens) - job.prompt_length for job in jobs)
    assert (engine.kv_usage, engine.finished_requests) == (0, len(jobs))
    copies = Counter()
    for event in events_of(steps):
        (copies.update if isinstance(event, Stored) else copies.subtract)(event.hashes)
    assert copies.total() == engine.cache.count_cached()
    assert all(bool(engine.cache.find([h])) == (count > 0) for h, count in copies.items())


FLAT = EngineSettings(prefill_rate=1000, doubling_position=math.inf, overlap=0, context_s=0)


def test_first_token_waits_for_uncached_and_queued_tokens():
    engine = Engine(replace(FLAT, step_s=0, max_step_tokens=500))
    jobs = [make_job(engine, [token] * 1000, [0]) for token in (1, 2, 1)]
    steps = run(engine, zip((0, 0, 10), jobs, strict=True))
    assert [time for time, step in steps if step.started] == pytest.approx([1, 2, 10.008])


@pytest.mark.parametrize(
    ("tokens", "measured_ms"), [(1024, 63), (4096, 239), (16_384, 1143), (65_536, 7510), (129_024, 22_114)]
)
@pytest.mark.parametrize("times", [1, 4, 1 / 20])
def test_an_idle_engine_takes_as_long_as_nvidia_measured_on_h100s(tokens, measured_ms, times):
    engine = Engine(EngineSettings().with_cache(block_size=512).faster(times))
    steps = run(engine, [(0, make_job(engine, [1] * tokens, [0] * 101))])
    (first_token_s,), end_s = [time for time, step in steps if step.started], steps[-1][0]
    assert first_token_s * times == pytest.approx(measured_ms / 1000, rel=0.02)
    assert (end_s - first_token_s) * times / 100 == pytest.approx(0.01373 + 44.2e-9 * tokens, rel=0.01)
    assert engine.settings.seconds_alone(tokens, 101) == pytest.approx(end_s, rel=1e-4)


def test_totals_are_exact_in_the_middle_of_a_run_of_steps_and_after_an_abort():
    engine = Engine(replace(FLAT, block_size=512, prefill_rate=math.inf, step_s=1))
    job = make_job(engine, [1], [0] * 100)
    engine.submit(job, 0)
    engine.finish_step()
    assert engine.due == 100
    assert (engine.steps_at(40.5), engine.output_tokens_at(40.5)) == (40, 40)
    engine.abort(job, 40.5)
    engine.finish_step()
    assert (engine.steps_at(50), engine.output_tokens_at(50), engine.finished_requests) == (41, 40, 0)


def test_decoding_slows_with_the_batch():
    def duration(batch):
        engine = Engine(replace(FLAT, step_s=0.01))
        return run(engine, [(0, make_job(engine, [1], [0] * 1000)) for _ in range(batch)])[-1][0]

    assert duration(1) == pytest.approx(11)
    assert duration(10) == pytest.approx(20, rel=0.01)


def test_reset_is_refused_while_busy_and_announced_with_the_next_step():
    engine = Engine(EngineSettings())
    job = make_job(engine, [1] * 40, [0] * 1000)
    engine.submit(job, 0)
    engine.finish_step()
    assert not engine.reset_cache()
    engine.abort(job, 0.02)
    run(engine, [])
    assert engine.reset_cache()
    again = make_job(engine, [1] * 40, [0])
    assert [type(event) for event in events_of(run(engine, [(5, again)]))] == [Cleared, Stored]
    assert again.cached_tokens == 0


def test_a_prefill_leg_keeps_its_blocks_in_use_until_they_are_freed_and_then_cached():
    engine = Engine(EngineSettings(num_blocks=11))
    leg, other = make_job(engine, range(100), [0], keeps_blocks=True), make_job(engine, range(200, 300), [0])
    run(engine, [(0, leg)])
    assert (engine.kv_usage, engine.running) == (0.7, {})
    engine.submit(other, 1)
    for _ in range(5):
        assert not engine.finish_step().started
    engine.free(leg, engine.due)
    engine.free(leg, engine.due)
    assert [step.finished for _, step in run(engine, [])] == [[other]]
    assert (engine.kv_usage, len(engine.cache.find(leg.hashes))) == (0, 3)


def test_a_decode_leg_pulls_what_it_lacks_and_announces_it_when_the_transfer_has_ended():
    engine = Engine(EngineSettings(transfer_rate=100))
    run(engine, [(0, make_job(engine, range(33), [0]))])
    leg = make_job(engine, range(132), [0, 0], remote_tokens=132)
    engine.submit(leg, 10)
    assert (engine.num_waiting, engine.running, engine.due) == (1, {}, 11)
    assert engine.finish_step().pulled == [leg]
    (time, step), _ = run(engine, [])
    assert (step.started, [each.hashes for each in step.events]) == ([leg], [leg.hashes[2:8]])
    assert time == pytest.approx(11 + engine.settings.step_s, abs=0.001)
    assert (leg.cached_tokens, leg.pulled_tokens, engine.computed_tokens) == (32, 100, 33 + 1)


def test_a_transfer_stalls_no_other_job_and_transfers_take_turns():
    def first_tokens_and_end(count):
        engine = Engine(EngineSettings(transfer_rate=10_000))
        legs = [make_job(engine, [at] * 8000, [0], remote_tokens=8000) for at in range(count)]
        steps = run(engine, [(0, make_job(engine, [9], [0] * 200)), *((0.5, leg) for leg in legs)])
        return [time for time, step in steps if step.started][1:], steps[-1][0]

    starts, end = first_tokens_and_end(2)
    # A transfer begins and ends between steps, and the last token takes another.
    assert starts == pytest.approx([0.5 + 0.8 + 0.03, 0.5 + 1.6 + 0.03], abs=0.015)
    assert end == pytest.approx(first_tokens_and_end(0)[1], abs=0.001)


@pytest.mark.parametrize("seed", range(20))
def test_legs_that_are_aborted_or_preempted_leave_no_block_in_use(seed):
    rng = random.Random(seed)
    engine = Engine(EngineSettings(num_blocks=30, max_step_tokens=64, transfer_rate=2000))
    jobs, now = [], 0.0
    for _ in range(60):
        now += rng.expovariate(20)
        while engine.due < now:
            for job in engine.finish_step().finished:
                engine.free(job, now)
        length = rng.randint(1, 150)
        leg = rng.choice([{}, {"keeps_blocks": True}, {"remote_tokens": rng.choice([length, length // 2])}])
        jobs.append(make_job(engine, [rng.randrange(4)] * length, [len(jobs)] * rng.randint(1, 60), **leg))
        engine.submit(jobs[-1], now)
        if rng.random() < 0.3:
            engine.abort(rng.choice(jobs[-3:]), now)
    while (now := engine.due) < math.inf:
        for job in engine.finish_step().finished:
            engine.free(job, now)
    assert (engine.kv_usage, engine.num_waiting, engine.running) == (0, 0, {})
    assert engine.pulled_tokens > 0
