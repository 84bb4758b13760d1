"""The cost of a request on each side."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from bench.peers import VERSIONS, VLLM_ROUTER
from bench.report import Samples, Target, percentile, ratios, scaled
from bench.requests import gemma
from bench.requests.jobs import JobMaker, Work
from bench.requests.sides import BASELINE, FLOOR, OURS, SIDES, PrefixrouteSide, Side, TurnResult, started
from bench.run import Run, in_turn
from extproc.errors import ConfigError

ROWS = {
    f"{kind}-{size}": (size, kind == "shared")
    for kind in ("shared", "new")
    for size in ("2k", "32k", "400k", "8000-tokens")
}
GEMMA_ROWS = {"gemma-32k": "new-32k", "gemma-400k": "new-400k"}

_TIMES_THE_FLOOR = {"shared-2k": 1.5, "shared-32k": 2, "shared-8000-tokens": 3, "new-8000-tokens": 3}
_TIMES_BETTER = {"shared-32k": 2, "shared-400k": 5, "new-32k": 1, "new-400k": 1}
_TIMES_THE_BASELINE = 1.05
_IDLE_SECONDS = 2.0

TurnResults = dict[str, list[TurnResult]]


def measure(
    run: Run, rows: Sequence[str], maker: JobMaker, names: Sequence[str] = SIDES, suffix: str = ""
) -> None:
    with ExitStack() as stack:
        sides = {}
        for name in names:
            if name == BASELINE and not run.options.baseline:
                continue
            if name in run.options.sides and (name not in VERSIONS or run.peer(name)):
                try:
                    sides[name] = stack.enter_context(started(run, name, tokenizer=maker.tokenizer))
                except ConfigError as error:
                    if name not in VERSIONS:
                        raise
                    run.say(str(error))
                    run.report.note(f"{name} did not start, so its figures are left out.")
        for row in rows if sides else ():
            size, is_shared = ROWS[row]
            work = Work(int(size[:-1]) * 1000 if size.endswith("k") else maker.size_of(8000), is_shared)
            title = f"{work}{suffix}" if size.endswith("k") else f"8,000 tokens, {work}{suffix}"
            with run.row(title):
                turns, tokens = interleave(run, maker, {name: (sides[name], work) for name in sides}, title)
                _add_rows(run, title, tokens, sides, turns)
                _add_targets(run, row, title, turns)
        if not suffix:
            _add_idle(run, list(sides.values()))


def measure_gemma(run: Run, rows: Sequence[str]) -> None:
    with TemporaryDirectory() as folder:
        tokenizer = run.options.gemma_tokenizer
        origin = tokenizer or f"built from the vocabulary of {gemma.SOURCE}, not Gemma's own"
        run.report.note(f"The Gemma-class tokenizer is {origin}.")
        maker = JobMaker(tokenizer or str(gemma.write_gemma_class(Path(folder))))
        measure(run, [GEMMA_ROWS[row] for row in rows], maker, (OURS, VLLM_ROUTER), ", Gemma-class tokenizer")


def interleave(
    run: Run, maker: JobMaker, cases: Mapping[str, tuple[Side, Work]], title: str
) -> tuple[TurnResults, float]:
    """Run the cases in turns on the same requests. Return their results and the mean prompt length."""
    options = run.options
    for side, work in cases.values():
        side.hold(maker.prefixes(work))
    works = dict.fromkeys(work for _, work in cases.values())
    turns: TurnResults = {name: [] for name in cases}
    tokens: list[int] = []
    # The warm-up has at least one request for each shared prefix.
    warm_up = {work: maker.make(work, max(work.requests_in(options.seconds / 2), 8)) for work in works}
    for side, work in cases.values():
        side.measure(warm_up[work])
    ours = [side.pid for side, _ in cases.values() if type(side) is PrefixrouteSide]
    with run.profiled(title, ours[-1] if ours else None):
        for repeat in range(options.repeats):
            jobs = {work: maker.make(work, work.requests_in(options.seconds)) for work in works}
            tokens += [job.prompt_tokens for each in jobs.values() for job in each]
            for name in in_turn(list(cases), repeat):
                side, work = cases[name]
                turns[name].append(side.measure(jobs[work]))
    return turns, fmean(tokens)


def _add_rows(run: Run, title: str, tokens: float, sides: Mapping[str, Side], turns: TurnResults) -> None:
    for name, side in sides.items():
        each = turns[name]
        pooled = [latency for one in each for latency in one.latencies]
        cells: dict[str, str | Samples | None] = {
            "Chat": title,
            "Tokens": f"{tokens:,.0f}",
            "Side": side.label,
            "CPU, ms": [one.cpu * 1000 for one in each],
            "Without Envoy, ms": [one.router_cpu * 1000 for one in each] if side.router else None,
            "p50, ms": [_p50(one) * 1000 for one in each],
            # A p99 of a few requests is only their maximum.
            "p99, ms": [percentile(pooled, 0.99) * 1000] if len(pooled) >= 100 else None,
            "Resident, MB": [each[-1].resident_bytes / 1e6],
        }
        run.report.add_row("Per request", cells)


def _add_targets(run: Run, row: str, title: str, turns: TurnResults) -> None:
    def ratio(above: str, below: str, read: Callable[[TurnResult], float]) -> Samples | None:
        return ratios(*([read(each) for each in turns.get(name, [])] for name in (above, below)))

    targets = run.report.targets
    if row in _TIMES_THE_FLOOR:
        figure = ratio(OURS, FLOOR, lambda each: each.router_cpu)
        targets.append(Target(f"Router CPU over the floor's: {title}", figure, _TIMES_THE_FLOOR[row]))
    if BASELINE in turns:
        figure = ratio(OURS, BASELINE, lambda each: each.router_cpu)
        targets.append(Target(f"Router CPU over the baseline's: {title}", figure, _TIMES_THE_BASELINE))
    if row in _TIMES_BETTER:
        for name, read in (("CPU", lambda each: each.cpu), ("p50", _p50)):
            what = f"vllm-router's {name} over ours with Envoy: {title}"
            targets.append(Target(what, ratio(VLLM_ROUTER, OURS, read), _TIMES_BETTER[row], at_most=False))


def _add_idle(run: Run, sides: Sequence[Side]) -> None:
    meters = {side.label: side.router for side in sides if side.router}
    before = {label: meter.cpu_seconds() for label, meter in meters.items()}
    seconds = _IDLE_SECONDS * run.options.seconds
    time.sleep(seconds)
    for label, meter in meters.items():
        share = scaled([meter.cpu_seconds() - before[label]], 1000 / seconds)
        run.report.add_row("With no requests", {"Side": label, "CPU without Envoy, ms a second": share})


def _p50(each: TurnResult) -> float:
    return percentile(each.latencies, 0.5)
