"""The token checks of `doctor`, against fake engines in this process."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest

from extproc.cli import doctor
from extproc.cli.findings import doctor_lines
from extproc.config.schema import Config
from extproc.engines.calls import EngineError
from extproc.engines.vllm.engine import VllmEngine
from extproc.fleet.fleet import load_models
from fleetsim.server import FakeSettings, FakeVllm
from tests.scorer.prompts.small_models import CHATML, write_tokenizer

DATED = "Today is {{ strftime_now('%Y-%m-%d') }}. " + CHATML
TOKEN_CHECKS = ["tokens: awkward", "tokens: plain", "tokens: multi-turn", "tokens: tools"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer with no chat template."""
    return str(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


async def examine(folder, engine_template, **settings):
    """Returns the findings by the name of their check."""
    async with AsyncExitStack() as stack:
        fake = await stack.enter_async_context(
            FakeVllm(FakeSettings(tokenizer=folder, chat_template=engine_template))
        )
        models = [{"name": "tiny", "tokenizer": folder, **settings}]
        config = Config.model_validate({"models": models, "endpoints": [fake.address]})
        return {each.check: each for each in await doctor._examine(config, load_models(config))}


def results(findings):
    return [findings[check].result for check in (*TOKEN_CHECKS, "chat")]


async def test_a_dated_template_has_every_chat_compared(folder):
    findings = await examine(folder, DATED, chat_template=DATED)
    assert results(findings) == ["ok"] * 5
    assert "with a system prompt and tools" in findings["chat"].found


async def test_a_dated_template_that_differs_fails_and_shows_where(folder):
    findings = await examine(folder, DATED.replace("m['role']", "m['role'] | upper"), chat_template=DATED)
    assert results(findings) == ["ok", "FAIL", "FAIL", "FAIL", "FAIL"]
    assert 'the engine has "USER' in findings["tokens: plain"].found
    assert findings["tokens: plain"].fix.startswith("set `chat_template`")


async def test_a_switch_that_changes_the_answers_opening_is_named_first(folder):
    findings = await examine(
        folder, CHATML, chat_template=CHATML, default_chat_template_kwargs={"enable_thinking": False}
    )
    assert findings["tokens: plain"].fix.startswith("set `default_chat_template_kwargs`")


async def test_the_real_chat_finds_what_tokenize_cannot_show(folder):
    findings = await examine(folder, CHATML, chat_template=CHATML, exclude_tools_when_tool_choice_none=True)
    assert results(findings) == ["ok", "ok", "ok", "ok", "FAIL"]
    assert findings["chat"].fix.startswith("set `exclude_tools_when_tool_choice_none`")


async def test_a_chat_that_only_the_engine_can_render_fails(folder):
    findings = await examine(folder, CHATML)
    assert results(findings) == ["ok", "skipped", "skipped", "skipped", "FAIL"]
    assert "`tokenizer_mode`" in findings["chat"].fix


async def test_a_base_model_shows_its_chat_checks_as_skipped(folder):
    findings = await examine(folder, None)
    assert results(findings) == ["ok", "skipped", "skipped", "skipped", "skipped"]
    assert f"No check failed. 4 of {len(findings)} were skipped." in doctor_lines(list(findings.values()))


async def test_engine_mode_is_checked_by_the_real_chat(folder):
    assert results(await examine(folder, CHATML, tokenize="engine")) == ["skipped"] * 4 + ["ok"]


async def test_an_engine_that_does_not_tokenize_is_still_checked(folder, monkeypatch):
    async def absent(*_):
        raise EngineError("/tokenize answered 404", 404)

    monkeypatch.setattr(VllmEngine, "tokenize", absent)
    assert results(await examine(folder, CHATML, chat_template="Hello " + CHATML)) == ["skipped"] * 4 + [
        "FAIL"
    ]


async def checks_of(folder, endpoint):
    config = Config.model_validate(
        {"models": [{"name": "tiny", "tokenizer": folder}], "endpoints": [endpoint]}
    )
    return {each.check: each for each in await doctor._examine(config, load_models(config))}


async def test_a_name_that_does_not_resolve_is_named_as_the_cause(folder, monkeypatch):
    async def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", unknown)
    (finding,) = (await checks_of(folder, "engine.invalid:8000")).values()
    assert (finding.result, finding.found) == ("FAIL", "its name does not resolve")


@pytest.mark.parametrize(("expect_events", "result"), [(True, "FAIL"), (False, "skipped")])
async def test_an_embedding_model_is_not_told_to_cache_prefixes(folder, monkeypatch, expect_events, result):
    async def only_embeds(_, __, path, *___):
        if path != "/v1/embeddings":
            raise EngineError(f"{path} answered 404", 404)

    monkeypatch.setattr(VllmEngine, "send", only_embeds)
    monkeypatch.setattr(doctor, "_EVENT_WAIT_SECONDS", 0.1)
    async with FakeVllm(FakeSettings(tokenizer=folder)) as fake:
        findings = await checks_of(folder, {"address": fake.address, "expect_events": expect_events})
    assert findings["events"].result == result
    assert ("`expect_events: false`" in (findings["events"].fix or "")) is expect_events
    assert "--enable-prefix-caching" not in " ".join(doctor_lines(list(findings.values())))


async def test_each_version_is_checked_by_its_own_name_and_an_unserved_target_fails(folder):
    templates = {"v1": CHATML, "v2": "Be kind. " + CHATML}
    async with AsyncExitStack() as stack:
        fakes = [
            await stack.enter_async_context(
                FakeVllm(FakeSettings(tokenizer=folder, chat_template=template, aliases=(name,)))
            )
            for name, template in templates.items()
        ]
        models = [
            {"name": name, "tokenizer": folder, "chat_template": each} for name, each in templates.items()
        ]
        rewrites = [{"model": "tiny", "to": ["v1", "v2", "v3"]}]
        endpoints = [each.address for each in fakes]
        config = Config.model_validate({"models": models, "rewrites": rewrites, "endpoints": endpoints})
        findings = await doctor._examine(config, load_models(config))
    failures = [(each.check, each.found) for each in findings if each.result == "FAIL"]
    assert failures == [("rewrites", "tiny is rewritten to v3, which no endpoint lists")]
    assert [each.result for each in findings if each.check in ("chat", "prediction")] == ["ok"] * 4
