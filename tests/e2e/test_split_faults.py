"""Faults of a pool in direct mode, and a burst for an adapter, through real Envoy."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.e2e.clients import begin, chat, send, text
from tests.e2e.stub_engine import StubEngine
from tests.e2e.test_safe_defaults import Pool
from tests.stack import SHIPPED_TIMES, Stack
from tests.waiting import eventually


@pytest.fixture(scope="module")
def stack():
    with Stack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    with ExitStack() as opened:

        def start(kind, prefillers=1, **settings):
            engines = [opened.enter_context(StubEngine(owned_by=kind)) for _ in range(prefillers + 1)]
            for each in engines:
                each.role = "decode" if each is engines[-1] else "prefill"
                opened.callback(each.goes_on.set)
            pool = Pool(stack, engines, disaggregation="direct", ejection=False, **settings)
            for process in (pool.router, *pool.envoys.values()):
                opened.callback(process.kill)
            return pool

        yield start


def test_a_router_that_pauses_refuses_nothing(start):
    pool = start("vllm", **SHIPPED_TIMES)
    with ExitStack() as opened:
        pool.router.send(signal.SIGSTOP)
        asked = [opened.enter_context(closing(begin(pool.envoy, chat()))) for _ in range(40)]
        time.sleep(0.6)
        pool.router.send(signal.SIGCONT)
        assert [each.getresponse().status for each in asked] == [200] * 40


def test_a_request_that_crashes_its_prefiller_reaches_one_more_engine(start):
    pool = start("vllm", prefillers=4, queue=False)
    with ExitStack() as opened:
        for _ in range(16):
            opened.enter_context(closing(begin(pool.envoy, chat("a"), headers={"x-stall": "1"})))
        eventually(lambda: len(pool.engines[-1].seen) == 16)
        for each in pool.engines:
            each.crashes_on = b"poison"
        assert send(pool.envoy, chat("poison " + text(2000))).status >= 500
        assert sorted(each.crashes for each in pool.engines[:-1]) == [0, 0, 0, 1]
        assert pool.engines[-1].crashes == 1


def test_a_refusal_by_the_sglang_prefiller_alone_reaches_the_client(start):
    pool = start("sglang")
    pool.engines[0].status = 400
    answer = send(pool.envoy, chat(), headers={"x-stall": "1"})
    assert (answer.status, answer.json["error"]["code"]) == (400, "prefill_failed")


def test_a_router_that_stops_lets_its_prefills_end(start):
    pool = start("sglang")
    prefiller, router = pool.engines[0], pool.router
    prefiller.stalls = True
    assert [send(pool.envoys["duplex"], chat()).status for _ in range(4)] == [200] * 4
    eventually(lambda: (router.metric("open_prefills"), router.metric("open_streams")) == (4, 0))
    router.send(signal.SIGTERM)
    time.sleep(2)
    assert router.metric("open_prefills") == 4
    prefiller.goes_on.set()
    eventually(lambda: router.exit_code() == 0)


def test_a_burst_for_an_adapter_spreads_over_engines_that_load_it_on_demand(stack):
    fakes = stack.start_fakes(4, adapters=["sql"], adapters_on_demand=True, step_s=0.02)
    assert send(fakes[0], chat(model="sql")).status == 200
    envoy = stack.start_envoy(router := stack.start_router(fakes, response_headers=True))
    eventually(lambda: send(envoy, chat(model="sql")).headers["x-prefixroute-reason"] == "scored")
    with ThreadPoolExecutor(24) as clients:
        answers = list(clients.map(lambda _: send(envoy, chat(model="sql", max_tokens=100)), range(24)))
    assert {each.status for each in answers} == {200}, router.log()
    assert len({each.endpoint for each in answers}) > 1
