"""Our ids against digests of vLLM's own, for each model family and release. record.py writes the digests."""

import json
import random
from collections import Counter

import pytest

from scorer import Reason, Unscorable
from scorer.prompts import parse_body
from tests.scorer.prompts.formats.conversations import conversations
from tests.scorer.prompts.formats.families import FAMILIES
from tests.scorer.prompts.formats.record import COUNT, DIGESTS, SEED, digest, load
from tests.scorer.prompts.small_models import body, ids
from tests.scorer.prompts.test_fuzz import mutated

CASES = conversations(SEED, COUNT)
pytestmark = pytest.mark.parametrize("release", ["0.33.0", "0.35.0"])


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def recorded(family, release):
    found = json.loads((DIGESTS / f"{family}-{release}.json").read_text())
    assert found["conversations"] == digest(CASES), "the conversations have changed: record them again"
    return found | {"plain": list(map(int, found["plain"].split()))}


def accepted(digests):
    """The conversations that have a digest, each with its number and that digest."""
    pairs = enumerate(zip(CASES, digests.split(), strict=True))
    return [(at, api, fields, expected) for at, ((api, fields), expected) in pairs if expected != "-"]


def test_ids_equal_vllms(family_model, release, recorded):
    assert family_model.adopt({"plain": recorded["plain"]}, release) == []
    cases = accepted(recorded["ids"])
    by_api = Counter(api for _, api, _, _ in cases)
    assert by_api.total() - by_api["completions"] >= 40
    assert len(by_api) == 4 and min(by_api.values()) >= 5
    assert [at for at, *_ in cases[:3]] == [0, 1, 2], "vLLM must have taken the long runs"
    for _ in ("new text", "cached text"):
        wrong = [
            at for at, api, fields, expected in cases if digest(ids(family_model, api, **fields)) != expected
        ]
        assert wrong == []


def test_vllm_answers_every_probe_with_our_ids(family_model, release, recorded):
    family_model.adopt({"plain": recorded["plain"]}, release)
    probes = family_model.probes()
    assert probes["tools"]["tools"] and probes["tools"]["messages"][0]["role"] == "system"
    assert {name: digest(family_model.probe_ids(name)) for name in probes} == recorded["probes"]


def test_a_request_that_vllm_refuses_gets_ids_or_a_reason(family_model, release, recorded):
    family_model.adopt({"plain": recorded["plain"]}, release)
    for (api, fields), expected in zip(CASES, recorded["ids"].split(), strict=True):
        if expected == "-":
            try:
                assert ids(family_model, api, **fields)
            except Unscorable as error:
                assert error.reason in ("template_error", "bad_request"), error


def test_a_damaged_body_gets_ids_or_a_reason_and_stays_as_it_was(family_model, release, recorded):
    family_model.adopt({"plain": recorded["plain"]}, release)
    rng, scored = random.Random(release), 0
    for api, fields in CASES[3:] * 2:
        try:
            sent = parse_body(f"/v1/{api}", mutated(rng, fields))
            before = repr(sent.fields)
            scored += family_model.read(sent).prompt_tokens > 0
            assert repr(sent.fields) == before
        except Unscorable as error:
            assert error.reason is not Reason.INTERNAL_ERROR, error
    assert scored > 30


def test_engine_mode_sends_the_queries_that_gave_vllms_ids(family_folder, release, recorded):
    remote = load(family_folder, release, recorded["plain"], tokenize="engine")
    cases = accepted(recorded["queries"])
    assert len(cases) >= 0.9 * len(accepted(recorded["ids"]))
    wrong = [
        at
        for at, api, fields, expected in cases
        if digest(remote.engine_query(body(api, **fields))) != expected
    ]
    assert wrong == []
