"""What busy engines cost: the events and polls of a large pool, and pages of one token beside vLLM's."""

import asyncio
import sys
import time
from contextlib import ExitStack, chdir
from itertools import pairwise
from pathlib import Path
from typing import cast

import msgspec

from bench.index.side import IndexProcess
from bench.index.traffic import REQUESTS, STEPS_PER_SECOND, BusyEngine, BusySglang, TrafficSender
from bench.kv_events import BLOCK_SIZE, new_context
from bench.meter import ProcessMeter
from bench.peers import ROOT
from bench.report import InvalidRun, Samples, Target, ratios, scaled
from bench.requests.jobs import MODEL
from bench.requests.sides import BASELINE, OURS
from bench.run import Run, in_turn
from fleetsim.stack import Stack

ROWS = ("busy-engines", "one-token-pages")

# These are for the default of --blocks, and the number of engines follows that flag.
_BLOCKS, _BUSY_ENGINES, _PAGED_ENGINES = 1 << 21, 200, 8
_BUSY_CACHE_TOKENS, _PAGED_CACHE_TOKENS = 180_000, 1_000_000
_BUSY_SECONDS, _PAGED_SECONDS = 6, 30
_QUIET_SECONDS = 2
_BURST_BATCHES = 2000
_METRICS_PAGE = ROOT / "tests/data/vllm-recordings/metrics.txt"


def measure(run: Run, row: str) -> None:
    if row == "one-token-pages":
        with run.row(row), ExitStack() as stack:
            _one_token_pages(run, stack)
        return
    for name in (OURS, BASELINE) if run.options.baseline else (OURS,):
        with run.row(f"{row}, {name}"), ExitStack() as stack:
            _busy_engines(run, stack, name)


def _sender(run: Run, stack: ExitStack, kind: type[BusyEngine], engines: int, tokens: int) -> TrafficSender:
    context = new_context()
    stack.callback(context.destroy, linger=0)
    engines = max(round(engines * run.options.blocks / _BLOCKS), 2)
    return TrafficSender(context, [kind(tokens, seed) for seed in range(engines)])


def _send_in_bursts(run: Run, sender: TrafficSender, meter: ProcessMeter, steps: int, burst: int) -> None:
    for start in range(0, steps, burst):
        run.wait(sender.send(sender.encode(min(burst, steps - start)), is_paced=False))
        run.wait(meter.idle())


class _PolledEngine(asyncio.Protocol):
    """Answers the router's polls with a real vLLM's page of metrics, and notes when it was scraped."""

    def __init__(self, page: bytes, scrapes: list[float]) -> None:
        self._page, self._scrapes = page, scrapes

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        status, body = b"200 OK", b""
        if data.startswith(b"GET /metrics "):
            self._scrapes.append(time.monotonic())
            # Without this rise, the router would suspect that the engine hangs.
            tokens = b'vllm:generation_tokens_total{engine="0"} %d\n' % len(self._scrapes)
            body = self._page + tokens + b'vllm:num_requests_running{engine="0"} %d\n' % REQUESTS
        elif data.startswith(b"GET /v1/models "):
            body = msgspec.json.encode({"data": [{"id": MODEL, "owned_by": "vllm"}]})
        elif not data.startswith(b"GET /health "):
            status = b"404 Not Found"
        self._transport.write(b"HTTP/1.1 %b\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body))


async def _serve_polls(page: bytes, scrapes: list[float]) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: _PolledEngine(page, scrapes), "127.0.0.1", 0)


async def _close(servers: list[asyncio.Server]) -> None:
    for server in servers:
        server.close()


def _busy_engines(run: Run, stack: ExitStack, name: str) -> None:
    sender = _sender(run, stack, BusyEngine, _BUSY_ENGINES, _BUSY_CACHE_TOKENS)
    engines, page = len(sender.engines), _METRICS_PAGE.read_bytes()
    scrapes: list[list[float]] = [[] for _ in range(engines)]
    servers = [run.wait(_serve_polls(page, each)) for each in scrapes]
    stack.callback(lambda: run.wait(_close(servers)))
    endpoints = [
        {"address": f"127.0.0.1:{server.sockets[0].getsockname()[1]}", "events": url}
        for server, url in zip(servers, sender.urls, strict=True)
    ]
    tokenizer = Path(run.options.tokenizer)
    models = [{"name": MODEL, "tokenizer": str(tokenizer.resolve() if tokenizer.exists() else tokenizer)}]
    # `python -m` imports from the working directory first.
    with chdir(run.options.baseline if name == BASELINE and run.options.baseline else "."):
        router = stack.enter_context(Stack()).start_router(endpoints, True, models=models)
    meter = ProcessMeter(router.pid)
    sender.wait_for_subscribers()
    _send_in_bursts(run, sender, meter, sender.engines[0].steps_to_fill, _BURST_BATCHES // engines + 1)

    def reading() -> tuple[float, float, int]:
        return time.monotonic(), meter.cpu_seconds(), sum(map(len, scrapes))

    steps = round(_BUSY_SECONDS * run.options.seconds * STEPS_PER_SECOND)
    cores: Samples = []
    poll_cores: Samples = []
    ages: Samples = []
    with run.profiled(f"busy-engines-{name}", router.pid):
        for _ in range(run.options.repeats):
            batches = sender.encode(steps)
            time.sleep(1)
            started, before, scraped_before = reading()
            run.wait(sender.send(batches, is_paced=True))
            run.wait(meter.idle())
            ended, after, scraped = reading()
            time.sleep(_QUIET_SECONDS)
            later, after_quiet, scraped_later = reading()
            poll_cores.append((after_quiet - after) / (later - ended))
            # A router that falls behind takes longer, and polls all the while. Those count only in real time.
            polls = (scraped - scraped_before) * (after_quiet - after) / max(scraped_later - scraped, 1)
            cores.append((after - before - polls) * STEPS_PER_SECOND / steps + poll_cores[-1])
            gaps = [pair for each in scrapes for pair in pairwise([*each, time.monotonic()])]
            ages.append(max(late - early for early, late in gaps if late > started and early < ended))
    held, indexed = sum(each.pages for each in sender.engines), router.metric("index_blocks")
    if indexed != held or router.metric("index_resets_total"):
        raise InvalidRun(f"the index has {indexed:,.0f} blocks, not {held:,}, or was reset")
    per_half_core = [engines / 2 / each for each in cores]
    run.report.add_row(
        "Events and polls of busy engines",
        {
            "Router": name,
            "Engines": str(engines),
            "Cores": cores,
            "Of these, polls": poll_cores,
            "Engines that take half a core": per_half_core,
            "Oldest load report, s": ages,
        },
    )
    if name == BASELINE:
        return
    run.report.targets += [
        Target("Busy engines whose events and polls take half a core", per_half_core, 200, False, ""),
        Target(f"Oldest load report with {engines} busy engines", ages, 1, unit=" s"),
    ]


def _one_token_pages(run: Run, stack: ExitStack) -> None:
    sides = {}
    for name, kind in {"vLLM, blocks of 16": BusyEngine, "SGLang, pages of 1": BusySglang}.items():
        sender = _sender(run, stack, kind, _PAGED_ENGINES, _PAGED_CACHE_TOKENS)
        engine = name.partition(",")[0].lower()
        index = IndexProcess(sys.executable, engine, name, sender.urls, stack.enter_context(Stack()))
        stack.enter_context(index.channel)
        sender.wait_for_subscribers()
        run.wait(index.meter.idle())
        sides[name] = sender, index, index.meter.resident_bytes()
        _send_in_bursts(run, sender, index.meter, sender.engines[0].steps_to_fill, STEPS_PER_SECOND // 4)
    seconds = _PAGED_SECONDS * run.options.seconds
    cpu: dict[str, Samples] = {name: [] for name in sides}
    for repeat in range(run.options.repeats):
        for name in in_turn(list(sides), repeat):
            sender, index, _ = sides[name]
            before = index.meter.cpu_seconds()
            _send_in_bursts(
                run, sender, index.meter, round(seconds * STEPS_PER_SECOND), STEPS_PER_SECOND // 4
            )
            cpu[name].append((index.meter.cpu_seconds() - before) / seconds / len(sender.engines))
    memory: dict[str, Samples] = {}
    for name, (sender, index, empty_bytes) in sides.items():
        tokens = sum(each.pages * each.page for each in sender.engines)
        memory[name] = [(index.meter.resident_bytes() - empty_bytes) / tokens]
        found = index.ask([each.last_finished for each in sender.engines])[0]
        for number, each in enumerate(sender.engines):
            if found[number][number] != len(each.last_finished) // BLOCK_SIZE:
                raise InvalidRun(f"{name}: the index lacks a part of the last request")
        cells = {"CPU ms a second": scaled(cpu[name], 1000), "Resident bytes a cached token": memory[name]}
        run.report.add_row("One busy engine, by page size", {"Engine": name, **cells})
    for what, figures in {"CPU": cpu, "memory": memory}.items():
        of_vllm, of_sglang = figures.values()
        run.report.targets.append(
            Target(f"Pages of one token over vLLM: {what}", ratios(of_sglang, of_vllm), 3)
        )
