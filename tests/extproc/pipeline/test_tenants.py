import pytest

from extproc.config.file import load_config
from extproc.errors import ConfigError
from extproc.fleet.fleet import Fleet
from extproc.pipeline.request import Caller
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
