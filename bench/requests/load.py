"""The load generator: prepared bytes over keep-alive connections."""

import asyncio
import re
import time
from collections.abc import Sequence
from typing import cast

from bench.meter import ProcessMeter
from bench.report import InvalidRun
from bench.requests.jobs import BenchJob
from bench.requests.stubs import LAST_CHUNK, StubPool
from extproc import addresses

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_MANY_BLOCKS = 64
_ANNOUNCE_SECONDS = 0.02


class Client:
    def __init__(self, address: str, pool: StubPool, meters: Sequence[ProcessMeter]) -> None:
        self._address = addresses.split(address)
        self._pool = pool
        self._meters = meters
        self._idle: list[_ClientConnection] = []

    async def one_by_one(self, jobs: Sequence[BenchJob]) -> list[float]:
        """Return the latencies. Wait until a large batch of events is read, so that it costs only CPU."""
        latencies = []
        for job in jobs:
            latencies.append(await self.send(job))
            if await self._pool.announce() >= _MANY_BLOCKS:
                await self.settle()
        return latencies

    async def at_rate(self, jobs: Sequence[BenchJob], per_second: float) -> list[float]:
        """Return the latencies. Each request is sent on time, even if earlier ones are still open."""

        async def send(job: BenchJob) -> float:
            latency = await self.send(job)
            await self._pool.announce()
            return latency

        started = time.perf_counter()
        tasks = []
        for turn, job in enumerate(jobs):
            await asyncio.sleep(started + turn / per_second - time.perf_counter())
            tasks.append(asyncio.create_task(send(job)))
        return await asyncio.gather(*tasks)

    async def all_open(self, jobs: Sequence[BenchJob], per_second: float) -> list[float]:
        """Like `at_rate`, for long responses: a prompt's events come when its response starts."""
        sending = asyncio.create_task(self.at_rate(jobs, per_second))
        while not sending.done():
            await self._pool.announce()
            await asyncio.wait([sending], timeout=_ANNOUNCE_SECONDS)
        return sending.result()

    async def settle(self) -> None:
        for meter in self._meters:
            await meter.idle()

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.close()

    async def send(self, job: BenchJob) -> float:
        """Return the latency. Any status but 200 raises `InvalidRun`."""
        connection = self._idle.pop() if self._idle else await self._connect()
        try:
            latency = await connection.send(job.request)
        except InvalidRun:
            connection.transport.close()
            raise
        self._idle.append(connection)
        return latency

    async def hang_up(self, data: bytes, after_seconds: float) -> None:
        connection = await self._connect()
        connection.transport.write(data)
        await asyncio.sleep(after_seconds)
        connection.transport.close()

    async def _connect(self) -> "_ClientConnection":
        return (await asyncio.get_running_loop().create_connection(_ClientConnection, *self._address))[1]


class _ClientConnection(asyncio.Protocol):
    _latency: asyncio.Future[float] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail("the connection closed before the response ended")

    def send(self, request: bytes) -> asyncio.Future[float]:
        if self.transport.is_closing():
            raise InvalidRun("an idle connection was closed")
        self._latency = asyncio.get_running_loop().create_future()
        self._head: bytes | None = b""
        self._missing: int | None = None
        self._tail = b""
        self._started = time.perf_counter()
        self.transport.write(request)
        return self._latency

    def data_received(self, data: bytes) -> None:
        now = time.perf_counter()
        if self._latency is None:
            return
        if self._head is not None:
            data = self._head = self._head + data
            if (end := data.find(b"\r\n\r\n")) < 0:
                return
            if not data.startswith(b"HTTP/1.1 200"):
                self._fail(f"a request failed: {data[:400]!r}")
                return
            if length := _LENGTH.search(data, 0, end):
                self._missing = end + 4 + int(length[1])
            self._head = None
        if self._missing is None:
            self._tail = (self._tail + data[-len(LAST_CHUNK) :])[-len(LAST_CHUNK) :]
        else:
            self._missing -= len(data)
        if self._latency and not self._latency.done() and (self._missing == 0 or self._tail == LAST_CHUNK):
            self._latency.set_result(now - self._started)

    def _fail(self, why: str) -> None:
        if self._latency and not self._latency.done():
            self._latency.set_exception(InvalidRun(why))
