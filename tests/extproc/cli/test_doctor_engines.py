"""`doctor` on SGLang, on a mixed pool and on engines without events, against fakes in this process."""

from contextlib import AsyncExitStack

import pytest

from extproc.cli import doctor
from extproc.config.schema import Config
from extproc.fleet.fleet import load_models
from fleetsim.server import FakeSettings, fake_server
from tests.scorer.prompts.small_models import CHATML

SGLANG = {"kind": "sglang", "health_s": 0}


@pytest.fixture
def examine(tiny_folder):
    async def examine(*engines, model=None, own_sockets=False, **settings):
        """Returns, for each engine, the findings by the name of their check."""
        async with AsyncExitStack() as stack:
            servers = (fake_server(FakeSettings(tokenizer=str(tiny_folder), **each)) for each in engines)
            fakes = [await stack.enter_async_context(server) for server in servers]
            endpoints = [
                {"address": fake.address} | ({"events": fake.events_address} if own_sockets else {})
                for fake in fakes
            ]
            models = [{"name": "tiny", **(model or {"tokenizer": str(tiny_folder)})}]
            config = Config.model_validate({"models": models, "endpoints": endpoints, **settings})
            found = await doctor._examine(config, load_models(config))
            return [{each.check: each for each in found if each.endpoint == fake.address} for fake in fakes]

    return examine


@pytest.fixture
def short_wait(monkeypatch):
    """For engines that will send no events."""
    monkeypatch.setattr(doctor, "_EVENT_WAIT_SECONDS", 0.1)


@pytest.fixture(autouse=True)
def long_wait(monkeypatch):
    monkeypatch.setattr(doctor, "_EVENT_WAIT_SECONDS", 30)


def having(result, findings):
    return [check for check, finding in findings.items() if finding.result == result]


async def test_every_check_passes_for_each_kind_in_a_mixed_pool(examine):
    page_1, ranked, vllm = await examine(SGLANG | {"block_size": 1}, SGLANG | {"ranks": 2}, {})
    for findings in (page_1, ranked, vllm):
        assert having("ok", findings) == list(findings)
    assert page_1["engine"].found == "sglang, checked at /ready"
    assert page_1["events"].found == "blocks of 1"
    assert {"prediction (rank 0)", "prediction (rank 1)"} <= ranked.keys()


async def test_an_old_release_passes_with_its_sockets_in_the_config(examine):
    (findings,) = await examine(SGLANG | {"old_release": True}, own_sockets=True)
    assert (having("FAIL", findings), findings["prediction"].result) == ([], "ok")
    assert findings["engine"].found == "sglang, checked at /health"


@pytest.mark.parametrize(
    ("fault", "check", "advice"),
    [
        ({"prompt_tokens_details": False}, "prediction", "--enable-cache-report"),
        ({"api_key": "secret"}, "model", "SGLang's --api-key"),
        ({"chat_template": "Hello " + CHATML}, "tokens: plain", "SGLang's --chat-template"),
    ],
)
async def test_the_advice_has_sglangs_flags(examine, fault, check, advice):
    # Without its key, an engine does not tell its kind.
    (findings,) = await examine(SGLANG | fault, engine="sglang" if "api_key" in fault else None)
    assert advice in findings[check].fix
    assert not any("vLLM" in (each.fix or "") for each in findings.values())


async def test_missing_events_fail_with_the_flag_of_each_kind(examine, short_wait):
    silent = {"events": False}
    found = await examine(SGLANG | silent, silent, silent | {"owned_by": "llamacpp"})
    assert [having("FAIL", findings) for findings in found] == [["events"]] * 3
    advice = ('"publisher": "zmq"', "enable_kv_cache_events", "expect_events: false")
    assert all(text in findings["events"].fix for text, findings in zip(advice, found, strict=True))


async def test_where_no_events_are_expected_the_cache_is_checked_in_their_place(examine):
    silent = {"events": False}
    for findings in await examine(SGLANG | silent, silent, expect_events=False):
        assert having("FAIL", findings) == []
        assert (findings["events"].result, findings["cache"].result) == ("skipped", "ok")


async def test_a_model_with_no_tokenizer_has_only_its_cache_checked(examine):
    (findings,) = await examine({"owned_by": "llamacpp"}, model={"tokenize": "none"})
    assert having("ok", findings) == ["reachable", "engine", "model", "cache"]
    assert having("FAIL", findings) == []


async def test_it_says_whether_each_engine_takes_token_ids_and_names_the_flag(examine):
    new = {"version": "0.36.0"}
    found = await examine(new, new | {"enable_prompt_token_ids": True}, SGLANG, send_token_ids=True)
    assert [each["send_token_ids"].result for each in found] == ["FAIL", "ok", "ok"]
    assert "--enable-prompt-token-ids" in found[0]["send_token_ids"].fix
    (unused,) = await examine(new)
    assert unused["send_token_ids"].result == "skipped"
    assert "--enable-prompt-token-ids" in unused["send_token_ids"].found
