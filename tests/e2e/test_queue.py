"""The queue behind real Envoy. The engine's prefill is slow, so one long prompt saturates it."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from extproc.proxy.names import FALLBACKS_METADATA
from tests.e2e.clients import begin, chat, ext_proc_of, send, text
from tests.e2e.modes import MODES, start_envoys
from tests.stack import Stack
from tests.waiting import eventually


@pytest.fixture(scope="module")
def stack():
    with Stack() as stack:
        stack.fakes = stack.start_fakes(1, prefill_rate=4000, max_step_tokens=512, num_blocks=32768)
        yield stack


@pytest.fixture
def start(stack):
    started = len(stack.processes)

    def start(**settings):
        # Probes would add to the engine's count of requests.
        router = stack.start_router(stack.fakes, response_headers=True, ejection=False, **settings)
        return SimpleNamespace(router=router, fake=stack.fakes[0], envoys=start_envoys(stack, router))

    yield start
    for process in stack.processes[started:]:
        process.kill()
    eventually(lambda: not stack.fakes[0].stats()["running"])


def saturate(pool, envoy):
    """Returns the connection of a request with a minute of prefill. Closing it frees the engine."""
    eventually(lambda: send(envoy, chat()).headers["x-prefixroute-reason"] == "scored")
    eventually(lambda: pool.router.status()[pool.fake.address]["blocks"])
    long_one = begin(envoy, {"prompt": [time.monotonic_ns() % 200] + [7, 8, 9] * 80_000}, "/v1/completions")
    # The fake answers no scrape while it reads the prompt, and nothing is held for an engine that is silent.
    eventually(lambda: pool.fake.stats()["running"])
    eventually(lambda: pool.router.metric("saturation") == 1)
    return long_one


def hold(pool, envoy, body=None, headers=None):
    before = pool.router.metric("queue_requests")
    connection = begin(envoy, body or chat(text(500)), headers=headers)
    eventually(lambda: pool.router.metric("queue_requests") == before + 1)
    return connection


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.both_transports
def test_a_request_waits_past_envoys_timeout_and_a_client_that_leaves_is_dropped(start, mode):
    pool = start(deadline_seconds=2)  # Envoy then waits 2.5 s for a pick.
    envoy, router = pool.envoys[mode], pool.router
    long_one = saturate(pool, envoy)
    sent = pool.fake.stats()["requests"]
    staying, leaving = hold(pool, envoy), hold(pool, envoy)
    leaving.close()
    eventually(lambda: router.metric("queue_exits_total", reason="left") == 1)
    time.sleep(3)
    assert (router.metric("queue_requests"), pool.fake.stats()["requests"]) == (1, sent)

    long_one.close()
    response = staying.getresponse()
    assert (response.status, response.headers["x-prefixroute-reason"]) == (200, "scored")
    assert router.metric("queue_wait_seconds_sum") > 3 > router.metric("decision_seconds_sum")
    response.read()
    eventually(lambda: not any(map(router.metric, ("in_flight_requests", "queue_bytes", "body_bytes"))))


def test_a_request_that_needs_no_gpu_is_not_held(start):
    pool = start(paths="all")
    envoy = pool.envoys["buffered"]
    long_one = saturate(pool, envoy)
    assert send(envoy, {"prompt": text(500)}, "/tokenize").status == 200
    assert pool.router.metric("queue_wait_seconds_count") == 0
    long_one.close()


def test_a_proxy_that_allows_no_hold_has_nothing_held(stack, start):
    def as_released(document):
        ext_proc = ext_proc_of(document)[1]
        del ext_proc["max_message_timeout"]
        metadata = ext_proc["grpc_service"]["initial_metadata"]
        metadata[:] = [each for each in metadata if each["key"] == FALLBACKS_METADATA]

    pool = start()
    envoy = stack.start_envoy(pool.router, edit=as_released)
    long_one = saturate(pool, envoy)
    sent = pool.fake.stats()["requests"]
    other = begin(envoy, chat(text(500)))
    eventually(lambda: pool.fake.stats()["requests"] == sent + 1)
    assert pool.router.metric("queue_wait_seconds_count") == 0
    long_one.close()
    other.close()


def test_a_full_queue_refuses_the_lowest_trusted_priority(start):
    queue = {"max_requests": 2, "overflow": "refuse", "objectives": {"batch": -5}, "trust_priority": True}
    pool = start(queue=queue)
    envoy = pool.envoys["buffered"]
    long_one = saturate(pool, envoy)
    low = hold(pool, envoy, chat(text(500), priority=3))
    lowest = hold(pool, envoy, headers={"x-gateway-inference-objective": "batch"})
    kept = []
    for loser in (lowest, low):
        kept.append(begin(envoy, chat(text(500), priority=9), headers={"x-vllm-priority": "-1"}))
        refused = loser.getresponse()
        assert (refused.status, refused.headers["retry-after"]) == (429, "5")
    long_one.close()
    assert [each.getresponse().status for each in kept] == [200, 200]


@pytest.mark.both_transports
def test_held_requests_count_towards_max_waiting_and_go_on_at_sigterm(start):
    pool = start(max_waiting=1)
    envoy = pool.envoys["buffered"]
    long_one = saturate(pool, envoy)
    held = [hold(pool, envoy) for _ in range(2)]
    assert send(envoy, chat()).status == 429
    sent = pool.fake.stats()["requests"]
    pool.router.send(signal.SIGTERM)
    eventually(lambda: pool.fake.stats()["requests"] == sent + 2)
    long_one.close()
    assert [each.getresponse().headers["x-prefixroute-reason"] for each in held] == ["scored"] * 2


def test_after_the_longest_wait_a_request_is_sent_on(start):
    pool = start(queue={"max_wait_seconds": 1})
    envoy = pool.envoys["buffered"]
    long_one = saturate(pool, envoy)
    overdue = begin(envoy, chat(text(500)))
    eventually(lambda: pool.router.metric("queue_exits_total", reason="overdue"))
    long_one.close()
    assert overdue.getresponse().headers["x-prefixroute-reason"] == "scored"


def test_a_target_passes_the_backlog_and_a_time_to_live_ends_in_a_named_refusal(start):
    pool = start(queue={"deadlines": {"chat": {"ttft_seconds": 600}}})
    envoy = pool.envoys["buffered"]
    long_one = saturate(pool, envoy)
    refused = send(envoy, chat(text(500)), headers={"x-llm-d-inference-ttl": "200ms"})
    assert (refused.status, refused.headers["x-llm-d-request-dropped-reason"]) == (
        429,
        "rejected-ttl-expired",
    )

    # Without its target, the longer prompt would go after all the others.
    finished = []

    def ask(name, tokens):
        assert send(envoy, chat(text(tokens)), headers={"x-llm-d-inference-objective": name}).status == 200
        finished.append(name)

    with ThreadPoolExecutor(9) as threads:
        asked = [threads.submit(ask, "batch", 1000) for _ in range(8)]
        eventually(lambda: pool.router.metric("queue_requests") == 8)
        asked.append(threads.submit(ask, "chat", 2000))
        eventually(lambda: pool.router.metric("queue_requests") == 9)
        long_one.close()
        for each in asked:
            each.result()
    assert finished.index("chat") < 4


def test_a_quiet_tenant_passes_a_loud_ones_backlog(start):
    pool = start(queue={"tenant_header": "x-llm-d-inference-fairness-id"})
    envoy = pool.envoys["buffered"]
    long_one = saturate(pool, envoy)
    finished = []

    def ask(tenant):
        assert send(envoy, chat(text(1000)), headers={"x-llm-d-inference-fairness-id": tenant}).status == 200
        finished.append(tenant)

    with ThreadPoolExecutor(21) as threads:
        asked = [threads.submit(ask, "loud") for _ in range(20)]
        eventually(lambda: pool.router.metric("queue_requests") == 20)
        asked.append(threads.submit(ask, "quiet"))
        eventually(lambda: pool.router.metric("queue_requests") == 21)
        long_one.close()
        for each in asked:
            each.result()
    assert finished.index("quiet") < 10
