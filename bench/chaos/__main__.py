"""`python -m bench.chaos`: the same load and faults through Envoy with the router and without it."""

import random
import statistics
import sys

import click

from bench.chaos import trial
from bench.chaos.faults import FAULTS, ROUTER_ENDS, rounds
from bench.chaos.setups import Setup
from bench.chaos.trial import NO_FAULT, Plan, TrialResult

_MOST_GROWTH = 1.03
_WITH_ROUTER = [Setup.BUFFERED.value, Setup.FULL_DUPLEX.value]
# Requests that were not already on the engine need never fail in these, so none may.
_HARMLESS = (NO_FAULT, "kill engine", "freeze engine", "drop events")


def make_plan(faults: list[str], seconds: float, seed: int) -> Plan:
    rng = random.Random(seed)
    lasting = [fault for fault in faults if fault not in ROUTER_ENDS and seconds]
    return Plan(
        rounds(faults, 0.3 * seconds, rng),
        rounds(lasting, 0.2 * seconds, rng),
        rounds(lasting, 0.5 * seconds, rng),
    )


def table(results: dict[Setup, TrialResult]) -> str:
    """Failed requests by fault and setup. In brackets: those that were already on the engine."""
    times = results[Setup.ALONE].faults
    rows = [["Fault", "Times", *results], ["---"] * (2 + len(results))]
    for fault in (fault for fault in (NO_FAULT, *FAULTS) if times[fault] or fault == NO_FAULT):
        cells = [
            f"{len(each.failed[fault])}"
            + (f" (+{each.already_there[fault]})" if each.already_there[fault] else "")
            for each in results.values()
        ]
        rows.append([fault, str(times[fault] or ""), *cells])
    rows.append(["requests sent", "", *(f"{each.sent.total():,}" for each in results.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def worse_faults(result: TrialResult, alone: TrialResult) -> list[str]:
    """The faults in which more requests failed with the router than may."""
    return [
        fault
        for fault, failures in result.failed.items()
        if len(failures) > (0 if fault in _HARMLESS else len(alone.failed[fault]))
    ]


def verdicts(result: TrialResult, alone: TrialResult) -> dict[str, bool]:
    worse = worse_faults(result, alone)
    checks = {
        f"too many requests failed in: {', '.join(worse)}"
        if worse
        else "no fault was worse than with Envoy alone": not worse,
        f"at the end {result.counts}": not any(result.counts.values()),
    }
    if fifth := len(result.resident) // 5:
        early, late = (
            statistics.median(part) / 2**20 for part in (result.resident[:fifth], result.resident[-fifth:])
        )
        text = f"the router held {early:.1f} MiB early in the last part of the run and {late:.1f} MiB late"
        checks[text] = late <= _MOST_GROWTH * early
    return checks


@click.command()
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=600,
    show_default=True,
    help="The least time for each setup. 0 causes each fault once, and leaves out the memory check.",
)
@click.option("--seed", default=0, show_default=True)
@click.option("--mode", "modes", type=click.Choice(_WITH_ROUTER), multiple=True, help="Default: both.")
@click.option("--fault", "faults", type=click.Choice(list(FAULTS)), multiple=True, help="Default: all.")
def main(seconds: float, seed: int, modes: tuple[str, ...], faults: tuple[str, ...]) -> None:
    """Exit with 1 if a fault was worse with the router, a count did not end at 0, or memory grew."""
    plan = make_plan(list(faults or FAULTS), seconds, seed)
    results = {
        Setup(name): trial.run(Setup(name), plan, seed) for name in (Setup.ALONE, *(modes or _WITH_ROUTER))
    }
    click.echo("Failed requests. Those in brackets were already on the engine when its fault struck.\n")
    click.echo(table(results) + "\n")
    alone, all_met = results.pop(Setup.ALONE), True
    for setup, result in results.items():
        for text, is_met in verdicts(result, alone).items():
            click.echo(f"{'met   ' if is_met else 'MISSED'} {setup}: {text}")
            all_met &= is_met
        for fault in worse_faults(result, alone):
            for failure in result.failed[fault][:3]:
                click.echo(
                    f"         {fault}, after {failure.ended_at - failure.sent_at:.1f} s: {failure.what}"
                )
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
