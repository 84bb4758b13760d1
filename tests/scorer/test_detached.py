"""Bookings that end by themselves, as they must behind a gateway."""

import pytest

from scorer import Candidates, EngineReport, Router
from tests.blocks import MODEL, ids, request_of, stored


class Gateway:
    def __init__(self):
        self.router = Router()
        self.holder = self.router.add_holder("pod:0", MODEL)
        self.router.apply(self.holder, [stored(ids(16))], 0)
        self.ends = []

    def send(self, number, now, is_announced=True):
        tokens = ids(160, start=1000 * (number + 1))
        booking = self.router.book(
            self.router.decide(request_of(tokens), Candidates([self.holder]), now), now
        )
        self.router.detach(booking, now, lambda announced: self.ends.append((number, announced)))
        if is_announced:
            self.router.apply(self.holder, [stored(tokens)], now + 0.1)
        return booking

    def report(self, running, waiting, now):
        self.router.report(self.holder, EngineReport(running, waiting, 0.1), now)
        self.router.expire(now)


@pytest.fixture
def gateway():
    return Gateway()


def test_the_oldest_end_as_the_engine_reports_fewer_requests(gateway):
    for number in range(3):
        gateway.send(number, 0)
    gateway.report(3, 0, 100)
    assert gateway.ends == []
    gateway.report(1, 0, 101)
    assert gateway.ends == [(0, True), (1, True)]
    assert gateway.router.loads.requests[0] == 1


def test_a_request_that_the_engine_drops_ends_as_unannounced_but_not_while_in_transit(gateway):
    gateway.send(0, 0, is_announced=False)
    gateway.report(0, 0, 0.2)
    assert gateway.ends == []
    gateway.report(0, 0, 1.2)
    assert gateway.ends == [(0, False)]
    assert not gateway.router.loads.table[:3].any()


def test_a_waiting_request_stays_and_one_that_runs_unannounced_does_not(gateway):
    gateway.send(0, 0, is_announced=False)
    gateway.report(0, 1, 60)
    assert gateway.ends == []
    gateway.report(1, 0, 61)
    assert gateway.ends == [], "its prefill has only just begun"
    gateway.report(1, 0, 66)
    assert gateway.ends == [(0, False)]


def test_a_request_outlasts_reports_that_stand_still_during_a_long_step(gateway):
    tokens = ids(16_000, start=1000)
    decision = gateway.router.decide(request_of(tokens), Candidates([gateway.holder]), 0)
    gateway.router.detach(booking := gateway.router.book(decision, 0), 0)
    gateway.report(0, 0, 1.5)
    gateway.router.apply(gateway.holder, [stored(tokens)], 2)
    assert (booking.is_timed, booking.first_token_at) == (True, 2)


def test_with_no_reports_they_end_by_time(gateway):
    gateway.send(0, 0)
    gateway.send(1, 0, is_announced=False)
    gateway.router.expire(2)
    assert gateway.ends == []
    gateway.router.expire(30)
    assert gateway.ends == [(0, True), (1, False)]
    assert not gateway.router.loads.table[:3].any()


def test_release_and_a_removed_holder_end_them_without_a_call(gateway):
    released, orphaned = gateway.send(0, 0), gateway.send(1, 0, is_announced=False)
    gateway.router.release(released)
    gateway.router.remove_holder(gateway.holder)
    heir = gateway.router.add_holder("pod:0", MODEL)
    gateway.router.expire(1000)
    assert (gateway.ends, orphaned.is_open, gateway.router.running(heir)) == ([], False, 0)
