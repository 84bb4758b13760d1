"""All that belongs to one endpoint, so that closing it drops everything."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from extproc import addresses
from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.vllm.api import EventSource, ServedName
from extproc.errors import ConfigError
from extproc.events.sockets import EventSocket, EventSockets
from extproc.events.stream import EventStream
from extproc.fleet.audits import Audits
from extproc.fleet.counters import EndpointCounters
from extproc.logs import fields, log
from scorer import Holder, Router
from scorer.load import EngineReport
from scorer.prompts import Model

_REPORT_LIFE_SECONDS = 10.0


class Health(StrEnum):
    UP = "up"
    SILENT = "silent"
    """Has not answered in time. It may only be busy, so it is picked when no other is up."""
    DOWN = "down"


@dataclass(slots=True)
class Rank:
    holder: Holder
    stream: EventStream
    source: EventSource = EventSource(None, None)  # noqa: RUF009 (frozen)
    socket: EventSocket | None = None
    report: EngineReport | None = None
    reported_at: float = 0.0

    @property
    def waiting(self) -> int | None:
        """The engine's own count, while it is fresh."""
        is_fresh = time.monotonic() - self.reported_at < _REPORT_LIFE_SECONDS
        return self.report.waiting if self.report and is_fresh else None


class Endpoint:
    def __init__(
        self,
        spec: EndpointSpec,
        router: Router,
        sockets: EventSockets,
        has_shared_listener: bool,
        changed: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.address = spec.address
        self.target = spec.target or spec.address
        self._router = router
        self._sockets = sockets
        self._has_shared_listener = has_shared_listener
        self._changed = changed
        self.health = Health.SILENT if spec.target else Health.DOWN
        self.names: list[ServedName] | None = None
        self.model: Model | None = None
        self.ranks: dict[int, Rank] = {}
        self.counters = EndpointCounters()
        self.audits = Audits(self.address)
        self.may_have_restarted = True
        self.is_blind = False
        self.probe_answers: dict[str, list[int]] = {}
        self.tokenizer_differs = False
        self.event_sources: Mapping[int, EventSource] = {}
        self.socket_error: ConfigError | None = None

    @property
    def holders(self) -> list[Holder]:
        return [rank.holder for rank in self.ranks.values()]

    @property
    def base_name(self) -> str | None:
        """A name by which this engine knows its base model."""
        return next((name.id for name in self.names or () if name.parent is None), None)

    def rank_header(self, holder: Holder) -> int | None:
        """vLLM counts the header among the ranks behind this port, which need not start at 0."""
        return sorted(self.ranks).index(holder.rank) if len(self.ranks) > 1 else None

    def set_health(self, health: Health, cause: str | None = None) -> None:
        if health is not self.health:
            self.health = health
            self._changed()
            say = log.info if health is Health.UP else log.warning
            say(f"endpoint is {health}", extra=fields(endpoint=self.address, cause=cause))

    def set_names(self, names: list[ServedName] | None, model: Model | None) -> None:
        if (names, model) != (self.names, self.model):
            self.names, self.model = names, model
            for holder in self.holders:
                self._router.index.set_model(holder, model.name if model else None)
            self._changed()

    def set_reports(self, reports: Mapping[int, EngineReport], now: float) -> None:
        if len(reports) > len(self.ranks) and not self.event_sources and not self.spec.ranks:
            self.subscribe(reports)
        # An engine of one rank may number it otherwise than we do.
        if len(reports) == len(self.ranks):
            for number, reported in zip(sorted(self.ranks), sorted(reports), strict=True):
                rank = self.ranks[number]
                rank.report, rank.reported_at = reports[reported], now
                self._router.report(rank.holder, rank.report, now)

    def subscribe(self, numbers: Iterable[int] = ()) -> None:
        """Brings ranks and sockets in line with the config and what the engine has told."""
        if self.spec.ranks:
            numbers = range(self.spec.ranks)
        elif len(self.event_sources) > 1 or (self.event_sources and not self._has_own_socket):
            numbers = self.event_sources
        wanted = sorted(numbers or self.ranks or [0])
        for number in self.ranks.keys() - wanted:
            self._drop_rank(number)
        for position, number in enumerate(wanted):
            if number not in self.ranks:
                holder = self._router.add_holder(
                    self.address, self.model.name if self.model else None, number
                )
                stream = EventStream(
                    self._router, holder, self.counters, self._sockets.context, self._restarted
                )
                self.ranks[number] = Rank(holder, stream)
                self._changed()
            if self.spec.target:
                self._open(self.ranks[number], self._source(number, position))

    def close(self) -> None:
        for number in list(self.ranks):
            self._drop_rank(number)

    @property
    def _has_own_socket(self) -> bool:
        return bool(self.spec.events or self.spec.events_listen)

    def _restarted(self) -> None:
        self.may_have_restarted = True

    def _source(self, number: int, position: int) -> EventSource:
        spec = self.spec
        told = self.event_sources.get(number) or EventSource(None, None)
        events = told.events and self._as_told(told.events)
        if spec.events_listen:
            events = addresses.move_socket(spec.events_listen, port_offset=position)
        elif spec.events:
            events = self._as_written(spec.events, position)
        elif self._has_shared_listener and not addresses.is_wildcard(
            addresses.socket_host(told.events or "") or ""
        ):
            events = None  # A plain host and port is where the engine connects to: us.
        if spec.replay:
            return EventSource(events, self._as_written(spec.replay, position))
        return EventSource(events, told.replay and self._as_told(told.replay))

    def _as_written(self, url: str, position: int) -> str:
        host = addresses.socket_host(url) or ""
        is_own = addresses.is_wildcard(host) or host == addresses.split(self.address)[0]
        return addresses.move_socket(url, addresses.split(self.target)[0] if is_own else None, position)

    def _as_told(self, url: str) -> str:
        host, own = addresses.socket_host(url) or "", addresses.split(self.target)[0]
        is_own = addresses.is_wildcard(host) or (
            addresses.is_loopback(host) and not addresses.is_loopback(own)
        )
        return addresses.move_socket(url, own if is_own else None)

    def _open(self, rank: Rank, source: EventSource) -> None:
        if rank.socket and source.events != rank.source.events:
            rank.socket.close()
            rank.socket = None
            rank.stream.disconnected(-1)
        rank.source = source
        rank.stream.use_replay(source.replay)
        if source.events and not rank.socket:
            try:
                rank.socket = self._sockets.open(
                    source.events, rank.stream, listen=bool(self.spec.events_listen)
                )
            except ConfigError as error:
                if self.socket_error is None:
                    log.error(str(error), extra=fields(endpoint=self.address))
                self.socket_error = error

    def _drop_rank(self, number: int) -> None:
        rank = self.ranks.pop(number)
        if rank.socket:
            rank.socket.close()
        rank.stream.close()
        self._router.remove_holder(rank.holder)
        self._changed()
