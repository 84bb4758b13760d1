"""Builds the steps of a request and their observers, as the config asks for them."""

from pathlib import Path

from extproc.config.schema import Config
from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from extproc.observers.audits import Auditor
from extproc.observers.counters import Counters
from extproc.observers.health import HealthSignals
from extproc.observers.misses import Misses
from extproc.observers.recorder import Recorder
from extproc.observers.shadow import Shadow
from extproc.observers.spans import DecisionSpans, open_spans
from extproc.observers.trace_file import TraceFile
from extproc.observers.versions import Versions
from extproc.pipeline.adapter_spread import AdapterSpread
from extproc.pipeline.constraints import StoredResponses
from extproc.pipeline.dispatch.calls import PASSED_ON_HEADERS, PrefillCalls
from extproc.pipeline.dispatch.direct import DirectDispatcher
from extproc.pipeline.dispatch.plain import Dispatcher
from extproc.pipeline.dispatch.sessions import EngineSessions
from extproc.pipeline.dispatch.token_ids import IdSender
from extproc.pipeline.outcomes import Observers
from extproc.pipeline.paths import PathCheck
from extproc.pipeline.read import Reader
from extproc.pipeline.route import Pipeline
from extproc.pipeline.schedule import Scheduler
from extproc.pipeline.screening import Screening
from extproc.proxy.body_budget import BodyBudget
from extproc.proxy.exchange import Handling, Sampler
from extproc.proxy.names import TRACE_HEADERS
from extproc.proxy.protocol import HEAD_HEADERS


class Assembly:
    def __init__(self, config: Config, fleet: Fleet, metrics: Metrics, budget: BodyBudget) -> None:
        self._spans = open_spans()
        self.trace = TraceFile(Path(config.record), metrics.trace_records) if config.record else None
        recorder = Recorder(self.trace, fleet.router.conversations) if self.trace else None
        spans = DecisionSpans(fleet, self._spans) if self._spans else None
        spread = AdapterSpread(fleet)
        self.sessions = EngineSessions(config, fleet)
        always = (
            self.sessions,
            Counters(fleet, metrics),
            HealthSignals(fleet),
            Auditor(fleet),
            Misses(fleet, recorder),
            Versions(metrics),
            spread,
        )
        observers = Observers(filter(None, (*always, recorder, spans)))

        self.reader = Reader(config, fleet)
        self.scheduler = Scheduler(config, fleet, observers, spread)
        self.prefill_calls = PrefillCalls(fleet, config.max_body_bytes)
        metrics.open_prefills.set_function(self.prefill_calls.__len__)
        is_direct = config.disaggregation == "direct"
        direct = DirectDispatcher(config, self.scheduler, self.prefill_calls, observers)
        self._ids = IdSender(config, fleet, budget.make_room)
        shadow = Shadow(fleet, metrics, observers)
        pipeline = Pipeline(
            fleet,
            config.deadline_seconds,
            PathCheck(config.paths),
            self.reader,
            StoredResponses(fleet),
            self.scheduler,
            self._ids,
            self.sessions,
            direct if is_direct else Dispatcher(config, observers),
            observers,
            shadow.watch,
        )

        headers, dropped = HEAD_HEADERS | TRACE_HEADERS | self.reader.headers, Screening(config).headers
        self.watching = Handling(
            pipeline.shadow, budget, headers, config.patience_seconds, lambda: fleet.catalog.needs_picks
        )
        self.steering = Handling(
            pipeline.route,
            budget,
            headers.union(dropped, PASSED_ON_HEADERS if is_direct else ()),
            config.patience_seconds,
            needs_every_body=lambda: is_direct or fleet.catalog.needs_picks or bool(fleet.catalog.rewrites),
            steers=True,
            dropped_headers=dropped,
            sampler=Sampler(config.audit_share),
            # Reading a response in full duplex ties it to us, so there it takes an explicit `audit_share`.
            audits_full_duplex="audit_share" in config.model_fields_set,
            adds_response_headers=config.response_headers,
        )

    def close(self) -> None:
        for part in (self.trace, self._spans, self._ids, self.reader):
            if part:
                part.close()
