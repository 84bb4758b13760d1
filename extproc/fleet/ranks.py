"""The data-parallel ranks behind one endpoint. Each has a KV cache and event sockets of its own.

A change of an engine's model, ranks or sockets costs us its blocks. So one odd answer to a poll must not be
taken for such a change: where there are blocks to lose, the change has to last before we follow it.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from extproc import addresses
from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.adapter import EventSource
from extproc.engines.kv_batch import Decode
from extproc.errors import ConfigError
from extproc.events.sockets import EventSocket, EventSockets
from extproc.events.stream import EventCounters, EventStream
from extproc.events.subscription import Subscription
from extproc.fleet.health.machine import Health
from extproc.fleet.health.signals import State
from extproc.logs import fields, log
from scorer import Holder, Router

_MODEL_CHANGE_SECONDS = 5.0  # The model list is polled again within this time.
_STUCK = "the event socket is open but passes no events; check any relay or proxy on the way"
_UNREACHED_FIX = "check the port, and that no firewall or network policy blocks it"


@dataclass(frozen=True, slots=True)
class EventWiring:
    """What the ranks of all endpoints share."""

    router: Router
    sockets: EventSockets
    has_shared_listener: bool


@dataclass(slots=True, eq=False)
class Rank:
    holder: Holder
    subscription: Subscription
    health: Health
    source: EventSource = EventSource()  # noqa: RUF009 (it is frozen)
    socket: EventSocket | None = None
    probe: asyncio.Task[None] | None = None

    @property
    def stream(self) -> EventStream:
        return self.subscription.stream


@dataclass(eq=False)
class RankSet:
    """Keeps an endpoint's ranks and sockets in line with the config and with what the engine reports."""

    _spec: EndpointSpec
    _wiring: EventWiring
    _decode: Decode
    _counters: EventCounters
    _changed: Callable[[], None]

    def __post_init__(self) -> None:
        self._host = addresses.split(self._spec.target or self._spec.address)[0]
        self._model: str | None = None
        self._new_model: tuple[str | None, float] | None = None
        self._new_sources: Mapping[int, EventSource] | None = None
        self._numbers_in_metrics: list[int] = []
        self.by_number: dict[int, Rank] = {}
        self.reported_sources: Mapping[int, EventSource] = {}
        """The sockets as the engine names them."""
        self.last_check = State.SILENT if self._spec.target else State.DOWN
        """The state in which a new rank starts."""
        self.remote_ranks_fix = ""
        self.may_have_restarted = True
        self.socket_error: ConfigError | None = None

    @property
    def unreached(self) -> list[int]:
        return sorted(number for number, rank in self.by_number.items() if rank.health.events.is_unreached)

    @property
    def wants_sources(self) -> bool:
        """Whether the engine should be asked for its sockets again."""
        ranks = self.by_number.values()
        return self._new_sources is not None or not all(rank.stream.is_connected for rank in ranks)

    @property
    def problem(self) -> str | None:
        """Says which ranks cannot be heard, and what to do about it."""
        if not self.unreached:
            return None
        first = self.by_number[self.unreached[0]].source.events
        if len(self.unreached) == len(self.by_number):
            return f"no connection to the event socket {first}; {_UNREACHED_FIX}"
        numbers = ", ".join(map(str, self.unreached))
        fix = f"if they run on other nodes, {self.remote_ranks_fix}"
        return f"no connection to the event sockets of ranks {numbers}, such as {first}; {fix}"

    def set_model(self, model: str | None) -> None:
        if model == self._model:
            self._new_model = None
        elif self._model is None or not self._has_blocks():
            self._change_model(model)
        elif self._new_model is None or self._new_model[0] != model:
            self._new_model = (model, time.monotonic())

    def saw_sources(self, sources: Mapping[int, EventSource]) -> None:
        """Takes the sockets that the engine reports. With blocks to lose, a change must be reported twice."""
        is_change = self.reported_sources and sources != self.reported_sources
        if is_change and sources != self._new_sources and self._has_blocks():
            self._new_sources = sources
        else:
            self.reported_sources, self._new_sources = sources, None
            self.subscribe()

    def saw_in_metrics(self, numbers: Iterable[int]) -> None:
        """Takes the ranks from the engine's metrics, where nothing else names them and two scrapes agree."""
        before, self._numbers_in_metrics = self._numbers_in_metrics, sorted(numbers)
        is_named = self.reported_sources or self._spec.ranks
        if (
            not is_named
            and before == self._numbers_in_metrics
            and len(before) not in (0, len(self.by_number))
        ):
            self.subscribe(before)

    def settle(self) -> None:
        """Does what depends on time passing. Call it after each poll."""
        if self._new_model and time.monotonic() - self._new_model[1] > _MODEL_CHANGE_SECONDS:
            self._change_model(self._new_model[0])
        for rank in self.by_number.values():
            if rank.subscription.settle(rank.health.events.overdue_seconds) and rank.socket:
                rank.socket.redial(_STUCK)

    def subscribe(self, numbers: Iterable[int] = ()) -> None:
        spec = self._spec
        has_own_socket = spec.events or spec.events_listen
        if spec.ranks:
            numbers = range(spec.ranks)
        elif len(self.reported_sources) > 1 or (self.reported_sources and not has_own_socket):
            numbers = self.reported_sources
        wanted = sorted(numbers or self.by_number or [0])
        for number in self.by_number.keys() - wanted:
            self._drop(number)
        for position, number in enumerate(wanted):
            if number not in self.by_number:
                self._add(number)
            if spec.target:
                self._open(self.by_number[number], self._source(number, position, wanted))

    def close(self) -> None:
        for number in list(self.by_number):
            self._drop(number)

    def _has_blocks(self) -> bool:
        return any(rank.holder.blocks for rank in self.by_number.values())

    def _change_model(self, model: str | None) -> None:
        for rank in self.by_number.values():
            # Blocks that arrived before any model was known belong to the first one.
            if self._model is not None:
                rank.subscription.start_over("model_changed")
            self._wiring.router.set_model(rank.holder, model)
        self._model, self._new_model = model, None

    def _add(self, number: int) -> None:
        router = self._wiring.router
        holder = router.add_holder(self._spec.address, self._model, number)
        stream = EventStream(router, holder, self._counters, self._decode, self._restarted)
        subscription = Subscription(stream, self._wiring.sockets.context)
        self.by_number[number] = Rank(holder, subscription, Health(self.last_check))
        self._changed()

    def _drop(self, number: int) -> None:
        rank = self.by_number.pop(number)
        if rank.probe:
            rank.probe.cancel()
        if rank.socket:
            rank.socket.close()
        rank.subscription.close()
        self._wiring.router.remove_holder(rank.holder)
        self._changed()

    def _restarted(self) -> None:
        self.may_have_restarted = True

    def _source(self, number: int, position: int, numbers: list[int]) -> EventSource:
        """The config names the first rank's sockets, and each further rank adds 1 to their ports."""
        spec = self._spec
        reported = self.reported_sources.get(number) or EventSource()
        events = reported.events and self._from_engine(reported.events)
        replay = reported.replay and self._from_engine(reported.replay)
        if self._wiring.has_shared_listener and not addresses.is_wildcard(
            addresses.socket_host(reported.events or "") or ""
        ):
            events = None  # Given a plain host and port, the engine connects to us.
        if (
            spec.is_discovered
            and events
            and (spec.port_position is not None or min(self.reported_sources) > 0)
        ):
            # One setting for the whole pool cannot name this engine's ports, so its own word counts.
            return EventSource(events, replay)
        offset = position + (spec.port_position or 0) * len(numbers)
        if spec.events_listen:
            events = addresses.move_socket(spec.events_listen, port_offset=offset)
        elif spec.events:
            events = self._from_config(spec.events, offset)
        return EventSource(events, self._from_config(spec.replay, offset) if spec.replay else replay)

    def _from_config(self, url: str, offset: int) -> str:
        host = addresses.socket_host(url) or ""
        is_own = addresses.is_wildcard(host) or host == addresses.split(self._spec.address)[0]
        return addresses.move_socket(url, self._host if is_own else None, offset)

    def _from_engine(self, url: str) -> str:
        host = addresses.socket_host(url) or ""
        is_own = addresses.is_wildcard(host) or (
            addresses.is_loopback(host) and not addresses.is_loopback(self._host)
        )
        return addresses.move_socket(url, self._host if is_own else None)

    def _open(self, rank: Rank, source: EventSource) -> None:
        if rank.socket and source.events != rank.source.events:
            rank.socket.close()
            rank.socket = None
            rank.subscription.disconnected(-1)
        rank.source = source
        rank.subscription.use_replay(source.replay)
        if source.events and not rank.socket:
            try:
                rank.socket = self._wiring.sockets.open(
                    source.events, rank.subscription, listen=bool(self._spec.events_listen)
                )
            except ConfigError as error:
                if self.socket_error is None:
                    log.error(str(error), extra=fields(endpoint=self._spec.address))
                self.socket_error = error
