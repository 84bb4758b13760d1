"""Many open streams through full duplex, and the same through the config that we ship."""

from contextlib import ExitStack
from functools import partial
from statistics import fmean

from bench.report import Samples, Target, ratios
from bench.requests.jobs import Work
from bench.requests.load import Client
from bench.requests.sides import PASSED, Side, TurnResult, checks_of, chosen_transports, started
from bench.run import Run, in_turn

ROWS = ("full-duplex",)

_STREAMS = 300
# The last stream opens before the first one ends.
_OPENED_PER_SECOND = 100
_WORK = Work(2000, is_shared=True, output_tokens=100, token_seconds=0.032)
_TIMES_AS_LONG, _TIMES_THE_CPU = 1.1, 1.5
_BUFFERED, _FULL_DUPLEX = "buffered", "full duplex"
_MODES = {
    _BUFFERED: {},
    _FULL_DUPLEX: {"is_full_duplex": True},
    "full duplex, with `response_headers`": {"is_full_duplex": True, "response_headers": True},
}


def measure(run: Run, row: str) -> None:
    for name, transport in chosen_transports(run).items():
        with run.row(f"{row}, {transport}"), ExitStack() as stack:
            # With this many requests open on 8 prefixes, the router is right to spread them.
            sides = {
                mode: stack.enter_context(
                    started(run, name, None, None, False, least_hit_share=0, **settings)
                )
                for mode, settings in _MODES.items()
            }
            _report(run, transport, _take_turns(run, sides))


def _take_turns(run: Run, sides: dict[str, Side]) -> dict[str, list[TurnResult]]:
    turns: dict[str, list[TurnResult]] = {mode: [] for mode in sides}
    for side in sides.values():
        side.hold(run.jobs.prefixes(_WORK))
        side.measure(run.jobs.make(Work(_WORK.size, is_shared=True), 8))
    for repeat in range(run.options.repeats):
        jobs = run.jobs.make(_WORK, _STREAMS)
        drive = partial(Client.all_open, jobs=jobs, per_second=_OPENED_PER_SECOND)
        for mode in in_turn(list(sides), repeat):
            turns[mode].append(sides[mode].measure(jobs, drive, may_fail=True))
    return turns


def _report(run: Run, transport: str, turns: dict[str, list[TurnResult]]) -> None:
    seconds = {mode: [fmean(each.latencies) for each in results] for mode, results in turns.items()}
    cpu = {mode: [each.router_cpu * 1000 for each in results] for mode, results in turns.items()}
    checks = {mode: checks_of(run, f"{mode} on {transport}", results) for mode, results in turns.items()}
    for mode in turns:
        cells: dict[str, str | Samples | None] = {
            "Transport": transport,
            "Body mode": mode,
            "Mean time of a stream, s": seconds[mode],
            "Router CPU for a stream, ms": cpu[mode],
            "Checks": checks[mode],
        }
        run.report.add_row(f"{_STREAMS} open streams of {_WORK.output_tokens} tokens", cells)
    for what, figures, limit in (("Time", seconds, _TIMES_AS_LONG), ("Router CPU", cpu, _TIMES_THE_CPU)):
        title = f"{what} of {_STREAMS} open streams, full duplex over buffered, {transport}"
        figure = ratios(figures[_FULL_DUPLEX], figures[_BUFFERED])
        is_void = not checks[_FULL_DUPLEX] == checks[_BUFFERED] == PASSED
        run.report.targets.append(Target(title, figure, limit, is_void=is_void))
