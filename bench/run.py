"""What all rows of one run share."""

import asyncio
import gc
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import uvloop

from bench.peers import FOLDER, PeerMissing, python_of
from bench.report import InvalidRun, Report, save
from bench.requests.jobs import JobMaker
from extproc.errors import ConfigError
from scorer.prompts import ModelError

_STEP_SECONDS = 120

_T = TypeVar("_T")


@dataclass(frozen=True)
class RunOptions:
    """The command line's flags."""

    tokenizer: str
    endpoints: int
    blocks: int
    repeats: int = 1
    seconds: float = 1.0
    minutes: float | None = None
    sides: Sequence[str] = ()
    gemma_tokenizer: str | None = None
    baseline: Path | None = None
    peers: Path = FOLDER
    json_path: Path | None = None
    record: bool = False
    py_spy: str | None = None
    profile: Path | None = None
    profile_args: str = ""


class Run:
    """One benchmark run. Its stub engines and load generator share an event loop on a second thread."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.report = Report()
        """What the current part has found."""
        self.parts: dict[str, Report] = {}
        self.peers_used: dict[str, Path | None] = {}
        self._started = time.monotonic()
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @cached_property
    def jobs(self) -> JobMaker:
        return JobMaker(self.options.tokenizer)

    def wait(self, step: Coroutine[Any, Any, _T]) -> _T:
        gc.disable()
        future = asyncio.run_coroutine_threadsafe(step, self._loop)
        try:
            return future.result(_STEP_SECONDS + 30 * self.options.seconds)
        except TimeoutError:
            raise InvalidRun("a side stopped answering") from None
        finally:
            future.cancel()
            gc.enable()

    def peer(self, name: str) -> Path | None:
        """Return the Python of a peer's environment. If it cannot be installed, note that."""
        if name not in self.peers_used:
            try:
                self.peers_used[name] = python_of(name, self.options.peers)
            except PeerMissing as missing:
                self.peers_used[name] = None
                self.report.note(str(missing))
        return self.peers_used[name]

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self._started:4.0f} s  {text}", file=sys.stderr)

    def has_time_for(self, *rows: str) -> bool:
        """Rows that `--minutes` leaves no time for are reported as having no figure."""
        minutes = self.options.minutes
        if minutes is None or time.monotonic() - self._started < 60 * minutes:
            return True
        self.report.refused.append(f"{', '.join(rows)}: not started within {minutes:g} minutes")
        return False

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Run what one name of `--rows` stands for. When it ends, its figures are printed and saved."""
        outer, began = self.report, time.monotonic()
        self.report = part = Report()
        try:
            with self.row(name):
                yield
        finally:
            self.report, self.parts[name] = outer, part
            self.say(f"{name} took {time.monotonic() - began:.0f} s\n\n{part.as_markdown()}\n")
            if self.options.json_path:
                save(self.parts, self.options.json_path)

    @contextmanager
    def row(self, name: str) -> Iterator[None]:
        """Run one row. If it fails in any way, it gets no figure and the run goes on."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, InvalidRun | OSError | ConfigError | ModelError):
                traceback.print_exc()
            self.say(f"no figure for {name}: {error}")
            self.report.refused.append(f"{name}: {str(error) or repr(error)}")

    @contextmanager
    def profiled(self, name: str, pid: int | None) -> Iterator[None]:
        options = self.options
        if not (options.py_spy and options.profile and pid):
            yield
            return
        arguments = shlex.split(options.profile_args)
        suffix = ".txt" if "raw" in arguments else ".json" if "speedscope" in arguments else ".svg"
        options.profile.mkdir(parents=True, exist_ok=True)
        path = options.profile / (re.sub(r"\W+", "-", name) + suffix)
        command = [options.py_spy, "record", "--pid", str(pid), "--output", str(path), *arguments]
        spy = subprocess.Popen(command, stdout=sys.stderr)
        self.report.note("py-spy was attached, which slows the router.")
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)
            spy.wait()


def in_turn(sides: Sequence[_T], repeat: int) -> list[_T]:
    """Rotate the sides, so that a different one goes first in each repeat."""
    first = repeat % len(sides)
    return [*sides[first:], *sides[:first]]
