"""All that belongs to one endpoint, so that closing it drops everything."""

import sys
from collections.abc import Callable
from enum import StrEnum

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.adapter import EngineMetrics, EventFormat, ServedName
from extproc.engines.choice import AdapterChoice, checks_model
from extproc.engines.engine import Engine
from extproc.engines.kv_batch import Batch
from extproc.fleet.audits import Audits
from extproc.fleet.counters import EndpointCounters
from extproc.fleet.ejection.standing import Standing
from extproc.fleet.ejection.symptoms import Symptoms
from extproc.fleet.ranks import EventWiring, RankSet
from extproc.logs import fields, log
from scorer import Holder
from scorer.prompts import Model


class Health(StrEnum):
    UP = "up"
    SILENT = "silent"
    """It has not answered in time. It may only be busy, so it is picked when no other is up."""
    DOWN = "down"


class Endpoint:
    """One HTTP address of an engine. It calls `changed` whenever that may alter where requests can go."""

    def __init__(
        self, spec: EndpointSpec, choice: AdapterChoice, wiring: EventWiring, changed: Callable[[], None]
    ) -> None:
        self.spec = spec
        self._choice = choice
        self.engine: Engine = choice.first()
        """It is replaced when the model list shows another kind of engine, so do not keep it."""
        self._next_engine: Engine | None = None
        self.address = spec.address
        self.target = spec.target or spec.address
        self._router = wiring.router
        self._changed = changed
        self.health = Health.SILENT if spec.target else Health.DOWN
        self.names: list[ServedName] | None = None
        """Its model list, or None until it has given one."""
        self.model: Model | None = None
        self.counters = EndpointCounters()
        self.rank_set = RankSet(spec, wiring, _PresentFormat(self), self.counters, changed)
        self.rank_set.remote_ranks_fix = self.engine.fixes.remote_ranks
        self.ranks = self.rank_set.by_number
        self.audits = Audits(self.address, self.engine.fixes.no_cached_tokens)
        self.symptoms = Symptoms()
        self.standing = Standing(changed)
        self.context_tokens = sys.maxsize
        """The longest prompt and output that it takes."""
        self.is_blind = False
        self._is_unheard = False
        self.pool_expects_events = True
        self.probe_answers: dict[str, list[int]] = {}
        self.tokenizer_differs = False

    @property
    def holders(self) -> list[Holder]:
        return [rank.holder for rank in self.ranks.values()]

    @property
    def base_name(self) -> str | None:
        """A name by which this engine knows its base model."""
        return next((name.id for name in self.names or () if name.parent is None), None)

    @property
    def reader(self) -> Model | None:
        """Its model, as this kind of engine renders and tokenizes for it."""
        return self.model and self.model.for_engine(self.engine.kind)

    @property
    def expects_events(self) -> bool:
        """Whether it is a fault if no events come."""
        stated = self.spec.expect_events
        return self.engine.has_prefix_cache and (self.pool_expects_events if stated is None else stated)

    @property
    def checks_model(self) -> bool:
        """Whether it is known to refuse a request for a model that it does not serve."""
        return checks_model(self._choice.stated if self.names is None else self.engine.kind)

    @property
    def needs_prefiller(self) -> bool:
        return self.spec.role == "decode" and self.engine.traits.has_fixed_roles

    @property
    def open_requests(self) -> float:
        """Its running and waiting requests, whoever sent them."""
        requests = self._router.loads.requests
        return float(sum([requests[rank.holder.slot] for rank in self.ranks.values()]))

    def rank_position(self, holder: Holder) -> int | None:
        """A request names a rank by its position among those behind this port. With one rank it need not."""
        return sorted(self.ranks).index(holder.rank) if len(self.ranks) > 1 else None

    def rank_shown(self, holder: Holder) -> int | None:
        return holder.rank if len(self.ranks) > 1 else None

    def set_health(self, health: Health, cause: str | None = None) -> None:
        if health is not self.health:
            self.health = health
            self._changed()
            say = log.info if health is Health.UP else log.warning
            say(f"endpoint is {health}", extra=fields(endpoint=self.address, cause=cause))

    def set_blind(self, is_unheard: bool) -> None:
        """Takes whether it gets requests and sends no events."""
        if is_unheard and self.expects_events and not self.is_blind:
            log.warning(
                "endpoint is blind: it gets requests and sends no KV events, so its cache is only estimated; "
                "run `prefixroute doctor`",
                extra=fields(endpoint=self.address),
            )
        self.is_blind = self.expects_events and (is_unheard or bool(self.rank_set.unreached))
        self._is_unheard = is_unheard
        self.rank_set.expects_events = self.expects_events

    def choose_estimates(self) -> None:
        """Has the router estimate the cache of each rank whose events do not reach it, or have other ids."""
        for rank in self.ranks.values():
            holder = rank.holder
            has_spoken = holder.block_size or self.expects_events
            is_heard = rank.stream.is_connected and has_spoken and not self._is_unheard
            is_exact = is_heard and not self.tokenizer_differs
            self._router.set_estimated(holder, self.engine.has_prefix_cache and not is_exact)
            if self.health is Health.DOWN and not holder.blocks:
                self._router.clear(holder)  # With no socket, nothing else tells that it has restarted.

    def identify(self, names: list[ServedName]) -> bool:
        """Takes the adapter for the engine that gave this model list. Returns whether that is a change.

        A change costs us the blocks. So where there are some to lose, two lists in a row must show it.
        """
        before, engine = self.engine, self._choice.for_names(names, self.engine)
        is_confirmed = type(engine) is type(self._next_engine)
        self._next_engine = None if engine is before else engine
        has_blocks = self.names is not None and any(holder.blocks for holder in self.holders)
        if engine is before or (has_blocks and not is_confirmed):
            return False
        self.engine, self._next_engine = engine, None
        self.audits = Audits(self.address, engine.fixes.no_cached_tokens)
        self.rank_set.remote_ranks_fix = engine.fixes.remote_ranks
        self.symptoms.totals = None
        if type(engine.events) is not type(before.events):
            for rank in self.ranks.values():
                rank.subscription.start_over("model_changed")
            self.rank_set.saw_sources({})
        self._changed()
        log.info("the kind of engine is known", extra=fields(endpoint=self.address, engine=engine.kind))
        return True

    async def learn_release(self, may_have_restarted: bool) -> None:
        """The release decides which engines can pair."""
        if await self.engine.learn_release(self.target, may_have_restarted):
            self._changed()

    def set_names(self, names: list[ServedName] | None, model: Model | None) -> None:
        if (names, model) != (self.names, self.model):
            self.names, self.model = names, model
            lengths = (name.max_model_len for name in names or () if name.max_model_len)
            self.context_tokens = max(lengths, default=sys.maxsize)
            self.rank_set.set_model(model.name if model else None)
            self._changed()

    def scraped(self, metrics: EngineMetrics, now: float) -> None:
        reports, before, load_before = metrics.reports, self.symptoms.totals, self.symptoms.reported_requests
        self.rank_set.saw_in_metrics(reports)
        # An engine of one rank may number it otherwise than we do.
        if len(reports) == len(self.ranks):
            for number, reported in zip(sorted(self.ranks), sorted(reports), strict=True):
                self._router.report(self.ranks[number].holder, reports[reported], now)
                if work := metrics.work.get(reported):
                    self.ranks[number].subscription.saw_work(*work)
        self.symptoms.scraped(metrics, now)
        if before and (after := metrics.totals):
            self.audits.add_counted(
                after.prompt_tokens - before.prompt_tokens,
                after.cached_tokens - before.cached_tokens,
                after.errors - before.errors,
            )
            load = max(self.symptoms.reported_requests, load_before)
            if after.rejections > before.rejections and load and not self.standing.is_throttled:
                self.standing.refused_at(load, now)

    def close(self) -> None:
        self.rank_set.close()


class _PresentFormat(EventFormat):
    """The event format of an endpoint's present engine. Its sockets may be open before its kind is known."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def decode_batch(self, payload: bytes) -> Batch:
        return self._endpoint.engine.events.decode_batch(payload)
