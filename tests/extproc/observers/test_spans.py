"""The decision spans, with the real SDK and a collector on loopback."""

import os
import subprocess
import sys

import pytest

from extproc.observers.spans import open_spans
from tests.otlp_collector import Collector
from tests.tools import ROOT
from tests.waiting import eventually

TRACE, PARENT = "a" * 32, "b" * 16


@pytest.fixture
def collector(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with Collector() as collector:
        yield collector


@pytest.fixture
def open_with(collector, monkeypatch):
    def open_with(protocol="http/protobuf", **variables):
        for name, value in (collector.variables(protocol) | variables).items():
            monkeypatch.setenv(name, value)
        return open_spans()

    return open_with


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_span_joins_a_sampled_trace(protocol, collector, open_with):
    spans = open_with(protocol, OTEL_SERVICE_NAME="router-a")
    spans.record({"traceparent": f"00-{'c' * 32}-{PARENT}-00"}, 0.25, {})
    spans.record({"traceparent": f"00-{TRACE}-{PARENT}-01"}, 0.25, {"tokens": 7, "tenant": "x" * 10_000})
    spans.close()
    [span] = eventually(lambda: collector.spans)
    assert (span.service, span.trace_id, span.parent_id) == ("router-a", TRACE, PARENT)
    assert (span.end - span.start, span.attributes) == (250_000_000, {"tokens": 7, "tenant": "x" * 256})


def test_bad_headers_cost_neither_the_span_nor_a_flood_of_logs(collector, open_with, caplog):
    spans = open_with()
    spans.record({"traceparent": "nonsense"}, 0, {})
    for _ in range(20):
        spans.record({"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "!"}, 0, {})
    spans.close()
    assert len(eventually(lambda: collector.spans)) == 21
    assert (collector.spans[0].service, collector.spans[0].parent_id) == ("prefixroute", "")
    assert caplog.text.count("OpenTelemetry reports") == 1


def test_a_collector_that_hangs_blocks_nothing_and_the_oldest_spans_are_dropped(collector, open_with, caplog):
    collector.is_open.clear()
    spans = open_with(OTEL_BSP_MAX_QUEUE_SIZE="8", OTEL_BSP_MAX_EXPORT_BATCH_SIZE="4")
    for number in range(200):
        spans.record({}, 0, {"number": number})
    spans.close()
    assert not collector.spans and "OpenTelemetry reports" in caplog.text
    collector.is_open.set()
    eventually(lambda: any(span.attributes["number"] == 199 for span in collector.spans))
    assert len(collector.spans) <= 8 + 4


@pytest.mark.parametrize("variables", [{"OTEL_SDK_DISABLED": "True"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_traces_can_be_turned_off(variables, open_with, caplog):
    assert open_with(**variables) is None and not caplog.text


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_TRACES_EXPORTER": "zipkin"},
        {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"},
        {"OTEL_BSP_MAX_QUEUE_SIZE": "-1"},
    ],
)
def test_a_bad_variable_is_a_warning(variables, open_with, caplog):
    assert open_with(**variables) is None and "correct the OTEL_* variables" in caplog.text


def in_a_new_process(program, variables):
    program = f"import sys; from extproc.observers.spans import open_spans; {program}"
    argv = [sys.executable, "-c", program]
    return subprocess.run(argv, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True)


def test_nothing_is_imported_without_the_variables(collector):
    result = in_a_new_process("print(open_spans(), 'opentelemetry' in sys.modules)", {})
    assert (result.stdout, result.stderr) == ("None False\n", "")


def test_a_missing_extra_is_named(collector):
    program = "sys.modules['opentelemetry'] = None; print(open_spans())"
    result = in_a_new_process(program, collector.variables("grpc"))
    assert result.stdout == "None\n" and "prefixroute[otel]" in result.stderr
