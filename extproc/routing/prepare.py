"""Turns a body into token ids under a deadline, without holding up the event loop.

A small body is read on the loop, which is cheapest. A large or slow one goes to a bounded pool of threads.
"""

import asyncio
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from extproc.fleet.catalog import Catalog
from extproc.fleet.fleet import Fleet
from extproc.logs import fields, log
from extproc.routing.engine_tokenize import EngineTokenizer
from extproc.routing.request import RequestHead
from scorer import Reason, Request, Unscorable
from scorer.prompts import Body, parse_body

_INLINE_BYTES = 48 << 10
_INLINE_SECONDS = 0.004
_THREADS = 2
_MAX_PENDING = 256
_MAX_PENDING_BYTES = 256 << 20
_LOG_PAUSE_SECONDS = 10.0
_MODEL = re.compile(rb'"model"(?:\s{0,8}:\s{0,8}"|\r\n\r\n)([^"\r]{1,256})')
_SNIFFED_BYTES = 1 << 20


@dataclass(slots=True)
class Prepared:
    """What was read from a body: either a request with token ids, or the problem that prevented it."""

    name: str | None
    """The model, as the client named it."""
    request: Request | None
    problem: Unscorable | None
    body_bytes: int
    seconds: float


@dataclass(slots=True)
class _Job:
    """Keeps what one attempt found out for the next."""

    path: str
    raw: bytes
    body: Body | None = None
    needs_engine: bool = False

    def parsed(self) -> Body:
        if self.body is None:
            self.body = parse_body(self.path, self.raw)
        return self.body


class Preparer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._pool = ThreadPoolExecutor(_THREADS, "prepare")
        self._pending = self._pending_bytes = 0
        self._engines = EngineTokenizer(fleet, self._pool)
        self._log_from = 0.0

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def prepare(self, head: RequestHead, raw: bytes, seconds: float) -> Prepared:
        """Never raises: a request that cannot be scored must still be routed."""
        started = time.perf_counter()
        catalog = self._fleet.catalog
        job = _Job(head.path, raw)
        request = problem = None
        try:
            if head.compressed:
                raise Unscorable(Reason.COMPRESSED, "the body is compressed")
            if len(raw) <= _INLINE_BYTES:
                request = _try_inline(job, catalog, started + min(_INLINE_SECONDS, seconds))
            if request is None:
                request = await self._read_aside(job, catalog, started + seconds)
        except Unscorable as error:
            # Without its traceback, which would keep the body alive until the collector runs.
            problem = Unscorable(error.reason, str(error))
        except Exception:
            problem = Unscorable(Reason.INTERNAL_ERROR, "the body could not be read; see the log")
            if started >= self._log_from:
                self._log_from = started + _LOG_PAUSE_SECONDS
                log.exception("a body could not be read", extra=fields(request_id=head.request_id))
        name = job.body.model if job.body else _sniff_model(raw, catalog)
        return Prepared(name, request, problem, len(raw), time.perf_counter() - started)

    async def _read_aside(self, job: _Job, catalog: Catalog, deadline: float) -> Request:
        if self._pending >= _MAX_PENDING or self._pending_bytes > _MAX_PENDING_BYTES:
            raise Unscorable(Reason.OVERLOADED, "too many large requests are being read")
        self._pending += 1
        self._pending_bytes += len(job.raw)
        try:
            async with asyncio.timeout(deadline - time.perf_counter()):
                request = None
                if not job.needs_engine:
                    request = await asyncio.get_running_loop().run_in_executor(
                        self._pool, _read, job, catalog, lambda: time.perf_counter() < deadline, True
                    )
                return request or await self._engines.read(job.parsed())
        except TimeoutError:
            raise Unscorable(Reason.DEADLINE, "the body was not read within the deadline") from None
        finally:
            self._pending -= 1
            self._pending_bytes -= len(job.raw)


def _try_inline(job: _Job, catalog: Catalog, until: float) -> Request | None:
    try:
        return _read(job, catalog, lambda: time.perf_counter() < until, False)
    except Unscorable as error:
        if error.reason is not Reason.DEADLINE:
            raise
    return None


def _read(job: _Job, catalog: Catalog, keep_going: Callable[[], bool], in_pool: bool) -> Request | None:
    """Returns None if the pool or an engine must finish the job."""
    body = job.parsed()
    model, adapter = catalog.meaning(body.model)
    job.needs_engine = model.needs_engine(body)
    if job.needs_engine or (body.brings_template and not in_pool):
        return None
    return model.read(body, adapter, keep_going)


def _sniff_model(raw: bytes, catalog: Catalog) -> str | None:
    """A body that was not parsed, as JSON or a form, should still reach an engine that has its model."""
    for part in (raw[:_SNIFFED_BYTES], raw[max(_SNIFFED_BYTES, len(raw) - _SNIFFED_BYTES) :]):
        for found in _MODEL.findall(part)[:16]:
            if catalog.knows(name := found.decode(errors="replace")):
                return str(name)
    return ""
