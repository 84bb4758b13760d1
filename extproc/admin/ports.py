"""The metrics port and the admin port."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.registry import Collector

import scorer
from extproc import addresses
from extproc.admin import explain
from extproc.admin.misses import describe_misses
from extproc.admin.status import status
from extproc.config.schema import Config
from extproc.errors import cannot_listen
from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from extproc.pipeline.constraints import need_of
from extproc.pipeline.read import Reader
from extproc.pipeline.request import Refused, Request
from extproc.pipeline.schedule import Scheduler
from scorer import Reason, Unscorable

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
# No client waits for an explanation, so it may take longer than `deadline_seconds`.
_EXPLAIN_SECONDS = 20.0


async def listen(app: web.Application, key: str, address: str) -> web.AppRunner:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, auto_decompress=False)
    await runner.setup()
    try:
        await web.TCPSite(runner, *addresses.split(address)).start()
    except OSError as error:
        await runner.cleanup()
        raise cannot_listen(key, address, error.strerror) from None
    return runner


@dataclass
class _OneFamily(Collector):
    family: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.family]


def metrics_app(metrics: Metrics, is_ready: Callable[[], bool]) -> web.Application:
    async def scrape(_: web.Request) -> web.Response:
        parts = []
        # A large fleet's scrape takes many milliseconds, so requests get a turn after each family.
        for family in metrics.registry.collect():
            parts.append(generate_latest(_OneFamily(family)))
            await asyncio.sleep(0)
        return web.Response(body=b"".join(parts), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ready\n") if is_ready() else web.Response(text="not ready\n", status=503)

    app = web.Application()
    app.add_routes([web.get("/metrics", scrape), web.get("/healthz", healthz), web.get("/readyz", readyz)])
    return app


def _json(answer: object, status: int = 200) -> web.Response:
    try:
        body = msgspec.json.encode(answer)
    except UnicodeEncodeError:
        return web.json_response(answer, status=status)
    return web.Response(body=body, status=status, content_type="application/json")


def _error(status: int, reason: str, message: str) -> web.Response:
    return _json({"error": {"reason": reason, "message": message}}, status)


def admin_app(config: Config, fleet: Fleet, reader: Reader, scheduler: Scheduler) -> web.Application:
    expected = f"Bearer {config.admin_token.get_secret_value()}".encode() if config.admin_token else None

    @web.middleware
    async def guard(request: web.Request, handler: _Handler) -> web.StreamResponse:
        given = request.headers.get("authorization", "").encode(errors="replace")
        if expected and not hmac.compare_digest(given, expected):
            return _error(401, "unauthorized", "send the admin token as `Authorization: Bearer TOKEN`")
        try:
            return await handler(request)
        except Unscorable as error:
            return _error(422, error.reason.value, str(error))
        except web.HTTPRequestEntityTooLarge:
            return _error(413, "body_too_large", "the body is larger than max_body_bytes")

    async def read(request: web.Request, body: bytes) -> tuple[Request, scorer.Request]:
        headers = {"content-encoding": request.headers.get("content-encoding", "")}
        endpoint = fleet.endpoints.get(request.query.get("endpoint", ""))
        asked = await reader.read_at_leisure(
            "/" + request.match_info["path"], body, _EXPLAIN_SECONDS, headers, endpoint
        )
        if asked.tokens is None:
            raise asked.problem or AssertionError
        return asked, fleet.router.index.media.spliced(asked.tokens)

    async def explain_one(request: web.Request) -> web.Response:
        asked, scored = await read(request, await request.read())
        now, need, plan = time.monotonic(), need_of(asked, None), None
        with suppress(Refused):
            plan, need = scheduler.preview(asked, need, now)
            plan = fleet.router.settle(plan, plan.lead, now)
        skipped = scheduler.eligible(asked, need, now).skipped
        with_tokens = request.query.get("tokens", "").lower() in ("true", "1")
        answer = explain.explain(
            fleet, scored, plan.decode if plan else None, skipped, config.score, with_tokens
        )
        if choice := asked.choice:
            answer |= {"model": choice.target, "version": choice.version and choice.version.label}
        if plan and config.disaggregation:
            explain.add_split(answer, plan, scheduler.stays_whole(asked))
        return _json(answer)

    async def compare_two(request: web.Request) -> web.Response:
        try:
            bodies = msgspec.json.decode(await request.read(), type=tuple[msgspec.Raw, msgspec.Raw])
        except (msgspec.MsgspecError, RecursionError):
            raise Unscorable(Reason.BAD_JSON, "send a JSON list of two request bodies") from None
        first, second = [(await read(request, bytes(body)))[1] for body in bodies]
        return _json(explain.compare(fleet, first, second))

    async def state(_: web.Request) -> web.Response:
        return _json(status(fleet))

    async def misses(_: web.Request) -> web.Response:
        return _json(describe_misses(fleet.misses))

    app = web.Application(middlewares=[guard], client_max_size=config.max_body_bytes + 1)
    app.add_routes(
        [
            web.post("/explain/{path:.*}", explain_one),
            web.post("/compare/{path:.*}", compare_two),
            web.get("/status", state),
            web.get("/misses", misses),
        ]
    )
    return app
