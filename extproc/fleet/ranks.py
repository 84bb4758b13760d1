"""The data-parallel ranks behind one endpoint. Each has a KV cache and event sockets of its own."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from extproc import addresses
from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.adapter import EventFormat, EventSource
from extproc.errors import ConfigError
from extproc.events.counters import EventCounters
from extproc.events.sockets import EventSocket, EventSockets
from extproc.events.stream import EventStream
from extproc.events.subscription import Subscription
from extproc.logs import fields, log
from scorer import Holder, Router


@dataclass(frozen=True, slots=True)
class EventWiring:
    """What the ranks of all endpoints share."""

    router: Router
    sockets: EventSockets
    has_shared_listener: bool


@dataclass(slots=True)
class Rank:
    holder: Holder
    subscription: Subscription
    source: EventSource = EventSource()  # noqa: RUF009 (it is frozen)
    socket: EventSocket | None = None

    @property
    def stream(self) -> EventStream:
        return self.subscription.stream


class RankSet:
    """Keeps an endpoint's ranks and sockets in line with the config and with what the engine reports."""

    def __init__(
        self,
        spec: EndpointSpec,
        wiring: EventWiring,
        event_format: EventFormat,
        counters: EventCounters,
        changed: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._wiring = wiring
        self._format = event_format
        self._counters = counters
        self._changed = changed
        self._host = addresses.split(spec.target or spec.address)[0]
        self._model: str | None = None
        self.by_number: dict[int, Rank] = {}
        self.reported_sources: Mapping[int, EventSource] = {}
        """The sockets as the engine names them."""
        self.may_have_restarted = True
        self.socket_error: ConfigError | None = None

    def set_model(self, model: str | None) -> None:
        self._model = model
        for rank in self.by_number.values():
            self._wiring.router.set_model(rank.holder, model)

    def saw_in_metrics(self, numbers: Iterable[int]) -> None:
        """Takes the ranks from the engine's metrics, where nothing else names them."""
        numbers = list(numbers)
        if len(numbers) > len(self.by_number) and not self.reported_sources and not self._spec.ranks:
            self.subscribe(numbers)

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
                self._open(self.by_number[number], self._source(number, position))

    def close(self) -> None:
        for number in list(self.by_number):
            self._drop(number)

    def _add(self, number: int) -> None:
        router = self._wiring.router
        holder = router.add_holder(self._spec.address, self._model, number)
        stream = EventStream(router, holder, self._counters, self._format, self._restarted)
        subscription = Subscription(stream, self._counters, self._format, self._wiring.sockets.context)
        self.by_number[number] = Rank(holder, subscription)
        self._changed()

    def _drop(self, number: int) -> None:
        rank = self.by_number.pop(number)
        if rank.socket:
            rank.socket.close()
        rank.subscription.close()
        self._wiring.router.remove_holder(rank.holder)
        self._changed()

    def _restarted(self) -> None:
        self.may_have_restarted = True

    def _source(self, number: int, position: int) -> EventSource:
        spec = self._spec
        reported = self.reported_sources.get(number) or EventSource()
        events = reported.events and self._from_engine(reported.events)
        if spec.events_listen:
            events = addresses.move_socket(spec.events_listen, port_offset=position)
        elif spec.events:
            events = self._from_config(spec.events, position)
        elif self._wiring.has_shared_listener and not addresses.is_wildcard(
            addresses.socket_host(reported.events or "") or ""
        ):
            events = None  # Given a plain host and port, the engine connects to us.
        if spec.replay:
            return EventSource(events, self._from_config(spec.replay, position))
        return EventSource(events, reported.replay and self._from_engine(reported.replay))

    def _from_config(self, url: str, position: int) -> str:
        host = addresses.socket_host(url) or ""
        is_own = addresses.is_wildcard(host) or host == addresses.split(self._spec.address)[0]
        return addresses.move_socket(url, self._host if is_own else None, position)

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
