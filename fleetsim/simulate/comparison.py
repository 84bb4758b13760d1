"""Runs several policies on one workload, with one process for each core."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.sharedctypes import Synchronized

from fleetsim.simulate.outcome import Outcome, Timing
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.simulation import Simulation
from fleetsim.simulate.split.rules import SPLIT_POLICIES
from fleetsim.simulate.workload import Deployment, Workload

_MAX_PROCESSES = 8


@dataclass(frozen=True, slots=True)
class Trial:
    policy: str
    speed: float = 1.0
    seed: int = 0
    deployment: Deployment | None = None
    """Replaces the workload's own."""


# `_start_worker` sets these in each worker process.
_workload: Workload
_answers: "Synchronized[int]"


def compare(
    workload: Workload, trials: Sequence[Trial], on_progress: Callable[[int], None] = lambda answers: None
) -> dict[Trial, tuple[Outcome, list[Timing]]]:
    """`on_progress` is told how many requests have been answered, over all trials."""
    context = multiprocessing.get_context("spawn")
    answers = context.Value("q", 0)
    processes = min(len(trials), os.cpu_count() or 1, _MAX_PROCESSES)
    with context.Pool(processes, _start_worker, (workload, answers)) as pool:
        outcomes = pool.map_async(_run, trials, chunksize=1)
        while not outcomes.ready():
            outcomes.wait(0.2)
            on_progress(answers.value)
        return dict(zip(trials, outcomes.get(), strict=True))


def _start_worker(workload: Workload, answers: "Synchronized[int]") -> None:
    global _workload, _answers
    _workload, _answers = workload, answers
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent process ends its workers.


def _run(trial: Trial) -> tuple[Outcome, list[Timing]]:
    workload = replace(_workload, deployment=trial.deployment or _workload.deployment)
    policy = (POLICIES | SPLIT_POLICIES)[trial.policy]
    simulation = Simulation(workload, policy, trial.speed, trial.seed, _count_answer)
    return simulation.run(), simulation.timings


def _count_answer() -> None:
    with _answers.get_lock():
        _answers.value += 1
