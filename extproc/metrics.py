"""Prometheus metrics. Labels come from the config and from fixed sets, never from a request."""

import platform
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import cache
from importlib.metadata import version
from itertools import accumulate, chain, product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from prometheus_client import disable_created_metrics as _disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from extproc.discovery.endpoint_set import EndpointSet
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.fleet.tenant_counts import TTFT_BUCKETS, Labels, Rows, merged
from scorer import Reason, Router
from scorer.prompts.reuse.passes import render_counts
from scorer.queue import Exit

_PREFIX = "prefixroute_"
_BUCKETS = (
    *(0.000025, 0.00005, 0.0001, 0.00015, 0.0002, 0.0003, 0.0005, 0.00075),
    *(0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1),
)
_WAITS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300)
_REFUSALS = """
    no_endpoint overloaded body_too_large unreadable_body model_not_found path_not_served slow_upload
    unsplittable prefill_failed
"""
_STATES = ("up", "starting", "down", "silent", "ejected", "draining")
_TENANT_SUMS = {
    "requests": "Requests that were sent on.",
    "prompt_tokens": "Their prompt tokens.",
    "cached_tokens": "Their predicted hits, less what was evicted while they waited.",
    "held_requests": "Those that waited in our queue.",
    "wait_seconds": "The time that they waited there.",
}

_Reading = float | Mapping[str, float] | None
_Row = tuple[str, str, str | None, Callable[[Endpoint], _Reading]]


class Metrics:
    def __init__(
        self, fleet: Fleet, endpoint_set: EndpointSet, open_streams: Sized, body_bytes: Callable[[], float]
    ) -> None:
        _disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.registry.register(_FleetCollector(fleet, endpoint_set))
        ProcessCollector(namespace="prefixroute", registry=self.registry)
        Info(_PREFIX + "build", "The running release.", registry=self.registry).info(
            {"version": version("prefixroute"), "python": platform.python_version()}
        )
        self.unscored = self._counter("unscored_requests", "Requests routed without ids.", "reason", Reason)
        self.refused = self._counter(
            "refused_requests", "Requests that we refused.", "reason", _REFUSALS.split()
        )
        self.reloads = self._counter(
            "config_reloads", "Changes of the config file.", "result", ["ok", "failed"]
        )
        self.moved = self._counter("moved_bookings", "Requests that the proxy retried on another endpoint.")
        self.overload_pauses = self._counter("overload_pauses", "Times that we let Envoy balance alone.")
        self.slow_uploads = self._counter("slow_uploads", "Uploads whose memory another request needed.")
        self.stream_errors = self._counter("stream_errors", "ext_proc streams that a fault of ours ended.")
        streams = Gauge(_PREFIX + "open_streams", "Open ext_proc streams.", registry=self.registry)
        streams.set_function(open_streams.__len__)
        bodies = Gauge(_PREFIX + "body_bytes", "Request bodies held or asked for.", registry=self.registry)
        bodies.set_function(body_bytes)
        self.decision_seconds = self._histogram(
            "decision_seconds", "From the whole body to the answer, with the wait for the router."
        )
        exits = [*map(str, Exit), "left"]
        self.queue_exits = self._counter("queue_exits", "Held requests, by why they left.", "reason", exits)
        self.queue_wait_seconds = self._histogram(
            "queue_wait_seconds", "How long requests were held.", _WAITS
        )
        tokenize = self._histogram(
            "tokenize_seconds", "Parsing, rendering and tokenizing.", _BUCKETS, "model"
        )
        self.tokenize_seconds: Callable[[str], Histogram] = cache(tokenize.labels)
        for model in fleet.models.values():
            self.tokenize_seconds(model.name)
        self.shadow_requests = self._counter(
            "shadow_requests", "Scored requests in shadow mode.", "result", ["located", "not_located"]
        )
        self.trace_records = self._counter(
            "trace_records", "Records for the trace file.", "result", ["written", "dropped", "failed"]
        )
        self.splits = self._counter("splits", "Requests that were split, or why they were not.", "outcome")
        self.removed_transfer_params = self._counter(
            "removed_transfer_params", "Bodies from which a transfer, rank or priority was removed."
        )
        self.open_prefills = Gauge(
            _PREFIX + "open_prefills", "Our open calls to prefillers.", registry=self.registry
        )
        self.prefill_seconds = self._histogram(
            "prefill_seconds", "How long our calls to prefillers took.", _WAITS
        )
        by = "requested target version"
        self.by_version = (
            self._counter("version_requests", "Requests whose name has versions.", f"{by} reason"),
            self._counter("version_responses", "Their responses.", f"{by} status"),
            self._counter("version_tokens", "Their prompt tokens.", f"{by} count"),
            self._histogram("version_response_seconds", "From pick to end.", _WAITS, *by.split()),
        )

    def _counter(self, name: str, meaning: str, labels: str = "", values: Iterable[str] = ()) -> Counter:
        counter = Counter(_PREFIX + name, meaning, labels.split(), registry=self.registry)
        # A series that starts at 0 shows its first rise.
        for value in values:
            counter.labels(value)
        return counter

    def _histogram(
        self, name: str, meaning: str, le: tuple[float, ...] = _BUCKETS, *labels: str
    ) -> Histogram:
        return Histogram(_PREFIX + name, meaning, labels, buckets=le, registry=self.registry)


def _audited(name: str) -> Callable[[Endpoint], _Reading]:
    """An endpoint that was never audited has no such series, rather than a zero."""
    return lambda endpoint: endpoint.audits.tokens[name] if endpoint.audits.tokens["actual_prompt"] else None


def _state(endpoint: Endpoint) -> _Reading:
    state = endpoint.state
    return {each: each == state for each in _STATES}


def _waiting(router: Router, endpoint: Endpoint) -> _Reading:
    reports = [router.last_report(holder, time.monotonic()) for holder in endpoint.holders]
    return None if None in reports else sum(report.waiting for report in reports if report)


def _rows(router: Router) -> list[_Row]:
    """Lists each endpoint's metrics as (name, meaning, extra label, reading). A `_total` is a counter."""
    # fmt: off
    return [
        ("requests_total", "Requests routed: scored, or the reason why not.", "outcome",
         lambda e: e.counters.requests),
        ("prompt_tokens_total", "Prompt tokens of scored requests.", None,
         lambda e: e.counters.prompt_tokens),
        ("cached_tokens_total", "Tokens predicted to be cached on the picked endpoint.", None,
         lambda e: e.counters.cached_tokens),
        ("best_cached_tokens_total", "Tokens cached on the candidate with the longest match.", None,
         lambda e: e.counters.best_cached_tokens),
        ("expected_tokens_total", "Cached tokens, and those that requests just ahead are computing.", None,
         lambda e: e.counters.expected_tokens),
        ("best_expected_tokens_total", "The same on the candidate with the most.", None,
         lambda e: e.counters.best_expected_tokens),
        ("predicted_cached_tokens_total", "The expected tokens or, if more, the estimated ones.", None,
         lambda e: e.counters.predicted_tokens),
        ("engine_prompt_tokens_total", "Prompt tokens of all its clients, by the engine's count.", None,
         lambda e: e.audits.tokens["achieved_prompt"]),
        ("engine_cached_tokens_total", "Those of them that it found cached.", None,
         lambda e: e.audits.tokens["achieved_cached"]),
        ("endpoint_state", "1 for the state that it is in.", "state", _state),
        ("estimated_tokens_total", "Tokens that were probably cached, with no event to prove it.", "basis",
         lambda e: e.counters.estimated_tokens),
        ("endpoint_estimated", "1 while its cache is estimated from what we sent there.", None,
         lambda e: any(map(router.is_estimated, e.holders))),
        ("endpoint_up", "1 while the endpoint answers its health check.", None,
         lambda e: e.is_up),
        ("responses_total", "Responses whose status we saw.", "status", lambda e: e.counters.responses),
        ("engine_responses_total", "Responses to inference requests, by the engine's count.", "status",
         lambda e: e.totals and e.totals.responses),
        ("prefills_total", "Prompts that it was to compute for a decoder.", "result",
         lambda e: e.counters.prefills),
        ("pick_checks_total", "Sampled picks, by where their blocks turned up.", "result",
         lambda e: e.counters.pick_checks),
        ("endpoint_ejected", "1 while it is ejected.", None, lambda e: bool(e.ejection)),
        ("ejections_total", "Times that it was ejected.", "reason", lambda e: e.counters.ejections),
        ("endpoint_blind", "1 while it gets requests and sends no events.", None, lambda e: e.is_blind),
        ("endpoint_drifting", "1 while our tokens or our index are wrong.", None,
         lambda e: e.audits.is_drifting),
        ("endpoint_tokenizer_mismatch", "1 if its /tokenize gave other ids than ours.", None,
         lambda e: e.tokenizer_differs),
        ("token_ids_total", "Requests sent with our token ids, or why they were not.", "outcome",
         lambda e: e.counters.token_ids),
        ("token_id_checks_total", "Real requests whose ids were compared with the engine's.", "result",
         lambda e: e.counters.token_id_checks),
        ("in_flight_requests", "Requests booked here that have not ended.", None,
         lambda e: sum(map(router.running, e.holders))),
        ("queued_tokens", "Prompt tokens booked and not yet prefilled.", None,
         lambda e: sum(router.loads.own_queued_tokens(holder.slot) for holder in e.holders)),
        ("engine_waiting_requests", "The engine's own count of waiting requests.", None,
         lambda e: _waiting(router, e)),
        ("index_blocks", "Blocks in the index.", None, lambda e: sum(holder.blocks for holder in e.holders)),
        ("index_resets_total", "Times that the endpoint's blocks were forgotten.", "reason",
         lambda e: e.counters.resets),
        ("index_dropped_blocks_total", "Announced blocks that were left out.", "reason",
         lambda e: {"orphaned": e.counters.orphaned_blocks, "over_cap": e.counters.over_cap_blocks}),
        ("index_inferred_blocks_total", "Blocks proved cached by a later block.", None,
         lambda e: e.counters.inferred_blocks),
        ("events_total", "KV events received.", "type", lambda e: e.counters.events),
        ("event_gaps_total", "Gaps in the sequence numbers.", "outcome", lambda e: e.counters.gaps),
        ("event_lag_seconds", "Age of the last live batch, by the two clocks.", None,
         lambda e: e.counters.event_lag),
        ("replay_failures_total", "Replay requests with no answer.", None,
         lambda e: e.counters.replay_failures),
        ("audits_total", "Responses sampled for an audit.", "result", lambda e: e.audits.results),
        ("audit_predicted_prompt_tokens_total", "Prompt tokens of audited requests, by our count.", None,
         _audited("predicted_prompt")),
        ("audit_actual_prompt_tokens_total", "Prompt tokens of audited requests, by the engine's.", None,
         _audited("actual_prompt")),
        ("audit_predicted_cached_tokens_total", "Cached tokens of audited requests, by our count.", None,
         _audited("predicted_cached")),
        ("audit_actual_cached_tokens_total", "Cached tokens of audited requests, by the engine's.", None,
         _audited("actual_cached")),
        ("audit_estimate_tokens_total", "Tokens of audited requests whose hits were estimated.", "count",
         lambda e: e.audits.of_estimates),
    ]
    # fmt: on


def _family(name: str, meaning: str, labels: str, samples: Iterable[tuple[Labels, float]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(_PREFIX + name, meaning, labels=labels.split())
    for values, value in samples:
        family.add_metric(values, float(value))
    return family


def _samples(labels: Labels, reading: _Reading) -> list[tuple[Labels, float]]:
    if isinstance(reading, Mapping):
        return [((*labels, label), value) for label, value in reading.items()]
    return [] if reading is None else [(labels, reading)]


class _FleetCollector(Collector):
    def __init__(self, fleet: Fleet, endpoint_set: EndpointSet) -> None:
        self._fleet = fleet
        self._endpoint_set = endpoint_set
        self._rows = _rows(fleet.router)

    def collect(self) -> Iterator[Metric]:
        """Reads the fleet's live state, so each step must run on the event loop."""
        fleet = self._fleet
        for name, meaning, label, read in self._rows:
            samples = (
                _samples((e.model.name if e.model else "", e.address), read(e))
                for e in fleet.endpoints.values()
            )
            yield _family(name, meaning, f"model endpoint {label or ''}", chain.from_iterable(samples))
        for name, meaning, label, reading in self._of_router():
            yield _family(name, meaning, label, _samples((), reading))
        models = {each.name: render_counts(each.name) for each in fleet.models.values()}
        samples = (_samples((name,), counts) for name, counts in models.items())
        yield _family(
            "template_renders_total",
            "Long chats, by reuse of earlier turns.",
            "model outcome",
            chain(*samples),
        )
        samples = (
            _samples(labels, {str(cause): n for cause, n in by_cause.items()})
            for labels, by_cause in fleet.misses.totals.items()
        )
        yield _family(
            "uncached_tokens_total", "Uncached prompt tokens.", "model tenant cause", chain(*samples)
        )
        rows = fleet.tenants.totals()
        for labels in product(models, (*fleet.tenants.names, "other"), "0"):
            rows[labels]["requests"] += 0  # A series that starts at 0 shows its first rise.
        yield from _of_tenants(rows)

    def _of_router(self) -> list[tuple[str, str, str, _Reading]]:
        fleet, models = self._fleet, self._fleet.models.values()
        # fmt: off
        return [
            ("index_max_blocks", "The cap on the index.", "", fleet.router.index.max_blocks),
            ("picks_not_followed", "1 while requests often go elsewhere than we pick.", "",
             fleet.pick_checks.are_ignored),
            ("stray_event_batches_total", "Batches from engines outside the pool.", "",
             fleet.senders.stray_batches),
            ("shadow", "1 in shadow mode.", "", fleet.is_shadow),
            ("config_last_reload_successful", "0 while the file is broken.", "", not fleet.reload_error),
            ("serving_endpoints", "Endpoints that are up and not ejected.", "model", fleet.serving()),
            ("queue_off", "1 while Envoy's bootstrap keeps the queue off.", "", fleet.is_queue_disarmed),
            ("queue_requests", "Requests that the router holds.", "", len(fleet.queue)),
            ("queue_bytes", "The size of their bodies.", "", fleet.queue.bytes),
            ("saturation", "The share of engines with no room.", "model",
             {each.name: fleet.saturation(each.name) for each in models}),
            ("token_ids_stopped", "1 once an engine had other ids for a request.", "model",
             {each.name: each in fleet.tokenizer_check.stopped for each in models}),
            ("discovery_errors_total", "Failed look-ups.", "source", self._endpoint_set.errors),
        ]
        # fmt: on


def _of_tenants(rows: Rows) -> Iterator[Metric]:
    names = "model tenant priority"
    for name, meaning in _TENANT_SUMS.items():
        yield _family(
            f"tenant_{name}_total", meaning, names, ((each, row[name]) for each, row in rows.items())
        )
    refused = (
        ((*labels, reason), row["refused", reason])
        for labels, row in rows.items()
        for reason in _REFUSALS.split()
        if ("refused", reason) in row or reason in ("no_endpoint", "overloaded")
    )
    yield _family("tenant_refused_requests_total", "Requests that we refused.", f"{names} reason", refused)
    ttft = HistogramMetricFamily(
        _PREFIX + "ttft_seconds", "From a request's arrival to its first token.", labels=["model", "tenant"]
    )
    for labels, row in merged([rows], by=lambda labels: labels[:2]).items():
        counts = accumulate(row[position] for position in range(len(TTFT_BUCKETS)))
        ttft.add_metric(
            labels, list(zip(map(floatToGoString, TTFT_BUCKETS), counts, strict=True)), row["ttft_seconds"]
        )
    yield ttft
