"""TLS and health on the gRPC port, with a real gRPC server and real handshakes."""

import asyncio
import ssl
from datetime import UTC, datetime, timedelta
from functools import partial

import grpc
import pytest
import trustme
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc

from extproc import addresses
from extproc.cli import main
from extproc.proxy import grpc_port
from extproc.proxy.names import EXT_PROC_SERVICE
from fleetsim.stack import free_port
from tests.extproc.proxy.ports import serve

AUTHORITY = trustme.CA()
DAY = timedelta(days=1)


def issue(folder, **dates):
    """Writes a new certificate and key, and returns the certificate as a handshake shows it."""
    leaf = AUTHORITY.issue_cert("127.0.0.1", **dates)
    leaf.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    leaf.private_key_pem.write_to_path(folder / "tls.key")
    return ssl.PEM_cert_to_DER_cert(leaf.cert_chain_pems[0].bytes().decode())


def files(folder):
    return {"cert": str(folder / "tls.crt"), "key": str(folder / "tls.key")}


@pytest.fixture
def serving(transport):
    return partial(serve, transport=transport)


async def shown_certificate(address):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    _, writer = await asyncio.open_connection(*addresses.split(address), ssl=context)
    certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    return certificate


async def is_serving(channel, service=EXT_PROC_SERVICE):
    request = health_pb2.HealthCheckRequest(service=service)
    answer = await health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
    return answer.status == answer.SERVING


async def test_a_renewed_certificate_is_served_and_open_connections_stay(serving, tmp_path):
    first = issue(tmp_path)
    trust = grpc.ssl_channel_credentials(AUTHORITY.cert_pem.bytes())
    async with (
        serving(tls=files(tmp_path)) as (_, address),
        grpc.aio.secure_channel(address, trust) as channel,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service="liveness"))
        await watch.read()
        assert await shown_certificate(address) == first
        second = issue(tmp_path)
        assert await shown_certificate(address) == second
        assert await is_serving(channel, "liveness") and not watch.done()


async def test_only_clients_of_the_present_authority_get_in(serving, tmp_path):
    async def lets_in(authority):
        leaf = authority and authority.issue_cert("envoy")
        identity = (leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()) if leaf else ()
        credentials = grpc.ssl_channel_credentials(AUTHORITY.cert_pem.bytes(), *identity)
        async with grpc.aio.secure_channel(address, credentials) as channel:
            try:
                return await is_serving(channel, "liveness")
            except grpc.RpcError:
                return False

    issue(tmp_path)
    first, second, path = trustme.CA(), trustme.CA(), tmp_path / "ca.crt"
    first.cert_pem.write_to_path(path)
    async with serving(tls=files(tmp_path) | {"client_ca": str(path)}) as (_, address):
        assert [await lets_in(each) for each in (first, second, None)] == [True, False, False]
        second.cert_pem.write_to_path(path)
        assert [await lets_in(each) for each in (first, second, None)] == [False, True, False]


async def test_half_a_renewal_keeps_the_last_certificate_and_is_logged_once(serving, tmp_path, caplog):
    first = issue(tmp_path)
    async with serving(tls=files(tmp_path)) as (_, address):
        AUTHORITY.issue_cert("127.0.0.1").private_key_pem.write_to_path(tmp_path / "tls.key")
        assert [await shown_certificate(address) for _ in range(2)] == [first, first]
        assert caplog.text.count("The last certificate stays in use") == 1
        second = issue(tmp_path)
        assert await shown_certificate(address) == second


async def test_an_expired_certificate_is_logged_and_still_served(serving, tmp_path, caplog):
    expired = issue(tmp_path, not_after=datetime.now(UTC) - DAY)
    async with serving(tls=files(tmp_path)) as (_, address):
        assert await shown_certificate(address) == expired
    assert caplog.text.count("expired on") == 1


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        ({}, "ok: "),
        ({"not_after": datetime(2020, 1, 2, tzinfo=UTC)}, "tls.crt expired on 2020-01-02"),
        ({"not_before": datetime.now(UTC) + DAY}, "check this machine's clock"),
    ],
)
def test_check_config_checks_the_dates(tmp_path, tiny_folder, dates, message):
    issue(tmp_path, **dates)
    path = tmp_path / "pool.yaml"
    path.write_text(
        f"models: [{{name: tiny, tokenizer: {tiny_folder}}}]\nendpoints: []\ntls: {files(tmp_path)}"
    )
    done = CliRunner().invoke(main, ["check-config", "--config", str(path)])
    assert (done.exit_code, message in done.output) == (int(bool(dates)), True), done.output


async def test_the_health_port_is_plain_and_follows_readiness_and_the_standby_role(serving, tmp_path):
    issue(tmp_path)
    address = f"127.0.0.1:{free_port()}"
    async with (
        serving(tls=files(tmp_path), grpc_health=address) as (port, _),
        grpc.aio.insecure_channel(address) as channel,
    ):
        for is_ready, is_standby in ((False, False), (True, True), (True, False)):
            await port.set_ready(is_ready)
            await port.set_standby(is_standby)
            for service in ("", "readiness", EXT_PROC_SERVICE):
                assert await is_serving(channel, service) == (is_ready and not is_standby)
            assert await is_serving(channel, "liveness")


@pytest.mark.parametrize("speaks_tls", [True, False])
async def test_a_plain_port_that_gets_only_tls_handshakes_names_the_fix(
    serving, monkeypatch, caplog, speaks_tls
):
    monkeypatch.setattr(grpc_port, "_SILENCE_SECONDS", 0)
    # The warning is for a port that other machines can reach, which a test must not open.
    monkeypatch.setattr(addresses, "is_loopback", lambda _: False)
    async with (
        serving(admin_token="unused") as (port, address),
        grpc.aio.insecure_channel(address) as channel,
    ):
        if speaks_tls:
            with pytest.raises(OSError):
                await shown_certificate(address)
        else:
            await is_serving(channel)
        await port.set_ready(True)
        await asyncio.sleep(0.01)
    assert ("set `tls`" in caplog.text) == speaks_tls
