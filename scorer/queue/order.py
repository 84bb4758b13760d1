"""The order in which held requests leave.

Priorities are strict. Within one, the tenant that has been served the fewest uncached tokens goes first, and
within a tenant the lowest `rank`. A tenant's requests are filed in lanes by the holder that they wait for,
so finding the next request for the holders that have room looks at one request in each lane.
"""

import itertools
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

from scorer.queue.demand import MAX_TENANTS
from scorer.queue.ticket import Ticket
from scorer.request import Request


class Kind(IntEnum):
    """Sets which holders count as having room for a request."""

    FAVOURED = 0
    """It may use the room that is kept in reserve."""
    SMALL = 1
    """It takes so little KV cache that it need not wait for any."""
    USUAL = 2
    COLD = 3
    """It brings a session to the holder, so the sessions that are there must leave room for it."""
    STRANDED = 4
    """It has no candidate, so no holder has room for it."""


OpenMasks = Sequence[int]
"""For each `Kind`, a bit for every holder's slot that has room."""


class Lane(NamedTuple):
    slot: int
    """That of the holder that its requests wait for."""
    kind: Kind


class _FlowName(NamedTuple):
    negated_priority: int
    model: str
    tenant: int


@dataclass(slots=True, eq=False)
class Flow:
    """The held requests of one tenant, for one model and at one priority."""

    name: _FlowName
    number: int = 0
    """Breaks a tie in favour of the flow that has been waiting for longer."""
    served_tokens: float = 0.0
    last_tokens: float = 0.0
    size: int = 0
    lanes: "dict[Lane, list[Held]]" = field(default_factory=dict)

    @property
    def place(self) -> tuple[int, str, float, int]:
        return self.name.negated_priority, self.name.model, self.served_tokens, self.number


@dataclass(slots=True, eq=False)
class Held:
    """A request in the queue."""

    ticket: Ticket
    prompt_tokens: int
    flow: Flow
    deadline: tuple[float, int]
    """When it must leave, and its number in the order of arrival."""
    rank: tuple[float, int]
    request: Request | None = None
    conversation: int | None = None
    is_favoured: bool = False
    lane: Lane = Lane(0, Kind.USUAL)  # noqa: RUF009 (a named tuple is immutable)
    work: int = 0
    """Its number in `HeldWork`."""
    candidates_mask: int = 0
    open_mask: int = 0
    """Its candidates that had room when it last looked."""
    looked_at: float = 0.0


_PLACE, _RANK = attrgetter("place"), attrgetter("rank")
# Tenants beyond the limit share this name. Python's `hash` never gives -1.
_OTHER_TENANTS = -1


class Order:
    def __init__(self) -> None:
        self._flows: dict[_FlowName, Flow] = {}
        self._in_turn: list[Flow] = []
        """The flows that hold requests, sorted by `place`."""
        self._resting: OrderedDict[_FlowName, Flow] = OrderedDict()
        """Flows that hold none. They are remembered so that a pause does not cancel a tenant's debt."""
        self._numbers = itertools.count()
        self._lane_sizes: Counter[Lane] = Counter()

    def join(self, priority: int, model: str, tenant: int) -> Flow:
        """Counts one more request in its flow. It stays counted, filed or not, until `leave`."""
        name = _FlowName(-priority, model, tenant)
        if name not in self._flows and len(self._flows) >= MAX_TENANTS:
            name = name._replace(tenant=_OTHER_TENANTS)
        if (flow := self._flows.get(name)) is None:
            flow = self._flows[name] = self._resting.pop(name, Flow(name))
            flow.number = next(self._numbers)
            # A tenant earns no credit while it sends nothing, and owes at most its last request.
            at = bisect_left(self._in_turn, name[:2], key=_PLACE)
            if at < len(self._in_turn) and self._in_turn[at].name[:2] == name[:2]:
                least = self._in_turn[at].served_tokens
                flow.served_tokens = min(max(flow.served_tokens, least), least + flow.last_tokens)
            insort(self._in_turn, flow, key=_PLACE)
        flow.size += 1
        return flow

    def leave(self, flow: Flow, served_tokens: float) -> None:
        del self._in_turn[bisect_left(self._in_turn, flow.place, key=_PLACE)]
        flow.size -= 1
        if served_tokens:
            flow.served_tokens += served_tokens
            flow.last_tokens = served_tokens
        if flow.size:
            insort(self._in_turn, flow, key=_PLACE)
            return
        self._resting[flow.name] = self._flows.pop(flow.name)
        if len(self._resting) > MAX_TENANTS:
            self._resting.popitem(last=False)

    def file(self, held: Held) -> None:
        insort(held.flow.lanes.setdefault(held.lane, []), held, key=_RANK)
        self._lane_sizes[held.lane] += 1

    def unfile(self, held: Held) -> None:
        lane = held.flow.lanes[held.lane]
        del lane[bisect_left(lane, held.rank, key=_RANK)]
        if not lane:
            del held.flow.lanes[held.lane]
        if others := self._lane_sizes.pop(held.lane) - 1:
            self._lane_sizes[held.lane] = others

    def first(self, open_masks: OpenMasks) -> Held | None:
        """The first request that waits for a holder that has room."""
        if ready := {lane for lane in self._lane_sizes if open_masks[lane.kind] >> lane.slot & 1}:
            for flow in self._in_turn:
                if heads := [lane[0] for name, lane in flow.lanes.items() if name in ready]:
                    return min(heads, key=_RANK)
        return None

    def heads(self) -> Iterator[Held]:
        """The first request of every lane."""
        return (lane[0] for flow in self._in_turn for lane in flow.lanes.values())

    def last(self) -> Held:
        """At the lowest priority, the last request of the tenant that holds the most."""
        lowest = bisect_left(self._in_turn, (self._in_turn[-1].name.negated_priority,), key=_PLACE)
        flow = max(self._in_turn[lowest:], key=attrgetter("size"))
        return max((lane[-1] for lane in flow.lanes.values()), key=_RANK)
