"""All that belongs to one endpoint, so that closing it drops everything."""

import sys
from collections.abc import Callable
from enum import StrEnum

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.adapter import EngineAdapter, EngineMetrics, ServedName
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
        self, spec: EndpointSpec, engine: EngineAdapter, wiring: EventWiring, changed: Callable[[], None]
    ) -> None:
        self.spec = spec
        self.engine = engine
        self.address = spec.address
        self.target = spec.target or spec.address
        self._router = wiring.router
        self._changed = changed
        self.health = Health.SILENT if spec.target else Health.DOWN
        self.names: list[ServedName] | None = None
        """Its model list, or None until it has given one."""
        self.model: Model | None = None
        self.counters = EndpointCounters()
        self.rank_set = RankSet(spec, wiring, engine.events, self.counters, changed)
        self.ranks = self.rank_set.by_number
        self.audits = Audits(self.address, engine.fixes.no_cached_tokens)
        self.symptoms = Symptoms()
        self.standing = Standing(changed)
        self.context_tokens = sys.maxsize
        """The longest prompt and output that it takes."""
        self.is_blind = False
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
