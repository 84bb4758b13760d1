"""TLS to a fake of llm-d's sidecar, whose engine is dead."""

import ssl

import pytest
from aiohttp.test_utils import TestServer as Server

from extproc.config.schema import Config
from extproc.engines.calls import Connections, EngineError
from extproc.errors import ConfigError
from fleetsim.server.transfer.sidecar import FakeSidecar, write_certificate
from fleetsim.stack import free_port


def connections_with(tls, mode=None):
    settings = {"models": "tiny", "endpoints": [], "endpoint_tls": tls, "disaggregation": mode}
    return Connections(Config.model_validate(settings))


@pytest.fixture
async def check_health(tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(write_certificate(tmp_path / "ours.pem", "sidecar.test"))
    write_certificate(tmp_path / "other.pem", "sidecar.test")
    server = Server(FakeSidecar(f"127.0.0.1:{free_port()}").app())
    await server.start_server(ssl=context)

    async def check_health(tls, mode=None):
        connections = connections_with(tls | ({"ca": str(tmp_path / tls["ca"])} if "ca" in tls else {}), mode)
        try:
            return await connections.calls_for("decode").call(f"127.0.0.1:{server.port}", "/health", None, 30)
        finally:
            await connections.close()

    yield check_health
    await server.close()


@pytest.mark.parametrize("tls", [{"verify": False}, {"ca": "ours.pem"}])
async def test_a_trusted_certificate_passes(check_health, tls):
    assert await check_health(tls) == b""


@pytest.mark.parametrize("tls", [{"ca": "other.pem"}, {"ca": "ours.pem", "server_name": "other.test"}])
async def test_any_other_is_refused(check_health, tls):
    with pytest.raises(EngineError, match="certificate verify failed"):
        await check_health(tls)


async def test_a_dead_engine_behind_a_live_sidecar_is_down(check_health):
    with pytest.raises(EngineError, match="/ping answered 502"):
        await check_health({"verify": False}, "sidecar")


def test_a_missing_ca_stops_start_up(tmp_path):
    with pytest.raises(ConfigError, match="give a PEM file"):
        connections_with({"ca": str(tmp_path / "none.pem")})
