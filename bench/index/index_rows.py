"""The index alone: events, memory and lookups, beside Dynamo's, and at ten times the size."""

from collections.abc import Mapping
from contextlib import ExitStack

from bench.index.side import EventShape, IndexSide, started_index
from bench.kv_events import random_tokens
from bench.peers import DYNAMO
from bench.report import Samples, Target, ratios, scaled
from bench.requests.sides import OURS
from bench.run import Run, in_turn

_CHAIN_BLOCKS = 512
_HOLDERS = 8
_LOOKUPS_PER_SECOND = 32
_TURNOVERS = 3
_LONG = EventShape("chains of 512, 64 blocks an event", _CHAIN_BLOCKS, one_hash_removals=False)
_STEPS = EventShape(
    "decode steps of 64 requests: 4 stores, 4 removals", 16, True, 1, running=64, events_a_batch=4
)
# Each row has the shape of its events, and the share of --blocks that it holds.
_EVENT_ROWS = {
    "events": (_LONG, 1),
    "events-one-hash": (EventShape("chains of 512, one hash a removal", _CHAIN_BLOCKS, True), 0.25),
    "events-short": (EventShape("chains of 4, one hash a removal", 4, True), 0.25),
    "events-decode": (EventShape("chains of 64, one block a batch", 64, True, step_blocks=1), 1 / 64),
    "events-steps": (_STEPS, 1 / 16),
}
ROWS = (*_EVENT_ROWS, "lookup", "index-10x")


def measure(run: Run, row: str) -> None:
    with run.row(row), ExitStack() as stack:
        blocks = run.options.blocks
        if row == "index-10x":
            _tenfold(run, stack)
            return
        shape, share = _EVENT_ROWS.get(row, (_LONG, 1))
        sides = {
            name: stack.enter_context(started_index(run, name, shape, int(blocks * share)))
            for name in (OURS, DYNAMO)
            if name in run.options.sides and (name == OURS or run.peer(name))
        }
        for side in sides.values():
            side.turn_over(1)
        if sides:
            with run.profiled(row, sides[OURS].meter.pid if OURS in sides else None):
                if row == "lookup":
                    _lookups(run, sides)
                else:
                    _events(run, sides, shape)


def _events(run: Run, sides: Mapping[str, IndexSide], shape: EventShape) -> None:
    repeats = run.options.repeats
    first = {name: side.latest_chains() for name, side in sides.items()}
    rates: dict[str, Samples] = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in in_turn(list(sides), repeat):
            rates[name].append(sides[name].turn_over(_TURNOVERS / repeats))
    memory = {name: [side.grown_bytes() / side.blocks] for name, side in sides.items()}
    for name, side in sides.items():
        side.check(evicted=first[name])
    for name, side in sides.items():
        cells: dict[str, str | Samples | None] = {
            "Events": shape.label,
            "Blocks held": f"{side.blocks:,}",
            "Index": side.label,
            "Thousand blocks per CPU second": scaled(rates[name], 1e-3),
            "Resident bytes a block": memory[name],
        }
        run.report.add_row("Events and memory", cells)
    if what := {_LONG: "long chains", _STEPS: "decode steps"}.get(shape):
        figure = ratios(rates.get(OURS), rates.get(DYNAMO))
        what = f"Event blocks per CPU second over Dynamo's: {what}"
        run.report.targets.append(Target(what, figure, 1, at_most=False))
    if shape is _LONG:
        what = "Memory per (block, endpoint) after three turnovers"
        run.report.targets.append(Target(what, memory.get(OURS), 200, unit=" B"))


def _time_lookups(run: Run, sides: Mapping[str, IndexSide]) -> tuple[dict[str, Samples], dict[str, Samples]]:
    """CPU seconds for prompts that are looked up for the first time, and for the same ones again."""
    endpoints = run.options.endpoints
    room = min(side.blocks for side in sides.values()) // (_CHAIN_BLOCKS * _HOLDERS * 2)
    count = max(min(round(_LOOKUPS_PER_SECOND * run.options.seconds), room), 1)
    first: dict[str, Samples] = {name: [] for name in sides}
    again: dict[str, Samples] = {name: [] for name in sides}
    for side in sides.values():
        side.check(evicted={})
    for repeat in range(run.options.repeats):
        chains = [
            (
                random_tokens(_CHAIN_BLOCKS),
                sorted({(turn * _HOLDERS + n) % endpoints for n in range(_HOLDERS)}),
            )
            for turn in range(count)
        ]
        for name in in_turn(list(sides), repeat):
            sides[name].share(chains)
            first[name].append(sides[name].look_up(chains))
            again[name].append(sides[name].look_up(chains))
    return first, again


def _lookups(run: Run, sides: Mapping[str, IndexSide]) -> None:
    first, again = _time_lookups(run, sides)
    for name, side in sides.items():
        run.report.add_row(
            f"Lookup of {_CHAIN_BLOCKS} blocks from a list of token ids",
            {
                "Index": side.label,
                "First time, CPU us": scaled(first[name], 1e6),
                "Again, CPU us": scaled(again[name], 1e6),
            },
        )
    figure = ratios(first.get(OURS), first.get(DYNAMO))
    run.report.targets.append(Target(f"Lookup CPU over Dynamo's, {_CHAIN_BLOCKS} blocks", figure, 1))


def _tenfold(run: Run, stack: ExitStack) -> None:
    unit = run.options.endpoints * _CHAIN_BLOCKS
    small = max(run.options.blocks // 10 // unit, 2) * unit
    sides = {
        f"{blocks:,}": stack.enter_context(started_index(run, OURS, _LONG, blocks))
        for blocks in (small, 10 * small)
    }
    for side in sides.values():
        side.turn_over(1)
    seconds: dict[str, Samples] = {name: [] for name in sides}
    for repeat in range(run.options.repeats):
        for name in in_turn(list(sides), repeat):
            side = sides[name]
            # Both store the same number of blocks, and the time is then scaled to one turnover.
            seconds[name].append(2 * side.blocks / side.turn_over(2 * small / side.blocks))
    memory = {name: [side.grown_bytes() / 1e6] for name, side in sides.items()}
    lookups = {name: scaled(each, 1e6) for name, each in _time_lookups(run, sides)[0].items()}
    columns = {"CPU for a turnover, s": seconds, "Memory, MB": memory, "Lookup CPU, us": lookups}
    for name in sides:
        run.report.add_row(
            "Ten times the index", {"Blocks": name, **{k: v[name] for k, v in columns.items()}}
        )
    for column, figures in columns.items():
        of_small, of_large = figures.values()
        run.report.targets.append(
            Target(f"10x the index: {column.split(',')[0]}", ratios(of_large, of_small), 11)
        )
