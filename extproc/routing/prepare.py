"""Turns a body into token ids under a deadline, without holding up the event loop.

A small body is read on the loop, which is cheapest. A large or slow one goes to a bounded pool of threads.
A request that has waited longer than our patience, or would in the pool, is not tokenized at all.
"""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from extproc.config.schema import EngineKind
from extproc.fleet.counters import SCORED
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.logs import fields, log
from extproc.routing.disaggregation.nixl import needs_whole_engine
from extproc.routing.engine_tokenize import EngineTokenizer
from extproc.routing.model_name import is_form, model_in_form, model_in_json
from extproc.routing.reading import BodyReading
from extproc.routing.request import RequestHead
from scorer import Reason, Request, Unscorable
from scorer.estimates.leading import conversation_in, conversation_of
from scorer.prompts import Body, api_of

_INLINE_BYTES = 48 << 10
_INLINE_SECONDS = 0.004
_THREADS = 2
_MAX_PENDING = 256
_RECENT_JOBS = 8
_LOG_PAUSE_SECONDS = 10.0
# The body of such a request may be sound, although it was not parsed.
_UNPARSED = (Reason.OVERLOADED, Reason.DEADLINE)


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
    conversation: int | None = None
    """A hash of its leading messages."""
    over_weight: frozenset[Endpoint] = frozenset()
    refusing_kinds: frozenset[EngineKind] = frozenset()
    """In a pool of several kinds of engine, those that would answer it with an error."""
    problem_by_kind: Mapping[EngineKind, Unscorable] = field(default_factory=dict)
    is_model_unread: bool = False
    """Whether the body may name a model that we have not seen."""
    must_stay_whole: bool = False
    stays_whole: str | None = None
    """In a pool with roles, why it must not be split between two vLLM engines."""

    @property
    def outcome(self) -> str:
        return self.problem.reason.value if self.problem else SCORED


@dataclass(slots=True, eq=False)
class _Job(BodyReading):
    """A body on its way through the pool."""

    is_started: bool = False
    """Whether a thread of the pool has taken it."""
    seconds: float | None = None
    """How long that thread took."""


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
        job = _Job(head.path, raw, catalog)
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
                _try_inline(job, min(started + _INLINE_SECONDS, deadline))
            if job.ask_engines or not job.is_done_here:
                await self._read_aside(job, deadline, waited)
            request = job.request()
        except Unscorable as error:
            # A copy has no traceback, which would keep the body alive until the collector runs.
            problem = Unscorable(error.reason, str(error))
        except Exception:
            problem = Unscorable(Reason.INTERNAL_ERROR, "the body could not be read; see the log")
            if started >= self._log_from:
                self._log_from = started + _LOG_PAUSE_SECONDS
                log.exception("a body could not be read", extra=fields(request_id=head.request_id))
        body = job.body
        if name is None:
            name = body.model if body else model_in_json(raw, catalog, is_unread)
        size = max(len(raw), head.content_length)
        priority = body.fields.get("priority") if body else None
        prepared = Prepared(
            name, request, problem, size, 0, priority if type(priority) is int else None, body
        )
        is_unread_form = problem and problem.reason in _UNPARSED and is_form(head.content_type) and not name
        prepared.is_model_unread = bool(
            is_unread or head.compressed or is_unread_form or (head.has_body and not raw)
        )
        if body:
            prepared.must_stay_whole = needs_whole_engine(body.fields)
            prepared.conversation = conversation_of(body.fields)
        elif problem and problem.reason in _UNPARSED and not is_unread:
            prepared.conversation = conversation_in(raw)
        # After the deadline a thread may still be adding to the job.
        if len(job.by_kind) > 1 and not (problem and problem.reason is Reason.DEADLINE):
            prepared.refusing_kinds, prepared.problem_by_kind = job.refusing_kinds(), job.problems()
        prepared.seconds = time.perf_counter() - started
        return prepared

    async def _read_form(self, job: _Job, content_type: str, deadline: float) -> str:
        with self._in_line(job, 0.0):
            async with asyncio.timeout(deadline - time.perf_counter()):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._pool, model_in_form, content_type, job.raw)

    async def _read_aside(self, job: _Job, deadline: float, waited: float) -> None:
        with self._in_line(job, waited):
            async with asyncio.timeout(deadline - time.perf_counter()):
                if not job.is_done_here:
                    await asyncio.get_running_loop().run_in_executor(self._pool, _read_in_pool, job, deadline)
                job.is_started = True
                for kind in job.ask_engines:
                    try:
                        job.by_kind[kind] = await self._engines.read(job.parsed(), kind)
                    except Unscorable as error:
                        job.failed(kind, error)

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


def _try_inline(job: _Job, until: float) -> None:
    try:
        job.read(lambda: time.perf_counter() < until, in_pool=False)
    except Unscorable as error:
        if error.reason is not Reason.DEADLINE:
            raise


def _read_in_pool(job: _Job, deadline: float) -> None:
    job.is_started, started = True, time.perf_counter()
    try:
        job.read(lambda: time.perf_counter() < deadline, in_pool=True)
    finally:
        job.seconds = time.perf_counter() - started
