"""A fake of llm-d's routing sidecar: `python -m fleetsim.server.transfer.sidecar --help`.

It stands in front of a decoder. If a header names a prefiller, it runs vLLM's NIXL handshake with the two.
Like the real one, it serves TLS with a certificate of its own making, answers `/health` itself, and does not
fall back when the prefiller fails. Unlike it, it dials this machine only. `x-fake-prefiller` in the response
shows what each spelling of the header held.
"""

import ipaddress
import json
import ssl
import tempfile
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import aiohttp
import click
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from extproc import addresses

_PREFILLER_HEADERS = ("x-prefiller-host-port", "x-llm-d-prefiller-host-port")
_SPLIT_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
_HOP_HEADERS = ("host", "content-length", "transfer-encoding", "connection")


class FakeSidecar:
    _session: aiohttp.ClientSession

    def __init__(self, engine: str) -> None:
        self._engine = engine

    def app(self) -> web.Application:
        app = web.Application(client_max_size=64 << 20)
        app.cleanup_ctx.append(self._keep_session)
        app.add_routes([web.get("/health", self._health), web.route("*", "/{path:.*}", self._forward)])
        return app

    async def _keep_session(self, _: web.Application) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
            self._session = session
            yield

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        headers = {name: value for name, value in request.headers.items() if name.lower() not in _HOP_HEADERS}
        named = [request.headers.get(name, "") for name in _PREFILLER_HEADERS]
        shown = {"x-fake-prefiller": ",".join(named)} if any(named) else {}
        response = web.StreamResponse(headers=shown)
        try:
            if any(named) and request.path in _SPLIT_PATHS:
                prefiller = (named[0] or named[1]).split(",")[0]
                if not addresses.is_loopback(addresses.split(prefiller)[0]):
                    return web.Response(status=403, headers=shown)
                fields = json.loads(body)
                async with self._session.post(
                    f"http://{prefiller}{request.path}", json=_for_prefiller(fields), headers=headers
                ) as first:
                    if first.status != 200:
                        return web.Response(status=first.status, body=await first.read(), headers=shown)
                    params = (await first.json()).get("kv_transfer_params")
                body = json.dumps(fields | {"kv_transfer_params": params}).encode()
            async with self._session.request(
                request.method, f"http://{self._engine}{request.raw_path}", data=body or None, headers=headers
            ) as answer:
                response.set_status(answer.status)
                response.headers.extend(
                    (name, value)
                    for name, value in answer.headers.items()
                    if name.lower() not in _HOP_HEADERS
                )
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
        except aiohttp.ClientError:
            if response.prepared:
                raise
            return web.Response(status=502, headers=shown)
        return response


def _for_prefiller(fields: dict[str, object]) -> dict[str, object]:
    limits = [name for name in ("max_completion_tokens", "max_output_tokens", "min_tokens") if name in fields]
    return {
        **{name: value for name, value in fields.items() if name != "stream_options"},
        **dict.fromkeys(["max_tokens", *limits], 1),
        "stream": False,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }


def write_certificate(path: Path, host: str) -> Path:
    """Writes a key and a self-signed certificate for an IP address or a name into one PEM file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fake sidecar")])
    name = x509.IPAddress(ipaddress.ip_address(host)) if addresses.is_ip(host) else x509.DNSName(host)
    certificate = (
        x509.CertificateBuilder(
            subject, subject, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=30)
        )
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    return path


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=int, required=True)
@click.option("--engine", metavar="HOST:PORT", required=True, help="The decoder behind it.")
@click.option("--tls/--no-tls", default=True, show_default=True)
@click.option("--cert", type=click.Path(exists=True, path_type=Path), help="A PEM file with its key.")
def main(host: str, port: int, engine: str, tls: bool, cert: Path | None) -> None:
    """Serve a fake of llm-d's routing sidecar."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.TemporaryDirectory() as folder:
        context.load_cert_chain(cert or write_certificate(Path(folder) / "sidecar.pem", "sidecar.invalid"))
    web.run_app(
        FakeSidecar(engine).app(),
        host=host,
        port=port,
        ssl_context=context if tls else None,
        access_log=None,
        handler_cancellation=True,
    )


if __name__ == "__main__":
    main()
