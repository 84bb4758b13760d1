"""Forks routers and fakes from a process that has done their imports, which are most of the cost of a start.

Each is still a process of its own that runs `python -m MODULE`. With `--full`, each starts afresh.
"""

import ctypes
import gc
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path

import pytest

from fleetsim.stack.processes import Process

_COMMANDS = [[sys.executable, "-m", module] for module in ("extproc", "fleetsim.server")]
_PRELOADED = [__name__, "extproc.cli", "extproc.service", "extproc.proxy.nghttp2", "fleetsim.server"]
_PR_SET_PDEATHSIG = 1


def _run_module(argv, environment, log_path):
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with log_path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    # The fork server ends with the tests only if its children let go of this pipe.
    os.close(forkserver._forkserver._forkserver_alive_fd)
    # A collection would touch, and so copy, every page that the imports filled.
    gc.freeze()
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


class _Fork:
    """Has the members of `subprocess.Popen` that `Process` uses."""

    def __init__(self, argv, log_path):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        log_path.touch()
        self._child = context.Process(
            target=_run_module, args=(argv, dict(os.environ), log_path), daemon=True
        )
        self._child.start()
        self.pid, self.kill, self.wait = self._child.pid, self._child.kill, self._child.join

    def poll(self):
        return self._child.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _surroundings():
    """A fork has the fork server's network namespace, and the code of its working directory."""
    return Path("/proc/thread-self/ns/net").readlink(), Path.cwd()


@pytest.fixture(scope="session", autouse=True)
def _forked_processes(pytestconfig):
    start_afresh, home = Process.start, _surroundings()

    def start(process):
        if pytestconfig.getoption("full") or process.argv[:3] not in _COMMANDS or _surroundings() != home:
            return start_afresh(process)
        process._child = _Fork(process.argv[2:], process.log_path)
        return process

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Process, "start", start)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        yield
