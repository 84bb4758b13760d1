"""The cost of an agent's next turn in each family's prompt format, over that with a trivial template."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.agents.families import BORROWED, FAMILIES
from bench.agents.runs import TOOLS, AgentRun
from bench.kv_events import BLOCK_SIZE, chain_steps, new_hashes
from bench.report import InvalidRun, Samples, Target, percentile, ratios
from bench.requests.jobs import MODEL, PATH, BenchJob, SharedPrefix, Work
from bench.requests.sides import Side, TurnResult, chosen_transports, started
from bench.run import Run, in_turn
from scorer.prompts import Model, ModelSettings, parse_body
from scorer.request import TokenIds

ROWS = tuple(f"agent-{name}" for name in FAMILIES)

_RUNS = 4
_TURNS, _LONG_TURNS = 60, 300
_TURNS_PER_REPEAT = 4
_WARM_UP_TURNS = 30  # A long run grows by this many at a time, so that no step is near the deadline.
_BLOCKS = 1 << 20  # No stub engine has to evict.
_TIMES_THE_TRIVIAL = {"qwen3": 1.5}
_TIMES_THE_TRIVIAL_ELSE = 3
_DEADLINE_MS = 500


class _Driver:
    """Sends agents' turns to one router. Each run's earlier turns are on an engine of its own."""

    def __init__(self, side: Side, model: Model) -> None:
        self.side = side
        self.model = model
        self._last: dict[AgentRun, tuple[TokenIds, SharedPrefix | None]] = {}
        # All runs begin with the template's own words, so every engine holds those.
        openings = [self._tokenize(AgentRun(seed).body(1)) for seed in range(_RUNS + 2)]
        self._opening = _extended(None, min((_shared(openings[0], each) for each in openings[1:]), key=len))
        side.hold([self._opening] * _RUNS if self._opening else [])

    def send(self, agents: Sequence[AgentRun], turns: int) -> TurnResult:
        jobs = [self._job(agent, turns) for agent in agents]
        # The events come before the timing starts, since they cost the same with any template.
        self.side.hold([job.prefix for job in jobs if job.prefix])
        return self.side.measure(jobs)

    def _job(self, agent: AgentRun, turns: int) -> BenchJob:
        body = agent.body(turns)
        tokens, prefix = self._tokenize(body), self._opening
        if agent in self._last:
            before, held = self._last[agent]
            prefix = _extended(held, _shared(before, tokens))
        self._last[agent] = tokens, prefix
        head = f"POST {PATH} HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        request = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
        return BenchJob(Work(len(body), True), agent.job_number(turns), request, len(tokens), b"", prefix, [])

    def _tokenize(self, body: bytes) -> TokenIds:
        return self.model.read(parse_body(PATH, body)).prompts[0].tokens


def _shared(first: TokenIds, second: TokenIds) -> TokenIds:
    """The tokens of the whole blocks with which both begin."""
    size = min(len(first), len(second))
    same = int(np.argmax(np.append(first[:size] != second[:size], True)))
    return first[: same // BLOCK_SIZE * BLOCK_SIZE]


def _extended(held: SharedPrefix | None, tokens: TokenIds) -> SharedPrefix | None:
    """A prefix of these tokens, with the events for the blocks that follow those held."""
    new = tokens[len(held.tokens) if held else 0 :]
    if not len(new):
        return held
    hashes = new_hashes(len(new) // BLOCK_SIZE)
    return SharedPrefix(
        [], tokens, int(hashes[-1]), chain_steps(new, hashes, held.last_hash if held else None)
    )


def measure(run: Run, row: str) -> None:
    name = row.removeprefix("agent-")
    family = FAMILIES[name]
    # Only one transport runs, since each router takes seconds to load its tokenizer.
    for side_name, transport in list(chosen_transports(run).items())[:1]:
        with run.row(row), ExitStack() as stack:
            scratch = Path(stack.enter_context(TemporaryDirectory()))
            folders = [str(family.write(scratch / str(each), is_trivial=each)) for each in (False, True)]
            # Our own copies of the models load while the routers load theirs.
            loader = stack.enter_context(ThreadPoolExecutor(1))
            models = loader.map(Model.load, [ModelSettings(name=MODEL, tokenizer=each) for each in folders])
            sides = [
                stack.enter_context(started(run, side_name, _RUNS, _BLOCKS, fill=False, tokenizer=each))
                for each in folders
            ]
            drivers = list(map(_Driver, sides, models))
            if drivers[1].model.format != "hf":
                raise InvalidRun("the trivial template is not the one in use")
            run.report.note(BORROWED)
            with run.profiled(row, drivers[0].side.pid):
                real, trivial = _growing(run, drivers)
            cells: dict[str, str | Samples | None] = {
                "Family": family.label,
                "Transport": transport,
                "Router CPU, ms": _cpu_ms(real),
                "With a trivial template, ms": _cpu_ms(trivial),
                "p50, ms": [_latency_ms(each, 0.5) for each in real],
            }
            what = f"Router CPU for an agent's next turn over that with a trivial template: {family.label}"
            limit = _TIMES_THE_TRIVIAL.get(name, _TIMES_THE_TRIVIAL_ELSE)
            run.report.targets.append(Target(what, ratios(_cpu_ms(real), _cpu_ms(trivial)), limit))
            run.report.add_row(f"An agent's next turn, after {_TURNS} turns with {TOOLS} tools", cells)
            _add_long_run(run, family.label, drivers[0])


def _growing(run: Run, drivers: list[_Driver]) -> list[list[list[TurnResult]]]:
    """By driver and by repeat, the results of turns that lie on both sides of turn 60."""
    agents = [AgentRun(seed) for seed in range(_RUNS)]
    repeats = run.options.repeats
    turn = max(_TURNS - repeats * _TURNS_PER_REPEAT // 2, 3)
    for driver in drivers:
        for warm_up in (turn // 2, turn - 1, turn):
            driver.send(agents, warm_up)
    results: dict[_Driver, list[list[TurnResult]]] = {each: [[] for _ in range(repeats)] for each in drivers}
    for repeat in range(repeats):
        for _ in range(_TURNS_PER_REPEAT):
            turn += 1
            for driver in in_turn(drivers, turn):
                results[driver][repeat].append(driver.send(agents, turn))
    return list(results.values())


def _add_long_run(run: Run, label: str, driver: _Driver) -> None:
    growing, unseen = [AgentRun(_RUNS)], [AgentRun(_RUNS + 1)]
    first = _LONG_TURNS - _TURNS_PER_REPEAT + 1
    for turns in (*range(_WARM_UP_TURNS, first - 2, _WARM_UP_TURNS), first - 2, first - 1):
        driver.send(growing, turns)
    results = [driver.send(growing, turns) for turns in range(first, _LONG_TURNS + 1)]
    slowest = [_latency_ms(results, 1)]
    try:
        at_once: str | Samples = [_latency_ms([driver.send(unseen, _LONG_TURNS)], 1)]
    except InvalidRun as invalid:
        if "'deadline'" not in str(invalid):
            raise
        at_once = "past the deadline"
    cells: dict[str, str | Samples | None] = {
        "Family": label,
        "Next turn, router CPU, ms": _cpu_ms([results]),
        "Next turn, slowest, ms": slowest,
        "Never seen, ms": at_once,
    }
    run.report.add_row(f"An agent's run of {_LONG_TURNS} turns", cells)
    what = f"Slowest scored request near turn {_LONG_TURNS}: {label}"
    run.report.targets.append(Target(what, slowest, _DEADLINE_MS, unit=" ms"))


def _cpu_ms(repeats: list[list[TurnResult]]) -> Samples:
    return [sum(each.router_cpu for each in results) / len(results) * 1000 for results in repeats]


def _latency_ms(results: list[TurnResult], share: float) -> float:
    return percentile([latency for each in results for latency in each.latencies], share) * 1000
