"""The Envoy settings that docs/security.md shows, taken from the page and run in real Envoy."""

import http.client
import json
import re
import ssl
from contextlib import closing
from types import SimpleNamespace

import pytest
import trustme
import yaml

from tests.e2e.clients import CHAT, chat, ext_proc_of
from tests.extproc.proxy.test_front_door import UPGRADE
from tests.stack import Stack
from tests.tools import ROOT
from tests.waiting import eventually

TLS, FILTERS = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL)
KEYS = {
    each["client"]: each["key"]
    for each in yaml.safe_load(FILTERS)["http_filters"][-1]["typed_config"]["credentials"]
}
TENANT = "x-llm-d-inference-fairness-id"
LOGGED = (TENANT, "x-llm-d-inference-objective", "authorization", "x-api-key", "x-request-id")


@pytest.fixture(scope="module")
def door():
    with Stack() as stack:
        authority, folder = trustme.CA(), stack.folder
        server = authority.issue_cert("127.0.0.1")
        server.cert_chain_pems[0].write_to_path(folder / "server.crt")
        server.private_key_pem.write_to_path(folder / "server.key")
        authority.cert_pem.write_to_path(folder / "clients-ca.crt")

        additions = folder / "secure.yaml"
        additions.write_text(TLS.replace("/etc/envoy/tls", str(folder)) + FILTERS)

        def log_headers(document):
            manager, _ = ext_proc_of(document)
            # The access log shows the headers as the filters have left them.
            line = manager["access_log"][0]["typed_config"]["log_format"]["json_format"]
            line |= {name: f"%REQ({name})%" for name in LOGGED}

        router = stack.start_router(stack.start_fakes(1), paths="inference", response_headers=True)
        envoy = stack.start_envoy(router, edit=log_headers, additions=additions, access_log=True)
        yield SimpleNamespace(authority=authority, router=router, envoy=envoy)


def call(door, headers, path=CHAT, body=None, issuer="ours"):
    context = ssl.create_default_context()
    door.authority.configure_trust(context)
    if issuer:
        (door.authority if issuer == "ours" else trustme.CA()).issue_cert("client").configure_cert(context)
    with closing(http.client.HTTPSConnection(door.envoy.address, context=context, timeout=60)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return connection.getresponse()


@pytest.mark.parametrize(
    ("tenant", "header", "form"), [("search", "authorization", "Bearer {}"), ("support", "x-api-key", "{}")]
)
def test_a_key_names_the_tenant_whatever_the_client_claims(door, tenant, header, form):
    claims = {TENANT: "someone-else", "x-llm-d-inference-objective": "urgent", "x-request-id": tenant}
    headers = {header: form.format(KEYS[tenant]), "content-type": "application/json", **claims}
    answer = call(door, headers, body=chat())
    assert (answer.status, answer.headers["x-prefixroute-reason"]) == (200, "scored")
    line = json.loads(eventually(lambda: re.search(f'.*"x-request-id":"{tenant}".*', door.envoy.log()))[0])
    assert [line[name] for name in LOGGED] == [tenant, None, None, None, tenant]


@pytest.mark.parametrize("key", [{}, {"authorization": "Bearer wrong"}])
def test_without_a_listed_key_nothing_reaches_the_router(door, key):
    before = door.router.metric("requests_total")
    assert call(door, key, body=chat()).status == 401
    assert call(door, key, "/v1/models").status == 401
    assert call(door, key | UPGRADE, "/v1/realtime").status == 401
    assert door.router.metric("requests_total") == before


def test_a_key_opens_a_websocket_but_no_other_route(door):
    key = {"authorization": f"Bearer {KEYS['search']}"}
    assert call(door, key | UPGRADE, "/v1/realtime").status == 101
    assert call(door, key, "/metrics").status == 404


@pytest.mark.parametrize("issuer", [None, "another"])
def test_a_key_is_no_use_without_a_certificate_from_the_ca(door, issuer):
    with pytest.raises((ssl.SSLError, ConnectionError)):
        call(door, {"authorization": f"Bearer {KEYS['search']}"}, "/v1/models", issuer=issuer)
