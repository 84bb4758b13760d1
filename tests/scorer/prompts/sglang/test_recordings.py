"""Requests recorded from a real SGLang have its token ids, and the events predict its cached tokens."""

import pytest

from tests.recordings import SGLANG_FOLDER, SGLANG_SCENARIOS, model_for, records, sglang_readings

# Events do not say which pages are an `extra_key`'s. These are the notes of the requests that this misleads.
MISLED = ['{"extra_key": "k"}', "only the line of an extra_key has it"]


@pytest.mark.parametrize("scenario", SGLANG_SCENARIOS)
def test_token_ids_and_cached_tokens_equal_those_of_sglang(scenario):
    meta, *steps = records(scenario, SGLANG_FOLDER)
    wrong = []
    for step, request, predicted in sglang_readings(meta, steps):
        expected = step["prompt_token_ids"]
        if not isinstance(expected[0], list):
            expected = [expected] * len(request.prompts)
        for prompt, ids in zip(request.prompts, expected, strict=True):
            # From `logprob_start_len` on, nothing comes from the cache, and only the length is kept.
            known = step["body"]["logprob_start_len"] if prompt.unknown_tokens else len(ids)
            assert (prompt.tokens.tolist(), prompt.length) == (ids[:known], len(ids)), step["body"]
        if len(expected) > 1:
            # The prompts of a list run together, so what they take from each other is a matter of timing.
            assert not request.reports_usage
        elif predicted != step["cached_tokens"]:
            wrong.append(step.get("note"))
    assert wrong == (MISLED if scenario.startswith("lines") else [])


@pytest.mark.parametrize("scenario", SGLANG_SCENARIOS)
def test_the_probes_agree_before_any_calibration(scenario):
    meta = records(scenario, SGLANG_FOLDER)[0]
    model = model_for(meta)
    assert {name: model.probe_ids(name) for name in model.probes()} == meta["probes"]


def test_the_recordings_hold_hits_at_both_page_sizes():
    for size in (1, 16):
        names = [name for name in SGLANG_SCENARIOS if name.endswith(f"-page-{size}")]
        steps = [step for name in names for step in records(name, SGLANG_FOLDER)]
        assert sum(bool(step.get("cached_tokens")) for step in steps) > 200
