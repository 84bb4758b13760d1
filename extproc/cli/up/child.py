"""A program that is started again whenever it ends, and the ways to ask it or another."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from subprocess import PIPE

import aiohttp

from extproc.children import child_options
from extproc.errors import ConfigError
from extproc.logs import fields, log

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
_STOP_SECONDS = 10.0


class Child:
    def __init__(self, name: str, argv: list[str]) -> None:
        self._name = name
        self._argv = argv
        self._process: asyncio.subprocess.Process | None = None
        self._is_told_to_end = False

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def start(self, is_ready: Callable[[], Awaitable[object]]) -> None:
        """The first start must succeed, since its usual faults need the operator."""
        await self._spawn()
        while self.is_running and not await is_ready():
            await asyncio.sleep(0.1)
        if not self.is_running:
            raise ConfigError(f"{self._name} did not start; its own message is above")

    async def keep_running(self) -> None:
        pause = 0.0
        while self._process:
            started_at = time.monotonic()
            status = await self._process.wait()
            if not self._is_told_to_end:
                has_lasted = time.monotonic() - started_at > _LONGEST_PAUSE_SECONDS
                pause = min(max(0 if has_lasted else 2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
                log.error(f"{self._name} ended, and starts again in {pause:g} s", extra=fields(status=status))
                await asyncio.sleep(pause)
            await self._spawn()

    async def end(self, drain_seconds: float) -> None:
        """A first SIGTERM has the router drain, and a second has it let go of the open streams."""
        if process := self._process:
            self._is_told_to_end = True
            steps = (
                (process.terminate, drain_seconds),
                (process.terminate, _STOP_SECONDS),
                (process.kill, None),
            )
            for send, seconds in steps:
                with suppress(ProcessLookupError, TimeoutError):
                    send()
                    await asyncio.wait_for(process.wait(), seconds)

    async def _spawn(self) -> None:
        self._process = await asyncio.create_subprocess_exec(*self._argv, **child_options())
        self._is_told_to_end = False


async def answer_of(method: str, url: str, unix_socket: str | None = None) -> str:
    """It is empty if the program is not running, or its status is an error."""
    connector = aiohttp.UnixConnector(unix_socket) if unix_socket else None
    with suppress(aiohttp.ClientError, TimeoutError):
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
            return await (await session.request(method, url)).text()
    return ""


async def output_of(*argv: str, may_fail: bool = False) -> bytes:
    """Runs a command to its end. With `may_fail`, only one that prints nothing counts as failed."""
    process = await asyncio.create_subprocess_exec(*argv, stdout=PIPE, stderr=PIPE, **child_options())
    try:
        output, errors = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode and not (may_fail and output):
        raise ConfigError(errors.decode(errors="replace").strip().removeprefix("Error: ")[-1000:])
    return output
