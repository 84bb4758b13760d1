"""What the router says of hits, TTFT, tenants and problems, for given events, counters and responses."""

import asyncio
import json
import time
from types import SimpleNamespace

import pytest
from envoy_data_plane.envoy.service.ext_proc.v3 import ProcessingResponse

from extproc.admin.status import status
from extproc.cli.status_report import status_lines
from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.vllm.metrics import read_metrics
from extproc.fleet.health.signals import State
from extproc.pipeline.request import Caller, Head, Refused, Upload
from extproc.proxy import protocol
from scorer import Cleared, Removed
from tests.blocks import hashes_of, ids, stored
from tests.extproc.rig import SHIPPED_ENVOY, Rig

TENANT = "x-llm-d-inference-fairness-id"
HISTORY = ids(160)


@pytest.fixture
def clock(monkeypatch):
    """The router's own modules read this clock. The event loop keeps the real one."""
    clock = SimpleNamespace(now=time.monotonic())
    clock.monotonic = lambda: clock.now
    watchers = (f"observers.{each}" for each in ("audits", "counters", "misses", "shadow"))
    for module in ("admin.status", "pipeline.route", "pipeline.schedule", *watchers):
        monkeypatch.setattr(f"extproc.{module}.time", clock)
    return clock


@pytest.fixture
async def make_pool(tiny_model, clock):
    pools = []
    yield lambda *args, **settings: pools.append(Pool(tiny_model, clock, *args, **settings)) or pools[-1]
    for pool in pools:
        await pool.close()


class Pool(Rig):
    def __init__(self, model, clock, specs=1, **settings):
        specs = [EndpointSpec(f"engine:{n}", None) for n in range(specs)] if type(specs) is int else specs
        super().__init__(model, specs, **{"tenants": ["a", "b"], **settings})
        self.clock, self.engine = clock, self.endpoints[0] if specs else None
        for endpoint in self.endpoints:
            self.fleet.router.set_estimated(endpoint.holders[0], False)
            self.announce(stored(HISTORY), endpoint=endpoint)
            self.scrape(0, 0, endpoint=endpoint)

    async def send(self, prompt, tenant="a", waited=0, caller=SHIPPED_ENVOY, is_audited=False, **body):
        data = json.dumps({"model": "tiny", "prompt": prompt, **body}).encode()
        head = Head("/v1/completions", {TENANT: tenant}, "POST", len(data), True, caller)
        handling = self.parts.watching if self.fleet.is_shadow else self.parts.steering
        upload = Upload(head, data, self.clock.now - waited, is_audited=is_audited)
        return (await handling.route(upload, None)).follower

    def announce(self, *events, after=0.0, endpoint=None):
        self.clock.now += after
        endpoint = endpoint or self.engine
        for event in events:
            endpoint.counters.events[type(event).__name__.lower()] += 1
        self.fleet.router.apply(endpoint.holders[0], events, self.clock.now)

    def respond(self, follower, prompt=0, cached=0, status=200, after=0.0, lead=b""):
        self.clock.now += after
        usage = {"usage": {"prompt_tokens": prompt, "prompt_tokens_details": {"cached_tokens": cached}}}
        follower.responded(status, self.clock.now)
        follower.read_response(lead + json.dumps(usage).encode(), True)
        follower.end(self.clock.now)

    def scrape(self, prompt, cached, pulled=0, endpoint=None):
        """Its prefix cache's counters have counted each waiting request at ten tries."""
        counts = {
            "num_requests_running": 0,
            "prefix_cache_queries_total": 10 * prompt,
            "prefix_cache_hits_total": cached,
            "prompt_tokens_total": prompt,
            "prompt_tokens_cached_total": cached,
            'prompt_tokens_by_source_total{source="local_cache_hit"}': cached - pulled,
            'prompt_tokens_by_source_total{source="external_kv_transfer"}': pulled,
        }
        text = "".join(f"vllm:{name} {value}\n" for name, value in counts.items())
        (endpoint or self.engine).scraped(read_metrics(text.encode()), self.clock.now)

    def ttft(self, tenant="a"):
        count, total = (
            self.metric(f"ttft_seconds_{x}", model="tiny", tenant=tenant) for x in ("count", "sum")
        )
        return count, pytest.approx(total, abs=0.001)

    def text(self):
        return " ".join(" ".join(status_lines(status(self.fleet))).split())


def decision_in(answer):
    return ProcessingResponse.parse(answer).dynamic_metadata.to_dict()["prefixroute"]


def turn(number):
    return HISTORY + ids(70, start=200 + number)


@pytest.mark.parametrize("shadow", [False, True], ids=["routed", "shadow"])
async def test_the_hit_rate_is_the_engines_own_and_evictions_while_waiting_explain_the_gap(make_pool, shadow):
    pool = make_pool(shadow=shadow)
    follower = await pool.send(turn(0))
    pool.announce(Removed(hashes_of(HISTORY)[2:]))
    pool.announce(stored(turn(0), 2), after=4)
    follower.served_by("engine:0", pool.clock.now)
    pool.respond(follower, after=9)
    pool.scrape(230, 32)

    assert status(pool.fleet)["hit_rate"] == 32 / 230
    assert (
        "13.9% achieved, 69.6% predicted" in pool.text()
        and "55.7% of prompt tokens were evicted" in pool.text()
    )
    assert pool.metric("engine_cached_tokens_total", model="tiny", endpoint="engine:0") == 32
    assert pool.metric("uncached_tokens_total", model="tiny", tenant="a", cause="evicted_waiting") == 128
    assert pool.metric("tenant_cached_tokens_total", model="tiny", tenant="a", priority="0") == 32
    assert pool.ttft() == (1, 4)


async def test_the_achieved_rate_outlasts_a_restart_and_leaves_out_what_a_decoder_pulls(make_pool):
    specs = [EndpointSpec("p:1", None, role="prefill"), EndpointSpec("d:1", None, role="decode")]
    pool = make_pool(specs, disaggregation="direct")
    for prompt, cached in ((1000, 250), (0, 0), (1000, 250)):
        pool.scrape(prompt, cached)
        pool.scrape(prompt, prompt, pulled=prompt, endpoint=pool.endpoints[1])
    assert (status(pool.fleet)["hit_rate"], status(pool.fleet)["engine_prompt_tokens"]) == (0.25, 2000)


@pytest.mark.parametrize("has_counters", [False, True], ids=["missing", "not polled yet"])
async def test_audits_stand_in_for_counters_that_are(make_pool, has_counters):
    pool = make_pool()
    pool.engine.totals = pool.engine.totals if has_counters else None
    pool.respond(await pool.send(turn(0), is_audited=True), 230, 160)
    assert status(pool.fleet)["audited_hit_rate"] == 160 / 230
    counted = pool.metric("engine_cached_tokens_total", model="tiny", endpoint="engine:0")
    assert counted == (0 if has_counters else 160)


@pytest.mark.parametrize("loss", ["evicted", "reset", "reset, heard late", "unheard"])
async def test_only_a_loss_that_the_index_does_not_know_is_drift(make_pool, loss):
    pool = make_pool()
    for burst in range(1 if loss == "reset, heard late" else 8):
        pool.announce(stored(history := ids(160, start=20 * burst + 1)), after=1)
        turns = [history + ids(70, start=400 + number) for number in range(6)]
        followers = [await pool.send(each, is_audited=True) for each in turns]
        for follower, tokens in zip(followers, turns, strict=True):
            if loss in ("evicted", "reset"):
                pool.announce(Removed(hashes_of(history)) if loss == "evicted" else Cleared(), stored(tokens))
            pool.respond(follower, 230, 0, after=0.1)
    assert pool.engine.audits.is_drifting is (loss == "unheard")


@pytest.mark.parametrize("is_hung", [False, True], ids=["evicts", "hangs"])
async def test_an_engine_behind_a_gateway_does_not_drift_when_it(make_pool, is_hung):
    pool = make_pool()
    for number in range(1, 71):
        (await pool.send([*HISTORY, number] if is_hung else turn(number))).end(
            pool.clock.now, is_detached=True
        )
        if not is_hung:
            pool.announce(Removed(hashes_of(HISTORY)), stored(turn(number)))
        pool.clock.now += 2
        pool.scrape(0 if is_hung else 230 * number, 0)
    assert pool.engine.audits.results["counters"] == (0 if is_hung else 64)
    assert not pool.engine.audits.is_drifting


@pytest.mark.parametrize(
    ("body", "usage", "counted"),
    [
        ({"prompt": ids(100, start=500), "n": 2}, (100, 96), (200, 96)),
        ({"prompt": turn(0), "n": 3}, (230, 224), (690, 608)),
        ({"prompt": [turn(0), ids(100, start=500)]}, (330, 0), (330, 160)),
        ({"prompt": [ids(100, start=500), ids(120, start=500)]}, (220, 96), (220, 96)),
    ],
    ids=["cold samples", "warm samples", "a list", "a list with a common start"],
)
async def test_predicted_audited_and_achieved_rates_agree(make_pool, body, usage, counted):
    pool = make_pool()
    pool.respond(await pool.send(is_audited=True, **body), *usage)
    pool.scrape(*counted)
    answer, tokens = status(pool.fleet), pool.engine.audits.tokens
    assert (
        answer["predicted_hit_rate"]
        == answer["hit_rate"]
        == tokens["actual_cached"] / tokens["actual_prompt"]
    )


async def test_the_rates_agree_after_shadow_mode(make_pool):
    pool = make_pool(shadow=True)
    (await pool.send(ids(230, start=500))).served_by("engine:0", pool.clock.now)
    pool.fleet.set_switches(pool.config.model_copy(update={"shadow": False}))
    pool.respond(await pool.send(turn(0), is_audited=True), 230, 160)
    pool.scrape(460, 160)
    assert status(pool.fleet)["predicted_hit_rate"] == status(pool.fleet)["audited_hit_rate"] == 160 / 460


async def test_shadow_mode_counts_an_unscored_request_where_the_proxy_says_that_it_went(make_pool):
    pool = make_pool(shadow=True)
    follower = await pool.send({"not": "a prompt"})
    follower.served_by("engine:0", pool.clock.now)
    pool.respond(follower, after=5)
    pool.scrape(0, 0)
    assert pool.engine.counters.requests["bad_request"] == pool.ttft()[0] == 1


async def test_shadow_mode_times_a_request_that_a_slow_engine_has_yet_to_report(make_pool):
    pool = make_pool(shadow=True)
    follower = await pool.send(turn(0))
    follower.served_by("engine:0", pool.clock.now)
    # An engine updates its gauges only between steps.
    for _ in range(10):
        pool.clock.now += 2
        pool.scrape(0, 0)
    pool.announce(stored(turn(0), 10), after=1)
    assert pool.ttft() == (1, 21)
    pool.respond(follower, after=1)
    pool.scrape(230, 160)
    assert pool.engine.open_requests == 0


async def test_the_prediction_includes_an_engine_with_no_events(make_pool):
    pool = make_pool()
    pool.fleet.router.set_estimated(pool.engine.holders[0], True)
    for _ in range(10):
        pool.respond(await pool.send(ids(900, start=20)))
    assert status(pool.fleet)["predicted_hit_rate"] == pytest.approx(0.9, abs=0.06)
    assert pool.metric("predicted_cached_tokens_total", model="tiny", endpoint="engine:0") > 7500


async def test_ttft_runs_from_the_arrival_to_the_last_blocks_event(make_pool):
    pool = make_pool()
    assert pool.ttft() == (0, 0)
    await pool.send(turn(0), waited=2)
    pool.announce(stored(turn(0), 10), after=0.4)
    assert pool.ttft() == (1, 2.4)
    buckets = (pool.metric("ttft_seconds_bucket", model="tiny", tenant="a", le=le) for le in ("2.0", "2.5"))
    assert tuple(buckets) == (0, 1)


async def test_an_error_has_no_ttft_and_a_client_that_gives_up_has_waited_that_long(make_pool):
    pool = make_pool()
    pool.respond(await pool.send(turn(0)), status=400, after=1)
    pool.respond(await pool.send(turn(1)), after=30)
    assert pool.ttft() == (1, 30)


async def test_a_client_that_gives_up_in_the_queue_shows_in_its_tenants_ttft(make_pool, monkeypatch):
    pool, is_held = make_pool(), asyncio.Event()
    monkeypatch.setattr(pool.fleet.queue, "admit", lambda *_: None)
    monkeypatch.setattr(pool.parts.scheduler, "wait", lambda *_: is_held.set() or asyncio.Future())
    sending = asyncio.create_task(pool.send(turn(0)))
    await is_held.wait()
    pool.clock.now += 30
    sending.cancel()
    await asyncio.wait([sending])
    assert pool.ttft() == (1, 30)
    assert "a spends most of its TTFT waiting for its share" in pool.text()


async def test_audited_streams_correct_the_ttft_of_cached_prompts(make_pool):
    pool, prompt = make_pool(), [*HISTORY, 1]
    pool.respond(await pool.send(prompt, "b"), after=10)
    assert 0 < pool.metric("ttft_seconds_sum", model="tiny", tenant="b") < 0.05
    pool.respond(await pool.send(prompt, "b", is_audited=True), 161, 160, after=0.3, lead=b"data: ")
    pool.respond(await pool.send(prompt), after=10)
    assert pool.ttft() == (1, 0.3)


async def test_a_client_cannot_add_labels(make_pool):
    pool = make_pool(queue={"tenant_header": TENANT, "trust_priority": True})
    for number in range(-50, 50):
        pool.respond(await pool.send([*HISTORY, 1], f"user {number}", priority=number))
    assert set(pool.fleet.tenants.totals()) == {("tiny", "other", each) for each in ("0", "high", "low")}


async def test_status_says_why_each_tenant_is_slow_and_forgets_what_the_metrics_keep(make_pool):
    pool = make_pool(tenants=["a", "b", "c"])
    for number in range(30):
        for tenant, waited, new_tokens, seconds in (("a", 5, 32, 0.02), ("b", 0, 640, 0.2), ("c", 0, 32, 3)):
            tokens = [*HISTORY, number, ord(tenant), *ids(new_tokens)]
            follower = await pool.send(tokens, tenant, waited)
            if tenant == "c":
                pool.announce(stored(ids(640, start=number + 1)), after=seconds - 0.02)
            pool.announce(stored(tokens, 10), after=0.02 if tenant == "c" else seconds)
            pool.respond(follower)
    rows = status(pool.fleet)["tenants"]
    assert [(row["tenant"], row["mostly"]) for row in rows] == [
        ("a", "queue"),
        ("b", "cache"),
        ("c", "engine"),
    ]
    assert rows[0]["ttft_p50_seconds"] == pytest.approx(5.02, rel=0.15)
    assert "c spends most of its TTFT on a slow or busy engine, above all engine:0" in pool.text()
    for minute in range(5):
        pool.fleet.tenants.turn(60 * minute)
    assert not status(pool.fleet)["tenants"]
    assert pool.metric("tenant_requests_total", model="tiny", tenant="a", priority="0") == 30


async def test_the_access_log_has_the_tenant_the_tokens_and_the_times(make_pool):
    pool = make_pool(queue={"tenant_header": TENANT})
    summary = (await pool.send(turn(0), "é" * 500, waited=2)).summary
    logged = decision_in(protocol.decision(summary))
    assert 2000 < logged.pop("predicted_ttft_ms") < 2100
    assert logged == {
        "endpoint": "engine:0",
        "reason": "scored",
        "model": "tiny",
        "tenant": "é" * 128,
        "prompt_tokens": 230,
        "cached_tokens": 160,
        "wait_ms": 2000,
    }
    assert b"tenant" not in protocol.decision_headers(summary)


async def test_dead_engines_and_their_refusals_are_problems_until_they_are_back(make_pool):
    pool = make_pool(2)
    assert status(pool.fleet)["problems"] == []
    pool.endpoints[0].checked(State.DOWN)
    assert status(pool.fleet)["problems"] == ["engine:0: down"]
    states = (
        pool.metric("endpoint_state", model="tiny", endpoint="engine:0", state=s) for s in ("down", "ejected")
    )
    assert (*states, pool.metric("serving_endpoints", model="tiny")) == (1, 0, 1)

    pool.endpoints[1].checked(State.DOWN)
    with pytest.raises(Refused) as refused:
        await pool.send(turn(0), waited=3, caller=Caller())
    logged = decision_in(protocol.refusal(refused.value, pool.clock.now))
    assert (logged["reason"], logged["tenant"], logged["wait_ms"]) == ("no_endpoint", "a", 3000)
    assert "Problem: No endpoint of tiny is up" in pool.text() and "Problem: Requests get 503" in pool.text()
    labels = {"model": "tiny", "tenant": "a", "priority": "0", "reason": "no_endpoint"}
    assert pool.metric("tenant_refused_requests_total", **labels) == 1

    for endpoint in pool.endpoints:
        endpoint.checked(State.HEALTHY)
    pool.clock.now += 11
    assert status(pool.fleet)["problems"] == []


async def test_an_empty_pool_is_a_problem(make_pool):
    assert status(make_pool(0).fleet)["problems"] == ["No endpoint of tiny is up and in service."]


@pytest.mark.parametrize(
    ("settings", "caller", "why", "is_problem"),
    [
        ({}, Caller(fallbacks=2, is_shipped_envoy=True), "run `prefixroute envoy-config` again", True),
        ({}, Caller(), "set queue.proxy_hold_seconds", False),
        ({"queue": False}, SHIPPED_ENVOY, "the config turns it off", False),
        ({"shadow": True}, SHIPPED_ENVOY, "shadow mode holds no request", False),
    ],
)
async def test_status_says_that_the_queue_is_off_and_why(make_pool, settings, caller, why, is_problem):
    pool = make_pool(**settings)
    await pool.send(turn(0), caller=caller)
    assert "Queue: off" in pool.text() and why in pool.text() and "requests waiting" not in pool.text()
    assert bool(status(pool.fleet)["problems"]) == pool.metric("queue_off") == is_problem
