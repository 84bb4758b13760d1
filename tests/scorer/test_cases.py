"""llm-d's scorer test table, on the real index, scorer and tokenizer."""

import json
import random

import pytest

from fleetsim.tiny_model import words
from scorer import BlockIndex, Removed, Scale, Unscorable, score
from scorer.prompts import Model, ModelSettings, parse_body
from tests.blocks import hashes_of, stored
from tests.recordings import DATA

TABLE = json.loads((DATA / "scorer-cases.json").read_bytes())


@pytest.fixture(scope="module")
def model(tiny_folder):
    return Model.load(ModelSettings(name="test-model", tokenizer=str(tiny_folder)))


def read(model, kind, blocks):
    """A request with that many full blocks, and some tokens more."""
    for count in range(1, 1000):
        text = words(random.Random(0), count)
        if kind == "chat":
            path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}
        else:
            path, body = "/v1/completions", {"prompt": text}
        request = model.read(parse_body(path, json.dumps(body).encode()))
        if request.prompt_tokens > blocks * 16 + 2:
            assert request.prompt_tokens // 16 == blocks
            return request
    raise AssertionError


def fill(index, pod, model_name, request, by_tier):
    holder = index.add_holder(pod, model_name)
    tokens = request.prompts[0].tokens.tolist() if request else []
    for tier, held in by_tier.items():
        if held:
            others = [each for at, each in enumerate(hashes_of(tokens)) if at not in held]
            index.apply(holder, [stored(tokens, tier=tier), Removed(others, tier)])
    return holder


def by_pod(scores):
    return {holder.endpoint: value for holder, value in scores.items()}


@pytest.mark.parametrize("case", TABLE["cases"], ids=lambda case: case["name"])
def test_case(model, case):
    request = None
    if case["prompt"] == "no_body":
        with pytest.raises(Unscorable, match="no body"):
            parse_body("/v1/completions", b"")
    elif case["prompt"] != "no_request":
        request = read(model, case["prompt"], case["prompt_blocks"])
    index = BlockIndex()
    holders = [
        fill(index, pod, case["index_model"], request, {"gpu": held}) for pod, held in case["holds"].items()
    ]

    assert by_pod(score(index, request, holders)) == pytest.approx(case["share"])
    assert by_pod(score(index, request, holders, Scale.MIN_MAX)) == pytest.approx(case["min_max"])
    if request:
        match = index.match(request)
        assert {holder.endpoint: match.blocks(holder) for holder in holders} == case["matched_blocks"]


def test_min_max(model):
    case, index, request = TABLE["min_max_only"], BlockIndex(), read(model, "completion", 30)
    holders = [
        fill(index, pod, "test-model", request, {"gpu": range(n)}) for pod, n in case["matched"].items()
    ]
    assert by_pod(score(index, request, holders, Scale.MIN_MAX)) == case["min_max"]


@pytest.mark.parametrize("case", TABLE["tiers"]["cases"], ids=lambda case: case["name"])
def test_tiers(model, case):
    index = BlockIndex(tier_weights=TABLE["tiers"]["weights"])
    request = read(model, "completion", TABLE["tiers"]["prompt_blocks"])
    holders = [fill(index, pod, "test-model", request, held) for pod, held in case["holds"].items()]
    match = index.match(request)
    assert {holder.endpoint: match.weighted_blocks(holder) for holder in holders} == case["expected_raw"]
