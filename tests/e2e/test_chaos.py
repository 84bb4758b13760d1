"""One round of every fault of bench/chaos/__main__.py, which also has the long run and the memory check."""

from bench.chaos.__main__ import FAULTS, run


def test_only_requests_on_a_killed_engine_fail_and_counts_end_at_zero():
    result = run(seconds=0, seed=1)
    assert set(result.faults) == set(FAULTS)
    assert result.tally.sent.total() > 100
    assert result.scored > 0
    assert result.unexcused == []
    assert set(result.counts.values()) == {0}
