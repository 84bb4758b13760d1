"""The fleet with engines other than vLLM, and with engines that send no events."""

import time

import pytest

from extproc.fleet import poller
from extproc.fleet.health import event_watch
from extproc.fleet.health.signals import Unannounced
from fleetsim.stack import free_port
from scorer import Unscorable
from tests.blocks import ids
from tests.scorer.prompts.small_models import body
from tests.waiting import until


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(poller, "_HEALTH_SECONDS", 0.02)
    monkeypatch.setattr(poller, "_NAMES_SECONDS", 0.02)
    monkeypatch.setattr(event_watch, "_UNREACHED_SECONDS", 0.05)
    monkeypatch.setattr(event_watch, "_UNHEARD_SECONDS", 0.05)


async def test_only_an_endpoint_that_should_send_events_is_called_blind(bench, caplog):
    fakes = [await bench.fake(events=False, metrics=False) for _ in range(3)]
    dead_socket = {"events": f"tcp://127.0.0.1:{free_port()}"}
    await bench.start(
        {"address": fakes[0].address, "expect_events": True},
        {"address": fakes[1].address},
        {"address": fakes[2].address, **dead_socket},
        expect_events=False,
    )
    loud, *quiet = endpoints = [bench.endpoint(fake) for fake in fakes]
    for endpoint in endpoints * 3:
        endpoint.observe(Unannounced(), time.monotonic())
    await until(lambda: loud.is_blind and all(each.ranks[0].health.events.is_unheard for each in quiet))
    for endpoint in endpoints:
        endpoint.choose_estimates()
        assert bench.fleet.router.is_estimated(endpoint.holders[0])
    assert [(each.is_blind, each.rank_set.problem) for each in quiet] == [(False, None)] * 2
    warnings = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert sum("blind" in each for each in warnings) == 1
    assert not any("no connection" in each for each in warnings)


async def test_envoy_is_told_not_to_check_an_sglang_at_its_slow_route(bench):
    sglang, vllm = await bench.fake(kind="sglang"), await bench.fake()
    await bench.start(sglang, vllm)
    await until(lambda: bench.fleet.members().unchecked == {sglang.address})
    await until(lambda: bench.endpoint(vllm).names and bench.endpoint(sglang).names)
    assert bench.fleet.engine.kind == "vllm"


async def test_a_pool_that_finds_only_sglang_reads_priorities_its_way(bench):
    await bench.start(await bench.fake(kind="sglang"))
    await until(lambda: bench.fleet.engine.priority("7", 3) == 3)


@pytest.mark.parametrize(
    ("version", "unscored"),
    [("0.5.17.post1", ["cache_salt", "lora_path"]), ("0.5.20", ["lora_path"]), ("0.5.23", [])],
)
async def test_a_key_that_an_old_sglangs_events_lack_is_not_scored(bench, version, unscored):
    fake = await bench.fake(kind="sglang", version=version)
    await bench.start(fake)
    model, found = bench.endpoint(fake).reader, []
    await until(lambda: model.server_flags)
    for key in ("user", "cache_salt", "lora_path"):
        try:
            model.read(body("completions", prompt="high tide", **{key: "k"}))
        except Unscorable:
            found.append(key)
    assert found == unscored


async def test_unreached_ranks_get_sglangs_advice(bench):
    port = free_port(2)
    fake = await bench.fake(kind="sglang", events_port=port)
    await bench.start({"address": fake.address, "ranks": 2, "events": f"tcp://127.0.0.1:{port}"})
    await until(lambda: "SGLang's --kv-events-config" in (bench.endpoint(fake).rank_set.problem or ""))


async def test_vllm_can_be_replaced_by_sglang_at_the_same_address(bench):
    ports = {"port": free_port(), "events_port": free_port()}
    vllm = await bench.fake(**ports)
    await bench.start(vllm)
    await bench.warm(vllm, ids(100))
    await vllm.stop()
    sglang = await bench.fake(kind="sglang", block_size=1, health_s=0, **ports)
    await until(lambda: bench.endpoint(sglang).engine.kind == "sglang")
    await until(lambda: bench.endpoint(sglang).rank_set.reported_sources)
    await until(lambda: bench.endpoint(sglang).ranks[0].stream.is_connected)
    await bench.warm(sglang, ids(100, start=100))
    assert (bench.cached(sglang, ids(100)), bench.cached(sglang, ids(100, start=100))) == (0, 99)


async def test_pods_found_by_discovery_tell_their_own_sockets_and_ranks(bench):
    fake = await bench.fake(kind="sglang", ranks=2)
    await bench.start(discovery={"dns": [fake.address]})
    await until(lambda: len(bench.endpoint(fake).ranks) == 2)
    await bench.warm(fake, ids(100), rank=1)
    assert [bench.cached(fake, ids(100), rank) for rank in (0, 1)] == [0, 96]
