"""`tokenize: engine` against a fake engine."""

import asyncio
import threading

import pytest

from extproc.pipeline.engine_tokenize import EngineTokenizer
from scorer import Reason, Unscorable
from scorer.prompts import Model
from tests.scorer.prompts.small_models import body, load, user, write_tokenizer

REMOTE = [{"name": "tiny", "tokenizer": "no/files", "tokenize": "engine"}]
BODIES = [
    body(messages=[user("When is high tide?")], max_tokens=3),
    body("completions", prompt="When is high tide?"),
    body("messages", system="Be brief.", messages=[user("When?")], max_tokens=3),
    body("responses", instructions="Be brief.", input="When?"),
    body("embeddings", input="high tide"),
]


async def start(bench, monkeypatch, **settings):
    """Returns the tokenizer, and a list that collects the paths which it calls."""
    await bench.start(await bench.fake(**settings), models=REMOTE)
    calls, paths = bench.fleet.engine._calls, []
    call = calls.call

    def noting(target, path, *rest, **options):
        paths.extend([path] * path.endswith(("/render", "/tokenize")))
        return call(target, path, *rest, **options)

    monkeypatch.setattr(calls, "call", noting)
    return EngineTokenizer(bench.fleet), paths


def all_ids(request):
    return [prompt.tokens.tolist() for prompt in request.prompts]


@pytest.mark.parametrize("has_render_route", [True, False])
async def test_every_api_gets_the_engines_ids(bench, monkeypatch, tiny_model, has_render_route):
    tokenizer, paths = await start(bench, monkeypatch, enable_scale_out=has_render_route)
    for sent in BODIES * 2:
        assert all_ids(await tokenizer.read(sent)) == all_ids(tiny_model.read(sent))
    # Embeddings have no render route, and one that is off is not tried again at once.
    assert (len(paths), paths.count("/tokenize")) == ((10, 2) if has_render_route else (14, 10))


async def test_the_render_route_gives_every_prompt_of_a_list(bench, monkeypatch, tiny_model):
    tokenizer, _ = await start(bench, monkeypatch, enable_scale_out=True)
    sent = body("completions", prompt=["high tide", "low water"], cache_salt="s")
    request = await tokenizer.read(sent)
    assert (all_ids(request), request.salt) == (all_ids(tiny_model.read(sent)), "s")


@pytest.mark.parametrize(("api", "field"), [("completions", "prompt"), ("embeddings", "input")])
async def test_a_truncated_prompt_keeps_the_engines_bos(bench, tmp_path, api, field):
    folder = write_tokenizer(tmp_path, "generic")
    await bench.start(await bench.fake(tokenizer=str(folder)), models=REMOTE)
    sent = body(api, truncate_prompt_tokens=5, **{field: "When is high tide at pier 12, and when is low?"})
    (tokens,) = all_ids(await EngineTokenizer(bench.fleet).read(sent))
    assert [tokens] == all_ids(load(folder).read(sent))
    assert (tokens[0], len(tokens)) == (1, 5)


async def test_media_never_goes_to_the_render_route(bench, monkeypatch):
    tokenizer, paths = await start(bench, monkeypatch, enable_scale_out=True)
    picture = user([{"type": "image_url", "image_url": {"url": "https://example.org/a.png"}}])
    (prompt,) = (await tokenizer.read(body(messages=[user("Look."), picture]))).prompts
    assert (paths, prompt.unknown_tokens > 0) == (["/tokenize"], True)


async def test_text_that_is_not_unicode_has_a_reason(bench, monkeypatch):
    tokenizer, _ = await start(bench, monkeypatch)
    with pytest.raises(Unscorable) as raised:
        await tokenizer.read(body(messages=[user("\ud800")]))
    assert raised.value.reason is Reason.BAD_REQUEST


async def test_the_query_is_built_off_the_loop_and_given_up_at_the_deadline(bench, monkeypatch):
    tokenizer, _ = await start(bench, monkeypatch)
    loop, build = asyncio.get_running_loop(), Model.engine_query
    began, cancelled, ended = asyncio.Event(), threading.Event(), loop.create_future()

    def held_up(model, sent, keep_going):
        loop.call_soon_threadsafe(began.set)
        assert cancelled.wait(30), "the loop did not run meanwhile"
        with pytest.raises(Unscorable) as raised:
            build(model, sent, keep_going)
        loop.call_soon_threadsafe(ended.set_result, raised.value.reason)
        return {}

    monkeypatch.setattr(Model, "engine_query", held_up)
    reading = asyncio.create_task(tokenizer.read(body(messages=[user("hi")] * 200)))
    await began.wait()
    reading.cancel()
    await asyncio.wait([reading])
    cancelled.set()
    assert await asyncio.wait_for(ended, 30) is Reason.DEADLINE
