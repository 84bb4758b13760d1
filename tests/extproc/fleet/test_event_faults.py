"""Event sockets that misbehave, and engines that give odd answers, over real ZMQ and HTTP."""

import asyncio
import contextlib

import pytest
import zmq

from extproc.engines.adapter import EngineMetrics, EventSource
from extproc.engines.calls import EngineError
from extproc.events import sockets, stream
from extproc.fleet import poller, ranks
from extproc.fleet.health import event_watch
from fleetsim.stack import free_port
from scorer import EngineReport
from tests.blocks import ids
from tests.waiting import until

A, B, C = ids(100), ids(100, start=100), ids(100, start=200)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(poller, "_HEALTH_SECONDS", 0.1)
    monkeypatch.setattr(poller, "_NAMES_SECONDS", 0.1)
    monkeypatch.setattr(event_watch, "_UNREACHED_SECONDS", 0.5)


class Relay:
    """Forwards TCP. A frozen connection stays open and passes nothing."""

    def __init__(self, port):
        self._port, self._readers, self._frozen = port, [], set()

    def freeze(self):
        self._frozen.update(self._readers)

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._readers.append(far_reader)
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                if reader not in self._frozen:
                    writer.write(data)


@pytest.mark.parametrize("replay", [False, True])
async def test_a_batch_over_the_size_limit_costs_only_what_came_before_it(bench, monkeypatch, caplog, replay):
    monkeypatch.setitem(sockets._OPTIONS, zmq.MAXMSGSIZE, 2000)
    fake = await bench.fake(replay=replay)
    await bench.start(fake)
    await bench.warm(fake, A)
    await bench.send(fake, ids(3000, start=300))
    await until(lambda: "sent a batch of over" in caplog.text)
    await until(lambda: fake.stats()["subscriptions"] > 1)
    await bench.warm(fake, B)
    assert bench.cached(fake, A) == 0


@pytest.mark.parametrize("kind", [zmq.ROUTER, zmq.REP, zmq.PUSH])
async def test_a_port_that_answers_as_another_socket_type_is_tried_again(bench, caplog, kind):
    port = free_port()
    fake = await bench.fake(events=False)
    with zmq.Context() as context, context.socket(kind) as impostor:
        impostor.bind(f"tcp://127.0.0.1:{port}")
        await bench.start({"address": fake.address, "events": f"tcp://127.0.0.1:{port}"})
        await until(lambda: "does not answer as a ZMQ PUB" in caplog.text)
    publisher = await bench.fake(events_port=port)
    await until(lambda: publisher.stats()["subscribed"])
    await bench.send(publisher, A)
    await until(lambda: bench.cached(fake, A))


async def test_an_engine_that_stops_is_not_blamed_for_its_protocol(bench, monkeypatch, caplog):
    monkeypatch.setattr(sockets, "_REDIAL_SECONDS", 3600)
    fake = await bench.fake()
    await bench.start(fake)
    await bench.warm(fake, A)
    await fake.stop()
    await until(lambda: not bench.cached(fake, A))
    # The blame waits on this timer, which ZMQ's own retry must cancel.
    await until(lambda: bench.endpoint(fake).ranks[0].socket._redial_timer is None)
    assert "ZMQ" not in caplog.text


@pytest.mark.parametrize("replay", [False, True])
async def test_a_relay_that_stays_open_and_passes_nothing_is_noticed(bench, monkeypatch, caplog, replay):
    monkeypatch.setattr(stream, "_STALL_SECONDS", 1.5)
    fake = await bench.fake(num_blocks=12, replay=replay)
    relay = Relay(fake.events_port)
    async with await asyncio.start_server(relay.serve, "127.0.0.1") as server:
        url = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await bench.start({"address": fake.address, "events": url})
        await bench.warm(fake, A)
        relay.freeze()
        for start in range(1000):
            await bench.send(fake, ids(170, start=300 + start))
            await asyncio.sleep(0.05)
            if "passes no events" in caplog.text:
                break
        assert "passes no events" in caplog.text
        assert bench.cached(fake, A) == 0

        # Only the old connection is frozen, so a new one brings live events back.
        counters = bench.endpoint(fake).counters
        assert counters.gaps["replayed"] if replay else counters.resets["stalled"]
        counters.event_lag = 0
        for start in range(1000):
            await bench.send(fake, ids(170, start=2000 + start))
            await asyncio.sleep(0.05)
            if counters.event_lag:
                break
        assert counters.event_lag


def answer_oddly(monkeypatch, engine, call, change, times=1):
    """Returns a list that grows by one with each call."""
    real, calls = getattr(engine, call), []

    async def odd(target):
        answer = await real(target)
        calls.append(target)
        return change(answer) if len(calls) <= times else answer

    monkeypatch.setattr(engine, call, odd)
    return calls


def another_model(names):
    return [type(names[0])("big")]


def more_ranks(metrics):
    metrics.reports = dict.fromkeys((1, 2), metrics.reports[0])
    return metrics


ODD_ANSWERS = {
    "no models": ("names", lambda _: []),
    "another model": ("names", another_model),
    "no sockets": ("event_sources", lambda _: {}),
    "other sockets": ("event_sources", lambda _: {0: EventSource("tcp://127.0.0.1:1")}),
    "other ranks": ("event_sources", lambda sources: {3: sources[0]}),
    "more ranks": ("metrics", more_ranks),
}


@pytest.mark.parametrize(("call", "change"), ODD_ANSWERS.values(), ids=ODD_ANSWERS)
async def test_one_odd_answer_costs_no_block(bench, tiny_folder, monkeypatch, call, change):
    fake = await bench.fake(replay=False, event_sources=call != "metrics")
    entry = {"address": fake.address} | ({"events": fake.events_address} if call == "metrics" else {})
    await bench.start(
        entry, models=[{"name": name, "tokenizer": str(tiny_folder)} for name in ("tiny", "big")]
    )
    await bench.warm(fake, A)
    endpoint = bench.endpoint(fake)
    calls = answer_oddly(monkeypatch, endpoint.engine, call, change)
    endpoint.rank_set.may_have_restarted = True
    await until(lambda: len(calls) >= 2 and endpoint.model and endpoint.model.name == "tiny")
    assert (bench.cached(fake, A), list(endpoint.ranks), sum(endpoint.counters.resets.values())) == (
        96,
        [0],
        0,
    )


async def test_a_change_of_model_that_lasts_is_counted_and_replayed(bench, tiny_folder, monkeypatch):
    monkeypatch.setattr(ranks, "_MODEL_CHANGE_SECONDS", 0.2)
    fake = await bench.fake()
    await bench.start(
        fake, models=[{"name": name, "tokenizer": str(tiny_folder)} for name in ("tiny", "big")]
    )
    await bench.warm(fake, A)
    answer_oddly(monkeypatch, bench.endpoint(fake).engine, "names", another_model, times=10**6)
    await until(lambda: bench.cached(fake, A, model="big"))
    assert (bench.cached(fake, A), bench.endpoint(fake).counters.resets["model_changed"]) == (0, 1)


@pytest.mark.parametrize(
    ("event_sources", "rank_count", "spacing"), [(False, 1, 1), (False, 2, 2), (True, 1, 3)], ids=str
)
async def test_each_port_of_a_host_has_its_own_events(bench, event_sources, rank_count, spacing):
    http, events, replay = free_port(2), free_port(4), free_port(4)
    first, second = [
        await bench.fake(
            port=http + number,
            events_port=events + spacing * number,
            replay_port=replay + spacing * number,
            ranks=rank_count,
            event_sources=event_sources,
        )
        for number in (0, 1)
    ]
    await bench.send(first, A)
    await bench.start(
        discovery={"dns": [second.address, first.address], "events_port": events, "replay_port": replay}
    )
    await until(lambda: all(len(bench.endpoint(fake).ranks) == rank_count for fake in (first, second)))
    await bench.warm(second, B)
    await bench.warm(first, C)
    found = [[bench.cached(fake, tokens) for tokens in (A, B, C)] for fake in (first, second)]
    assert found == [[96, 0, 96], [0, 96, 0]]


@pytest.mark.parametrize("names_its_node", [False, True])
async def test_a_rank_on_another_node_is_heard_or_flagged(bench, monkeypatch, caplog, names_its_node):
    head, remote = await bench.fake(), await bench.fake(host="127.0.0.2", events_port=free_port())
    host = "127.0.0.2" if names_its_node else "0.0.0.0"
    await bench.start(head)
    endpoint = bench.endpoint(head)
    far = {1: EventSource(f"tcp://{host}:{remote.events_port}")}
    answer_oddly(monkeypatch, endpoint.engine, "event_sources", lambda sources: sources | far, times=10**6)
    endpoint.rank_set.may_have_restarted = True
    if names_its_node:
        await until(lambda: remote.stats()["subscribed"])
        await bench.send(remote, A)
        await until(lambda: bench.cached(head, A, rank=1))
    else:
        await until(lambda: endpoint.is_blind)
        assert endpoint.rank_set.unreached == [1]
        assert "ranks 1" in caplog.text
        assert "tcp://*:0" in endpoint.rank_set.problem


@pytest.mark.parametrize(("running", "pause"), [(0, 200 / 64), (3, 0.75)])
async def test_in_a_large_pool_only_a_busy_engine_is_scraped_within_a_second(
    bench, monkeypatch, running, pause
):
    fake = await bench.fake()
    await bench.start(fake)

    def loaded(metrics):
        metrics.reports = {0: EngineReport(running=running, waiting=0, kv_use=0)}
        return metrics

    answer_oddly(monkeypatch, bench.endpoint(fake).engine, "metrics", loaded, times=1000)
    its_poller = bench.fleet._pollers[fake.address]
    its_poller.close()
    monkeypatch.setattr(its_poller, "_pool", dict.fromkeys(range(200)))
    assert await its_poller._poll_metrics() == pause


@pytest.mark.parametrize(
    ("engines", "running", "answers", "checks"),
    [(64, 0, True, 2), (64, 0, False, 4), (64, 3, True, 4), (16, 0, True, 4)],
)
async def test_only_a_good_scrape_of_an_idle_engine_in_a_large_pool_spares_a_health_check(
    bench, monkeypatch, engines, running, answers, checks
):
    fake = await bench.fake()
    await bench.start(fake)
    its_poller, engine, asked = bench.fleet._pollers[fake.address], bench.endpoint(fake).engine, []
    its_poller.close()

    async def check_health(target):
        asked.append(target)

    async def metrics(target):
        if not answers:
            raise EngineError("no answer")
        return EngineMetrics({0: EngineReport(running=running, waiting=0, kv_use=0)}, None, {}, None, False)

    monkeypatch.setattr(its_poller, "_pool", dict.fromkeys(range(engines)))
    monkeypatch.setattr(engine, "check_health", check_health)
    monkeypatch.setattr(engine, "metrics", metrics)
    for _ in range(4):
        await its_poller._poll_metrics()
        await its_poller._check()
    assert len(asked) == checks
