"""`doctor` on pools with roles, against fakes in this process."""

from contextlib import AsyncExitStack

import pytest
from aiohttp.test_utils import TestServer as Server

from extproc.cli import doctor
from extproc.config.schema import Config
from extproc.engines.calls import EngineCalls, EngineError, HttpClient
from extproc.engines.sglang.engine import SglangEngine
from extproc.fleet.fleet import load_models
from fleetsim.server import FakeSettings, fake_server
from fleetsim.server.transfer.sidecar import FakeSidecar
from scorer.prompts import Api

NIXL = {"connector": "nixl"}
SGLANG = {"kind": "sglang", "connector": "bootstrap", "health_s": 0}


@pytest.fixture
def examine(tiny_folder, monkeypatch):
    monkeypatch.setattr(doctor, "_EVENT_WAIT_SECONDS", 30)

    async def examine(prefiller, decoder, mode="direct", has_sidecar=False):
        async with AsyncExitStack() as stack:
            endpoints = []
            for role, settings in (("prefill", prefiller), ("decode", decoder)):
                server = fake_server(FakeSettings(tokenizer=str(tiny_folder), role=role, **settings))
                address = (await stack.enter_async_context(server)).address
                if has_sidecar and role == "decode":
                    sidecar = await stack.enter_async_context(Server(FakeSidecar(address).app()))
                    address = f"{sidecar.host}:{sidecar.port}"
                endpoints.append({"address": address, "role": role})
            models = [{"name": "tiny", "tokenizer": str(tiny_folder)}]
            config = Config.model_validate({"models": models, "endpoints": endpoints, "disaggregation": mode})
            return await doctor._examine(config, load_models(config))

    return examine


@pytest.mark.parametrize(
    "pool",
    [
        (NIXL, NIXL),
        (NIXL, NIXL, "sidecar", True),
        (SGLANG | {"ranks": 2}, SGLANG),
        (SGLANG | {"ranks": 2, "version": "0.5.23"}, SGLANG | {"version": "0.5.23"}),
    ],
    ids=str,
)
async def test_a_sound_pair_passes(examine, pool):
    findings = await examine(*pool)
    assert [each for each in findings if each.result == "FAIL"] == []
    assert [each.result for each in findings if each.check == "pair"] == ["ok"]


@pytest.mark.parametrize(
    ("pool", "advice"),
    [
        (({}, NIXL), "start the engine with the NixlConnector"),
        ((NIXL, {}), "start the decoder with the NixlConnector"),
        ((NIXL, NIXL, "sidecar"), "put llm-d's sidecar in front"),
        ((SGLANG, NIXL), "of the same kind"),
    ],
)
async def test_a_broken_pair_fails_with_its_fix(examine, pool, advice):
    (finding,) = [each for each in await examine(*pool) if each.check == "pair"]
    assert finding.result == "FAIL"
    assert advice in finding.found + finding.fix


async def test_the_cache_of_an_sglang_prefiller_is_checked_where_it_can_answer_alone(examine):
    findings = await examine(SGLANG, SGLANG)
    checked = [(each.check, each.result) for each in findings if each.check in ("prediction", "cache")]
    assert checked == [("prediction", "ok"), ("cache", "skipped")]


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_probes_name_a_room_although_the_engine_has_not_told_its_role(tiny_folder, role):
    settings = FakeSettings(tokenizer=str(tiny_folder), role=role, ranks=2, old_release=True, **SGLANG)
    async with fake_server(settings) as server, AsyncExitStack() as stack:
        stack.push_async_callback((client := HttpClient()).close)
        calls = EngineCalls(client)
        adapter = SglangEngine(calls)
        for api in (Api.COMPLETIONS, Api.CHAT):
            await adapter.probe(server.address, "tiny", 30, api)
        assert not adapter.caches_alone(role)
        with pytest.raises(EngineError, match="500" if role == "prefill" else "400"):
            await calls.call(server.address, "/v1/completions", {"prompt": "1", "max_tokens": 1}, 30)
