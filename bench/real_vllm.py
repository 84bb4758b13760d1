"""Starts real vLLM servers on the CPU. CONTRIBUTING.md says how to install one."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fleetsim.stack import Fake, Stack, fetch, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_START_SECONDS = 600
_ENVIRONMENT = (
    "VLLM_TARGET_DEVICE=cpu VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 "
    "VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 VLLM_ENABLE_V1_MULTIPROCESSING=0 "
    "VLLM_SERVER_DEV_MODE=1"
)


@contextmanager
def serving(
    program: str | Path, stack: Stack, commands: Iterable[str], environment: str = ""
) -> Iterator[list[Fake]]:
    """Starts a server for each string of `vllm serve` arguments, in the stack's folder."""
    engines = [_start(Path(program).absolute(), stack, arguments, environment) for arguments in commands]
    try:
        until = time.monotonic() + _START_SECONDS
        while not all(map(_is_up, engines)):
            assert time.monotonic() < until, f"vLLM did not start in {_START_SECONDS} s"
            time.sleep(0.2)
        yield engines
    finally:
        for engine in engines:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(engine.pid).children(recursive=True):
                    child.kill()


def _start(program: Path, stack: Stack, arguments: str, environment: str) -> Fake:
    port = free_port()
    # A Unix socket, since `tcp://*` would listen beyond this machine.
    endpoint = f"ipc://{stack.folder}/events-{port}"
    events = {
        "enable_kv_cache_events": True,
        "endpoint": endpoint,
        "replay_endpoint": f"tcp://127.0.0.1:{free_port()}",
    }
    command = (
        f"{_ENVIRONMENT} VLLM_PORT={free_port(20)} {environment} {program} serve {arguments} "
        f"--host 127.0.0.1 --port {port} --kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.1"
    )
    argv = ["env", "-C", stack.folder, *command.split(), "--kv-events-config", json.dumps(events)]
    engine = stack.spawn(Fake, "vllm", argv, "")
    engine.address, engine.events = f"127.0.0.1:{port}", endpoint
    return engine


def _is_up(engine: Fake) -> bool:
    assert engine.exit_code() is None, engine.log()[-6000:]
    try:
        fetch(f"http://{engine.address}/health")
    except OSError:
        return False
    return True
