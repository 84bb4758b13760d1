"""vLLM's /inference/v1/generate."""

import json

import pytest

from scorer import Reason, Unscorable
from scorer.prompts import Model, ModelSettings, parse_body

IDS = list(range(10, 30))


def read(kind="vllm", path="/inference/v1/generate", **fields):
    model = Model.load(ModelSettings(name="m", tokenize="none")).for_engine(kind)
    return model.read(
        parse_body(path, json.dumps({"token_ids": IDS, "sampling_params": {}} | fields).encode())
    )


def features(**places):
    return {
        "mm_hashes": {modality: [name for name, *_ in items] for modality, items in places.items()},
        "mm_placeholders": {
            modality: [{"offset": offset, "length": length} for _, offset, length in items]
            for modality, items in places.items()
        },
    }


def test_only_the_fields_that_the_route_reads_count():
    request = read(path="/pool/inference/v1/generate?a", max_tokens=5, n=3, truncate_prompt_tokens=2)
    assert (request.prompts[0].tokens.tolist(), request.max_output_tokens, request.samples) == (IDS, None, 1)
    request = read(sampling_params={"max_tokens": 7, "n": 4}, cache_salt="a")
    assert (request.max_output_tokens, request.samples, request.salt) == (7, 4, "a")


@pytest.mark.parametrize(
    ("sampling", "reads_cache"),
    [
        ({"logprobs": 1}, True),
        ({"prompt_logprobs": 0}, False),
        ({"prompt_logprob_token_ids": [1]}, False),
        ({"skip_reading_prefix_cache": True}, False),
        ({"prompt_logprobs": 0, "skip_reading_prefix_cache": False}, True),
    ],
)
def test_which_requests_read_the_cache(sampling, reads_cache):
    assert read(sampling_params=sampling).reads_cache == reads_cache


def test_features_become_media_items():
    (prompt,) = read(features=features(image=[("a", 12, 3), ("a", 2, 3)], audio=[("b", 7, 3)])).prompts
    assert (prompt.tokens.tolist(), prompt.length) == (IDS[:2], len(IDS))
    assert [item.following.tolist() for item in prompt.media] == [IDS[5:7], IDS[10:12], IDS[15:]]
    first, second, third = (item.fingerprint for item in prompt.media)
    assert first == third != second


def test_credit_ends_at_items_that_share_a_place():
    (prompt,) = read(features=features(video=[("a", 4, 6)], audio=[("b", 4, 6)])).prompts
    assert (prompt.tokens.tolist(), prompt.length, prompt.media) == (IDS[:4], len(IDS), ())


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"token_ids": []}, Reason.BAD_REQUEST),
        ({"token_ids": [-1]}, Reason.BAD_REQUEST),
        ({"token_ids": "text"}, Reason.BAD_REQUEST),
        ({"sampling_params": None}, Reason.BAD_REQUEST),
        ({"content_parts": [{"type": "image_url", "uuid": "a"}]}, Reason.ENGINE_TOKENIZE),
        ({"kind": "sglang"}, Reason.UNKNOWN_PATH),
    ],
)
def test_what_cannot_be_scored(fields, reason):
    with pytest.raises(Unscorable) as raised:
        read(**fields)
    assert raised.value.reason is reason
