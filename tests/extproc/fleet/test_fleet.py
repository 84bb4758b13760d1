"""The fleet against fake engines in this process, over real ZMQ and HTTP."""

import asyncio
import json
import math
import time

import pytest
import zmq

from extproc.admin.status import status
from extproc.config.schema import Config, EndpointConfig
from extproc.events import reading, stream
from extproc.fleet.fleet import load_models
from fleetsim.server import FakeSettings
from fleetsim.server.publisher import encode_batch
from fleetsim.stack import free_port
from tests.blocks import ids, stored
from tests.waiting import until

A, B, C = ids(100), ids(100, start=100), ids(100, start=200)


async def test_a_mixed_pool_needs_no_setting_and_credit_goes_to_the_socket_we_dialled(bench):
    fakes = [
        await bench.fake(topic="", events_port=free_port()),
        await bench.fake(topic="\N{SNOWMAN}@@", block_size=64, hash_seed=7, byte_hashes=True),
        await bench.fake(topic="kv@127.0.0.1:1@other", block_size=32, array_events=True),
    ]
    await bench.start(*fakes)
    for fake, tokens in zip(fakes, (A, B, C), strict=True):
        await bench.warm(fake, tokens)
    found = [[bench.cached(fake, tokens) for tokens in (A, B, C)] for fake in fakes]
    assert found == [[96, 0, 0], [0, 64, 0], [0, 0, 96]]


@pytest.mark.parametrize("old_framing", [False, True])
async def test_replay_gives_the_first_batches_and_fills_gaps_once(bench, old_framing):
    fake = await bench.fake(num_blocks=16, old_replay_framing=old_framing)
    await bench.send(fake, A)
    await bench.start(fake)
    assert bench.cached(fake, A) == 96

    await until(lambda: fake.stats()["subscribed"])
    fake.drop_events(2)
    for tokens in (B, C, A):
        await bench.send(fake, tokens)
    await until(lambda: bench.cached(fake, A) == 96 and bench.cached(fake, C))
    counters = bench.endpoint(fake).counters
    assert (counters.gaps["lost"], sum(counters.resets.values())) == (0, 0)
    assert counters.gaps["replayed"] >= 1
    # A batch applied twice would leave copies behind once these push everything out.
    await bench.send(fake, ids(230, start=20))
    await until(lambda: bench.cached(fake, ids(230, start=20)))
    assert [bench.cached(fake, tokens) for tokens in (A, B, C)] == [0, 0, 0]
    assert bench.fleet.router.index.blocks == fake.stats()["blocks"]


async def test_a_lost_last_batch_is_fetched_once_the_engine_is_quiet(bench):
    fake = await bench.fake()
    await bench.start(fake)
    await bench.warm(fake, A)
    fake.drop_events(1)
    await bench.send(fake, B)
    bench.endpoint(fake).ranks[0].stream.expect_events(time.monotonic())
    await until(lambda: bench.cached(fake, B) == 96)


@pytest.mark.parametrize(
    "engine", [{"replay": False}, {"replay_batches": 2}], ids=["no replay", "short buffer"]
)
async def test_a_gap_that_cannot_be_filled_forgets_what_came_before(bench, monkeypatch, engine):
    # After a quiet second, a replay would fetch the dropped batches while the buffer still has them.
    monkeypatch.setattr(stream, "_QUIET_SECONDS", math.inf)
    fake = await bench.fake(**engine)
    await bench.start(fake)
    await bench.warm(fake, A)
    fake.drop_events(2)
    await bench.send(fake, ids(100, start=50))
    await bench.send(fake, B)
    await bench.warm(fake, C)
    assert (bench.cached(fake, A), bench.cached(fake, B)) == (0, 96 if fake.settings.replay else 0)
    assert bench.endpoint(fake).counters.gaps["lost"] == 1


async def test_a_first_number_above_zero_is_a_gap(bench):
    fake = await bench.fake(replay=False)
    await bench.send(fake, A)
    await bench.start(fake)
    await bench.warm(fake, B)
    assert bench.endpoint(fake).counters.gaps["joined_late"] == 1


async def test_a_dead_replay_socket_does_not_stop_live_events(bench):
    fake = await bench.fake(replay=False)
    await bench.start({"address": fake.address, "replay": f"tcp://127.0.0.1:{free_port()}"})
    await bench.warm(fake, A)
    assert bench.endpoint(fake).counters.replay_failures >= 1


@pytest.mark.parametrize("replay", [False, True])
async def test_a_restarted_engine_is_cleared_though_it_stays_idle(bench, replay):
    fake, other = await bench.fake(replay=replay), await bench.fake()
    await bench.start(fake, other)
    await bench.warm(fake, A)
    await bench.warm(other, A)
    await fake.stop()
    await fake.start()
    await until(lambda: not bench.cached(fake, A))
    await bench.warm(fake, B)
    assert (bench.cached(fake, A), bench.cached(other, A)) == (0, 96)


async def test_a_reset_clears_that_endpoint_only(bench):
    fake, other = await bench.fake(), await bench.fake()
    await bench.start(fake, other)
    await bench.warm(fake, A)
    await bench.warm(other, A)
    await bench.fleet.engine.send(fake.address, "/reset_prefix_cache", {}, 30)
    await bench.warm(fake, B)
    assert (bench.cached(fake, A), bench.cached(other, A)) == (0, 96)


@pytest.mark.parametrize("told_by", ["sources", "metrics", "config"])
async def test_each_rank_has_its_own_cache(bench, told_by):
    fake = await bench.fake(ranks=2, num_blocks=12, event_sources=told_by == "sources")
    entry = {"address": fake.address}
    if told_by != "sources":
        entry["events"] = fake.events_address
    await bench.start(entry | ({"ranks": 2} if told_by == "config" else {}))
    await bench.warm(fake, A, rank=1)
    assert bench.cached(fake, A, rank=0) == 0
    await bench.warm(fake, A, rank=0)
    await bench.warm(fake, ids(170, start=30), rank=0)
    assert (bench.cached(fake, A, rank=0), bench.cached(fake, A, rank=1)) == (0, 96)


async def test_an_engine_may_connect_to_a_socket_of_its_own(bench):
    url = f"tcp://127.0.0.1:{free_port()}"
    fake = await bench.fake(events_connect=url, replay=False)
    await bench.start({"address": fake.address, "events_listen": url})
    await bench.warm(fake, A)
    await fake.stop()
    await until(lambda: not bench.cached(fake, A))


async def test_engines_may_share_one_listener_as_under_llm_d(bench):
    url = f"tcp://127.0.0.1:{free_port()}"
    ports = [free_port() for _ in range(3)]
    first, second, stranger = [
        await bench.fake(port=port, events_connect=url, topic=f"kv@127.0.0.1:{port}@tiny", replay=False)
        for port in ports
    ]
    await bench.start(first, second, events_listen=url)
    await bench.warm(first, A)
    await bench.warm(second, B)
    await until(lambda: stranger.stats()["subscribed"])
    await bench.send(stranger, C)
    await until(lambda: bench.fleet.senders.stray_batches)
    assert [bench.cached(first, tokens) for tokens in (A, B, C)] == [96, 0, 0]
    await first.stop()
    await until(lambda: not bench.cached(first, A))
    assert bench.cached(second, B) == 96


async def test_a_shared_listener_falls_back_on_the_senders_ip(bench):
    url = f"tcp://127.0.0.1:{free_port()}"
    fake = await bench.fake(events_connect=url)
    await bench.start(fake, events_listen=url)
    await bench.warm(fake, A)
    assert bench.fleet.senders.stray_batches == 0


@pytest.fixture
def publisher():
    with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.bind("tcp://127.0.0.1:*")
        yield socket


async def subscribe_to(bench, publisher):
    fake = await bench.fake(events=False)
    await bench.start({"address": fake.address, "events": publisher.last_endpoint.decode()})
    await until(lambda: publisher.poll(0))
    return fake


def publish(publisher, sequence, tokens):
    publisher.send_multipart([b"", sequence.to_bytes(8), encode_batch([stored(tokens)], FakeSettings())])


async def test_bad_frames_are_counted_and_a_sequence_that_falls_back_is_a_restart(bench, publisher):
    fake = await subscribe_to(bench, publisher)
    for frames in ([b"x"], [b"", b"short", b""], [b"", bytes(8), b"\xc1"]):
        publisher.send_multipart(frames)
    publish(publisher, 1, A)
    await until(lambda: bench.cached(fake, A))
    assert bench.endpoint(fake).counters.events["malformed"] == 3
    publish(publisher, 0, B)
    await until(lambda: bench.cached(fake, B))
    assert bench.cached(fake, A) == 0


async def test_a_flood_yields_to_other_work_and_cannot_refill_a_removed_endpoint(bench, publisher):
    fake = await subscribe_to(bench, publisher)
    listed = [EndpointConfig(address=fake.address, events=publisher.last_endpoint.decode())]
    for sequence in range(5000):
        publish(publisher, sequence, ids(100, start=sequence))
    events = bench.endpoint(fake).counters.events
    while not events["stored"]:
        await asyncio.sleep(0)
    assert events["stored"] < 1000

    for endpoints in ([], listed):
        bench.endpoint_set.set_listed(endpoints)
        await bench.endpoint_set.refresh()
    await until(lambda: bench.endpoint(fake).ranks[0].stream.is_connected)
    assert (bench.fleet.router.index.blocks, bench.fleet.router.index.segments) == (0, 0)


async def test_a_backlog_waits_for_requests_but_not_for_ever(bench, publisher, monkeypatch):
    fake = await subscribe_to(bench, publisher)
    events = bench.endpoint(fake).counters.events
    read_when_asked = []

    def must_wait():
        read_when_asked.append(events["stored"])
        return True

    def flood(sequences):
        for sequence in sequences:
            publish(publisher, sequence, ids(8000, start=sequence))

    bench.is_deciding = must_wait
    with monkeypatch.context() as patch:
        patch.setattr(reading, "_PATIENCE_SECONDS", math.inf)
        flood(range(20))
        await until(lambda: len(read_when_asked) > 20)
        assert events["stored"] == read_when_asked[0] < 20
        bench.is_deciding = lambda: False
        await until(lambda: events["stored"] == 20)

    await until(lambda: not bench.fleet.sockets.turns._due)
    bench.is_deciding = must_wait
    flood(range(20, 40))
    await until(lambda: events["stored"] == 40)


async def test_a_dead_endpoint_leaves_the_candidates_and_returns(bench):
    fake, other = await bench.fake(), await bench.fake()
    await bench.start(fake, other)

    def candidates():
        return [holder.endpoint for holder in bench.candidates("tiny").holders]

    await fake.stop()
    await until(lambda: candidates() == [other.address])
    await fake.start()
    await until(lambda: candidates() == [fake.address, other.address])


async def test_names_aliases_and_adapters_choose_the_candidates(bench, tiny_folder):
    plain, rich = await bench.fake(), await bench.fake(aliases=("small",), adapters=("north",))
    other, unlisted = await bench.fake(model="big"), await bench.fake(model="unlisted", tokenizer=None)
    models = [{"name": name, "tokenizer": str(tiny_folder)} for name in ("tiny", "big", "absent")]
    await bench.start(plain, rich, other, unlisted, models=models)
    catalog = bench.fleet.catalog
    for name, fakes in {
        "tiny": [plain, rich],
        "small": [rich],
        "north": [rich],
        "big": [other],
        "unlisted": [unlisted],
        "absent": [],
        "nobody's": [plain, rich, other, unlisted],
    }.items():
        assert [each.endpoint for each in bench.candidates(name).holders] == [each.address for each in fakes]
    meanings = [(model.name, adapter) for model, adapter in map(catalog.meaning, ("small", "north"))]
    assert meanings == [("tiny", None), ("tiny", "north")]


async def test_each_engine_gets_the_key_that_it_takes_and_a_refusal_is_named(bench, caplog):
    old, new = await bench.fake(api_key="hush-old"), await bench.fake(api_key="hush-new")
    await bench.start(old, new, api_key="hush-old")
    assert "set api_key" in caplog.text
    assert len(bench.candidates("tiny").holders) == 2
    assert (bench.endpoint(old).key_refusal, bench.endpoint(new).key_refusal) == (None, 401)
    assert "answers 401" in str(status(bench.fleet))

    bench.fleet.connections.set_keys(["hush-new", "hush-old"])
    await bench.fleet.refresh_names()
    assert [bench.endpoint(each).base_name for each in (old, new)] == ["tiny", "tiny"]
    assert "answers 401" not in str(status(bench.fleet))
    assert "hush" not in caplog.text


async def test_another_template_on_the_engine_is_reported(bench, caplog):
    same, differs = await bench.fake(), await bench.fake(chat_template="{{ messages[0].content }}!")
    await bench.start(same, differs)
    assert [bench.endpoint(each).tokenizer_differs for each in (same, differs)] == [False, True]
    assert caplog.text.count("token ids differ") == 1


async def test_the_variant_that_the_engine_runs_is_adopted(bench, tiny_folder, tmp_path):
    """The class says GPT2, which drops the file's Digits step; this engine follows the file."""
    definition = json.loads((tiny_folder / "tokenizer.json").read_text())
    digits = {"type": "Digits", "individual_digits": True}
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, definition["pre_tokenizer"]]}
    definition["model"]["vocab"]["\u0120\u0120"] = len(definition["model"]["vocab"])
    definition["model"]["merges"].insert(0, ["\u0120", "\u0120"])
    config = json.loads((tiny_folder / "tokenizer_config.json").read_text())
    for name in ("PreTrainedTokenizerFast", "GPT2Tokenizer"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "tokenizer.json").write_text(json.dumps(definition))
        (tmp_path / name / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": name}))
    fake = await bench.fake(tokenizer=str(tmp_path / "PreTrainedTokenizerFast"))
    models = [{"name": "tiny", "tokenizer": str(tmp_path / "GPT2Tokenizer")}]
    at_load = load_models(Config.model_validate({"models": models, "endpoints": []}))["tiny"].variant
    await bench.start(fake, models=models)
    assert bench.fleet.models["tiny"].variant != at_load
    assert not bench.endpoint(fake).tokenizer_differs


async def test_names_resolve_to_addresses_that_envoy_can_take(bench):
    listed, found = await bench.fake(), await bench.fake()
    await bench.start({"address": f"localhost:{listed.port}"}, discovery={"dns": f"localhost:{found.port}"})
    assert {address: (each.target, each.availability) for address, each in bench.fleet.endpoints.items()} == {
        f"localhost:{listed.port}": (listed.address, "up"),
        found.address: (found.address, "up"),
    }


async def test_a_name_with_many_addresses_is_followed_and_outlives_a_failed_look_up(bench, monkeypatch):
    port = free_port()
    fakes = [await bench.fake(host=f"127.0.0.{last}", port=port) for last in (2, 3)]
    answers = ["127.0.0.2", "127.0.0.3"]

    async def look_up(*_, **__):
        if not answers:
            raise OSError("no answer")
        return [(0, 0, 0, "", (ip, 0)) for ip in answers]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    await bench.start(discovery={"dns": f"pool.test:{port}"})
    await bench.warm(fakes[1], A)
    assert len(bench.fleet.endpoints) == 2
    while answers:
        answers.pop()
        await bench.endpoint_set.refresh()
        assert (list(bench.fleet.endpoints), bench.fleet.router.index.blocks) == ([fakes[0].address], 0)
    assert bench.endpoint_set.errors["dns"] == 1


async def test_ipv6(bench):
    try:
        fake = await bench.fake(host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    await bench.start(fake)
    await bench.warm(fake, A)
    assert bench.cached(fake, A) == 96
