"""Simulates our policy beside its rivals, and prints the figures of docs/benchmarks.md.

python -m bench.routing_table --traces FOLDER

The folder has mooncake-conversation.jsonl, mooncake-synthetic.jsonl and coding-agents.jsonl.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from bench.simulated import gpu_runs
from bench.simulated.gpu_runs import CONVERSATION, SYNTHETIC, Cut
from fleetsim.engine.job import GPUS
from fleetsim.simulate.outcome import Outcome
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.simulation import simulate
from fleetsim.simulate.workload import Deployment, Workload
from fleetsim.simulate.workloads import WORKLOADS, built_in

TRACE_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
TRACE_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
OURS = "default"
RIVALS = ("weighted", "sticky", "lmetric", "sglang", "two-tier", "dynamo", "dynamo-tuned", "dynamo-wspt")
_REQUESTS = 1500
_IDLE_SPEED = 0.005


@dataclass(frozen=True)
class Case:
    """A built-in workload or a whole trace, and the fleet that serves it."""

    name: str
    speed: float = 1.0
    """A multiple of the workload's own rate."""
    gpu: str = "h100"
    endpoints: int = 8
    routers: int = 1
    sees_ends: bool = True

    def __str__(self) -> str:
        return f"`{self.name}` at {self.speed:g}x"


# At these loads an output token takes under 100 ms.
MOONCAKE = [
    *(Case("mooncake-conversation", speed) for speed in (1.2, 1.6)),
    *(Case("mooncake-synthetic", speed) for speed in (1.1, 1.25)),
]
CODING_AGENTS = Case("coding-agents", 0.3, "h200")
# Three of them fill or overload the fleet at their own rate.
BUILT_IN = [
    Case(name, 1.0 if name in ("shared-prefix-ramp", "quiet-tenant", "long-documents") else 1.4)
    for name in WORKLOADS
]
CUTS = {"Conversation": CONVERSATION, "Synthetic": SYNTHETIC}


def run(case: Case | Cut, traces: Path, policy: str = OURS, seed: int = 0) -> Outcome:
    if isinstance(case, Cut):
        return gpu_runs.run(case, traces, policy, seed)
    if case.name in WORKLOADS:
        workload = built_in(case.name, seed, _REQUESTS)
    else:
        trace = gpu_runs.read_once(traces / f"{case.name}.jsonl")
        engine = GPUS[case.gpu].with_cache(block_size=trace.block_size)
        workload = Workload(trace.calls, Deployment(engine=engine))
    fleet = replace(
        workload.deployment, endpoints=case.endpoints, routers=case.routers, sees_ends=case.sees_ends
    )
    return simulate(Workload(workload.calls, fleet), POLICIES[policy], case.speed, seed)


class Results:
    """Runs each simulation once. The rivals' outcomes can be kept in a file from one command to the next."""

    def __init__(self, traces: Path, seeds: Sequence[int], rivals_file: Path | None) -> None:
        self._traces, self._seeds, self._file = traces, seeds, rivals_file
        self._rivals = json.loads(rivals_file.read_text()) if rivals_file and rivals_file.exists() else {}
        self._ours: dict[str, Any] = {}

    def mean(self, case: Case | Cut, policy: str, *figure: str) -> float:
        """The mean over the seeds. `figure` is a field of `Outcome`, or a path through its fields."""
        known = self._ours if policy in (OURS, "no-queue") else self._rivals
        values = []
        for seed in self._seeds:
            key = repr((case, policy, seed))
            if key not in known:
                known[key] = asdict(run(case, self._traces, policy, seed))
                if self._file and known is self._rivals:
                    self._file.write_text(json.dumps(known))
            value = known[key]
            for name in figure:
                value = value[name]
            values.append(value)
        return fmean(values)

    def best_rival(self, case: Case, figure: str) -> str:
        return min(RIVALS, key=lambda name: self.mean(case, name, figure))

    def against_best(self, case: Case, figure: str) -> str:
        """Our time, and its ratio to the best rival's. Bold is more than 5% and 10 ms behind."""
        ours, best = (self.mean(case, name, figure) for name in (OURS, self.best_rival(case, figure)))
        text = f"{seconds(ours)}, {ours / best:.2f}x"
        return f"**{text}**" if ours > max(best * 1.05, best + 0.01) else text


def seconds(time: float) -> str:
    return f"{time:.3g} s" if time < 100 else f"{time:,.0f} s"


def row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def head(*cells: str) -> str:
    return f"\n{row(*cells)}\n|{'---|' * len(cells)}"


def against_gpus(results: Results) -> Iterator[str]:
    yield head("Workload", "Rule", "Goodput: real, simulated", "TTFT p50, s", "TTFT p90, s")
    for title, cut in CUTS.items():
        for policy, measured in gpu_runs.MEASURED[cut].items():
            pairs = ((real, results.mean(cut, policy, figure)) for figure, real in measured._asdict().items())
            cells = (f"{real:.3g}, {ours:.3g} ({ours / real - 1:+.0%})" for real, ours in pairs)
            yield row(title, f"`{policy}`", *cells)


def goodput(results: Results) -> Iterator[str]:
    yield head("Workload", "Rule", "Good requests/s", "Their prompt tokens/s", "TTFT p99", "Longest wait")
    for title, cut in CUTS.items():
        rates = {name: results.mean(cut, name, "goodput") for name in (OURS, "round-robin", *RIVALS)}
        for policy in dict.fromkeys((OURS, max(RIVALS, key=rates.__getitem__), "dynamo", "round-robin")):
            tokens = results.mean(cut, policy, "goodput_tokens")
            waits = (seconds(results.mean(cut, policy, figure)) for figure in ("ttft_p99_s", "ttft_max_s"))
            yield row(title, f"`{policy}`", f"{rates[policy]:.2f}", f"{tokens:,.0f}", *waits)


def _against_rivals(results: Results, cases: Sequence[Case]) -> Iterator[str]:
    yield head("Workload", "Mean end to end", "TTFT p90", "p99", "Best rival, end to end", "Its time a token")
    for case in cases:
        times = (results.against_best(case, figure) for figure in ("e2e_mean_s", "ttft_p90_s", "ttft_p99_s"))
        rival = results.best_rival(case, "e2e_mean_s")
        yield row(str(case), *times, f"`{rival}`", f"{results.mean(case, rival, 'tpot_mean_s') * 1e3:.0f} ms")


def quiet_tenant(results: Results) -> Iterator[str]:
    flood = Case("quiet-tenant")
    runs = {
        f"`{name}`": (flood, name) for name in (OURS, "no-queue", "weighted", "dynamo-wspt", "llm-d-queue")
    }
    yield head("Policy", "Quiet tenant's TTFT p50", "p99", "Output tokens/s", "Refused")
    for title, each in {"Ours, on an idle fleet": (replace(flood, speed=_IDLE_SPEED), OURS), **runs}.items():
        waits = (results.mean(*each, "tenants", "quiet", figure) for figure in ("ttft_p50_s", "ttft_p99_s"))
        counts = (results.mean(*each, figure) for figure in ("output_tokens_per_s", "refused"))
        yield row(title, *map(seconds, waits), *(f"{count:,.0f}" for count in counts))


def deployments(results: Results) -> Iterator[str]:
    """Ratios to one replica that queues and sees requests end."""
    yield head("Mean TTFT; mean end to end", "No queue", "Behind a gateway", "Three replicas")
    for case in (MOONCAKE[-1], Case("agents", 1.4), Case("burst", 1.4)):
        variants = (
            (case, "no-queue"),
            (replace(case, sees_ends=False), OURS),
            (replace(case, routers=3), OURS),
        )
        cells = (
            "; ".join(
                f"{results.mean(*each, figure) / results.mean(case, OURS, figure):.2f}x"
                for figure in ("ttft_mean_s", "e2e_mean_s")
            )
            for each in variants
        )
        yield row(str(case), *cells)


TABLES: dict[str, Callable[[Results], Iterator[str]]] = {
    "gpus": against_gpus,
    "goodput": goodput,
    "mooncake": lambda results: _against_rivals(results, MOONCAKE),
    "coding-agents": lambda results: _against_rivals(results, [CODING_AGENTS]),
    "built-in": lambda results: _against_rivals(results, BUILT_IN),
    "quiet-tenant": quiet_tenant,
    "deployments": deployments,
}


@click.command(help=__doc__)
@click.option("--traces", type=TRACE_FOLDER, required=True)
@click.option("--table", "tables", type=click.Choice(list(TABLES)), multiple=True, help="[default: all]")
@click.option("--seed", default=0, show_default=True, help="The first seed.")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="How many to average.")
@click.option(
    "--rivals-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the rivals' outcomes here. Delete it when a rival, a workload or the engine model changes.",
)
def main(traces: Path, tables: tuple[str, ...], seed: int, seeds: int, rivals_file: Path | None) -> None:
    results = Results(traces, range(seed, seed + seeds), rivals_file)
    for name in tables or TABLES:
        for line in TABLES[name](results):
            click.echo(line)


if __name__ == "__main__":
    main()
