import json
import random

import pytest

from extproc.engines.adapter import UsageReader
from extproc.fleet.audits import Audits, Prediction
from extproc.fleet.counters import EndpointCounters
from extproc.proxy.exchange import Sampler

DECOY = json.dumps({"content": '"cached_tokens": 7, "prompt_tokens": 7,'})
RESPONSES = {
    "chat stream": f'data: {DECOY}\n\ndata: {{"usage":{{"prompt_tokens":980,"prompt_tokens_details":'
    f'{{"cached_tokens":960}}}}}}\n\ndata: {DECOY}\n\ndata: [DONE]\n\n',
    "responses": '{"usage": {"input_tokens": 980, "input_tokens_details": {"cached_tokens": 960}}}',
    "messages": '{"usage":{"input_tokens":4,"cache_read_input_tokens":960,"cache_creation_input_tokens":16}}',
}


def usage_of(*chunks):
    reader = UsageReader()
    for chunk in chunks:
        reader.feed(chunk.encode())
    return reader.usage()


@pytest.mark.parametrize("text", RESPONSES.values(), ids=RESPONSES)
def test_usage_is_the_same_wherever_the_response_is_cut(text):
    assert {usage_of(text[:cut], text[cut:]) for cut in range(len(text))} == {(980, 960)}
    assert usage_of(*text) == (980, 960)


def test_missing_details_are_not_zero():
    assert usage_of('{"usage":{"prompt_tokens":98,"prompt_tokens_details":null}}') is None


@pytest.fixture
def audits():
    return Audits("a:1", EndpointCounters())


def test_drift_is_logged_once_and_ends_by_itself(audits, caplog):
    for now in range(20):
        audits.add(Prediction(100, 96, 96), (100, 0), "id", now, now)
    assert audits.is_drifting
    assert caplog.text.count("predictions differ") == 1
    for now in range(20, 52):
        audits.add(Prediction(100, 96, 96), (100, 96), "id", now, now)
    assert not audits.is_drifting


def test_drift_ends_on_an_idle_engine_and_returns_only_with_a_wrong_audit(audits):
    for _ in range(5):
        audits.add(Prediction(100, 0, 0), (101, 0), None, 0, 0)
    audits.add_counted(0, 0, 0, 299)
    assert audits.is_drifting
    audits.add_counted(0, 0, 0, 301)
    audits.add(Prediction(100, 0, 0), (100, 0), None, 302, 302)
    assert not audits.is_drifting
    audits.add(Prediction(100, 0, 0), (101, 0), None, 303, 303)
    assert audits.is_drifting


@pytest.mark.parametrize(("usage", "drifts"), [((100, 64), False), ((101, 0), True)])
def test_a_hit_on_booked_blocks_is_no_drift_but_another_prompt_length_is(audits, usage, drifts):
    for now in range(10):
        audits.add(Prediction(100, 0, 64), usage, None, now, now)
    assert audits.is_drifting is drifts


@pytest.mark.parametrize(
    ("share", "chunks", "audits"), [(0.01, 20, 2000), (0.01, 5000, 44), (0, 20, 0), (1, 3, 200_000)]
)
def test_short_responses_are_sampled_at_the_share_and_long_ones_within_a_budget(share, chunks, audits):
    random.seed(0)
    sampler, taken = Sampler(share), 0
    for _ in range(200_000):
        if sampler.takes_next():
            taken += 1
            for _ in range(chunks):
                sampler.count_chunk()
    assert taken == pytest.approx(audits, rel=0.1)


@pytest.mark.parametrize(
    ("counted", "drifts"),
    [
        pytest.param((4000, 3600, 0), False, id="equal"),
        pytest.param((4000, 0, 0), True, id="no hits"),
        pytest.param((4000, 0, 20), False, id="many errors"),
        pytest.param((400, 0, 0), False, id="most never began"),
        pytest.param((40_000, 3600, 0), False, id="another client misses"),
        pytest.param((40_000, 39_600, 0), False, id="another client hits"),
    ],
)
def test_an_engines_counters_show_drift_unless_other_requests_explain_them(audits, counted, drifts):
    for _ in range(40):
        audits.add_unseen(Prediction(100, 90, 90))
    audits.add_counted(*counted, 0)
    assert audits.is_drifting is drifts
