"""What raises a doubt about an engine, and how an ejected one returns."""

import pytest

from extproc.engines.adapter import EngineMetrics, Totals
from extproc.fleet.ejection.standing import Ejection, Standing
from extproc.fleet.ejection.symptoms import Symptoms
from scorer import EngineReport


def scrape(running=0, waiting=0, kv_use=0.0, tokens=100, begun=100, errors=0, rejections=0):
    totals = Totals(tokens, begun, 0, {"5xx": errors}, rejections)
    return EngineMetrics({0: EngineReport(running, waiting, kv_use)}, 16, {}, totals, False)


# name: (requests sent with no response seen, the scrapes that follow at one a second, whether in doubt)
CASES = {
    "idle": (0, [scrape()] * 3, False),
    "working": (3, [scrape(1, tokens=200, begun=200), scrape(1, tokens=300, begun=200)], False),
    "a chunked prefill": (1, [scrape(1, kv_use=step / 10) for step in range(1, 5)], False),
    "a long queue": (5, [scrape(1, 5, tokens=200), scrape(1, 5, tokens=300)], False),
    "a full queue": (1, [scrape(1, tokens=200, begun=200, errors=4, rejections=4)], False),
    "counters stand still under load": (0, [scrape(1)] * 3, True),
    "a request vanishes": (1, [scrape()] * 3, True),
    "old streams go on, and new requests vanish": (3, [scrape(1, tokens=200)], True),
    "it counts errors": (1, [scrape(1, tokens=200, begun=200, errors=1)], True),
}


@pytest.mark.parametrize(("sent", "scrapes", "is_in_doubt"), CASES.values(), ids=CASES)
def test_doubts(sent, scrapes, is_in_doubt):
    symptoms = Symptoms()
    symptoms.scraped(scrape(), 0)
    for prompt in range(sent):
        symptoms.sent(prompt, 50, 0.1)
        symptoms.lost_sight(0.1)
    for now, metrics in enumerate(scrapes, 1):
        symptoms.scraped(metrics, now)
    assert symptoms.is_in_doubt is is_in_doubt


def test_one_prompt_that_always_fails_counts_once():
    symptoms = Symptoms()
    for _ in range(20):
        symptoms.failed(7)
    assert symptoms.failures == pytest.approx(1)


@pytest.mark.parametrize(("passes_probes", "longest"), [(False, 8), (True, 60)])
def test_the_pause_grows_to_a_bound_and_is_forgiven(passes_probes, longest):
    standing, now, pauses = Standing(lambda: None), 0, []
    for gap in [1] * 8 + [100]:
        now += gap
        standing.eject(Ejection.ERRORS, passes_probes, now)
        pauses.append(standing.probe_at - now)
        now = standing.probe_at
        standing.readmit(now)
    assert (pauses[:3], pauses[-2:]) == ([1, 2, 4], [longest, 1])


def test_a_trial_is_a_trickle_and_ends():
    standing = Standing(lambda: None)
    standing.eject(Ejection.ERRORS, False, 0)
    standing.readmit(1)
    standing.sent(1)
    assert [standing.must_rest(now) for now in (1.5, 2.5)] == [True, False]
    standing.expire(5)
    standing.sent(5)
    assert not standing.must_rest(5)
