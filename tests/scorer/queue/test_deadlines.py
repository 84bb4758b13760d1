"""TTFT targets, times to live and tenants' weights."""

from tests.blocks import stored
from tests.scorer.queue.fleet import HandFleet
from tests.scorer.queue.test_holding import saturated


def test_requests_with_a_target_go_first_and_the_earliest_first():
    fleet = saturated()
    fleet.send("none", 2500)
    fleet.send("late", 5000, due=fleet.now + 20)
    fleet.send("soon", 9000, due=fleet.now + 5)
    assert fleet.drain() == ["soon", "late", "none"]


def test_a_target_that_cannot_be_met_buys_nothing():
    fleet = saturated()
    fleet.send("none", 2500)
    fleet.send("hopeless", 9000, due=fleet.now + 0.001)
    assert fleet.drain() == ["none", "hopeless"]


def test_a_target_leaves_its_warm_engine_only_if_it_would_be_late_there():
    fleet = HandFleet(2)
    warm, idle = fleet.holders
    history = fleet.text(12_000)
    fleet.router.apply(warm, [stored(history)], fleet.now)
    fleet.occupy(warm, fleet.text(40_000))
    assert not fleet.send("patient", history + fleet.text(100), due=fleet.now + 60)
    assert fleet.send("urgent", history + fleet.text(100), due=fleet.now + 3) is idle


def test_targets_buy_a_tenant_no_more_than_its_share():
    fleet = saturated()
    for number in range(20):
        fleet.send(("pushy", number), 5000, tenant="pushy", due=fleet.now + 50)
        fleet.send(("plain", number), 5000, tenant="plain")
    assert [tenant for tenant, _ in fleet.drain()[:20]].count("plain") == 10


def test_tenants_share_by_their_weights():
    fleet = saturated()
    for number in range(30):
        fleet.send(("heavy", number), 5000, tenant="heavy", weight=3)
        fleet.send(("light", number), 5000, tenant="light")
    assert [tenant for tenant, _ in fleet.drain()[:24]].count("heavy") == 18


def test_a_time_to_live_shortens_a_wait_and_never_skips_the_queue():
    fleet = saturated(longest_wait_s=1)
    fleet.send("brief", 5000, time_to_live_s=0.3)
    fleet.send("long", 5000, time_to_live_s=100)
    fleet.wait(0.4)
    assert (fleet.exits, fleet.bookings) == ([("brief", "expired")], {})
    fleet.wait(0.7)
    assert fleet.exits[1:] == [("long", "overdue")]
