"""What the router's CPU does while it holds few requests, and thousands."""

import asyncio
import random
import time
from collections.abc import Callable

import msgspec

from bench.meter import ProcessMeter
from bench.report import InvalidRun, Samples
from bench.run import Run
from extproc import addresses
from fleetsim.stack import MODEL, Stack, fetch
from fleetsim.tiny_model import words

ROWS = ("deep-queue",)

_DEPTHS = (100, 3000)
_ARRIVALS_PER_SECOND = 150
_PROMPT_WORDS = 2000
_WAIT_SECONDS = 2
_ENGINE = {"prefill_rate": 10_000, "step_s": 0.015, "max_step_tokens": 2048, "num_blocks": 16_384}


def _body(rng: random.Random) -> dict[str, object]:
    return {"model": MODEL, "max_tokens": 8, "prompt": words(rng, _PROMPT_WORDS)}


async def _arrive(address: str, count: int, rng: random.Random) -> list[asyncio.StreamWriter]:
    clients, started = [], time.monotonic()
    for number in range(count):
        await asyncio.sleep(started + number / _ARRIVALS_PER_SECOND - time.monotonic())
        body = msgspec.json.encode(_body(rng))
        _, client = await asyncio.open_connection(*addresses.split(address))
        head = "POST /v1/completions HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        client.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        clients.append(client)
    return clients


async def _leave(clients: list[asyncio.StreamWriter]) -> None:
    for client in clients:
        client.close()


def _until(what: str, holds: Callable[[], object]) -> None:
    ends_at = time.monotonic() + 30
    while not holds():
        if time.monotonic() > ends_at:
            raise InvalidRun(f"it took over 30 s until {what}")
        time.sleep(0.25)


def measure(run: Run, row: str) -> None:
    for depth in _DEPTHS:
        with Stack() as stack:
            run.report.add_row("Router CPU with a queue", _with_depth(run, stack, depth))


def _with_depth(run: Run, stack: Stack, depth: int) -> dict[str, str | Samples | None]:
    router = stack.start_router(stack.start_fakes(2, **_ENGINE))
    envoy, meter, rng = stack.start_envoy(router), ProcessMeter(router.pid), random.Random(1)

    def has_timed_both() -> bool:
        fetch(f"{envoy.url}/v1/completions", _body(rng))
        return router.metric("requests_total") >= 4

    _until("Envoy used the router", has_timed_both)
    with run.profiled(f"deep-queue-{depth}", router.pid):
        start = meter.cpu_seconds()
        clients = run.wait(_arrive(envoy.address, depth, rng))
        arrived = meter.cpu_seconds()
        time.sleep(_WAIT_SECONDS)
        waited = meter.cpu_seconds()
        if (held := router.metric("queue_requests")) < depth / 2:
            raise InvalidRun(f"the router holds {held:.0f} of {depth} requests")
        run.wait(_leave(clients))
        _until("the requests had left", lambda: not router.metric("open_streams"))
    return {
        "Held": f"{held:,.0f}",
        "An arrival, ms": [(arrived - start) / depth * 1000],
        "A second of waiting, ms": [(waited - arrived) / _WAIT_SECONDS * 1000],
        "A client that leaves, ms": [(meter.cpu_seconds() - waited) / held * 1000],
    }
