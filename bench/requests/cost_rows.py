"""The cost of a request on each side."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from statistics import fmean, median
from typing import NamedTuple

from bench.agents.downloads import fetched
from bench.peers import VERSIONS, VLLM_ROUTER
from bench.report import Samples, Target, cell, percentile, ratios, scaled
from bench.requests.jobs import BenchJob, JobMaker, Work
from bench.requests.sides import (
    BASELINE,
    FLOOR,
    NGHTTP2,
    NGHTTP2_FLOOR,
    OURS,
    SIDES,
    TRANSPORT_OF,
    Nghttp2Side,
    PrefixrouteSide,
    Side,
    TurnResult,
    started,
)
from bench.run import Run, in_turn

ROWS = {
    f"{kind}-{size}": (size, kind == "shared", 0)
    for kind in ("shared", "new")
    for size in ("2k", "32k", "400k", "8000-tokens")
} | {"streamed-2k": ("2k", True, 16)}
"""The size of the chat, whether it has a shared prefix, and the chunks of a streamed answer."""
GEMMA_ROWS = {"gemma-2k": "new-2k", "gemma-32k": "new-32k", "gemma-400k": "new-400k"}

_ROUTER_CPU, _CPU = "Router CPU", "CPU with Envoy"
_READERS: dict[str, Callable[[TurnResult], float]] = {
    _ROUTER_CPU: lambda each: each.router_cpu,
    _CPU: lambda each: each.cpu,
    "p50": lambda each: percentile(each.latencies, 0.5),
}


class _Ratio(NamedTuple):
    quantity: str
    above: str
    below: str
    table: str
    name: str
    limits: Mapping[str, float]
    """The rows for which it is a target."""


def _shared(*limits: float) -> dict[str, float]:
    return dict(zip(("shared-2k", "shared-32k", "shared-400k"), limits, strict=True))


_ON_NEW_TEXT = dict.fromkeys(("new-2k", "new-32k", "new-400k"), 1.0)
_PEER, _OWN = "CPU over vllm-router's", "CPU over the baseline's"
_LATENCY, _FLOORS = "p50, over vllm-router's", "Router CPU, over its floor"
_PEER_CPU = _shared(1.3, 0.4, 0.17) | {"new-32k": 1, "new-400k": 1}
_PEER_P50 = _ON_NEW_TEXT | {"shared-32k": 0.5, "shared-400k": 0.2}
_FLOOR_CPU = {"shared-2k": 1.5, "shared-32k": 1.6, "shared-8000-tokens": 3, "new-8000-tokens": 3}
_RATIOS = (
    _Ratio(_ROUTER_CPU, OURS, BASELINE, _OWN, "grpcio over the baseline", dict.fromkeys(ROWS, 1.0)),
    _Ratio(_CPU, NGHTTP2, BASELINE, _OWN, "nghttp2 over the baseline", _shared(0.75, 0.75, 0.75)),
    _Ratio(_CPU, OURS, VLLM_ROUTER, _PEER, "grpcio over vllm-router", _shared(2.4, 0.7, 0.2)),
    _Ratio(_CPU, NGHTTP2, VLLM_ROUTER, _PEER, "nghttp2 over vllm-router", _PEER_CPU),
    _Ratio(_CPU, BASELINE, VLLM_ROUTER, _PEER, "the baseline over vllm-router", {}),
    _Ratio("p50", OURS, VLLM_ROUTER, _LATENCY, "grpcio over vllm-router", {}),
    _Ratio("p50", NGHTTP2, VLLM_ROUTER, _LATENCY, "nghttp2 over vllm-router", _PEER_P50),
    _Ratio(_ROUTER_CPU, OURS, FLOOR, _FLOORS, "grpcio over its floor", _FLOOR_CPU),
    _Ratio(_ROUTER_CPU, NGHTTP2, NGHTTP2_FLOOR, _FLOORS, "nghttp2 over its floor", {}),
)
_IDLE_SECONDS = 2.0

TurnResults = dict[str, list[TurnResult]]
_Cells = dict[str, str | Samples | None]


def measure(
    run: Run, rows: Sequence[str], maker: JobMaker, names: Sequence[str] = SIDES, suffix: str = ""
) -> None:
    with ExitStack() as stack:
        sides = {}
        for name in names:
            if name == BASELINE and not run.options.baseline:
                continue
            if name in run.options.sides and (name not in VERSIONS or run.peer(name)):
                with run.row(f"starting {name}"):
                    sides[name] = stack.enter_context(started(run, name, tokenizer=maker.tokenizer))
        for row in rows if sides else ():
            with run.part(row):
                _measure_row(run, GEMMA_ROWS.get(row, row), maker, sides, suffix)
        if not suffix:
            with run.part("idle"):
                _add_idle(run, list(sides.values()))


def measure_gemma(run: Run, rows: Sequence[str]) -> None:
    maker = JobMaker(run.options.gemma_tokenizer or str(fetched("gemma3")))
    measure(run, rows, maker, (OURS, NGHTTP2, VLLM_ROUTER), ", Gemma's tokenizer")


def _measure_row(run: Run, row: str, maker: JobMaker, sides: Mapping[str, Side], suffix: str) -> None:
    size, is_shared, chunks = ROWS[row]
    work = Work(int(size[:-1]) * 1000 if size.endswith("k") else maker.size_of(8000), is_shared, chunks)
    title = f"{'' if size.endswith('k') else '8,000 tokens, '}{work}{', streamed' * bool(chunks)}{suffix}"
    turns, tokens = interleave(run, maker, {name: (sides[name], work) for name in sides}, title)
    _add_rows(run, title, tokens, sides, turns)
    _add_ratios(run, row, title, turns)


def interleave(
    run: Run, maker: JobMaker, cases: Mapping[str, tuple[Side, Work]], title: str
) -> tuple[TurnResults, float]:
    """Run the cases in turns on the same requests. Return their results and the mean prompt length.

    A case that fails a check is reported and left out, and the others go on.
    """
    options = run.options
    for side, work in cases.values():
        side.hold(maker.prefixes(work))
    works = dict.fromkeys(work for _, work in cases.values())
    turns: TurnResults = {name: [] for name in cases}
    tokens: list[int] = []

    def take_turns(names: Sequence[str], jobs: Mapping[Work, Sequence[BenchJob]]) -> None:
        for name in filter(turns.__contains__, names):
            side, work = cases[name]
            results = turns.pop(name)
            with run.row(title):
                turns[name] = [*results, side.measure(jobs[work])]

    # The warm-up has at least one request for each shared prefix.
    warm_up = {work: maker.make(work, max(work.requests_in(options.seconds / 4), 8)) for work in works}
    take_turns(list(cases), warm_up)
    ours = [side.pid for side, _ in cases.values() if type(side) in (PrefixrouteSide, Nghttp2Side)]
    with run.profiled(title, ours[-1] if ours else None):
        for repeat in range(options.repeats):
            jobs = {work: maker.make(work, work.requests_in(options.seconds)) for work in works}
            tokens += [job.prompt_tokens for each in jobs.values() for job in each]
            take_turns(in_turn(list(cases), repeat), jobs)
    return {name: turns[name][1:] for name in cases if name in turns}, fmean(tokens)


def _add_rows(run: Run, title: str, tokens: float, sides: Mapping[str, Side], turns: TurnResults) -> None:
    """Adds a row for each side, and rows that have the medians of all sides."""
    cpu: _Cells = {"Chat": title}
    latency, cores = dict(cpu), dict(cpu)
    for name, each in turns.items():
        label = sides[name].label
        pooled = [latency for one in each for latency in one.latencies]
        with_envoy, alone, p50 = (scaled(_read(what, each), 1000) for what in (_CPU, _ROUTER_CPU, "p50"))
        # A p99 of a few requests is only their maximum.
        p99 = [percentile(pooled, 0.99) * 1000] if len(pooled) >= 100 else None
        cells: _Cells = {
            "Chat": title,
            "Tokens": f"{tokens:,.0f}",
            "Side": label,
            "CPU, ms": with_envoy,
            "p50, ms": p50,
            "p99, ms": p99,
            "CPU without Envoy, ms": alone if sides[name].router else None,
            "Resident, MB": [each[-1].resident_bytes / 1e6],
        }
        run.report.add_row("Per request", cells)
        cpu[label] = [median(with_envoy)]
        latency[label] = " / ".join(cell([median(one)]) for one in (p50, p99) if one)
        if name in TRANSPORT_OF:
            cores["Envoy"] = [median(one.envoy_cpu * 1000 for one in each)]
            cores[f"Router on {TRANSPORT_OF[name]}"] = [median(alone)]
    run.report.add_row("CPU per request, in ms", cpu)
    run.report.add_row("Latency, p50 / p99, in ms", latency)
    run.report.add_row("Cores for 1,000 requests a second", cores)


def _add_ratios(run: Run, row: str, title: str, turns: TurnResults) -> None:
    tables: dict[str, _Cells] = {}
    for quantity, above, below, table, name, limits in _RATIOS:
        figure = ratios(*(_read(quantity, turns.get(side, [])) for side in (above, below)))
        if figure:
            tables.setdefault(table, {"Chat": title})[f"{quantity}, {name}"] = figure
        # vllm-router's targets are listed even if it did not run. The other sides are optional.
        if row in limits and (figure or below == VLLM_ROUTER):
            run.report.targets.append(Target(f"{quantity}, {name}: {title}", figure, limits[row]))
    for table, cells in tables.items():
        run.report.add_row(table, cells)


def _read(quantity: str, turns: Sequence[TurnResult]) -> Samples:
    return [_READERS[quantity](each) for each in turns]


def _add_idle(run: Run, sides: Sequence[Side]) -> None:
    meters = {side.label: side.router for side in sides if side.router}
    before = {label: meter.cpu_seconds() for label, meter in meters.items()}
    seconds = _IDLE_SECONDS * run.options.seconds
    time.sleep(seconds)
    for label, meter in meters.items():
        share = scaled([meter.cpu_seconds() - before[label]], 1000 / seconds)
        cells: _Cells = {"Side": label, "CPU without Envoy, ms a second": share}
        cells["Resident without Envoy, MB"] = [meter.resident_bytes() / 1e6]
        run.report.add_row("With no requests", cells)
