"""The endpoints of the pool, and the router that knows their caches and loads."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from cachetools import FIFOCache

from extproc.config.schema import Config, Rewrites
from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.calls import Connections
from extproc.engines.choice import HEALTH_PATH, AdapterChoice, proxy_health_path
from extproc.engines.engine import Engine
from extproc.errors import ConfigError
from extproc.events.sockets import EventSocket, EventSockets
from extproc.fleet.catalog import Catalog
from extproc.fleet.eligibility import Eligibility, Need
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.health.signals import Pardoned, Sent
from extproc.fleet.listed_models import listed_models
from extproc.fleet.pick_checks import PickChecks
from extproc.fleet.poller import Poller, PollTurns
from extproc.fleet.prober import Prober
from extproc.fleet.ranks import EventWiring, Rank
from extproc.fleet.shared_listener import SharedListener
from extproc.fleet.tenant_counts import TenantCounts
from extproc.fleet.tokenizer_check import TokenizerCheck
from extproc.fleet.weights import Shares
from extproc.logs import fields, log
from scorer import BlockIndex, Holder, Router
from scorer.misses import Cause, MissCounter
from scorer.prompts import Model, ModelError
from scorer.queue import Queue

_CONNECT_SECONDS = 1.0
_WARM_UP_SECONDS = 60.0
_UPKEEP_SECONDS = 0.5
_MAX_ADAPTERS = 4096
_MAX_RETRIED = 1024
# An engine that joins has this long to load its model before it counts as down.
_START_SECONDS = 900
# Any client can name an unknown model, so fresh lists are fetched no faster than this.
_REFRESH_PAUSE_SECONDS, _LISTS_PER_SECOND = 0.5, 64


def load_models(config: Config, loaded: Iterable[Model] = ()) -> dict[str, Model]:
    """Returns the models by each of their configured names and aliases. It reuses any that is `loaded`."""
    models: dict[str, Model] = {}
    for entry in config.models:
        try:
            settings = entry.settings()
            model = next((each for each in loaded if each.settings == settings), None) or Model.load(settings)
        except ModelError as error:
            raise ConfigError(str(error)) from None
        models |= dict.fromkeys((entry.name, *entry.aliases), model)
    return models


class Members(NamedTuple):
    """The engines, as the shipped Envoy must know them."""

    targets: list[str]
    unchecked: frozenset[str]
    """Envoy must not check these, since it would call their slow `/health`."""
    takes_unpicked: frozenset[str]
    """Envoy may send these a request for which we have picked no engine."""


class Fleet:
    def __init__(
        self, config: Config, models: Mapping[str, Model], is_deciding: Callable[[], bool] = lambda: False
    ) -> None:
        """A backlog of events waits while `is_deciding` says that a request needs the event loop."""
        self.models = dict(models)
        self.misses = MissCounter(config.tenants)
        self.tenants = TenantCounts(config)
        self.reload_error: str | None = None
        """Why the config file was not applied, until it is repaired."""
        self.proxy_without_time = ""
        """`envoy` or `gateway`, if the last request's proxy would not have let us hold it."""
        self.shares = Shares()
        index = BlockIndex(
            max_blocks=config.max_index_blocks,
            tier_weights=config.tier_weights,
            shared_tiers=config.shared_tiers,
        )
        self.router = Router(index)
        self.queue = Queue(self.router, config.queue.limits())
        self._has_synced = False
        self.endpoints: dict[str, Endpoint] = {}
        self.connections = Connections(config)
        self._stated_kind, self._splits = config.engine, config.disaggregation is not None
        self._proxy_health_path = proxy_health_path(config)
        self._default_engine = AdapterChoice(self.connections.calls_for("both"), config.engine).first()
        self.sockets = EventSockets(is_deciding)
        self.senders = SharedListener(self.endpoints)
        self.tokenizer_check = TokenizerCheck(self.endpoints)
        self.prober = Prober(self.endpoints, self.router)
        self._retried: FIFOCache[int, frozenset[Rank]] = FIFOCache(_MAX_RETRIED)
        self.pick_checks = PickChecks(self.router.index)
        self._adapters: FIFOCache[str, tuple[Model, str]] = FIFOCache(_MAX_ADAPTERS)
        self._refresh: asyncio.Future[list[None]] | None = None
        self._refresh_from = 0.0
        self._loading = asyncio.Lock()
        self._wiring = EventWiring(self.router, self.sockets, bool(config.events_listen))
        self._listen_on = config.events_listen
        self._listeners: list[EventSocket] = []
        self._poll_turns = PollTurns(is_deciding)
        self._pollers: dict[str, Poller] = {}
        self._catalog: Catalog | None = None
        self._eligibility: Eligibility | None = None
        self._cluster_rewrites: Rewrites = {}
        self.is_shadow = config.shadow
        self.set_switches(config)

    @property
    def engine(self) -> Engine:
        """The adapter for what concerns no one endpoint. In a mixed pool it is that of the default kind."""
        return self.catalog.only_engine or self._default_engine

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            self._remember_adapters()
            rewrites = {} if self.is_shadow else {**self._cluster_rewrites, **self._rewrites}
            self._catalog = Catalog(self.models, self.endpoints.values(), self._adapters, rewrites)
        return self._catalog

    @property
    def eligibility(self) -> Eligibility:
        if self._eligibility is None:
            self._eligibility = Eligibility(self.catalog)
        return self._eligibility

    @property
    def is_queue_disarmed(self) -> bool:
        """Whether the config has the queue on, and the shipped Envoy has a bootstrap that keeps it off."""
        return self.proxy_without_time == "envoy" and self.queue.limits.longest_wait_s > 0

    def serving(self) -> dict[str, int]:
        """For each model, how many of its endpoints are up and not ejected."""
        live = [each.model.name for each in self.endpoints.values() if each.model and each.is_serving]
        return {model.name: live.count(model.name) for model in self.models.values()}

    def endpoint_at(self, target: str) -> Endpoint | None:
        return next((each for each in self.endpoints.values() if each.target == target), None)

    def members(self) -> Members:
        listed = [
            each for each in self.endpoints.values() if each.spec.target and each.spec.role != "prefill"
        ]
        # A drained one stays a member, since we pick it when no other is left.
        balanced = [each for each in listed if not each.spec.drain] or listed
        is_checked = self._proxy_health_path == HEALTH_PATH
        return Members(
            sorted(each.target for each in listed),
            frozenset(
                each.target for each in listed if is_checked and each.engine.health_path != HEALTH_PATH
            ),
            frozenset(each.target for each in balanced if not self.catalog.may_answer_for_another(each)),
        )

    def set_switches(self, config: Config) -> None:
        if config.shadow != self.is_shadow:
            # They describe the routing that has just ended.
            self.misses.findings.forget(Cause.ELSEWHERE)
        self.is_shadow = config.shadow
        self._rewrites = config.weights_by_name
        self._changed()
        if config.shadow and (self._rewrites or self._cluster_rewrites):
            log.warning("shadow mode rewrites no name, so the engines must serve the names that clients send")
        self._expects_events, self._names_models = config.expect_events, bool(config.models)
        self.tokenizer_check.sends_ids = config.send_token_ids and not config.shadow
        if not config.send_token_ids:
            self.tokenizer_check.stopped.clear()
        # Ejection sends probes, and shadow mode leaves the engines alone.
        self.prober.is_enabled = config.ejection and not config.shadow
        for endpoint in self.endpoints.values():
            endpoint.pool_expects_events = config.expect_events
            if not self.prober.is_enabled:
                endpoint.observe(Pardoned(), time.monotonic())

    def set_cluster_rewrites(self, rewrites: Rewrites) -> None:
        """Takes those of Kubernetes. For a name that the config rewrites too, the config wins."""
        if rewrites != self._cluster_rewrites:
            self._cluster_rewrites = rewrites
            self._changed()

    def sent(self, endpoint: Endpoint, holder: Holder, sent: Sent, now: float) -> None:
        endpoint.observe(sent, now, holder)
        rank = endpoint.ranks.get(holder.rank)
        if rank and sent.prompt is not None and rank.health.is_retried(sent.prompt):
            self._retried[sent.prompt] = self._retried.get(sent.prompt, frozenset()) | {rank}

    def given_up_on(self, prompt: int | None) -> frozenset[Rank]:
        """The ranks on which a client has twice waited in vain for this prompt."""
        if prompt is None or prompt not in self._retried:
            return frozenset()
        return frozenset(rank for rank in self._retried[prompt] if rank.health.failed_tries(prompt) > 1)

    def can_serve(self, now: float) -> bool:
        """Whether some engine would serve a request, or keep it until its pause ends."""
        holders = self.eligibility.of(Need(""), now).candidates.holders
        endpoints = {self.catalog.endpoint_of[holder] for holder in holders}
        # One that has never given its model list is still starting.
        return any(
            not each.is_down or (each.names and each.engine.is_unready_in_pauses) for each in endpoints
        )

    def set_models(self, models: Mapping[str, Model]) -> None:
        self.models.clear()
        self.models.update(models)
        self._adapters.clear()
        for address, endpoint in self.endpoints.items():
            self._pollers[address].match_model(endpoint.names)
        self._changed()

    def is_empty(self, need: Need) -> bool:
        """Whether a request should wait for its model's first engine, so that an autoscaler sees it.

        Engines that are listed and down are a fault, of which a client learns at once. Within a subset, only
        the proxy could add an engine.
        """

        def present() -> Iterable[Endpoint]:
            there = (each for each in self.endpoints.values() if not each.is_absent)
            return (each for each in there if self.catalog.could_serve(each, need.name))

        return need.subset is None and not any(
            not each.needs_prefiller or any(other.spec.role == "prefill" for other in present())
            for each in present()
            if each.spec.role != "prefill"
        )

    def saturation(self, name: str) -> float:
        """The share of a model's eligible ranks that have no room. An empty name stands for all models."""
        return self.queue.saturation(self.eligibility.of(Need(name)).candidates.holders, time.monotonic())

    def refresh_names(self) -> asyncio.Future[list[None]] | None:
        """Asks the engines for their model lists, unless we just did. Returns the asking while it lasts."""
        if self._refresh and not self._refresh.done():
            return self._refresh
        now = time.monotonic()
        if now < self._refresh_from:
            return None
        self._refresh_from = now + max(_REFRESH_PAUSE_SECONDS, len(self.endpoints) / _LISTS_PER_SECOND)
        live = [address for address, each in self.endpoints.items() if each.is_up]
        self._refresh = asyncio.gather(*(self._pollers[address].learn_names() for address in live))
        return self._refresh

    async def keep_up(self) -> None:
        """Does what is due also while no request comes. It runs until it is cancelled."""
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            now = time.monotonic()
            self.router.expire(now)
            self.pick_checks.check(now)
            self.tenants.turn(now)
            for endpoint in self.endpoints.values():
                endpoint.choose_estimates()

    async def follow_listed_models(self) -> None:
        """A tokenizer takes seconds to load, so this is no part of `keep_up`."""
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            await self._take_listed_models()

    async def _take_listed_models(self) -> None:
        async with self._loading:
            if self._names_models:
                return
            models = await listed_models(self.endpoints.values(), self.models)
            # A reload may have named the models meanwhile.
            if models != self.models and not self._names_models:
                self.set_models(models)

    def listen(self) -> None:
        """Opens the shared event sockets. Call it after the first sync, whose errors it also raises."""
        for endpoint in self.endpoints.values():
            if endpoint.rank_set.socket_error:
                raise endpoint.rank_set.socket_error
        for url in self._listen_on:
            self._listeners.append(self.sockets.open(url, self.senders, listen=True))

    def sync(self, specs: list[EndpointSpec]) -> None:
        """Follows the list. One that is another engine now, or has other sockets, starts empty."""
        wanted = {spec.address: spec for spec in specs}
        gone = [address for address, each in self.endpoints.items() if wanted.get(address) != each.spec]
        for address in gone:
            self._pollers.pop(address).close()
            self.endpoints.pop(address).close()
            log.info("endpoint removed", extra=fields(endpoint=address))
        new = [spec for spec in specs if spec.address not in self.endpoints]
        for spec in new:
            self._add(spec)
        for spec in specs:
            endpoint = self.endpoints[spec.address]
            before, endpoint.spec = endpoint.spec, spec
            if (before.drain, before.weight) != (spec.drain, spec.weight):
                self._changed()
            if before.drain != spec.drain:
                log.info(
                    "endpoint drains" if spec.drain else "endpoint is open",
                    extra=fields(endpoint=spec.address),
                )
        self._has_synced = True
        if gone or new:
            self.senders.refresh()

    async def warm_up(self) -> None:
        """Returns once the engines that are up have been asked, subscribed to and replayed."""
        started = time.monotonic()
        asked_at = None
        while time.monotonic() - started < _WARM_UP_SECONDS:
            await self._take_listed_models()
            if all(poller.is_settled for poller in self._pollers.values()):
                asked_at = asked_at or time.monotonic()
                live = [each for each in self.endpoints.values() if each.is_up]
                ranks = [rank for endpoint in live for rank in endpoint.ranks.values()]
                connecting = any(rank.socket and not rank.stream.is_connected for rank in ranks)
                if not any(rank.stream.catch_up for rank in ranks) and (
                    not connecting or time.monotonic() - asked_at > _CONNECT_SECONDS
                ):
                    return
            await asyncio.sleep(0.02)
        log.warning("turning ready before every engine's replay has ended")

    async def close(self) -> None:
        self.tokenizer_check.close()
        for poller in self._pollers.values():
            poller.close()
        if self._refresh:
            self._refresh.cancel()
        for endpoint in self.endpoints.values():
            endpoint.close()
        for listener in self._listeners:
            listener.close()
        await self.connections.close()
        # Lets cancelled replays close their sockets.
        await asyncio.sleep(0)
        self.sockets.close()

    def _add(self, spec: EndpointSpec) -> None:
        choice = AdapterChoice(self.connections.calls_for(spec.role), spec.engine or self._stated_kind)
        endpoint = Endpoint(spec, choice, self._wiring, self._changed, self.prober.start)
        poller = Poller(
            endpoint, self.endpoints, self.models, self.tokenizer_check, self.prober, self._poll_turns
        )
        poller.match_model(None)
        endpoint.pool_expects_events, endpoint.pool_splits = self._expects_events, self._splits
        endpoint.starts_by = time.monotonic() + _START_SECONDS if self._has_synced else 0
        endpoint.rank_set.subscribe()
        endpoint.choose_estimates()
        self.endpoints[spec.address], self._pollers[spec.address] = endpoint, poller
        self._changed()

    def _remember_adapters(self) -> None:
        for endpoint in self.endpoints.values():
            if model := endpoint.model:
                adapters = (name for name in endpoint.names or () if name.parent)
                self._adapters.update(
                    {endpoint.engine.request_name(each): (model, each.id) for each in adapters}
                )

    def _changed(self) -> None:
        self._catalog = self._eligibility = None
