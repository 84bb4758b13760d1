"""An OpenTelemetry span for each routing decision, set up by the usual `OTEL_*` variables.

The packages are the extra `otel`. They are imported only when the variables ask for traces.
"""

import logging
import os
import threading
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING

from extproc.fleet.fleet import Fleet
from extproc.logs import fields, log
from extproc.observers.counters import details_of
from extproc.pipeline.outcomes import NotPlanned, Planned, Previewed
from extproc.pipeline.request import Request
from scorer import Decision

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_SPAN_NAME = "prefixroute.decision"
_MAX_ATTRIBUTE_CHARACTERS = 256
_CLOSE_SECONDS = 2
_LOG_EVERY_SECONDS = 60


def open_spans() -> "Spans | None":
    """Returns None if traces are off. A fault in their setup is logged, and never stops the router."""
    endpoint = _otlp_setting("ENDPOINT")
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or ("otlp" if endpoint else "none")
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    try:
        return Spans(_open_exporter(exporter, endpoint))
    except ImportError:
        log.warning(
            "the OTEL_* variables ask for traces, but the extra `otel` is missing, so no spans are sent; "
            "run pip install 'prefixroute[otel]'"
        )
    except (ValueError, OSError) as error:
        log.warning("no spans are sent; correct the OTEL_* variables", extra=fields(cause=error))
    return None


class Spans:
    """Puts spans in a bounded queue, which a thread exports. A full queue drops its oldest span."""

    def __init__(self, exporter: "SpanExporter") -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        library_log = logging.getLogger("opentelemetry")
        library_log.handlers, library_log.propagate = [_ThrottledLog()], False
        ours = Resource.create({"service.name": "prefixroute", "service.version": version("prefixroute")})
        self._provider = TracerProvider(
            resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("prefixroute")
        self._propagator = TraceContextTextMapPropagator()
        self._kind = SpanKind.SERVER

    def record(
        self, trace_headers: Mapping[str, str], seconds: float, attributes: Mapping[str, str | int | float]
    ) -> None:
        """Records a span that ends now. `traceparent` and `tracestate` in the headers name its parent."""
        end = time.time_ns()
        parent = self._propagator.extract(trace_headers)
        span = self._tracer.start_span(_SPAN_NAME, parent, self._kind, start_time=end - int(seconds * 1e9))
        if span.is_recording():
            # A client chooses some of the values, so their size must not set the size of the queue.
            span.set_attributes(
                {
                    name: value[:_MAX_ATTRIBUTE_CHARACTERS] if isinstance(value, str) else value
                    for name, value in attributes.items()
                }
            )
        span.end(end)

    def close(self) -> None:
        """Exports what is queued. The library would wait 30 seconds for a collector that is down."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)


class DecisionSpans:
    def __init__(self, fleet: Fleet, spans: Spans) -> None:
        self._fleet = fleet
        self._spans = spans

    def on_planned(self, planned: Planned) -> None:
        details = self._details(planned.request, planned.serves.decision)
        self._record(planned.request, planned.outcome, {**details, "queued_seconds": planned.held_seconds})

    def on_previewed(self, previewed: Previewed) -> None:
        details = self._details(previewed.request, previewed.decision)
        self._record(previewed.request, previewed.outcome, {**details, "shadow": 1})

    def on_not_planned(self, refused: NotPlanned) -> None:
        self._record(refused.request, refused.code, {"request_id": refused.request.head.request_id})

    def _details(self, request: Request, decision: Decision) -> dict[str, str | int | None]:
        return {
            **details_of(self._fleet, request, decision),
            "best_cached_tokens": decision.best_cached_tokens(),
        }

    def _record(self, request: Request, outcome: str, details: Mapping[str, str | float | None]) -> None:
        own = {"queued_seconds": 0.0, **details, "outcome": outcome, "tenant": request.tenant or None}
        named = {f"prefixroute.{key}": value for key, value in own.items()}
        named["gen_ai.request.model"] = request.name or None
        attributes = {key: value for key, value in named.items() if value is not None}
        head, seconds = request.head, time.monotonic() - request.arrived_at
        self._spans.record(head.caller.trace_context or head.headers, seconds, attributes)


class _ThrottledLog(logging.Handler):
    """Passes on one line a minute from each of the library's loggers.

    The library logs each failed export and each malformed `tracestate`, which a client could send at will.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        if now >= self._quiet_until.get(record.name, now):
            self._quiet_until[record.name] = now + _LOG_EVERY_SECONDS
            log.warning("OpenTelemetry reports a problem", extra=fields(cause=record.getMessage()))


def _otlp_setting(name: str) -> str:
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def _open_exporter(name: str, endpoint: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER is {name!r}; use otlp, console or none")
    # OpenTelemetry's default is HTTP, but 4317 is its port for gRPC, and vLLM assumes gRPC there.
    usual = "grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf"
    protocol = _otlp_setting("PROTOCOL").lower() or usual
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use grpc or http/protobuf")
