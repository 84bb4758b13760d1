"""The router's spans in the trace of a real Envoy, which is set up as docs/metrics.md says."""

import re
from types import SimpleNamespace

import pytest

from tests.e2e.clients import chat, predicted, send
from tests.e2e.modes import MODES, full_duplex
from tests.otlp_collector import Collector
from tests.stack import Stack
from tests.tools import ROOT
from tests.waiting import eventually

PAGE = (ROOT / "docs" / "metrics.md").read_text()


@pytest.fixture(scope="module")
def pool():
    with Collector() as collector, Stack() as stack:
        fake = stack.start_fakes(1, ranks=2)[0]
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (collector.variables("grpc") | {"OTEL_BSP_SCHEDULE_DELAY": "50"}).items():
                patch.setenv(name, value)
            router = stack.start_router([fake], tenants=list(MODES))
        example = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1].replace("{value: 1}", "{value: 100}")
        path = stack.folder / "tracing.yaml"
        path.write_text(
            example.replace(
                "collector, port_value: 4317", f"127.0.0.1, port_value: {collector.ports['grpc']}"
            )
        )
        envoys = {
            "buffered": stack.start_envoy(router, additions=path),
            "duplex": stack.start_envoy(router, additions=path, edit=full_duplex),
            "untraced": stack.start_envoy(router),
        }
        yield SimpleNamespace(collector=collector, fake=fake, router=router, envoys=envoys)


def span_where(pool, is_wanted):
    return eventually(lambda: next(filter(is_wanted, pool.collector.spans), None))


def decision(pool, request_id):
    return span_where(pool, lambda span: span.attributes.get("prefixroute.request_id") == request_id)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.both_transports
def test_a_decision_is_a_span_in_envoys_trace(pool, mode):
    body = chat(mode + " confidential" * 30)
    send(pool.fake, body, headers={"x-data-parallel-rank": "1"})
    cached = eventually(lambda: predicted(pool.router, pool.fake, body))
    # Envoy samples by the request id, which it takes for a UUID, so the tenant marks this request.
    answer = send(pool.envoys[mode], body, headers={"x-llm-d-inference-fairness-id": mode})

    span = span_where(pool, lambda span: span.attributes.get("prefixroute.tenant") == mode)
    parent = span_where(pool, lambda each: each.span_id == span.parent_id)
    assert (span.name, parent.service, parent.trace_id) == ("prefixroute.decision", "envoy", span.trace_id)
    expected = {
        "prefixroute.outcome": "scored",
        "prefixroute.endpoint": pool.fake.address,
        "prefixroute.rank": 1,
        "prefixroute.prompt_tokens": answer.json["usage"]["prompt_tokens"],
        "prefixroute.cached_tokens": answer.cached_tokens,
        "gen_ai.request.model": "tiny",
    }
    assert expected.items() <= span.attributes.items() and answer.cached_tokens >= cached
    assert all(f"| `{name}` |" in PAGE for name in span.attributes)
    assert b"confidential" not in pool.collector.received


def test_the_clients_trace_is_the_parent_where_envoy_does_not_trace(pool):
    headers = {"x-request-id": "own", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    send(pool.envoys["untraced"], chat(), headers=headers)
    span = decision(pool, "own")
    assert (span.trace_id, span.parent_id) == ("a" * 32, "b" * 16)


def test_a_request_that_cannot_be_scored_has_a_span_with_the_reason(pool):
    send(pool.envoys["untraced"], b"{", headers={"x-request-id": "broken"})
    assert decision(pool, "broken").attributes["prefixroute.outcome"] == "bad_json"


def test_a_collector_that_hangs_delays_no_request(pool):
    pool.collector.is_open.clear()
    try:
        assert [send(pool.envoys["untraced"], chat()).status for _ in range(20)] == [200] * 20
    finally:
        pool.collector.is_open.set()
