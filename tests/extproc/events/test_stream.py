"""The event stream's state machine, with no socket and no clock."""

import msgspec
import pytest

from extproc.engines.adapter import RankWork
from extproc.engines.sglang import kv_wire as sglang
from extproc.engines.vllm import kv_wire as vllm
from extproc.events.stream import EventCounters, EventStream, ReplayEnd
from extproc.fleet.health.machine import Health
from extproc.fleet.health.signals import Polled, State, Unannounced
from fleetsim.server import FakeSettings
from fleetsim.server.publisher import encode_batch
from fleetsim.server.sglang.wire import encode_pages
from scorer import EngineReport, Router, cached_tokens
from tests.blocks import MODEL, ids, request_of, stored


def prompt(number):
    return ids(40, start=100 * number)


def batch(number):
    """Batch n stores prompt n."""
    return encode_batch([stored(prompt(number))], FakeSettings())


BAD_REMOVAL = msgspec.msgpack.encode([0.0, [{"type": "BlockRemoved", "block_hashes": "no list"}], 0])
BAD_STORE = msgspec.msgpack.encode([0.0, [{"type": "BlockStored", "block_hashes": "no list"}], 0])


class Rig:
    def __init__(self, has_replay):
        self.router, self.counters, self.now = Router(), EventCounters(), 0.0
        self.holder = self.router.add_holder("a:1", MODEL)
        self.stream = EventStream(self.router, self.holder, self.counters, vllm.decode_batch, lambda: None)
        self.health, self.running = Health(State.HEALTHY), 0
        self.asked = []
        if has_replay:
            self.stream.use_replay("tcp://a:2", self.now)
            self.replay([])
            self.asked = []

    def live(self, *numbers):
        for number in numbers:
            self.stream.receive(number, batch(number), self.now)

    def replay(self, *answers):
        """Each answer is the batches of one replay. None is a socket that stays silent."""
        answers = list(answers)
        while (start := self.stream.next_replay()) is not None:
            self.asked.append(start)
            numbers = answers.pop(0)
            is_whole = all(self.stream.replayed(each, batch(each), self.now) for each in numbers or ())
            end = ReplayEnd.WHOLE if is_whole else ReplayEnd.SKIPPED_A_BATCH
            self.stream.replay_ended(ReplayEnd.SILENT if numbers is None else end, self.now)
        while self.stream.apply_held(self.now):
            pass

    def raw(self, number, payload):
        self.stream.receive(number, payload, self.now)

    def unreadable(self):
        self.stream.receive_unreadable()
        self.poll()

    def scrape(self, *totals):
        """Each is the engine's totals of uncached tokens and of requests."""
        for uncached_tokens, requests in totals:
            self.poll(RankWork(uncached_tokens, requests))

    def unannounced(self, count):
        self.poll()
        for _ in range(count):
            self.stream.expect_events(self.now)
            self.health.observe(Unannounced(), self.now)
        self.poll()

    def poll(self, work=None):
        report = EngineReport(self.running, 0, 0)
        self.health.observe(Polled(self.stream.received, report, work=work), self.now)

    def runs(self, requests):
        self.running = requests

    def drop(self):
        self.stream.disconnected()

    def wait(self, seconds):
        self.now += seconds
        self.poll()
        return self.stream.settle(self.health.events.overdue_seconds, self.now)

    def cached(self):
        index, holder = self.router.index, self.holder
        return [each for each in range(9) if cached_tokens(index, request_of(prompt(each)), [holder])[holder]]


LOST, STALLED = {"lost": 1, "lost_events": 1}, {"stalled": 1}
WORK = ("scrape", (40, 1), (1040, 2))

# name: (has a replay socket, steps, prompts cached, replays asked for, counts that rose)
CASES = {
    "in order": (False, [("live", 0, 1, 2)], [0, 1, 2], [], {}),
    "joined late": (False, [("live", 3, 4)], [3, 4], [], {"joined_late": 1}),
    "a gap and no replay": (False, [("live", 0, 1, 3)], [3], [], {"lost": 1, "lost_events": 1}),
    "the number falls back": (False, [("live", 0, 1, 2, 0)], [0], [], {"restarted": 1}),
    "the connection drops": (False, [("live", 0, 1), ("drop",)], [], [], {"disconnected": 1}),
    "live batches wait for the replay": (True, [("live", 0, 2, 3)], [0], [], {}),
    "replay fills a gap": (True, [("live", 0, 3), ("replay", [1, 2, 3])], [0, 1, 2, 3], [1], {"replayed": 1}),
    "replay skips a batch": (
        True,
        [("live", 0, 4), ("replay", [1, 3], [2, 3])],
        [0, 1, 2, 3, 4],
        [1, 2],
        {"replayed": 2},
    ),
    "the buffer is too short": (
        True,
        [("live", 0, 4), ("replay", [3, 4])],
        [3, 4],
        [1],
        {"lost": 1, "lost_events": 1},
    ),
    "a silent replay socket is left alone for a while": (
        True,
        [("live", 0, 2), ("replay", None), ("live", 4), ("replay",)],
        [4],
        [1],
        {"lost": 2, "lost_events": 2},
    ),
    "a lost last batch": (True, [("live", 0), ("wait", 2), ("replay", [1])], [0, 1], [1], {"replayed": 1}),
    "a restart ends a catch-up": (True, [("live", 0, 2, 0), ("replay",)], [0], [], {"restarted": 1}),
    "a malformed removal": (False, [("live", 0), ("raw", 1, BAD_REMOVAL), ("live", 2)], [2], [], LOST),
    "a malformed batch": (False, [("live", 0), ("raw", 1, b"\xc1"), ("live", 2)], [2], [], LOST),
    "a malformed store": (False, [("live", 0), ("raw", 1, BAD_STORE), ("live", 2)], [0, 2], [], {}),
    "replay mends a malformed removal": (
        True,
        [("live", 0), ("raw", 1, BAD_REMOVAL), ("live", 2), ("replay", [1, 2])],
        [0, 1, 2],
        [1],
        {"replayed": 1},
    ),
    "replay is silent about a malformed removal": (
        True,
        [("live", 0), ("raw", 1, BAD_REMOVAL), ("live", 2), ("replay", None)],
        [2],
        [1],
        LOST,
    ),
    "a replay breaks off twice at one batch": (
        True,
        [("live", 0, 4), ("replay", [1], None, [3, 4])],
        [3, 4],
        [1, 2, 3],
        {"replayed": 2, **LOST},
    ),
    "an unreadable last message": (False, [("live", 0), ("unreadable",), ("wait", 5)], [], [], STALLED),
    "an unreadable message that was no batch": (
        False,
        [("live", 0), ("unreadable",), ("live", 1), ("wait", 5)],
        [0, 1],
        [],
        {},
    ),
    "an idle engine": (False, [("live", 0), ("scrape", (40, 1), (40, 1)), ("wait", 60)], [0], [], {}),
    "work and no events": (False, [("live", 0), WORK, ("wait", 5)], [], [], STALLED),
    "a step of ten minutes": (False, [("live", 0), ("runs", 1), WORK, ("wait", 600)], [0], [], {}),
    "a long step ends with no events": (
        False,
        [("live", 0), ("runs", 1), WORK, ("wait", 600), ("runs", 0), ("wait", 1)],
        [],
        [],
        STALLED,
    ),
    "a client leaves during its prefill": (
        False,
        [("live", 0), WORK, ("scrape", (1040, 1)), ("wait", 60)],
        [0],
        [],
        {},
    ),
    "a waiting request is counted again and again": (
        False,
        [("live", 0), ("scrape", (40, 1), (1040, 1), (2040, 1)), ("wait", 60)],
        [0],
        [],
        {},
    ),
    "work and late events": (
        False,
        [("live", 0), WORK, ("wait", 3), ("live", 1), ("wait", 5)],
        [0, 1],
        [],
        {},
    ),
    "work and no events, with replay": (
        True,
        [("live", 0), WORK, ("wait", 5), ("replay", [1]), ("wait", 0)],
        [0, 1],
        [1],
        {"replayed": 1},
    ),
    "the engine restarted behind a relay": (
        True,
        [("live", 3), ("replay", [0, 1, 2]), WORK, ("wait", 5), ("replay", []), ("wait", 0), ("replay", [0])],
        [0],
        [0, 4, 0],
        {"replayed": 1, **STALLED},
    ),
    "events come before the scrape that counts them": (
        False,
        [("scrape", (0, 0)), ("live", 0, 1, 2, 3), ("scrape", (0, 0), (160, 4)), ("wait", 5)],
        [0, 1, 2, 3],
        [],
        {},
    ),
    "requests shorter than a block": (
        False,
        [("live", 0), ("scrape", (0, 0), (1500, 100)), ("wait", 5)],
        [0],
        [],
        {},
    ),
    "one scrape is too low": (
        False,
        [("live", 0), ("scrape", (900, 1), (0, 0), (900, 1)), ("wait", 5)],
        [0],
        [],
        {},
    ),
    "one scrape is too high": (
        False,
        [("live", 0), ("scrape", (40, 1), (900, 1), (40, 1)), ("wait", 5)],
        [0],
        [],
        {},
    ),
    "requests that the engine refused": (
        False,
        [("live", 0), ("scrape", (40, 1)), ("unannounced", 30), ("wait", 5)],
        [0],
        [],
        {},
    ),
    "unannounced requests and no counters": (
        False,
        [("live", 0), ("unannounced", 3), ("wait", 5)],
        [],
        [],
        STALLED,
    ),
}


@pytest.mark.parametrize(("has_replay", "steps", "cached", "asked", "counts"), CASES.values(), ids=CASES)
def test_the_stream(has_replay, steps, cached, asked, counts):
    rig = Rig(has_replay)
    for name, *arguments in steps:
        getattr(rig, name)(*arguments)
    rose = {name: count for name, count in (rig.counters.gaps | rig.counters.resets).items() if count}
    assert (rig.cached(), rig.asked, rose) == (cached, asked, counts)
    assert rig.router.index.blocks == 2 * len(cached)


def test_a_connection_is_stuck_when_batches_keep_coming_only_by_replay():
    rig = Rig(has_replay=True)
    rig.live(0)
    rig.scrape((0, 0))
    verdicts = []
    for number in (1, 2, 3):
        rig.scrape((1000 * number, number))
        verdicts.append(rig.wait(2))
        rig.replay([number])
    assert (verdicts, rig.cached()) == ([False, False, True], [0, 1, 2, 3])


@pytest.mark.parametrize(("tokens", "is_stuck"), [(20, False), (5000, True)])
def test_before_any_event_only_long_prompts_make_a_connection_look_stuck(tokens, is_stuck):
    rig = Rig(has_replay=False)
    rig.stream.connected(rig.now)
    rig.scrape((0, 0), (tokens, 1), (2 * tokens, 2))
    assert rig.wait(5) == is_stuck


@pytest.mark.parametrize(("unannounced", "cached"), [(0, [0]), (3, [])])
def test_sglangs_counters_alone_prove_no_stall(unannounced, cached):
    rig = Rig(has_replay=False)
    rig.stream = EventStream(rig.router, rig.holder, rig.counters, sglang.decode_batch, lambda: None)
    rig.raw(0, encode_pages([stored(prompt(0))], FakeSettings()))
    rig.scrape(*[(0, 1)] * 3, (1000, 1))
    rig.unannounced(unannounced)
    rig.scrape((1000, 1))
    rig.wait(10)
    assert rig.cached() == cached
