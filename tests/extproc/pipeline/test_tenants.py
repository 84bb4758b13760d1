from math import inf

import pytest

from extproc.config.file import load_config
from extproc.errors import ConfigError
from extproc.fleet.fleet import Fleet
from extproc.pipeline.request import Caller, Head
from extproc.pipeline.tenants import Tenants
from extproc.proxy import protocol
from extproc.proxy.messages import ProcessingRequest

LLM_D = "x-llm-d-inference-fairness-id"


def config_with(**settings):
    return load_config(None, {"models": "tiny", "endpoints": "127.0.0.1:1", **settings})


@pytest.mark.parametrize(
    ("settings", "header", "tenant"),
    [
        ({}, LLM_D, ""),
        ({"tenants": ["search"]}, LLM_D, "search"),
        ({"tenants": ["support"]}, LLM_D, ""),
        ({"queue": {"tenant_header": LLM_D}}, LLM_D, "search"),
        ({"queue": {"tenant_header": "X-Session-ID"}}, "x-session-id", "search"),
        ({"queue": {"tenant_header": "x-team"}}, LLM_D, ""),
    ],
)
async def test_a_tenant_counts_only_where_the_config_names_it(settings, header, tenant):
    config = config_with(**settings)
    fleet = Fleet(config, {})
    tenants = Tenants(config, fleet)
    sent = ProcessingRequest(
        request_headers={"headers": {"headers": [{"key": header, "raw_value": b"search"}]}}
    )
    head = protocol.read_head(sent.request_headers, tenants.headers, Caller())
    assert tenants.tenant_of(head) == tenant
    await fleet.close()


@pytest.mark.parametrize("header", ["authorization", "Authorization", "x-api-key", "cookie"])
def test_a_header_with_keys_cannot_name_the_tenant(header):
    with pytest.raises(ConfigError, match="holds clients' keys"):
        config_with(queue={"tenant_header": header})


CHAT = {"deadlines": {"chat": {"ttft_seconds": 2, "ttl_seconds": 30}}}
OBJECTIVE, TARGET, TTL = "x-llm-d-inference-objective", "x-llm-d-slo-ttft-ms", "x-llm-d-inference-ttl"


@pytest.mark.parametrize(
    ("queue", "headers", "deadlines"),
    [
        ({}, {TARGET: "500"}, (inf, inf)),
        ({"trust_priority": True}, {TARGET: "500"}, (0.5, inf)),
        ({"trust_priority": True}, {"x-slo-ttft-ms": "1500"}, (1.5, inf)),
        *(
            ({"trust_priority": True}, {TARGET: bad, TTL: bad}, (inf, inf))
            for bad in ("-5", "nan", "9" * 400)
        ),
        ({}, {TTL: "1m30.5s"}, (inf, 90.5)),
        (CHAT, {OBJECTIVE: "chat", TARGET: "1", TTL: "250ms"}, (2, 0.25)),
        (CHAT, {OBJECTIVE: "chat", TTL: "1h"}, (2, 30)),
        (CHAT, {OBJECTIVE: "other"}, (inf, inf)),
    ],
)
async def test_deadlines_come_from_the_objective_and_from_trusted_headers(queue, headers, deadlines):
    config = config_with(queue=queue)
    fleet = Fleet(config, {})
    assert Tenants(config, fleet).deadlines_of(Head("/v1/completions", headers)) == deadlines
    await fleet.close()
