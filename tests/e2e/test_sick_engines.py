"""Engines that pass `/health` and yet cannot answer, behind real Envoy in both body modes.

`tests/extproc/fleet/test_health.py` has the whole matrix of faults, on a fake clock.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fleetsim.stack import fetch
from tests.e2e.clients import CHAT, begin, chat, predicted, send, text
from tests.e2e.modes import MODES, start_envoys
from tests.e2e.stub_engine import StubEngine
from tests.stack import Stack
from tests.waiting import eventually

EMBED = "/v1/embeddings"


def start_pool(stack):
    fakes = stack.start_fakes(3, step_s=0.02, prefill_rate=20_000)
    fakes += stack.start_fakes(1, step_s=0.02, prefill_rate=20_000, max_model_len=2048)
    router = stack.start_router(fakes)
    return SimpleNamespace(fakes=fakes, router=router, envoys=start_envoys(stack, router))


@pytest.fixture(scope="module")
def shared_pool():
    with Stack() as stack:
        yield start_pool(stack)


@pytest.fixture
def new_pool():
    """A pool whose audits hold nothing from the faults of other tests."""
    with Stack() as stack:
        yield start_pool(stack)


@pytest.fixture
def pool(shared_pool):
    yield shared_pool
    for fake in shared_pool.fakes:
        for path in ("/fake/fault?kind=none", "/wake_up", "/resume"):
            send(fake, {}, path)
    eventually(lambda: not any(skipped(shared_pool).values()), 90)
    eventually(lambda: shared_pool.router.metric("in_flight_requests") == 0)


def skipped(pool, body=None):
    return {row["address"]: row["skipped"] for row in pool.router.explain(body or chat("hi"))["endpoints"]}


def warm(router, fake, body):
    assert send(fake, body).status == 200
    eventually(lambda: predicted(router, fake, body))
    return body


def is_whole(answer):
    return answer.status == 200 and b'"error"' not in answer.body


def steady_traffic(pool, mode, requests, **more):
    """Sends 20 requests a second, whose answers take about a second. It stalls when the pool does."""
    envoy, metrics = pool.envoys[mode], pool.router.settings["metrics"]
    with ThreadPoolExecutor(requests) as threads:
        sent = []
        for _ in range(requests):
            sent.append(threads.submit(send, envoy, chat(text(60), max_tokens=50, **more)))
            due = time.monotonic() + 0.05
            for url in (f"{metrics}/healthz", *(f"{fake.address}/health" for fake in pool.fakes)):
                fetch(f"http://{url}")
            time.sleep(max(due - time.monotonic(), 0))
        return [each.result() for each in sent]


@pytest.mark.parametrize(
    ("mode", "fault"), [("buffered", "500"), ("duplex", "401"), ("buffered", "paused"), ("duplex", "paused")]
)
def test_an_engine_that_fails_fast_is_ejected_and_returns(pool, mode, fault):
    sick, router = pool.fakes[0], pool.router
    before = router.metric("ejections_total", endpoint=sick.address, reason="errors")
    send(sick, {}, "/pause" if fault == "paused" else f"/fake/fault?kind=status&status={fault}")
    # A paused vLLM answers a stream with status 200, and puts the error into the body.
    answers = steady_traffic(pool, mode, 60, stream=fault == "paused")
    assert sum(not is_whole(each) for each in answers) < 15
    assert {each.endpoint for each in answers[-15:]} <= {fake.address for fake in pool.fakes[1:]}
    assert router.status()[sick.address]["problems"][0] == "ejected: errors"
    assert skipped(pool)[sick.address] == "ejected"
    assert router.metric("ejections_total", endpoint=sick.address, reason="errors") == before + 1

    send(sick, {}, "/resume" if fault == "paused" else "/fake/fault?kind=none")
    body = warm(router, sick, chat())
    eventually(lambda: send(pool.envoys[mode], body).endpoint == sick.address, 90)


def answer_within(seconds, envoy, body):
    connection = begin(envoy, body)
    connection.sock.settimeout(seconds)
    try:
        return connection.getresponse().headers
    except TimeoutError:
        return None
    finally:
        connection.close()


def is_answered_in_four_tries(envoy, body):
    """A hung engine never answers, so the last try may take as long as a busy machine needs."""
    return any(answer_within(seconds, envoy, body) for seconds in (1, 1, 1, 30))


@pytest.mark.parametrize("mode", MODES)
def test_a_chat_leaves_a_hung_engine_within_a_few_tries(pool, mode):
    hung = pool.fakes[1]
    body = warm(pool.router, hung, chat(text(400)))
    send(hung, {}, "/fake/fault?kind=hung")
    assert is_answered_in_four_tries(pool.envoys[mode], body)
    eventually(lambda: pool.router.status()[hung.address]["ejected"] == "hung")


def test_a_hung_rank_is_ejected_and_the_others_go_on():
    with Stack() as stack:
        (fake,) = stack.start_fakes(1, ranks=2)
        router = stack.start_router([fake])
        envoy, body = stack.start_envoy(router), chat(text(400))
        hung = send(envoy, body).headers["x-fake-rank"]
        eventually(lambda: predicted(router, fake, body))
        send(fake, {}, f"/fake/fault?kind=hung&rank={hung}")
        assert is_answered_in_four_tries(envoy, body)
        eventually(lambda: router.status()[fake.address]["ejected"] == "hung")
        assert hung not in {send(envoy, chat()).headers["x-fake-rank"] for _ in range(6)}


@pytest.mark.parametrize("mode", MODES)
def test_a_sleeping_engine_gets_nothing_until_it_wakes(pool, mode):
    sleeper, envoy = pool.fakes[2], pool.envoys[mode]
    send(sleeper, {}, "/sleep")
    eventually(lambda: pool.router.status()[sleeper.address]["ejected"] == "asleep")
    assert sleeper.address not in {send(envoy, chat()).endpoint for _ in range(12)}
    send(sleeper, {}, "/wake_up")
    eventually(lambda: send(envoy, chat()).endpoint == sleeper.address)


@pytest.mark.parametrize("mode", MODES)
def test_a_chat_moves_when_it_outgrows_its_engines_context(pool, mode):
    short, envoy, start = pool.fakes[3], pool.envoys[mode], text(600)
    warm(pool.router, short, chat(start))
    assert send(envoy, chat(start + " more")).endpoint == short.address
    for grown in (chat(f"{start} {text(2500)}"), chat(start, max_tokens=2000, stream=True)):
        assert skipped(pool, grown)[short.address] == "context too short"
        connection = begin(envoy, grown)
        assert connection.getresponse().status == 200
        connection.close()


@pytest.mark.parametrize("mode", MODES)
def test_a_clients_errors_never_count_against_an_engine(new_pool, mode):
    pool = new_pool
    router, ejections = pool.router, pool.router.metric("ejections_total")
    seen, counted = (
        router.metric(name, status="4xx") for name in ("responses_total", "engine_responses_total")
    )
    start = warm(router, pool.fakes[0], chat())["messages"][0]["content"]
    for _ in range(30):
        assert send(pool.envoys[mode], chat(f"{start} {text(50)}", max_tokens=10**7)).status == 400
    eventually(lambda: router.metric("engine_responses_total", status="4xx") == counted + 30)
    for _ in range(30 if mode == "duplex" else 0):
        assert send(pool.envoys[mode], chat(model="unknown")).status == 404
    eventually(lambda: router.metric("in_flight_requests") == 0)
    # It takes two health checks to call an endpoint blind.
    time.sleep(2.5)
    assert [row["problems"] for row in router.status().values()] == [[]] * 4
    assert router.metric("ejections_total") == ejections
    assert router.metric("responses_total", status="4xx") == seen + (30 if mode == "buffered" else 0)


def test_the_whole_pool_is_never_ejected(pool):
    for fake in pool.fakes:
        send(fake, {}, "/fake/fault?kind=status&status=500")
    answers = steady_traffic(pool, "buffered", 40)
    assert {(each.status, bool(each.endpoint)) for each in answers} == {(500, True)}
    assert pool.router.metric("endpoint_ejected") < 4


@pytest.mark.parametrize("mode", MODES)
def test_a_full_queue_fails_no_request_and_ejects_nobody(mode):
    with Stack() as stack:
        fakes = stack.start_fakes(3, step_s=0.02, max_num_queued_reqs=8)
        router = stack.start_router(fakes)
        envoy = start_envoys(stack, router)[mode]
        chats = [warm(router, fakes[0], chat(text(2000))) | {"max_tokens": 40} for _ in range(12)]
        with ThreadPoolExecutor(12) as threads:
            answers = [each for _ in range(3) for each in threads.map(lambda body: send(envoy, body), chats)]
        assert {each.status for each in answers} == {200}
        assert fakes[0].stats()["rejected"]
        assert router.metric("ejections_total") == 0


def test_a_long_prefill_is_no_hang_and_no_stall():
    """The router has just started, so it has no measure of either engine. One client gives up twice."""
    with Stack() as stack:
        fakes = stack.start_fakes(2, prefill_rate=400, replay=False)
        router = stack.start_router(fakes)
        envoy = stack.start_envoy(router)
        long_one = begin(envoy, {"prompt": [7] * 2800, "max_tokens": 1}, "/v1/completions")
        impatient = chat(text(1000))
        for _ in range(2):
            answer_within(1, envoy, impatient)
        assert long_one.getresponse().status == 200
        long_one.close()
        assert (router.metric("ejections_total"), router.metric("index_resets_total")) == (0, 0)


@pytest.fixture(scope="module")
def shared_stubs():
    with Stack() as stack, StubEngine(owned_by="sglang") as one, StubEngine(owned_by="sglang") as other:
        router = stack.start_router([one.entry(), other.entry()], api_key="right")
        yield SimpleNamespace(engines=(one, other), router=router, envoy=stack.start_envoy(router))


@pytest.fixture
def stubs(shared_stubs):
    eventually(lambda: {row["health"] for row in shared_stubs.router.status().values()} == {"up"})
    return shared_stubs


# name: (an engine's status for a path, headers and body; the path of the requests)
PROVOKED = {
    "a schema": (lambda path, headers, body: 500 if b"BAD!" in body else 200, CHAT),
    "no key": (
        lambda path, headers, body: 401 if b"BAD!" in body and not headers["authorization"] else 200,
        CHAT,
    ),
    "a long input": (lambda path, headers, body: 500 if b"BAD!" in body or path != EMBED else 200, EMBED),
}


@pytest.mark.parametrize(("status_of", "path"), PROVOKED.values(), ids=PROVOKED)
def test_errors_that_a_client_provokes_eject_nobody(stubs, status_of, path):
    probed, start = [], text(300)

    def noting(path, headers, body):
        if headers["authorization"]:
            probed.append(path)
        return status_of(path, headers, body)

    def ask(words):
        return send(
            stubs.envoy, {"model": "tiny", "input": words} if path == EMBED else chat(words), path
        ).status

    for engine in stubs.engines:
        engine.status_of = noting
    assert [ask(text()) for _ in range(4)] == [200] * 4
    assert all(ask(f"{start} BAD! {text(20)}") > 400 for _ in range(12))
    eventually(lambda: path in probed)
    assert len({send(stubs.envoy, {}, "/v1/score").endpoint for _ in range(8)}) == 2
    assert stubs.router.metric("ejections_total") == 0


def test_while_all_engines_pause_requests_wait_in_them(stubs):
    for engine in stubs.engines:
        engine.status_of, engine.health = lambda *_: 200, 503
    try:
        eventually(lambda: {row["health"] for row in stubs.router.status().values()} == {"down"})
        kept = [begin(stubs.envoy, chat(), headers={"x-stall": "1"}) for _ in range(6)]
        assert send(stubs.envoy, path="/health").status == 200
    finally:
        for engine in stubs.engines:
            engine.health = 200
            engine.goes_on.set()
    assert [each.getresponse().status for each in kept] == [200] * 6
    for each in kept:
        each.close()


def test_held_requests_are_served_when_all_engines_are_drained():
    with Stack() as stack, ThreadPoolExecutor(24) as threads:
        fakes = stack.start_fakes(2, prefill_rate=20_000, step_s=0.02, max_running=2)
        router = stack.start_router(fakes)
        envoy, sent = stack.start_envoy(router), []

        def is_holding():
            sent.extend(threads.submit(send, envoy, chat(text(2000), max_tokens=20)) for _ in range(8))
            return router.metric("queue_requests") > 3

        eventually(is_holding)
        router.write_config(endpoints=[{"address": each.address, "drain": True} for each in fakes])
        eventually(lambda: all(row["drain"] for row in router.status().values()))
        assert {each.result().status for each in sent} | {send(envoy, chat()).status} == {200}


@pytest.fixture(scope="module")
def adapters():
    with Stack() as stack:
        names = ["north", "south", "east", "west"]
        fakes = stack.start_fakes(3, step_s=0.02, adapters=names, adapters_on_demand=True)
        router = stack.start_router(fakes)
        yield SimpleNamespace(fakes=fakes, router=router, envoys=start_envoys(stack, router))


def listers(router, name):
    return [address for address, row in router.status().items() if name in row["models"]]


def test_a_busy_adapter_spreads_over_engines_that_load_on_demand(adapters):
    envoy = adapters.envoys["buffered"]
    assert send(envoy, chat(model="east")).status == 200
    eventually(lambda: listers(adapters.router, "east"))
    open_ones = []

    def is_spread():
        open_ones.append(begin(envoy, chat(model="east", max_tokens=5000, stream=True)).getresponse())
        return len({each.headers["x-fake-endpoint"] for each in open_ones}) > 1

    eventually(is_spread)
    assert {each.status for each in open_ones} == {200}
    for each in open_ones:
        each.close()


@pytest.mark.parametrize(("mode", "name"), [("buffered", "north"), ("duplex", "south")])
def test_an_adapter_outlives_the_only_engine_that_listed_it(adapters, mode, name):
    router, envoy = adapters.router, adapters.envoys[mode]
    first = send(envoy, chat(model=name)).endpoint
    eventually(lambda: listers(router, name) == [first])
    next(fake for fake in adapters.fakes if fake.address == first).kill()
    eventually(lambda: router.status()[first]["health"] == "down")
    assert send(envoy, chat(model=name)).status == 200
