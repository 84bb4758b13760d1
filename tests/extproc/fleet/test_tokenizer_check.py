"""The vote on how a model's requests are read, with fake engines."""

import gc
import weakref
from datetime import date, timedelta

import pytest

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.fleet import tokenizer_check
from extproc.pipeline.engine_tokenize import EngineTokenizer
from extproc.pipeline.pairing import can_pair
from scorer.prompts import Model
from tests.blocks import ids
from tests.scorer.prompts.small_models import CHATML, body, text, user, write_tokenizer
from tests.waiting import until


@pytest.fixture(autouse=True)
def quick_watch(monkeypatch):
    monkeypatch.setattr(tokenizer_check, "_WATCH_SECONDS", 0.02)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One vocabulary under two classes, by the name of the variant that each runs."""
    root = tmp_path_factory.mktemp("variants")
    classes = {"gpt2": "GPT2Tokenizer", "file": "PreTrainedTokenizerFast"}
    return {
        variant: str(write_tokenizer(root / variant, chat_template=CHATML, tokenizer_class=name))
        for variant, name in classes.items()
    }


def keep_only(bench, fakes):
    bench.fleet.sync([bench.endpoint(fake).spec for fake in fakes])


@pytest.mark.parametrize("odd_place", [0, 3])
async def test_one_odd_engine_is_outvoted_whenever_it_answers(bench, folders, odd_place, caplog):
    variants = ["gpt2" if at == odd_place else "file" for at in range(4)]
    fakes = [await bench.fake(tokenizer=folders[variant]) for variant in variants]
    await bench.start(*fakes, models=[{"name": "tiny", "tokenizer": folders["gpt2"]}])
    assert bench.fleet.models["tiny"].variant == "file"
    assert [bench.endpoint(fake).tokenizer_differs for fake in fakes] == [each == "gpt2" for each in variants]
    assert "and the engine has" in caplog.text


async def test_the_vote_is_taken_again_when_engines_leave(bench, folders):
    fakes = [await bench.fake(tokenizer=folders[variant]) for variant in ("file", "file", "gpt2")]
    await bench.start(*fakes, models=[{"name": "tiny", "tokenizer": folders["gpt2"]}])
    model, last = bench.fleet.models["tiny"], bench.endpoint(fakes[2])
    assert (model.variant, last.tokenizer_differs) == ("file", True)
    keep_only(bench, fakes[2:])
    await until(lambda: (model.variant, last.tokenizer_differs) == ("gpt2", False))
    await until(lambda: not bench.fleet.router.is_estimated(last.holders[0]))


async def test_a_model_that_a_reload_has_replaced_is_freed(bench):
    await bench.start(await bench.fake())
    fleet = bench.fleet
    old = weakref.ref(fleet.models["tiny"])
    fleet.set_models({"tiny": Model.load(old().settings)})
    await until(lambda: old() not in fleet.tokenizer_check._adopted)
    await until(lambda: gc.collect() >= 0 and old() is None)


async def test_chats_stay_by_estimate_on_engines_with_another_template_and_no_events_expected(bench):
    fakes = [await bench.fake(chat_template="Be kind. " + CHATML) for _ in range(2)]
    await bench.start(*fakes, expect_events=False)
    for fake in fakes:
        await bench.warm(fake, ids(40))
        bench.endpoint(fake).choose_estimates()
    router, candidates = bench.fleet.router, bench.candidates("tiny")
    request = bench.fleet.models["tiny"].read(body(messages=[user("When is high tide? " * 50)]))
    first = router.book(router.decide(request, candidates, 0), 0)
    router.release(first)
    for _ in range(2):
        again = router.decide(request, candidates, 0)
        assert again.holder is first.holder
        assert again.estimated_tokens > 0.8 * request.prompt_tokens


@pytest.mark.parametrize(("kind", "tokenize"), [("vllm", "local"), ("vllm", "engine"), ("sglang", "local")])
async def test_engines_with_equal_ids_are_one_version_and_pair_only_with_each_other(bench, kind, tokenize):
    templates = [None] * 3 + ["Be kind. " + CHATML] * 2 + ["Be brief. " + CHATML]
    fakes = [await bench.fake(kind=kind, chat_template=each) for each in templates]
    await bench.start(
        *fakes, models=[{"name": "tiny", "tokenizer": fakes[0].settings.tokenizer, "tokenize": tokenize}]
    )
    endpoints = list(map(bench.endpoint, fakes))
    await until(lambda: [each.own_version is None for each in endpoints] == [True] * 3 + [False] * 3)
    labels = [each.version.label for each in endpoints]
    assert [labels.index(each) for each in labels] == [0, 0, 0, 3, 3, 5]
    assert not can_pair(endpoints[0], endpoints[3])
    sent = body(messages=[user("When is high tide?")])
    request = await EngineTokenizer(bench.fleet).read(sent, 1 << endpoints[3].holders[0].slot)
    assert request.prompts[0].tokens.tolist() == await endpoints[4].engine.tokenize(
        fakes[4].address, sent.fields
    )


async def test_the_engines_release_decides_how_a_refusal_is_rendered(bench, monkeypatch):
    async def version(self, target):
        return "0.35.1.dev7+g1234"

    messages = [user("U"), {"role": "assistant", "content": None, "refusal": "I cannot."}, user("V")]
    fake = await bench.fake()
    await bench.start(fake)
    assert "I cannot." not in text(bench.fleet.models["tiny"], messages=messages)
    monkeypatch.setattr(type(bench.fleet.engine), "version", version)
    await bench.start(fake)
    assert "I cannot." in text(bench.fleet.models["tiny"], messages=messages)


async def test_a_dated_prompt_is_probed_again_when_a_day_may_have_begun(bench, monkeypatch):
    template = "{{ strftime_now('%d %B') }}" + CHATML
    round_number, tomorrow = [0], (date.today() + timedelta(1)).strftime("%d %B")
    monkeypatch.setattr(tokenizer_check, "_date_round", lambda: tuple(round_number))
    fake, later = await bench.fake(chat_template=template), await bench.fake(chat_template=tomorrow + CHATML)
    await bench.start(
        fake, models=[{"name": "tiny", "tokenizer": fake.settings.tokenizer, "chat_template": template}]
    )
    model, endpoint = bench.fleet.models["tiny"], bench.endpoint(fake)
    assert len(endpoint.probe_answers) == 4
    assert not text(model, messages=[user("U")]).startswith(tomorrow)
    # Midnight passes on the engine.
    endpoint.target, round_number[0] = later.address, 1
    await until(lambda: text(model, messages=[user("U")]).startswith(tomorrow))
    assert not endpoint.tokenizer_differs


@pytest.mark.parametrize(
    ("settings", "takes_ids"),
    [
        ({"version": "0.35.0"}, True),
        ({"version": "0.36.0"}, False),
        ({"version": "0.36.0", "enable_prompt_token_ids": True}, True),
    ],
)
async def test_a_chats_own_ids_count_where_the_engines_take_them(bench, settings, takes_ids):
    fake = await bench.fake(**settings)
    await bench.start(fake)
    model, ids = bench.fleet.models["tiny"], [70, 71, 72]
    read = text(model, messages=[user("U")], kv_transfer_params={"prompt_token_ids": ids})
    assert read == (model.decode(ids) if takes_ids else text(model, messages=[user("U")]))
    assert not bench.endpoint(fake).tokenizer_differs


async def test_an_engine_that_joins_is_not_up_until_its_version_is_known(bench, monkeypatch):
    old, new = await bench.fake(), await bench.fake(chat_template="Be kind. " + CHATML)
    await bench.start(old)
    check, was_up = bench.fleet.tokenizer_check, []
    run = check.run

    async def noting(endpoint):
        await run(endpoint)
        if endpoint.address == new.address:
            was_up.append(endpoint.is_up)

    monkeypatch.setattr(check, "run", noting)
    bench.fleet.sync([bench.endpoint(old).spec, EndpointSpec(new.address, new.address)])
    await until(lambda: was_up and bench.endpoint(new).is_up)
    assert not was_up[0] and bench.endpoint(new).own_version
