"""A side is one of the set-ups that are compared. Each has its own stub engines and its own checks."""

import asyncio
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

import yaml

from bench.kv_events import BLOCK_SIZE, PREFILL_BLOCKS, StoredBatch, random_steps
from bench.meter import ProcessMeter
from bench.peers import SGLANG_ROUTER, VLLM_ROUTER
from bench.report import InvalidRun
from bench.requests.jobs import MODEL, BenchJob, SharedPrefix
from bench.requests.load import Client
from bench.requests.stubs import StubPool
from bench.run import Run
from extproc.proxy.bootstrap import NOTICE_SECONDS
from fleetsim.stack import Envoy, Process, RouterProcess, Stack, free_port, full_duplex, plain_envoy

ENVOY, FLOOR, OURS, BASELINE = "envoy", "floor", "prefixroute", "baseline"
NGHTTP2, NGHTTP2_FLOOR = "prefixroute-nghttp2", "floor-nghttp2"
TRANSPORT_OF = {OURS: "grpcio", NGHTTP2: "nghttp2"}
SIDES = (ENVOY, FLOOR, NGHTTP2_FLOOR, OURS, NGHTTP2, BASELINE, VLLM_ROUTER, SGLANG_ROUTER)
PASSED = "passed"
RECOVERY_SECONDS = 3
"""An overloaded router steps aside for 2 s, so the next turn waits this long."""

_PEER_WORKERS = 4
_FILL_BURST = 32
_SAMPLE = re.compile(
    r'^prefixroute_(\w+)(?:\{[^\n]*?(?:(?:outcome|reason)="(\w+)")?\})? (\S+)$', re.MULTILINE
)

Drive = Callable[[Client], Awaitable[list[float]]]


@dataclass
class TurnResult:
    """What one side measured in one repeat. CPU times are in seconds per request."""

    router_cpu: float
    envoy_cpu: float
    latencies: list[float]
    resident_bytes: int
    failed_check: str = ""

    @property
    def cpu(self) -> float:
        return self.router_cpu + self.envoy_cpu


class Side:
    """Envoy with no processor. The other sides extend it."""

    label = "Envoy alone"
    is_precise = False
    """Whether the side reads KV events, and so must send each request to its prefix."""
    least_hit_share = 0.9
    """Under concurrent load a router may rightly send a few requests to a second endpoint."""
    router: ProcessMeter | None = None
    envoy: ProcessMeter | None = None
    address: str

    def __init__(self, run: Run, stack: Stack, endpoints: int, blocks: int) -> None:
        self.run = run
        self.stack = stack
        self.pool = StubPool(endpoints, blocks, sends_events=self.is_precise)
        run.wait(self.pool.open())
        self.addresses = [engine.address for engine in self.pool.engines]

    @property
    def pid(self) -> int | None:
        return self.router.pid if self.router else None

    def start(self) -> None:
        self._behind(self.stack.start_envoy_with(plain_envoy(self.addresses)))

    def fill(self) -> None:
        """Fills every engine's cache, and so the index."""
        if self.is_precise:
            self.run.wait(self._fill())

    def hold(self, prefixes: Sequence[SharedPrefix]) -> None:
        """Place the prefixes by events alone. Only a side that tokenizes and reads events finds them."""
        if self.is_precise:
            self.run.wait(self._hold(prefixes))

    def measure(
        self, jobs: Sequence[BenchJob], drive: Drive | None = None, may_fail: bool = False
    ) -> TurnResult:
        """A failed check raises `InvalidRun`. With `may_fail` it is noted in the result instead."""
        self.pool.expect(jobs)
        result = self.run.wait(self._time(len(jobs), drive or (lambda client: client.one_by_one(jobs))))
        try:
            self._require("requests reached an engine", self.pool.served, len(jobs))
            if self.is_precise:
                shared = sum(job.prefix is not None for job in jobs)
                least = shared * self.least_hit_share if drive else shared
                self._require("requests went to their prefix", self.pool.hits, least, shared)
            self._check(jobs, is_concurrent=drive is not None)
        except InvalidRun as failed:
            if not may_fail:
                raise
            result.failed_check = str(failed).removeprefix(f"{self.label}: ")
            time.sleep(RECOVERY_SECONDS)
        return result

    def _check(self, jobs: Sequence[BenchJob], is_concurrent: bool) -> None:
        """Make the checks that apply only to this kind of side."""

    def _require(self, what: str, found: float, least: float, most: float | None = None) -> None:
        if not least <= found <= (least if most is None else most):
            raise InvalidRun(f"{self.label}: {found:,.0f} {what}, not {least:,.0f}")

    def _behind(self, envoy: Envoy) -> None:
        self.envoy, self.address = ProcessMeter(envoy.pid), envoy.address

    async def _time(self, requests: int, drive: Drive) -> TurnResult:
        meters = (self.router, self.envoy)
        client = Client(self.address, self.pool, [self.router] if self.router else [])
        try:
            await client.settle()
            before = [meter.cpu_seconds() if meter else 0 for meter in meters]
            latencies = await drive(client)
            await client.settle()
            after = [meter.cpu_seconds() if meter else 0 for meter in meters]
        finally:
            await client.close()
        router, envoy = ((end - start) / requests for start, end in zip(before, after, strict=True))
        return TurnResult(router, envoy, latencies, sum(meter.resident_bytes() for meter in meters if meter))

    async def _fill(self) -> None:
        assert self.router
        steps = map(_filler, count())
        sent = 0
        for engine in self.pool.engines:
            while engine.cache.blocks < engine.cache.capacity:
                engine.cache.store(next(steps))
                sent += 1
                if sent % _FILL_BURST == 0:
                    await self.router.idle()
        await self.router.idle()

    async def _hold(self, prefixes: Sequence[SharedPrefix]) -> None:
        assert self.router
        engines = self.pool.engines
        for turn, prefix in enumerate(prefixes):
            engines[turn % len(engines)].hold(prefix)
            await self.router.idle()
        await asyncio.sleep(0.1)

    def _await_subscriber(self) -> None:
        for engine in self.pool.engines:
            engine.cache.wait_for_subscriber()


@cache
def _filler(number: int) -> StoredBatch:
    """Every side is filled with the same chains, since making them takes as long as reading them."""
    return next(random_steps(PREFILL_BLOCKS, PREFILL_BLOCKS))


class FloorSide(Side):
    label = "Envoy + floor, grpcio"
    transport = "grpcio"

    def start(self) -> None:
        settings = {"grpc": f"127.0.0.1:{free_port()}", "models": MODEL, "endpoints": self.addresses}
        settings["transport"] = self.transport
        path = self.stack.folder / "floor.yaml"
        path.write_text(yaml.safe_dump(settings))
        argv = [sys.executable, "-m", "bench.requests.floor", path]
        floor = self.stack.spawn(RouterProcess, "floor", argv, str(settings["grpc"])).wait_ready()
        floor.config_path, floor.settings = path, settings
        self.router = ProcessMeter(floor.pid)
        self._behind(self.stack.start_envoy(floor))
        time.sleep(2 * NOTICE_SECONDS)

    def _check(self, jobs: Sequence[BenchJob], is_concurrent: bool) -> None:
        self._require("requests followed the constant pick", self.pool.engines[-1].served, len(jobs))


class Nghttp2FloorSide(FloorSide):
    label = "Envoy + floor, nghttp2"
    transport = "nghttp2"


class PrefixrouteSide(Side):
    label = "Envoy + prefixroute, grpcio"
    is_precise = True
    tokenizer: str | None = None
    audit_share: float | None = None
    transport: str | None = None
    response_headers: bool | None = None
    is_full_duplex = False

    def start(self) -> None:
        endpoints = [{"address": each.address, "events": each.cache.url} for each in self.pool.engines]
        models = [{"name": MODEL, "tokenizer": self.tokenizer or self.run.options.tokenizer}]
        records = self.run.options.record and not isinstance(self, BaselineSide)
        settings = {
            "audit_share": self.audit_share,
            "transport": self.transport,
            "response_headers": self.response_headers,
            "record": str(self.stack.folder / "trace.jsonl") if records else None,
        }
        given = {key: value for key, value in settings.items() if value is not None}
        self._process = self.stack.start_router(endpoints, True, models=models, **given)
        self.router = ProcessMeter(self._process.pid)
        self._behind(self._start_envoy())
        self._await_subscriber()
        time.sleep(2 * NOTICE_SECONDS)

    def _start_envoy(self) -> Envoy:
        return self.stack.start_envoy(self._process, edit=full_duplex if self.is_full_duplex else None)

    def measure(
        self, jobs: Sequence[BenchJob], drive: Drive | None = None, may_fail: bool = False
    ) -> TurnResult:
        self._before = self._counts()
        return super().measure(jobs, drive, may_fail)

    def _check(self, jobs: Sequence[BenchJob], is_concurrent: bool) -> None:
        counts = self._counts()
        rise = counts - self._before
        unscored = {name.split()[1]: n for name, n in rise.items() if name.startswith("unscored_requests")}
        self._require(
            f"requests were scored (unscored: {unscored})", rise["requests_total scored"], len(jobs)
        )
        self._require("prompt tokens", rise["prompt_tokens_total"], sum(job.prompt_tokens for job in jobs))
        # Two questions may share a block by chance, which the stubs do not notice.
        cached = self.pool.cached_tokens
        least = cached * self.least_hit_share if is_concurrent else cached
        self._require("cached tokens", rise["cached_tokens_total"], least, cached + BLOCK_SIZE * len(jobs))
        self._require("blocks are in the index", counts["index_blocks"], self.pool.blocks)

    def _counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for name, label, value in _SAMPLE.findall(self._process.metrics()):
            if name.endswith(("_total", "_blocks")):
                counts[f"{name} {label}".strip()] += int(float(value))
        return counts


class Nghttp2Side(PrefixrouteSide):
    label = "Envoy + prefixroute, nghttp2"
    transport = "nghttp2"


class BaselineSide(PrefixrouteSide):
    """The router of another checkout, behind the Envoy config that that checkout generates."""

    label = "Envoy + baseline"

    def start(self) -> None:
        folder = self.run.options.baseline
        if not (folder and (folder / "extproc").is_dir()):
            raise InvalidRun(f"--baseline {folder} is not a checkout of prefixroute")
        self.tokenizer = self.tokenizer or self.run.options.tokenizer
        if Path(self.tokenizer).exists():
            self.tokenizer = str(Path(self.tokenizer).resolve())
        # `python -m` imports from the working directory first.
        with chdir(folder):
            super().start()

    def _start_envoy(self) -> Envoy:
        flags = [f"--config={self._process.config_path}", f"--listen=127.0.0.1:{free_port()}"]
        bootstrap = subprocess.check_output([sys.executable, "-m", "extproc", "envoy-config", *flags])
        return self.stack.start_envoy_with(yaml.safe_load(bootstrap))


class _Peer(Side):
    python: Path

    def _launch(self, module: str, *flags: str) -> None:
        port = free_port()
        argv = [
            *(self.python, "-m", f"{module}.launch_router", "--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
            *("--worker-startup-check-interval", 1, *flags),
            *("--worker-urls", *(f"http://{address}" for address in self.addresses)),
        ]
        self.address = f"127.0.0.1:{port}"
        ready_at = f"http://{self.address}/readiness"
        self.router = ProcessMeter(self.stack.spawn(Process, module, argv, ready_at).wait_ready().pid)


class VllmRouterSide(_Peer):
    label = "vllm-router kv_aware"
    is_precise = True

    def start(self) -> None:
        sources = [f"--kv-event-source=http://{each.address}={each.cache.url}" for each in self.pool.engines]
        flags = ("--policy", "kv_aware", "--log-level", "warning", "--kv-event-model", MODEL)
        self._launch("vllm_router", *flags, *sources)
        self._await_subscriber()

    def _check(self, jobs: Sequence[BenchJob], is_concurrent: bool) -> None:
        self._require("requests were tokenized", self.pool.renders, len(jobs), _PEER_WORKERS * len(jobs))


class SglangRouterSide(_Peer):
    label = "sglang-router cache_aware"

    def start(self) -> None:
        self._launch("sglang_router", "--policy", "cache_aware", "--log-level", "warn")


_KINDS: dict[str, type[Side]] = {
    ENVOY: Side,
    FLOOR: FloorSide,
    NGHTTP2_FLOOR: Nghttp2FloorSide,
    OURS: PrefixrouteSide,
    NGHTTP2: Nghttp2Side,
    BASELINE: BaselineSide,
    VLLM_ROUTER: VllmRouterSide,
    SGLANG_ROUTER: SglangRouterSide,
}


def checks_of(run: Run, case: str, turns: Sequence[TurnResult]) -> str:
    """Says how the checks went, for a table. A failure also makes the run fail."""
    failures = [each.failed_check for each in turns if each.failed_check]
    if not failures:
        return PASSED
    run.report.refused.append(f"{case}: {failures[0]}")
    return f"failed in {len(failures)} of {len(turns)}: {failures[0]}"


def chosen_transports(run: Run) -> dict[str, str]:
    """Our sides that `--sides` includes, each with its transport."""
    return {name: transport for name, transport in TRANSPORT_OF.items() if name in run.options.sides}


def chosen_routers(run: Run) -> list[str]:
    """Our sides that `--sides` includes, and the baseline if there is one."""
    has_baseline = bool(run.options.baseline) and BASELINE in run.options.sides
    return [*chosen_transports(run), *[BASELINE] * has_baseline]


@contextmanager
def started(
    run: Run,
    name: str,
    endpoints: int | None = None,
    blocks: int | None = None,
    fill: bool = True,
    **settings: object,
) -> Iterator[Side]:
    """Start a side with full caches. `settings` become its attributes."""
    kind = _KINDS[name]
    if issubclass(kind, _Peer):
        endpoints, settings = _PEER_WORKERS, {"python": run.peer(name)}
    run.say(f"starting {kind.label}")
    with Stack() as stack:
        side = kind(run, stack, endpoints or run.options.endpoints, blocks or run.options.blocks)
        vars(side).update(settings)
        try:
            side.start()
            if fill:
                side.fill()
            yield side
        finally:
            run.wait(side.pool.close())
