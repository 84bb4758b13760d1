"""Turns a body into token ids under a deadline, without holding up the event loop.

A small body is read on the loop, which is cheapest. A large or slow one goes to a bounded pool of threads.
A request that has waited longer than our patience, or would in the pool, is not tokenized at all.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from extproc.fleet.catalog import Catalog
from extproc.fleet.counters import SCORED
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.logs import fields, log
from extproc.routing.engine_tokenize import EngineTokenizer
from extproc.routing.model_name import is_form, model_in_form, model_in_json
from extproc.routing.request import RequestHead
from scorer import Reason, Request, Unscorable
from scorer.prompts import Body, api_of, parse_body

_INLINE_BYTES = 48 << 10
_INLINE_SECONDS = 0.004
_THREADS = 2
_MAX_PENDING = 256
_RECENT_JOBS = 8
_LOG_PAUSE_SECONDS = 10.0


@dataclass(slots=True)
class Prepared:
    """What was read from a body: either a request with token ids, or the problem that prevented it."""

    name: str | None
    """The model, as the client named it."""
    request: Request | None
    problem: Unscorable | None
    body_bytes: int
    seconds: float
    priority: int | None
    """The body's `priority` field."""
    body: Body | None
    """The parsed body. It is dropped if the request has to wait."""
    over_weight: frozenset[Endpoint] = frozenset()

    @property
    def outcome(self) -> str:
        return self.problem.reason.value if self.problem else SCORED


@dataclass(slots=True, eq=False)
class _Job:
    """Keeps what one attempt found out for the next."""

    path: str
    raw: bytes
    body: Body | None = None
    needs_engine: bool = False
    is_started: bool = False
    """Whether a thread of the pool has taken it."""
    seconds: float | None = None
    """How long that thread took."""

    def parsed(self) -> Body:
        if self.body is None:
            self.body = parse_body(self.path, self.raw)
        return self.body


class Preparer:
    def __init__(self, fleet: Fleet, patience_seconds: float = math.inf) -> None:
        self._fleet = fleet
        self._patience = patience_seconds
        self._pool = ThreadPoolExecutor(_THREADS, "prepare")
        self._engines = EngineTokenizer(fleet, self._pool)
        self._pending: dict[_Job, float] = {}
        """When each job that is in the pool or at an engine came, oldest first."""
        self._usual_seconds = 0.0
        self._log_from = 0.0

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def prepare(
        self, head: RequestHead, raw: bytes, seconds: float, waited: float = 0.0, is_unread: bool = False
    ) -> Prepared:
        """Never raises: a request that cannot be scored must still be routed.

        `waited` is how long it has already waited behind other requests.
        """
        started = time.perf_counter()
        deadline = started + seconds
        catalog = self._fleet.catalog
        job = _Job(head.path, raw)
        request = problem = name = None
        try:
            if is_unread:
                raise Unscorable(Reason.OVERLOADED, "the router had no memory or time for the body")
            if head.compressed:
                raise Unscorable(Reason.COMPRESSED, "the body is compressed")
            if is_form(head.content_type) and api_of(head.path) is None:
                name = await self._read_form(job, head.content_type, deadline)
            if waited > self._patience and raw and name is None:
                raise Unscorable(Reason.OVERLOADED, "the router has fallen behind")
            if len(raw) <= _INLINE_BYTES or name is not None:
                request = _try_inline(job, catalog, min(started + _INLINE_SECONDS, deadline))
            if request is None:
                request = await self._read_aside(job, catalog, deadline, waited)
        except Unscorable as error:
            # A copy has no traceback, which would keep the body alive until the collector runs.
            problem = Unscorable(error.reason, str(error))
        except Exception:
            problem = Unscorable(Reason.INTERNAL_ERROR, "the body could not be read; see the log")
            if started >= self._log_from:
                self._log_from = started + _LOG_PAUSE_SECONDS
                log.exception("a body could not be read", extra=fields(request_id=head.request_id))
        if name is None:
            name = job.body.model if job.body else model_in_json(raw, catalog)
        size = max(len(raw), head.content_length)
        priority = job.body.fields.get("priority") if job.body else None
        seconds = time.perf_counter() - started
        return Prepared(
            name, request, problem, size, seconds, priority if type(priority) is int else None, job.body
        )

    async def _read_form(self, job: _Job, content_type: str, deadline: float) -> str:
        with self._in_line(job, 0.0):
            async with asyncio.timeout(deadline - time.perf_counter()):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._pool, model_in_form, content_type, job.raw)

    async def _read_aside(self, job: _Job, catalog: Catalog, deadline: float, waited: float) -> Request:
        with self._in_line(job, waited):
            async with asyncio.timeout(deadline - time.perf_counter()):
                request = None
                if not job.needs_engine:
                    loop = asyncio.get_running_loop()
                    request = await loop.run_in_executor(self._pool, _read_in_pool, job, catalog, deadline)
                job.is_started = True
                return request or await self._engines.read(job.parsed())

    @contextmanager
    def _in_line(self, job: _Job, waited: float) -> Iterator[None]:
        """Refuses a job that would wait too long for a thread, and turns a timeout into `Unscorable`."""
        now = time.perf_counter()
        queued = [came_at for each, came_at in self._pending.items() if not each.is_started]
        wait = max(now - queued[0], len(queued) * self._usual_seconds / _THREADS) if queued else 0.0
        if len(self._pending) >= _MAX_PENDING or waited + wait > self._patience:
            raise Unscorable(Reason.OVERLOADED, "too many requests are waiting to be tokenized")
        self._pending[job] = now
        try:
            yield
        except TimeoutError:
            raise Unscorable(Reason.DEADLINE, "the body was not read within the deadline") from None
        finally:
            del self._pending[job]
            if job.seconds is not None:
                self._usual_seconds += (job.seconds - self._usual_seconds) / _RECENT_JOBS


def _try_inline(job: _Job, catalog: Catalog, until: float) -> Request | None:
    try:
        return _read(job, catalog, lambda: time.perf_counter() < until, False)
    except Unscorable as error:
        if error.reason is not Reason.DEADLINE:
            raise
    return None


def _read_in_pool(job: _Job, catalog: Catalog, deadline: float) -> Request | None:
    job.is_started, started = True, time.perf_counter()
    try:
        return _read(job, catalog, lambda: time.perf_counter() < deadline, True)
    finally:
        job.seconds = time.perf_counter() - started


def _read(job: _Job, catalog: Catalog, keep_going: Callable[[], bool], in_pool: bool) -> Request | None:
    """Returns None if the pool or an engine must finish the job."""
    body = job.parsed()
    model, adapter = catalog.meaning(body.model)
    job.needs_engine = model.needs_engine(body)
    if job.needs_engine or (body.brings_template and not in_pool):
        return None
    return model.read(body, adapter, keep_going)
