"""All that belongs to one endpoint, so that closing it drops everything."""

import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.adapter import EngineMetrics, RankWork, ServedName, Totals
from extproc.engines.choice import AdapterChoice, checks_model
from extproc.engines.engine import Engine
from extproc.engines.kv_batch import Batch
from extproc.fleet.audits import Audits
from extproc.fleet.counters import EndpointCounters
from extproc.fleet.health.signals import EJECTIONS, FAILED_CHECKS, Checked, Polled, Signal, State
from extproc.fleet.ranks import EventWiring, Rank, RankSet
from extproc.logs import fields, log
from scorer import Holder
from scorer.prompts import Model

_BLIND = (
    "endpoint is blind: it gets requests and sends no KV events, so its cache is only estimated; "
    "run `prefixroute doctor`"
)


class Version(NamedTuple):
    """The engines of a model that have one tokenizer and template."""

    label: str
    """The model's name. If the engines' ids are not ours, a digest of them follows."""
    model: Model


class Endpoint:
    """One HTTP address of an engine. It calls `changed` whenever that may alter where requests can go."""

    def __init__(
        self,
        spec: EndpointSpec,
        choice: AdapterChoice,
        wiring: EventWiring,
        changed: Callable[[], None],
        start_probe: Callable[["Endpoint", Rank, float], None],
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
        self._start_probe = start_probe
        self.names: list[ServedName] | None = None
        """Its model list, or None until it has given one."""
        self.model: Model | None = None
        self.counters = EndpointCounters()
        self.rank_set = RankSet(spec, wiring, self._decode, self.counters, changed)
        self.rank_set.remote_ranks_fix = self.engine.fixes.remote_ranks
        self.ranks = self.rank_set.by_number
        self.audits = Audits(self.address, self.counters, self.engine.fixes.no_cached_tokens)
        self.totals: Totals | None = None
        """The engine's counters at the last scrape."""
        self.context_tokens = sys.maxsize
        """The longest prompt and output that it takes."""
        self.pool_expects_events, self.pool_splits = True, False
        self.starts_by = 0.0
        """For one that has joined a running pool, until it is first up."""
        self.probe_answers: dict[str, list[int]] = {}
        self.tokenizer_differs = False
        self.own_version: Version | None = None
        """Where its tokenizer is not the configured one. The engine is then asked for each request's ids."""
        self.starts = 0
        """How often it has come up, or may have. What it has shown of its tokenizer holds for one run."""
        self.key_refusal: int | None = None
        """The status with which it refuses all our API keys, while it does."""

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
    def version(self) -> Version | None:
        return (self.own_version or Version(self.model.name, self.model)) if self.model else None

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
    def keeps_conversations(self) -> bool:
        """Whether it drains with a time that has not yet come."""
        return isinstance(self.spec.drain, datetime) and datetime.now(UTC) < self.spec.drain

    @property
    def needs_prefiller(self) -> bool:
        return self.spec.role == "decode" and self.engine.traits.has_fixed_roles

    @property
    def open_requests(self) -> float:
        """Its running and waiting requests, whoever sent them."""
        requests = self._router.loads.requests
        return float(sum([requests[rank.holder.slot] for rank in self.ranks.values()]))

    @property
    def availability(self) -> str:
        """`up`, `silent` or `down`, by its health check."""
        return FAILED_CHECKS.get(self.rank_set.last_check, "up")

    @property
    def is_up(self) -> bool:
        return self.rank_set.last_check is State.HEALTHY

    @property
    def is_down(self) -> bool:
        return self.availability == "down"

    @property
    def is_starting(self) -> bool:
        return time.monotonic() < self.starts_by

    @property
    def is_absent(self) -> bool:
        """Whether it is not there yet, or has been scaled away."""
        return not self.is_up and (self.is_starting or self.spec.is_stale)

    @property
    def state(self) -> str:
        """A drained engine may stop. But discovery also drains a pod that has failed, and that is down."""
        is_failing = self.availability != "up" and (self.spec.is_discovered or not self.spec.drain)
        if is_failing or not (self.ejection or self.spec.drain):
            return "starting" if self.is_starting else self.availability
        return "ejected" if self.ejection else "draining"

    @property
    def is_serving(self) -> bool:
        """Whether it is up, and some rank of it is not ejected."""
        return self.is_up and any(rank.health.state not in EJECTIONS for rank in self.ranks.values())

    @property
    def ejection(self) -> str | None:
        """Why it, or one of its ranks, is ejected."""
        return next(filter(None, (EJECTIONS.get(rank.health.state) for rank in self.ranks.values())), None)

    @property
    def is_blind(self) -> bool:
        watches = (rank.health.events for rank in self.ranks.values())
        return self.expects_events and any(each.is_unheard or each.is_unreached for each in watches)

    def has_stopped(self, holder: Holder) -> bool:
        """Whether to give up a prefill there. It may yet answer, which is a fixed decoder's only hope."""
        if holder.is_removed:
            return False  # It is no longer polled, and a pod that is shutting down finishes its requests.
        state = self.ranks[holder.rank].health.state
        is_sick = state in EJECTIONS or state in FAILED_CHECKS
        return state is State.DOWN if self.engine.traits.has_fixed_roles else is_sick

    def rank_position(self, holder: Holder) -> int | None:
        """A request names a rank by its position among those behind this port. With one rank it need not."""
        return sorted(self.ranks).index(holder.rank) if len(self.ranks) > 1 else None

    def rank_shown(self, holder: Holder) -> int | None:
        return holder.rank if len(self.ranks) > 1 else None

    def observe(self, signal: Signal, now: float, holder: Holder | None = None) -> None:
        """Tells the health of one rank, or of all, and does what follows from that."""
        if holder is None:
            for each in self.holders:
                self.observe(signal, now, each)
        elif not holder.is_removed:
            rank = self.ranks[holder.rank]
            health = rank.health
            state, max_requests = health.state, health.max_requests
            health.observe(signal, now)
            if health.state is not state or health.max_requests != max_requests:
                self._changed()
                self._note_ejection(rank, state)
            if rank.probe and not health.is_probing:
                rank.probe.cancel()
                rank.probe = None
            if health.wants_probe(now):
                self._start_probe(self, rank, now)

    def _note_ejection(self, rank: Rank, before: State) -> None:
        state, where = rank.health.state, {"endpoint": self.address, "rank": self.rank_shown(rank.holder)}
        if state in EJECTIONS and state is not before:
            # A fault of the whole engine counts once, and not for each rank.
            is_first = sum(each.health.state is state for each in self.ranks.values()) == 1
            self.counters.ejections[EJECTIONS[state]] += is_first
            log.warning("endpoint is ejected", extra=fields(**where, reason=EJECTIONS[state]))
        elif before in EJECTIONS and state not in EJECTIONS and self.is_up:
            log.info("endpoint is back in service", extra=fields(**where))

    def checked(self, state: State, cause: str | None = None, now: float = 0.0) -> None:
        """Takes the result of a health check."""
        if state is not self.rank_set.last_check:
            self.rank_set.last_check = state
            self.starts_by = 0 if self.is_up else self.starts_by
            self.observe(Checked(state), now)
            say = log.info if self.is_up else log.warning
            say(f"endpoint is {self.availability}", extra=fields(endpoint=self.address, cause=cause))

    def choose_estimates(self) -> None:
        """Has the router estimate the cache of each rank whose events do not reach it, or have other ids."""
        for rank in self.ranks.values():
            holder = rank.holder
            has_spoken = holder.block_size or self.expects_events
            is_heard = rank.stream.is_connected and has_spoken and not rank.health.events.is_unheard
            is_exact = is_heard and (self.own_version is not None or not self.tokenizer_differs)
            self._router.set_estimated(holder, self.engine.has_prefix_cache and not is_exact)
            if self.is_down and not holder.blocks:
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
        self.audits = Audits(self.address, self.counters, engine.fixes.no_cached_tokens)
        self.rank_set.remote_ranks_fix = engine.fixes.remote_ranks
        self.totals = None
        if engine.decode_events is not before.decode_events:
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

    def set_own_version(self, version: Version | None) -> None:
        if version != self.own_version:
            self.own_version = version
            self._changed()
            self.choose_estimates()

    def scraped(self, metrics: EngineMetrics, now: float) -> None:
        before, totals, was_blind = self.totals, metrics.totals, self.is_blind
        self.totals = totals or before
        self.rank_set.saw_in_metrics(metrics.reports)
        has_new_errors = bool(
            before and totals and totals.responses.get("5xx", 0) > before.responses.get("5xx", 0)
        )
        # An engine of one rank may number it otherwise than we do.
        is_matched = len(metrics.reports) == len(self.ranks)
        reported = sorted(metrics.reports) if is_matched else [-1] * len(self.ranks)
        for number, its_number in zip(sorted(self.ranks), reported, strict=True):
            rank = self.ranks[number]
            if report := metrics.reports.get(its_number):
                self._router.report(rank.holder, report, now)
            self.observe(self._polled(rank, metrics, its_number, has_new_errors), now, rank.holder)
        self.audits.add_counted(*self._counted_since(before), now)
        self.rank_set.settle()
        if self.is_blind and not was_blind:
            log.warning(self.rank_set.problem or _BLIND, extra=fields(endpoint=self.address))

    def _counted_since(self, before: Totals | None) -> tuple[int, int, int]:
        """The rise of its prompt tokens, hits and errors. What a decoder pulls counts on the prefiller."""
        if not before or not (totals := self.totals) or self.needs_prefiller:
            return 0, 0, 0
        is_decoder = self.pool_splits and self.spec.role != "prefill"
        pulled = totals.pulled_tokens - before.pulled_tokens if is_decoder else 0
        (prompt, cached), (prompt_before, cached_before) = totals.served, before.served
        return prompt - prompt_before - pulled, cached - cached_before - pulled, totals.errors - before.errors

    def _polled(self, rank: Rank, metrics: EngineMetrics, number: int, has_new_errors: bool) -> Polled:
        progress, work = metrics.progress.get(number), metrics.work.get(number)
        begun: object = work or progress
        # The totals of several ranks would let the working ones hide one that hangs.
        if (totals := metrics.totals) and len(self.ranks) == 1:
            progress = totals.processed_tokens
            begun = totals.prompt_tokens or progress  # With prefix caching off, the first stays at 0.
            work = work or RankWork(totals.prompt_tokens - totals.cached_tokens, totals.finished_requests)
        is_dialling = bool(rank.socket) and not rank.stream.is_connected and not self.spec.events_listen
        return Polled(
            rank.stream.received,
            metrics.reports.get(number),
            progress,
            begun,
            work,
            has_new_errors,
            metrics.is_asleep,
            is_dialling and self.expects_events,
        )

    def close(self) -> None:
        self.rank_set.close()

    def _decode(self, payload: bytes) -> Batch:
        """Its sockets may be open before its kind of engine is known."""
        return self.engine.decode_events(payload)
