"""`prefixroute simulate`."""

import importlib.util
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from fleetsim.simulate.outcome import Outcome, Timing
    from fleetsim.simulate.workload import Workload

_COUNT = click.IntRange(1)
_MAX_TENANTS_SHOWN = 8
_PLOTTED_LOADS = (0.5, 0.75, 1.0, 1.25, 1.5)


class _Positive(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


_POSITIVE = _Positive(0, min_open=True)
_BEST = "best"


@click.command()
@click.argument("trace")
@click.option("--endpoints", type=click.IntRange(1, 4096), default=8, show_default=True)
@click.option(
    "--gpu",
    type=click.Choice(("h100", "h200"), case_sensitive=False),
    default="h100",
    show_default=True,
    help="Each engine is Qwen3-32B on two of these.",
)
@click.option("--cache-tokens", type=_COUNT, help="Of each engine.  [default: h100 301808, h200 700000]")
@click.option(
    "--host-cache-tokens",
    type=click.IntRange(0),
    default=0,
    help="Each engine's CPU tier.  [default: none; with --ttft-target, twice the cache]",
)
@click.option(
    "--host-load-rate",
    type=_POSITIVE,
    default=100_000,
    show_default=True,
    help="Tokens a second that an engine loads from its CPU tier.",
)
@click.option(
    "--prefill-rate",
    type=_POSITIVE,
    help="Tokens a second at the start of a prompt, each engine.  [default: h100 18797, h200 20000]",
)
@click.option("--block-size", type=_COUNT, help="Coarser is faster.  [default: by the trace]")
@click.option("--replicas", type=click.IntRange(1, 64), default=1, show_default=True, help="Of the router.")
@click.option("--standby", is_flag=True, help="One replica decides, and the others stand by.")
@click.option(
    "--behind-gateway", is_flag=True, help="Our policy does not see requests end, as behind a gateway."
)
@click.option("--no-events", is_flag=True, help="The engines publish no events, so our policy estimates.")
@click.option(
    "--prefillers", metavar="N|best", help="So many of the engines only prefill. `best` tries each number."
)
@click.option("--must-split", is_flag=True, help="The decoders cannot serve alone, as SGLang's cannot.")
@click.option(
    "--transfer-rate",
    type=_POSITIVE,
    default=100_000,
    show_default=True,
    help="Tokens a second that a decoder pulls from prefillers.",
)
@click.option(
    "--admin", metavar="HOST:PORT", help="Take the engines' number, cache and speed from this router."
)
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The same, with the admin address and token of this config file.",
)
@click.option("--sweep", is_flag=True, help="Also try more and fewer engines, and larger caches.")
@click.option("--rate", type=_POSITIVE, help="Requests a second.  [default: the trace's own]")
@click.option(
    "--traffic", type=_Positive(0, 100, min_open=True), help="So many times the trace's conversations."
)
@click.option(
    "--ttft-target",
    type=_POSITIVE,
    metavar="SECONDS",
    help="Find the fewest engines that meet it, with and without a CPU tier.",
)
@click.option(
    "--ttft-percentile", type=_Positive(50, 100), default=90, show_default=True, help="Of that target."
)
@click.option("--requests", type=_COUNT, help="Stop after about so many.")
@click.option(
    "--policy", "policies", multiple=True, help="Repeat for each.  [default: all; in a search, ours]"
)
@click.option("--tokenizer", help="Hub id or folder, for a trace of OpenAI requests.")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw mean TTFT at 0.5 to 1.5 times the rate, or the sweep, into this PNG, SVG or PDF.",
)
@click.option(
    "--timings",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write each request's times into this file, as a JSON line for each policy.",
)
def simulate(
    trace: str,
    rate: float | None,
    policies: tuple[str, ...],
    as_json: bool,
    plot: Path | None,
    timings: Path | None,
    admin: str | None,
    config: Path | None,
    sweep: bool,
    prefillers: str | None,
    must_split: bool,
    traffic: float | None,
    ttft_target: float | None,
    ttft_percentile: float,
    **setup: Any,
) -> None:
    """Replay a trace in virtual time, with our policy and its rivals.

    TRACE is a file that the router recorded, JSON lines of Mooncake records or OpenAI requests, or one of:
    shared-prefix, shared-prefix-ramp, full-caches, hot-prefix, agents, burst, no-sharing, chats,
    joining-engine, slow-engine, quiet-tenant, long-documents.
    """
    from rich.console import Console
    from rich.progress import Progress

    from fleetsim.simulate.capacity import multiplied
    from fleetsim.simulate.comparison import Trial, compare
    from fleetsim.simulate.plot import draw
    from fleetsim.simulate.simulation import pooled_hit_rate
    from fleetsim.simulate.split.sizing import division_lines, division_rows, divisions
    from fleetsim.simulate.sweep import draw_sweep, sweep_lines, sweep_rows, variations

    divides = prefillers == _BEST
    if divides and (sweep or plot or timings):
        raise click.UsageError("--prefillers best goes with no --sweep, --plot or --timings; give a number")
    if ttft_target and (sweep or plot or timings or prefillers):
        raise click.UsageError("--ttft-target goes with no --sweep, --plot, --timings or --prefillers")
    if timings:
        _check_timings(timings, Path(trace), config)
    if plot:
        _check_plot(plot)
    if admin or config:
        setup |= _from_router(config, admin)
    count = _prefiller_count(prefillers, must_split, setup["endpoints"])
    only_ours = sweep or divides or must_split or bool(ttft_target)
    policies = _policies(policies, has_roles=count > 0, only_ours=only_ours)
    workload = _workload(trace, **setup)
    workload = replace(
        workload, deployment=replace(workload.deployment, prefillers=count, must_split=must_split)
    )
    if traffic:
        if traffic % 1 and not workload.rate:
            raise click.UsageError(
                "all the trace's requests come at once, so --traffic must be a whole number"
            )
        workload = multiplied(workload, traffic)
    own_rate = workload.rate or 0.0
    plots_load = plot and not sweep
    if (rate or plots_load) and not own_rate:
        raise click.UsageError("all the trace's requests come at once, so --rate and --plot have no meaning")
    speed = rate / own_rate if rate else 1.0
    if ttft_target:
        _print_capacity(workload, policies, speed, setup["seed"], ttft_percentile, ttft_target, as_json)
        return
    loads = _PLOTTED_LOADS if plots_load else (1.0,)
    base = workload.deployment
    trials = [
        Trial(name, speed * load, setup["seed"], deployment)
        for name in policies
        for load in loads
        for deployment in (variations(base) if sweep else divisions(base) if divides else [base])
    ]

    console = Console(stderr=True)
    if not console.is_terminal:
        click.echo(f"Simulating {len(trials)} runs of {workload.requests:,} requests.", err=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Simulating", total=len(trials) * workload.requests)
        results = compare(workload, trials, lambda answers: progress.update(bar, completed=answers))
        ceiling = pooled_hit_rate(workload, speed)

    outcomes = {trial: outcome for trial, (outcome, _) in results.items()}
    as_asked = [trial for trial in trials if (trial.speed, trial.deployment) == (speed, base)]
    at_rate = {trial.policy: outcomes[trial] for trial in as_asked}
    rows = sweep_rows(outcomes, base) if sweep else division_rows(outcomes) if divides else []
    if as_json:
        summary = {"requests": workload.requests, "rate": own_rate * speed, "pooled_hit_rate": ceiling}
        by_policy = {} if divides else {"policies": {name: asdict(each) for name, each in at_rate.items()}}
        more = {"sweep" if sweep else "prefillers": rows} if rows else {}
        click.echo(json.dumps({**summary, **by_policy, **more}, indent=2))
    elif rows:
        click.echo(f"Simulated: {workload.requests:,} requests, {own_rate * speed:.3g} a second.")
        click.echo("\n".join(sweep_lines(rows) if sweep else division_lines(rows, base.endpoints)))
    else:
        _print_table(at_rate, workload, own_rate * speed, ceiling)
    if timings:
        _write_timings(timings, {trial.policy: results[trial][1] for trial in as_asked})
    if plot and sweep:
        draw_sweep(plot, rows)
    elif plot:
        curves: dict[str, dict[float, float]] = {name: {} for name in policies}
        for trial, outcome in outcomes.items():
            curves[trial.policy][own_rate * trial.speed] = outcome.ttft_mean_s
        draw(plot, {Path(trace).name: curves})


def _print_capacity(
    workload: "Workload",
    policies: tuple[str, ...],
    speed: float,
    seed: int,
    percentile: float,
    target_s: float,
    as_json: bool,
) -> None:
    from fleetsim.simulate.capacity import capacity_lines, fewest_engines
    from fleetsim.simulate.rivals import POLICIES

    def on_run(endpoints: int, is_met: bool) -> None:
        click.echo(f"  {endpoints} engines: {'enough' if is_met else 'too few'}", err=True)

    rows, base = [], workload.deployment
    for name in policies:
        for host_tokens in (0, base.engine.host_tokens or 2 * base.engine.cache_tokens):
            click.echo(f"Simulating {name}, with a CPU tier of {host_tokens:,} tokens.", err=True)
            engine = replace(base.engine, host_tokens=host_tokens)
            tiered = replace(workload, deployment=replace(base, engine=engine))
            found = fewest_engines(tiered, POLICIES[name], speed, seed, percentile, target_s, on_run)
            rows.append({"policy": name, "host_cache_tokens": host_tokens} | found)
    rate = (workload.rate or 0.0) * speed
    if as_json:
        click.echo(json.dumps({"requests": workload.requests, "rate": rate, "capacity": rows}, indent=2))
    else:
        click.echo(f"Simulated: {workload.requests:,} requests, {rate:.3g} a second.")
        click.echo("\n".join(capacity_lines(rows, percentile, target_s)))


def _prefiller_count(prefillers: str | None, must_split: bool, endpoints: int) -> int:
    """For `best` it is 1, and each trial then has its own."""
    text = "1" if prefillers == _BEST else "0" if prefillers is None else prefillers
    if text not in map(str, range(endpoints)):
        raise click.BadParameter(
            f"give `best`, or a number that leaves at least one of the {endpoints} engines to decode",
            param_hint="--prefillers",
        )
    if must_split and text == "0":
        raise click.UsageError("--must-split needs engines that prefill; give --prefillers")
    return int(text)


def _policies(asked: tuple[str, ...], has_roles: bool, only_ours: bool) -> tuple[str, ...]:
    from fleetsim.simulate.rivals import POLICIES
    from fleetsim.simulate.split.rules import SPLIT_POLICIES

    known = SPLIT_POLICIES if has_roles else POLICIES
    if unknown := [name for name in asked if name not in known]:
        if unknown[0] in SPLIT_POLICIES:
            raise click.UsageError(f"the policy {unknown[0]} needs engines that prefill; give --prefillers")
        where = " for a fleet with prefillers" if has_roles else ""
        raise click.UsageError(f"there is no policy {unknown[0]!r}{where}; choose from {', '.join(known)}")
    return tuple(dict.fromkeys(asked or (["default"] if only_ours else known)))


def _from_router(config: Path | None, admin: str | None) -> dict[str, Any]:
    """Returns the running fleet's settings, but for those that a flag gives."""
    from extproc import addresses
    from extproc.cli.admin_client import AdminClient
    from fleetsim.simulate.running_fleet import fleet_settings, learned_speed

    try:
        address = admin and addresses.parse_address(admin)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--admin") from None
    context, default = click.get_current_context(), click.core.ParameterSource.DEFAULT
    given = {name for name in context.params if context.get_parameter_source(name) is not default}
    status = AdminClient.find(config, address).status()
    settings, notes = fleet_settings(status, given)
    if speed := {} if "gpu" in given else learned_speed(status):
        notes.append(f"A decode step takes {speed['step_s'] * 1000:.3g} ms, as the router has measured.")
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
    click.echo("\n".join([f"From the router: {flags or 'nothing'}", *notes]), err=True)
    return {**settings, "speed": speed}


def _check_timings(path: Path, *inputs: Path | None) -> None:
    if not path.parent.is_dir():
        raise click.UsageError(f"--timings: there is no folder {path.parent}")
    if path.exists() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise click.UsageError(f"--timings would overwrite {path}, which is an input; name another file")


def _write_timings(path: Path, by_policy: dict[str, list["Timing"]]) -> None:
    lines = (
        {
            "policy": policy,
            "arrived_s": each.arrived_at,
            "first_token_s": each.first_token_at,
            "ended_s": each.ended_at,
            "prompt_tokens": each.prompt_tokens,
            "cached_tokens": each.cached_tokens,
            "output_tokens": each.output_tokens,
        }
        for policy, timings in by_policy.items()
        for each in timings
    )
    try:
        with path.open("w") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
    except OSError as error:
        raise click.ClickException(f"--timings: {path} cannot be written: {error.strerror}") from None


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.UsageError("--plot takes a file that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise click.UsageError(f"--plot: there is no folder {path.parent}")
    if not importlib.util.find_spec("matplotlib"):
        raise click.ClickException("--plot needs matplotlib: install prefixroute with its `demo` extra")


def _workload(
    trace: str,
    endpoints: int,
    gpu: str,
    cache_tokens: int | None,
    host_cache_tokens: int,
    host_load_rate: float,
    prefill_rate: float | None,
    block_size: int | None,
    replicas: int,
    standby: bool,
    behind_gateway: bool,
    no_events: bool,
    transfer_rate: float,
    requests: int | None,
    tokenizer: str | None,
    seed: int,
    speed: dict[str, Any] | None = None,
) -> "Workload":
    from fleetsim.engine.job import GPUS
    from fleetsim.simulate.capacity import MAX_ENDPOINTS
    from fleetsim.simulate.traces import BadTrace, read_trace
    from fleetsim.simulate.workload import Deployment, Workload
    from fleetsim.simulate.workloads import REQUESTS, WORKLOADS, built_in
    from scorer.prompts import ModelError

    if trace in WORKLOADS and not Path(trace).is_file():
        workload = built_in(trace, seed, requests or REQUESTS)
    elif not Path(trace).exists():
        raise click.UsageError(f"{trace} is neither a file nor one of {', '.join(WORKLOADS)}")
    else:
        try:
            read = read_trace(Path(trace), tokenizer, seed)
        except (BadTrace, ModelError) as error:
            raise click.ClickException(str(error)) from None
        for note in read.notes:
            click.echo(note, err=True)
        engine = GPUS[gpu].with_cache(block_size=read.block_size)
        workload = Workload(read.first_calls(requests), Deployment(engine=engine))

    size = block_size or workload.deployment.engine.block_size
    engine = GPUS[gpu].with_cache(cache_tokens, size)
    engine = replace(engine, host_tokens=host_cache_tokens, host_rate=host_load_rate)
    # The engine reserves a block, and refuses a request that could never fit.
    calls = [call for call in workload.calls if call.longest_turn <= (engine.num_blocks - 1) * size]
    if len(calls) < len(workload.calls):
        needed = max(call.longest_turn for call in workload.calls) + 2 * size
        fix = f"do not fit in an engine. With --cache-tokens {needed} all would."
        if not calls:
            raise click.ClickException(f"The requests {fix}")
        left_out = workload.requests - Workload(calls, workload.deployment).requests
        click.echo(f"Leaving out {left_out:,} requests that, or whose conversations, {fix}", err=True)
    engine = replace(
        engine, prefill_rate=prefill_rate or engine.prefill_rate, transfer_rate=transfer_rate, **(speed or {})
    )
    deployment = replace(
        workload.deployment,
        endpoints=endpoints,
        engine=engine,
        routers=replicas,
        standby=standby,
        sees_ends=not behind_gateway,
        silent=MAX_ENDPOINTS if no_events else 0,
    )
    return Workload(calls, deployment)


def _print_table(outcomes: dict[str, "Outcome"], workload: "Workload", rate: float, ceiling: float) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    engines, prefillers = workload.deployment.endpoints, workload.deployment.prefillers
    roles = f", of which {prefillers} only prefill" if prefillers else ""
    click.echo(
        f"Simulated: {workload.requests:,} requests, {rate:.3g} a second, on {engines} engines{roles}."
    )
    names = ["hit rate", "TTFT mean", "p50", "p90", "p99", "longest", "end to end", "tokens/s"]
    names += ["good/s", "good tokens/s"]
    names += ["TPOT", "split"] if prefillers else []
    table = Table("policy", *(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    for name, each in outcomes.items():
        times = (each.ttft_mean_s, each.ttft_p50_s, each.ttft_p90_s, each.ttft_p99_s, each.ttft_max_s)
        cells = [f"{each.hit_rate:.1%}", *map(_seconds, (*times, each.e2e_mean_s))]
        cells += [f"{each.output_tokens_per_s:,.0f}", f"{each.goodput:.2f}", f"{each.goodput_tokens:,.0f}"]
        cells += [f"{each.tpot_mean_s * 1000:.1f} ms", f"{each.split_share:.0%}"] if prefillers else []
        table.add_row(name, *cells)
    table.add_row("one pooled cache", f"{ceiling:.1%}")
    # A narrow terminal wraps the lines, which is better than figures that are cut short.
    console = Console(width=160, markup=False, emoji=False, highlight=False)
    console.print(table)
    for name, each in outcomes.items():
        if each.refused:
            click.echo(f"{name} refused {each.refused:,} requests, which count in none of its times.")

    tenants = next(iter(outcomes.values())).tenants
    if not tenants:
        return
    names_by_size = sorted(tenants, key=lambda tenant: -tenants[tenant].requests)
    columns = (Column(name, justify="right") for name in ("requests", "refused", "TTFT p50", "p99"))
    table = Table("tenant", "policy", *columns, box=None, pad_edge=False)
    for tenant in names_by_size[:_MAX_TENANTS_SHOWN]:
        for name, each in outcomes.items():
            own = each.tenants[tenant]
            counts = (f"{own.requests:,}", f"{own.refused:,}")
            table.add_row(repr(tenant[:40]), name, *counts, *map(_seconds, (own.ttft_p50_s, own.ttft_p99_s)))
    console.print("", table)
    if len(tenants) > _MAX_TENANTS_SHOWN:
        click.echo(f"These are the {_MAX_TENANTS_SHOWN} largest of {len(tenants):,} tenants. --json has all.")


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.3f} s" if seconds < 10 else f"{seconds:.1f} s"
