"""Real Envoy, routers and fake vLLM servers as child processes, for the demo, tests and benchmarks.

with Stack() as stack:
    fakes = stack.start_fakes(4, block_size=16)
    router = stack.start_router(fakes, audit_share=1)
    envoy = stack.start_envoy(router)
"""

import copy
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml
from prometheus_client.parser import text_string_to_metric_families

from extproc import addresses
from extproc.children import child_options, envoy_command
from extproc.config.file import load_config
from extproc.config.schema import Config
from extproc.errors import ConfigError
from extproc.proxy.bootstrap import EnvoyOptions, bootstrap
from fleetsim.tiny_model import write_tiny_model

MODEL = "tiny"
TRANSPORT_VARIABLE = "FLEETSIM_TRANSPORT"
"""This environment variable, if set, is the `transport` of every router whose settings name none."""
_START_SECONDS = 90
_RANGE_PORTS = 100
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

_P = TypeVar("_P", bound="Process")


def free_port(count: int = 1) -> int:
    """The first of `count` in a row, from a range that no other process takes ports from."""
    assert count < _RANGE_PORTS
    while True:
        with _ports_lock:
            ports = list(islice(_ports, count))
        if ports[-1] - ports[0] == count - 1:
            with suppress(OSError):
                for port in ports:
                    socket.create_server(("127.0.0.1", port)).close()
                return ports[0]


def _own_ports() -> Iterator[int]:
    """A process owns a range for as long as it holds the range's first port."""
    with ExitStack() as held:
        while True:
            # These are below the ports of outgoing connections, so a restart finds its port free.
            first = random.SystemRandom().randrange(10_000, 30_000, _RANGE_PORTS)
            with suppress(OSError):
                held.enter_context(socket.socket()).bind(("127.0.0.1", first))
                yield from range(first + 1, first + _RANGE_PORTS)


_ports, _ports_lock = _own_ports(), threading.Lock()


def fetch(url: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    with _opener.open(
        urllib.request.Request(url, data, {"content-type": "application/json"}), timeout=30
    ) as answer:
        return bytes(answer.read())


class Process:
    def __init__(self, argv: Sequence[object], log_path: Path, ready_at: str) -> None:
        """`ready_at` is a URL that answers 200, or an address that takes connections."""
        self.argv = [str(each) for each in argv]
        self.log_path = log_path
        self._ready_at = ready_at
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        assert self._child
        return self._child.pid

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def start(self) -> Self:
        """Call it from a thread that outlives the child: on Linux the child dies with that thread."""
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
        with self.log_path.open("ab") as log:
            self._child = subprocess.Popen(
                self.argv, stdout=log, stderr=log, env=environment, **child_options()
            )
        return self

    def wait_ready(self) -> Self:
        until = time.monotonic() + _START_SECONDS
        while self.exit_code() is None and time.monotonic() < until:
            with suppress(OSError):
                if self._ready_at.startswith("http"):
                    fetch(self._ready_at)
                else:
                    socket.create_connection(addresses.split(self._ready_at), 1).close()
                return self
            time.sleep(0.05)
        raise ConfigError(f"{self.log_path.stem} did not start. Its log ends:\n{self.log()[-2000:]}")

    def exit_code(self) -> int | None:
        return self._child.poll() if self._child else None

    def send(self, number: int) -> None:
        if self._child:
            self._child.send_signal(number)

    def kill(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()


class Fake(Process):
    address: str
    events: str
    replay: str

    def stats(self) -> dict[str, int]:
        return dict(json.loads(fetch(f"http://{self.address}/fake/stats")))


class RouterProcess(Process):
    config_path: Path
    settings: dict[str, Any]

    def write_config(self, **changes: object) -> None:
        self.settings |= changes
        self.config_path.write_text(yaml.safe_dump(self.settings))

    def explain(self, body: object, path: str = "/v1/chat/completions") -> Any:
        return json.loads(fetch(f"http://{self.settings['admin']}/explain{path}", body))

    def status(self) -> dict[str, Any]:
        rows = json.loads(fetch(f"http://{self.settings['admin']}/status"))["endpoints"]
        return {row["address"]: row for row in rows}

    def metrics(self) -> str:
        return fetch(f"http://{self.settings['metrics']}/metrics").decode()

    def metric(self, name: str, **labels: str) -> float:
        """The sum of `prefixroute_<name>` over the series with these labels."""
        starts = f"prefixroute_{name}{{", f"prefixroute_{name} "
        lines = [line for line in self.metrics().split("\n") if line.startswith(starts)]
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if labels.items() <= sample.labels.items()
        )


class Envoy(Process):
    address: str
    url: str


class Stack:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="prefixroute-")
        self.folder = Path(self._folder.name)
        self.tokenizer = write_tiny_model(self.folder / MODEL)
        self.processes: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Two rounds, so that a second Ctrl-C during the waits leaves nothing running.
        for process in self.processes:
            process.send(signal.SIGKILL)
        for process in self.processes:
            process.kill()
        self._folder.cleanup()

    def spawn(self, kind: type[_P], name: str, argv: Sequence[object], ready_at: str) -> _P:
        process = kind(argv, self.folder / f"{name}-{len(self.processes)}.log", ready_at)
        self.processes.append(process)
        return process.start()

    def start_fakes(self, count: int, **settings: Any) -> list[Fake]:
        """`settings` are fields of `FakeSettings`."""
        fakes = [self._spawn_fake({"tokenizer": self.tokenizer, **settings}) for _ in range(count)]
        return [fake.wait_ready() for fake in fakes]

    def start_router(self, endpoints: Iterable[Any], wait: bool = True, **settings: object) -> RouterProcess:
        """Each endpoint is a fake or an entry of `endpoints:`. `settings` are config keys."""
        config: dict[str, Any] = {key: f"127.0.0.1:{free_port()}" for key in ("grpc", "metrics", "admin")}
        config["models"] = [{"name": MODEL, "tokenizer": str(self.tokenizer)}]
        config["endpoints"] = [
            each if isinstance(each, dict) else {"address": each.address} for each in endpoints
        ]
        if transport := os.environ.get(TRANSPORT_VARIABLE):
            config["transport"] = transport
        config |= settings
        path = self.folder / f"prefixroute-{len(self.processes)}.yaml"
        path.write_text(yaml.safe_dump(config))
        argv = [sys.executable, "-m", "extproc", "serve", "--config", path]
        router = self.spawn(RouterProcess, "router", argv, f"http://{config['metrics']}/readyz")
        router.config_path, router.settings = path, config
        return router.wait_ready() if wait else router

    def start_envoy(
        self, *routers: RouterProcess, edit: Callable[[dict[str, Any]], None] | None = None, **options: Any
    ) -> Envoy:
        """With the config that we ship. `options` are fields of `EnvoyOptions`; `edit` may change it."""
        grpc = tuple(router.settings["grpc"] for router in routers)
        envoy_options = EnvoyOptions(**{"listen": f"127.0.0.1:{free_port()}", "routers": grpc, **options})
        document = copy.deepcopy(bootstrap(load_config(routers[0].config_path), envoy_options))
        if edit:
            edit(document)
        return self.start_envoy_with(document)

    def start_envoy_with(self, document: dict[str, Any]) -> Envoy:
        path = self.folder / f"envoy-{len(self.processes)}.json"
        path.write_text(json.dumps(document))
        listen = document["static_resources"]["listeners"][0]["address"]["socket_address"]
        address = addresses.join(listen["address"], listen["port_value"])
        envoy = self.spawn(Envoy, "envoy", envoy_command(path, workers=1), address)
        envoy.address, envoy.url = address, f"http://{address}"
        return envoy.wait_ready()

    def _spawn_fake(self, settings: dict[str, Any]) -> Fake:
        ranks = settings.get("ranks", 1)
        settings = {
            "port": free_port(),
            "events_port": free_port(ranks),
            "replay_port": free_port(ranks),
        } | settings
        argv: list[object] = [sys.executable, "-m", "fleetsim.server"]
        for name, value in settings.items():
            flag = {"aliases": "alias", "adapters": "adapter"}.get(name, name.replace("_", "-"))
            if isinstance(value, bool):
                argv.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                argv += [
                    f"--{flag}={each}" for each in (value if isinstance(value, list | tuple) else [value])
                ]
        host = settings.get("host", "127.0.0.1")
        address = addresses.join(host, settings["port"])
        fake = self.spawn(Fake, "fake", argv, f"http://{address}/health")
        fake.address = address
        fake.events, fake.replay = (
            f"tcp://{addresses.join(host, settings[key])}" for key in ("events_port", "replay_port")
        )
        return fake


def plain_envoy(engines: Iterable[str]) -> dict[str, Any]:
    """An Envoy with no processor, which takes the engines in turn."""
    config = Config.model_validate({"models": MODEL, "endpoints": list(engines)})
    document = bootstrap(config, EnvoyOptions(f"127.0.0.1:{free_port()}"))
    resources = document["static_resources"]
    manager = resources["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    del manager["http_filters"][:-1]
    cluster = next(each for each in resources["clusters"] if each["name"] == "engines_at_start")
    del cluster["load_balancing_policy"]
    del manager["route_config"]["virtual_hosts"][0]["routes"][:-1]
    resources["clusters"] = [cluster | {"lb_policy": "ROUND_ROBIN"}]
    return {"static_resources": resources}


def full_duplex(document: dict[str, Any]) -> None:
    """Changes the shipped Envoy config to the body modes that gateways use."""
    manager = document["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    (ext_proc,) = (each for each in manager["http_filters"] if each["name"] == "envoy.filters.http.ext_proc")
    ext_proc["typed_config"]["allow_mode_override"] = False
    ext_proc["typed_config"]["processing_mode"] = {
        f"{side}_{part}_mode": "FULL_DUPLEX_STREAMED" if part == "body" else "SEND"
        for side in ("request", "response")
        for part in ("header", "body", "trailer")
    }
