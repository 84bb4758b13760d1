"""How the router's CPU per request grows with the prompt, the fleet and the output."""

from collections.abc import Mapping
from functools import partial

from bench.report import Samples, Target, ratios
from bench.requests.cost_rows import interleave
from bench.requests.jobs import Work
from bench.requests.load import Client
from bench.requests.sides import OURS, Side, started
from bench.run import Run, in_turn
from extproc.config.schema import Config
from extproc.proxy.exchange import Sampler

ROWS = ("prompt-10x", "endpoints", "output")

_TABLE = "Router CPU as the work grows"
_FLEETS = (8, 512)
_SHORT, _LONG = 10, 10_000
_STREAMS_PER_SECOND = 100
_SAMPLED_REQUESTS = 1_000_000
_NO_CHANGE = 1.1
_AUDITED_TOKENS = 200
_AUDITED_STREAMS = 4
_TOKEN_SECONDS = 0.005


def measure(run: Run, row: str) -> None:
    with run.row(row):
        if row == "prompt-10x":
            with started(run, OURS) as side:
                for is_shared in (True, False):
                    works = [Work(size, is_shared) for size in (40_000, 400_000)]
                    what = f"10x the prompt, {'shared prefix' if is_shared else 'never seen'}"
                    _compare(run, what, {str(work): (side, work) for work in works}, 11)
        elif row == "endpoints":
            work = Work(32_000, is_shared=True)
            few, many = _FLEETS
            with started(run, OURS, few) as small, started(run, OURS, many) as large:
                cases = {
                    f"{few} endpoints, {work}": (small, work),
                    f"{many} endpoints, {work}": (large, work),
                }
                _compare(run, f"{few} to {many} endpoints", cases, 1.5)
        else:
            _output(run)


def _compare(run: Run, what: str, cases: Mapping[str, tuple[Side, Work]], limit: float) -> None:
    turns, _ = interleave(run, run.jobs, cases, what)
    if len(turns) < len(cases):
        return
    _report(run, what, {name: [each.router_cpu * 1000 for each in turns[name]] for name in cases}, limit)


def _report(run: Run, what: str, milliseconds: Mapping[str, Samples], limit: float) -> None:
    for name, figure in milliseconds.items():
        run.report.add_row(_TABLE, {"Case": name, "CPU per request, ms": figure})
    less, more = milliseconds.values()
    run.report.targets.append(Target(f"Router CPU per request: {what}", ratios(more, less), limit))


def _output(run: Run) -> None:
    """Measure what output tokens cost. Audited responses are timed apart, as a burst hides their cost."""
    requests = max(round(_STREAMS_PER_SECOND * run.options.seconds), 8)
    with started(run, OURS, audit_share=0) as side, run.profiled("output", side.pid):
        short, long = _streams(run, side, (_SHORT, _LONG), 0, requests)
    what = f"{_SHORT} to {_LONG:,} output tokens"
    figures = {f"{_SHORT} output tokens, not audited": short, f"{_LONG:,} output tokens, not audited": long}
    _report(run, f"{what}, not audited", figures, _NO_CHANGE)

    with started(run, OURS, fill=False, audit_share=1) as side, run.profiled("output-audited", side.pid):
        few, many = _streams(run, side, (1, 1 + _AUDITED_TOKENS), _TOKEN_SECONDS, _AUDITED_STREAMS)
    per_token = [(more - less) / _AUDITED_TOKENS for less, more in zip(few, many, strict=True)]
    run.report.add_row(
        _TABLE, {"Case": "each output token of an audited response", "CPU per request, ms": per_token}
    )
    share = Config.model_fields["audit_share"].default
    with_audits = {
        f"{tokens:,} output tokens, default audits (computed)": [
            plain + _audited_chunks(share, tokens) * token
            for plain, token in zip(figure, per_token, strict=True)
        ]
        for tokens, figure in ((_SHORT, short), (_LONG, long))
    }
    _report(run, f"{what}, with the default audits (computed)", with_audits, _NO_CHANGE)


def _audited_chunks(share: float, tokens: int) -> float:
    """Return the mean number of chunks audited for each request, by running the router's sampler."""
    sampler, chunks = Sampler(share), 0
    for _ in range(_SAMPLED_REQUESTS):
        for _ in range(tokens if sampler.takes_next() else 0):
            sampler.count_chunk()
            chunks += 1
    return chunks / _SAMPLED_REQUESTS


def _streams(run: Run, side: Side, lengths: tuple[int, int], pause: float, requests: int) -> list[Samples]:
    """Return CPU ms per request. Both lengths take equally long, so both include as many scrapes."""
    longest = max(lengths)
    works = [Work(2000, True, tokens, pause * longest / tokens) for tokens in lengths]
    side.hold(run.jobs.prefixes(works[0]))
    figures: dict[Work, Samples] = {work: [] for work in works}
    for repeat in range(-1, run.options.repeats):
        for work in in_turn(works, repeat):
            jobs = run.jobs.make(work, requests)
            drive = partial(Client.at_rate, jobs=jobs, per_second=_STREAMS_PER_SECOND)
            figures[work].append(side.measure(jobs, drive).router_cpu * 1000)
    # The first round only warms up.
    return [figure[1:] for figure in figures.values()]
