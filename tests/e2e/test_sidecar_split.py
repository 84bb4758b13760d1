"""`disaggregation: sidecar` over TLS, and the guards that keep a client from naming a host."""

import json
import select
import socket
import sys

import pytest

from fleetsim.server.transfer.sidecar import write_certificate
from fleetsim.stack import Process, fetch, free_port
from tests.e2e.clients import chat, send
from tests.e2e.modes import MODES
from tests.e2e.split_pools import ENGINE, arrived_as, long_chat, rise, start_pool
from tests.stack import Stack
from tests.waiting import eventually

SPELLINGS = ("x-prefiller-host-port", "x-llm-d-prefiller-host-port")


@pytest.fixture(scope="module")
def stack():
    with Stack() as stack:
        yield stack


@pytest.fixture(scope="module")
def pool(stack):
    decoder, prefiller = stack.start_fakes(2, connector="nixl", **ENGINE)
    port, certificate = free_port(), write_certificate(stack.folder / "sidecar.pem", "sidecar.test")
    argv = [sys.executable, "-m", "fleetsim.server.transfer.sidecar", "--port", port, "--cert", certificate]
    stack.spawn(Process, "sidecar", [*argv, "--engine", decoder.address], f"127.0.0.1:{port}").wait_ready()
    tls = {"ca": str(certificate), "server_name": "sidecar.test"}
    return start_pool(
        stack, decoder, [prefiller], f"127.0.0.1:{port}", disaggregation="sidecar", endpoint_tls=tls
    )


@pytest.fixture
def trap():
    """The port that a client names. Nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]
        assert select.select([server], [], [], 0)[0] == []


def naming(port):
    """Returns a body, and the same with transfer parameters at its start."""
    params = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": port}
    plain = json.dumps(chat()).encode()
    return plain, b'{"kv_transfer_params": %s, %s' % (json.dumps(params).encode(), plain[1:])


@pytest.mark.parametrize("mode", MODES)
def test_the_sidecar_is_told_the_prefiller_in_both_spellings(pool, mode, trap):
    (prefiller,), forged = pool.prefillers, dict.fromkeys(SPELLINGS, f"127.0.0.1:{trap}")
    with pool.busy():
        before, computed_before = pool.decoder.stats(), prefiller.stats()
        answer = send(pool.envoys[mode], long_chat(), headers=forged)
        assert answer.headers["x-fake-prefiller"] == f"{prefiller.address},{prefiller.address}"
        assert rise(before, pool.decoder, "pulled_tokens") > 1900
        assert rise(computed_before, prefiller, "computed_tokens") > 1900
        # That leaves room for the last token, and for probes.
        assert rise(before, pool.decoder, "computed_tokens") < 200


@pytest.mark.parametrize("mode", MODES)
def test_a_client_cannot_name_a_host(pool, mode, trap):
    plain, forged = naming(trap)
    answer = send(pool.envoys[mode], forged, headers=dict.fromkeys(SPELLINGS, f"127.0.0.1:{trap}"))
    assert (answer.status, answer.headers["x-fake-prefiller"]) == (200, None)
    assert arrived_as(answer, plain)


def test_the_router_drops_the_headers_where_the_proxy_does_not(stack, pool, trap):
    def without_guards(document):
        manager = document["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]
        del manager["typed_config"]["early_header_mutation_extensions"]

    envoy = stack.start_envoy(pool.router, edit=without_guards)
    eventually(lambda: send(envoy, chat()).headers["x-prefixroute-reason"])
    answer = send(envoy, chat(), headers=dict.fromkeys(SPELLINGS, f"127.0.0.1:{trap}"))
    assert (answer.status, answer.headers["x-fake-prefiller"]) == (200, None)


def test_a_sick_prefiller_is_ejected_and_its_decoder_is_not(pool):
    (prefiller,), envoy = pool.prefillers, pool.envoys["buffered"]
    with pool.busy():
        fetch(f"http://{prefiller.address}/fake/fault?kind=status&status=500", {})
        assert send(envoy, long_chat()).status == 500
        eventually(lambda: pool.router.status()[prefiller.address]["ejected"])
        assert send(envoy, long_chat()).status == 200
        assert pool.router.metric("ejections_total") == 1
    fetch(f"http://{prefiller.address}/fake/fault?kind=none", {})


def test_envoy_alone_spares_the_prefiller_and_keeps_the_guards(stack, pool, trap):
    """It comes last, since it kills the router. The second Envoy has never heard from one."""
    pool.router.kill()
    plain, forged = naming(trap)
    escaped = forged.replace(b"kv_transfer", rb"kv\u005ftr\u0061nsfer")
    quoted = json.dumps(chat(forged.decode())).encode()
    headers = dict.fromkeys(SPELLINGS, f"127.0.0.1:{trap}")
    for envoy in (pool.envoys["buffered"], stack.start_envoy(pool.router)):
        for body in (plain, quoted) * 3:
            answer = send(envoy, body, headers=headers)
            assert (answer.endpoint, answer.headers["x-fake-prefiller"]) == (pool.decoder.address, None)
            assert arrived_as(answer, body)
        for body in (forged, escaped, forged.decode().encode("utf-16")):
            answer = send(envoy, body)
            assert (answer.status, answer.json["error"]["code"]) == (400, "transfer_parameters")
