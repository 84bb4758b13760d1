"""A draining endpoint takes no new conversation, and keeps its old ones until its time."""

import itertools
import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from extproc.admin.status import status
from extproc.cli.status_report import removal_lines
from extproc.config.schema import Config, EndpointConfig
from extproc.discovery.endpoint_set import EndpointSet, EndpointSpec, Pod
from extproc.fleet.draining import IDLE_SECONDS, keeper_of, removal_rows
from extproc.fleet.eligibility import Need
from extproc.fleet.health.signals import State
from tests.extproc.rig import Rig

A, B = "a:1", "b:1"
LATER, EARLIER = datetime(2999, 1, 1, tzinfo=UTC), datetime(2000, 1, 1, tzinfo=UTC)


class Pool(Rig):
    def drain(self, **drains):
        self.sync([replace(each.spec, drain=drains.get(each.address[0], False)) for each in self.endpoints])

    async def turn(self, topic, turns, only=None):
        """Returns the address that a conversation's turn goes to."""
        roles = itertools.islice(itertools.cycle(("user", "assistant")), 2 * turns - 1)
        body = {"model": "tiny", "messages": [{"role": role, "content": f"{topic} " * 99} for role in roles]}
        answer = await self.route(body, "/v1/chat/completions", subset=only and frozenset([only]))
        answer.follower.end(time.monotonic())
        return answer.follower.summary.endpoint

    def row(self, address, after=0):
        return removal_rows(self.fleet, time.monotonic() + after)[self.fleet.endpoints[address]]

    def report(self):
        return " ".join(" ".join(removal_lines(status(self.fleet))).split())


@pytest.fixture
async def pool(tiny_model):
    pool = Pool(tiny_model, [EndpointSpec(A, None), EndpointSpec(B, None)])
    assert await pool.turn("old", 2, only=A) == A
    yield pool
    await pool.close()


async def test_it_keeps_only_its_own_conversations(pool):
    pool.drain(a=LATER)
    busy = pool.load(pool.fleet.endpoints[B], 10_000)
    assert [await pool.turn(topic, 1) for topic in ("new", "newer")] == [B, B]
    assert await pool.turn("old", 3) == A
    assert await pool.turn("old", 1) == B, "a shorter prompt is another conversation"
    pool.fleet.router.release(busy)


@pytest.mark.parametrize("drain", [True, EARLIER])
async def test_with_no_time_left_it_keeps_none_and_is_safe_once_idle(pool, drain):
    booking = pool.load(pool.fleet.endpoints[A])
    pool.drain(a=drain)
    assert await pool.turn("old", 3) == B
    assert f"{A} is draining: it has open requests." in pool.report()
    pool.fleet.router.release(booking)
    assert f"{A} is drained, and safe to stop." in pool.report()


async def test_a_held_request_loses_its_place_when_the_time_runs_out(pool):
    need = Need("tiny", stays_on=pool.fleet.endpoints[A])
    for drain, allowed in ((LATER, [A, B]), (EARLIER, [B])):
        pool.drain(a=drain)
        assert [each.endpoint for each in pool.fleet.eligibility.of(need).candidates.holders] == allowed


async def test_it_is_safe_before_its_time_only_when_no_conversation_can_return(pool):
    pool.drain(a=LATER)
    (name,) = pool.fleet.router.conversations.by_name
    for after, is_over in ((0, False), (IDLE_SECONDS + 1, True)):
        assert pool.row(A, after)["safe_to_stop"] == is_over
        assert (keeper_of(pool.fleet, name, None, time.monotonic() + after) is None) == is_over
    assert "it keeps conversations until 2999-01-01" in pool.report()


async def test_the_last_engine_that_can_serve_is_never_safe_to_stop(pool):
    pool.drain(a=True)
    pool.fleet.endpoints[B].checked(State.DOWN)
    assert pool.row(A)["drain_waits_for"] == ["no other engine can take its requests"]
    assert await pool.turn("new", 1) == A


async def test_the_engine_with_the_fewest_tokens_in_use_costs_least(pool):
    await pool.turn("short", 1, only=B)
    assert f"{B} would cost least to remove: it has 1 conversation of" in pool.report()
    await pool.turn("short", 9, only=B)
    assert [pool.row(each)["cheapest_to_remove"] for each in (A, B)] == [True, False]
    pool.drain(b=True)
    assert "cost least" not in pool.report()


@pytest.mark.parametrize("text", ["2999-01-01T00:00Z", "2999-01-01 00:00:00 UTC", "2999-01-01T02:00+02:00"])
def test_a_time_as_people_write_it(text):
    assert EndpointConfig(address=A, drain=text).drain == LATER


@pytest.mark.parametrize("text", ["10m", "600", "18:00", "2999-01-01", "2999-01-01T00:00"])
def test_an_ambiguous_time_is_refused(text):
    with pytest.raises(ValueError, match="a time with its zone, such as 2"):
        EndpointConfig(address=A, drain=text)


async def test_an_entry_drains_a_discovered_pod_and_leaves_it_the_same_engine():
    discovery = {"kubernetes": {"service": "engines"}, "events_port": 5557}
    published = []
    endpoints = EndpointSet(Config(models="tiny", discovery=discovery), published.extend)
    endpoints.set_pods([Pod("10.0.0.1:8000", "uid", True)])
    await endpoints.refresh()
    endpoints.set_listed([EndpointConfig(address="10.0.0.1:8000", drain=LATER)])
    await endpoints.refresh()
    before, after = published
    assert (after, after.drain) == (before, LATER)
