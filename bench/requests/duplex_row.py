"""Many open streams through full duplex, and the same through the config that we ship."""

from functools import partial
from statistics import fmean

from bench.report import Samples, Target, ratios
from bench.requests.jobs import Work
from bench.requests.load import Client
from bench.requests.sides import Side, TurnResult, chosen_transports, started
from bench.run import Run, in_turn

ROWS = ("full-duplex",)

_STREAMS = 300
# The last stream opens before the first one ends.
_OPENED_PER_SECOND = 200
_WORK = Work(2000, is_shared=True, output_tokens=100, token_seconds=0.025)
_TIMES_AS_LONG, _TIMES_THE_CPU = 1.1, 1.5


def measure(run: Run, row: str) -> None:
    for name, transport in chosen_transports(run).items():
        with (
            run.row(f"{row}, {transport}"),
            started(run, name) as shipped,
            started(run, name, is_full_duplex=True) as duplex,
        ):
            _report(run, transport, _take_turns(run, {"buffered": shipped, "full duplex": duplex}))


def _take_turns(run: Run, sides: dict[str, Side]) -> dict[str, list[TurnResult]]:
    turns: dict[str, list[TurnResult]] = {mode: [] for mode in sides}
    for side in sides.values():
        side.hold(run.jobs.prefixes(_WORK))
        side.measure(run.jobs.make(Work(_WORK.size, is_shared=True), 8))
    for repeat in range(run.options.repeats):
        jobs = run.jobs.make(_WORK, _STREAMS)
        drive = partial(Client.all_open, jobs=jobs, per_second=_OPENED_PER_SECOND)
        for mode in in_turn(list(sides), repeat):
            turns[mode].append(sides[mode].measure(jobs, drive))
    return turns


def _report(run: Run, transport: str, turns: dict[str, list[TurnResult]]) -> None:
    seconds = {mode: [fmean(each.latencies) for each in results] for mode, results in turns.items()}
    cpu = {mode: [each.router_cpu * 1000 for each in results] for mode, results in turns.items()}
    for mode in turns:
        cells: dict[str, str | Samples | None] = {
            "Transport": transport,
            "Body mode": mode,
            "Mean time of a stream, s": seconds[mode],
            "Router CPU for a stream, ms": cpu[mode],
        }
        run.report.add_row(f"{_STREAMS} open streams of {_WORK.output_tokens} tokens", cells)
    for what, figures, limit in (("Time", seconds, _TIMES_AS_LONG), ("Router CPU", cpu, _TIMES_THE_CPU)):
        title = f"{what} of {_STREAMS} open streams, full duplex over buffered, {transport}"
        run.report.targets.append(Target(title, ratios(figures["full duplex"], figures["buffered"]), limit))
