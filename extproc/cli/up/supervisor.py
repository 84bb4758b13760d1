"""Starts the router and then Envoy, follows the config for both, and drains them."""

import asyncio
import json
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click

from extproc import addresses, reload
from extproc.cli.admin_client import AdminClient
from extproc.cli.findings import Verdict, doctor_lines
from extproc.cli.layout import print_lines, wrapped
from extproc.cli.up.child import Child, answer_of, output_of
from extproc.cli.up.managed_envoy import ManagedEnvoy
from extproc.config.file import ConfigSource, read_bytes
from extproc.config.schema import Config
from extproc.errors import ConfigError, cannot_listen
from extproc.logs import fields, log
from extproc.proxy.bootstrap import EnvoyOptions

_PORTS = ("grpc", "metrics", "admin")
_SERVE_FLAGS = ("metrics", "admin", "log_format", "log_level")
_DRAIN_SECONDS = 300.0
# Envoy goes on with open responses once the router has left them, so a restart need not wait for their end.
_HAND_OVER_SECONDS = 2.0


def _check(config: Config) -> Config:
    if config.tls or config.lease:
        raise ConfigError("`up` runs one router beside its Envoy; remove `tls` and `lease`, or use `serve`")
    return config


class Supervisor:
    def __init__(
        self, config: Config, source: ConfigSource, envoy: EnvoyOptions, pool: list[str], held: ExitStack
    ) -> None:
        """`pool` has the flags that name the config and the engines. `held` frees our folder and ports."""
        self._running = self._latest = _check(config)
        """The config with which the router last started, and the last that Envoy accepted."""
        self._source, self._options = source, envoy
        reserve("--listen", envoy.listen, held)
        stated = config.model_fields_set
        self._ports = {key: reserve(key, getattr(config, key), held, key not in stated) for key in _PORTS}
        self._pool = [*pool, f"--grpc={self._ports['grpc']}"]
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="prefixroute-")))
        if source.is_pipe:
            (folder / "config.yaml").write_bytes(source.data)
            self._pool.append(f"--config={folder}/config.yaml")
        own = {**source.flags, **self._ports}
        flags = (f"--{key.replace('_', '-')}={own[key]}" for key in _SERVE_FLAGS if key in own)
        self._router = Child("the router", self._command("serve", *flags))
        self._envoy = ManagedEnvoy(envoy, folder, config.log_format)
        self._one_restart = asyncio.Lock()

    async def run(self) -> None:
        loop, stopping, hung_up = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stopping.set)
        loop.add_signal_handler(signal.SIGHUP, hung_up.set)
        try:
            await _first_of(self._serve(hung_up), stopping.wait())
        finally:
            if self._envoy.is_running:
                is_stated = "grace_seconds" in self._latest.model_fields_set
                seconds = self._latest.grace_seconds if is_stated else _DRAIN_SECONDS
                log.info(f"stopping once open requests end, or in {seconds:g} s; Ctrl-C again stops at once")
                stopping.clear()
                await _first_of(self._envoy.drain(), stopping.wait(), asyncio.sleep(seconds))
            await self._envoy.end(0.1)
            await self._router.end(0.1)

    def _command(self, name: str, *flags: str) -> list[str]:
        # Without -P, a folder in the working directory could stand in for one of our packages.
        safe_path = [] if os.getcwd() in sys.path else ["-P"]  # noqa: PTH109 (the list holds strings)
        return [sys.executable, *safe_path, "-m", "extproc", name, *self._pool, *flags]

    def _read(self) -> tuple[bytes, bytes | None]:
        additions = self._options.additions
        return self._source.read(), read_bytes(additions, "--add") if additions else None

    async def _serve(self, hung_up: asyncio.Event) -> None:
        applied = self._source.data, self._read()[1]
        await self._envoy.configure(self._running.model_copy(update=self._ports))
        log.info("starting the router, which may have to download tokenizers")
        admin, metrics = (addresses.reachable(self._ports[key]) for key in ("admin", "metrics"))
        await self._router.start(lambda: answer_of("GET", f"http://{metrics}/readyz"))
        await self._envoy.start(self._envoy.is_listening)
        click.echo(
            f"Ready. Clients use http://{addresses.reachable(self._options.listen)}/v1\n"
            f"  Fleet:    prefixroute status --admin {admin}\n"
            f"  Metrics:  http://{metrics}/metrics"
        )
        await _first_of(
            self._router.keep_running(),
            self._envoy.keep_running(),
            self._follow(applied),
            self._restart_when(hung_up),
            self._examine(admin),
        )

    async def _follow(self, applied: tuple[bytes, bytes | None]) -> None:
        """The router follows the file by itself. We see to Envoy, and to the settings that need a restart."""
        async for seen in reload.changes(self._read, applied):
            try:
                if isinstance(seen, str):
                    raise ConfigError(seen)
                config = _check(await asyncio.to_thread(self._source.load, seen[0]))
                await self._envoy.configure(config.model_copy(update=self._ports))
                self._latest = config
            except ConfigError as error:
                log.error(f"Envoy stays as it is: {error}")
                continue
            keys = reload.needing_a_restart(self._running, config)
            if ports := ",".join(key for key in keys if key in _PORTS):
                log.warning("these ports change only when `up` is started again", extra=fields(keys=ports))
            if others := ",".join(key for key in keys if key not in _PORTS):
                await self._restart_router(others)

    async def _restart_when(self, hung_up: asyncio.Event) -> None:
        while await hung_up.wait():
            hung_up.clear()
            await self._restart_router("SIGHUP")

    async def _restart_router(self, cause: str) -> None:
        async with self._one_restart:
            try:
                await output_of(*self._command("check-config"))
            except ConfigError as error:
                log.error(f"the router keeps running as it is, since a new one would not start: {error}")
                return
            log.info("restarting the router, while Envoy balances by load", extra=fields(cause=cause))
            # In direct mode the router's own calls to prefillers must end first.
            is_direct = self._running.disaggregation == "direct"
            seconds = self._running.grace_seconds if is_direct else _HAND_OVER_SECONDS
            self._running = self._latest
            await self._router.end(seconds)

    async def _examine(self, admin: str) -> None:
        """Runs `doctor`'s checks on each engine of the start, once it is up. It never returns."""
        client, waiting = AdminClient.of(self._running, admin), None
        while waiting != set():
            # The router may be restarting, and our terminal may be gone.
            with suppress(ConfigError, OSError):
                rows = (await asyncio.to_thread(client.status))["endpoints"]
                is_first, absent = waiting is None, {row["address"] for row in rows if row["health"] != "up"}
                unchecked = {row["address"] for row in rows if waiting is None or row["address"] in waiting}
                waiting = unchecked & absent
                if is_first and absent:
                    print_lines(
                        wrapped(f"Not up yet: {', '.join(sorted(absent))}. Each joins once it answers.")
                    )
                if due := unchecked - absent:
                    # What concerns the whole pool is judged once all of it is there.
                    await self._report(admin, due if waiting else due | {"-"})
            await asyncio.sleep(1)
        await asyncio.Future()

    async def _report(self, admin: str, shown: set[str]) -> None:
        try:
            output = await output_of(*self._command("doctor", "--json", f"--admin={admin}"), may_fail=True)
        except ConfigError as error:
            log.warning(f"the engines could not be checked: {error}")
            return
        found = [
            Verdict(**each) for each in json.loads(output)["checks"] if (each["endpoint"] or "-") in shown
        ]
        print_lines(wrapped(f"Checked {', '.join(sorted(shown - {'-'}))}, as `prefixroute doctor` does."))
        print_lines(doctor_lines(found, only_failures=True))


async def _first_of(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs until one ends, and raises its error if it has one."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await ended.pop()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def reserve(key: str, address: str, held: ExitStack, may_move: bool = False) -> str:
    """Returns the address, or with `may_move` the next free one in steps of ten ports.

    A child takes its port only later, and gives it up while it restarts. So we hold a Unix socket that is
    named after the address, which Linux frees however we end.
    """
    host, first = addresses.split(address)
    for port in range(first, first + (1000 if may_move else 1), 10):
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
            if sys.platform == "linux":
                held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0prefixroute {host} {port}")
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
        else:
            return addresses.join(host, port)
    raise cannot_listen(key, address, cause)
