"""A short form of `python -m bench.chaos`, which adds long hangs, overload and the memory check."""

from functools import partial
from itertools import chain

import pytest

from bench.chaos import large_bodies, overload, setups, trial
from bench.chaos.__main__ import verdicts, worse_faults
from bench.chaos.faults import FAULTS, Occurrence, PlannedFault
from bench.chaos.load import Failure
from bench.chaos.setups import Setup
from bench.chaos.trial import Plan, TrialResult, attribute

# Envoy cannot retry these faults' errors, so clients see them until the engine is ejected.
REFUSALS = {"failing engine": "was told to fail", "paused engine": "is paused"}
SECONDS_TO_EJECT = 2.5


def run(faults):
    steps = [
        PlannedFault(
            fault, number % 4, seconds=2 * SECONDS_TO_EJECT if fault in REFUSALS else 1, calm_seconds=1
        )
        for number, fault in enumerate(faults)
    ]
    # Arrivals do not slow down when the machine is busy, so the rate must be one that it can always take.
    return trial.run(Setup.BUFFERED, Plan(steps, requests_per_second=20, patience_seconds=60), seed=1)


def needless_failures(result):
    """All failures but an engine's own refusals in the time that it takes to eject it."""
    failures = sorted(chain(*result.failed.values()), key=lambda each: each.ended_at)
    excused = set()
    for text in REFUSALS.values():
        refused = [each for each in failures if text in each.what]
        excused |= {each for each in refused if each.sent_at < refused[0].ended_at + SECONDS_TO_EJECT}
    return [each for each in failures if each not in excused]


def test_no_request_fails_but_on_a_faulty_engine_and_counts_end_at_zero():
    # The router's end resets its counts, so those faults come first. Overload needs a quiet machine.
    faults = [fault for fault in FAULTS if fault != "overload"]
    result = run(faults)
    assert set(result.faults) == set(faults)
    assert result.sent.total() > 100
    assert result.scored > 0
    assert needless_failures(result) == []
    assert set(result.counts.values()) == {0}


@pytest.mark.one_transport
def test_without_ejection_requests_fail_needlessly(monkeypatch):
    monkeypatch.setattr(setups, "start", partial(setups.start, ejection=False))
    assert any("was told to fail" in each.what for each in needless_failures(run(["failing engine"])))


@pytest.mark.one_transport
def test_a_failure_counts_against_the_fault_that_it_ended_in_unless_it_was_already_on_the_engine():
    occurrences = [Occurrence("kill engine", 10, "a:1", struck_at=11), Occurrence("kill router", 20)]
    times = {"early": (1, 2), "on it": (9, 12), "beside it": (9, 12), "after": (12, 13), "late": (19, 21)}
    failures = [Failure(name, *span, "") for name, span in times.items()]
    result = TrialResult()
    attribute(failures, occurrences, dict.fromkeys(times, "a:1") | {"beside it": "b:1"}, result)
    assert {fault: [each.request_id for each in failed] for fault, failed in result.failed.items()} == {
        "no fault": ["early"],
        "kill engine": ["beside it", "after"],
        "kill router": ["late"],
    }
    assert result.already_there == {"kill engine": 1}


@pytest.mark.one_transport
def test_the_run_fails_on_one_more_failure_than_envoy_alone_a_count_left_over_or_growth():
    def result(failed, **rest):
        made = TrialResult(**rest)
        made.failed.update({fault: [Failure("", 0, 0, "")] * count for fault, count in failed.items()})
        return made

    alone = result({"hung engine": 2, "full engine": 2, "kill engine": 2})
    worse = result({"hung engine": 3, "full engine": 2, "kill engine": 1, "kill router": 1})
    assert worse_faults(worse, alone) == ["hung engine", "kill engine", "kill router"]
    good = result({"hung engine": 2}, counts={"open_streams": 0}, resident=[100] * 5 + [102] * 5)
    leaky = result({"hung engine": 3}, counts={"open_streams": 1}, resident=[100] * 5 + [104] * 5)
    assert [list(verdicts(each, alone).values()) for each in (good, leaky)] == [[True] * 3, [False] * 3]


def test_the_overload_and_memory_measurements_get_their_requests_answered():
    waits = overload.measure(Setup.ALONE, rate=10, seconds=1)
    assert (waits.sent, waits.failed) == (10, 0)
    assert large_bodies.measure(Setup.FULL_DUPLEX, count=3, size=200_000, stall=True)[1] == {"200": 3}
