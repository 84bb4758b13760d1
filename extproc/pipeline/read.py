"""Turns an upload into a `Request` under a deadline, without holding up the event loop.

A small body is read on the loop, which is cheapest. A large or slow one goes to a bounded pool of threads.
A request that has waited longer than our patience, or would in the pool, is not tokenized at all.
"""

import asyncio
import math
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import scorer
from extproc.config.schema import Config
from extproc.fleet.eligibility import Need
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.logs import at_most_every, log
from extproc.pipeline.constraints import need_of
from extproc.pipeline.engine_tokenize import EngineTokenizer
from extproc.pipeline.model_name import is_form, model_in_form, model_in_start
from extproc.pipeline.overload import overload
from extproc.pipeline.pairing import can_split, needs_whole_engine
from extproc.pipeline.reading import BodyReading, Skim, skim
from extproc.pipeline.request import (
    NO_HEADERS,
    READ_HEADERS,
    Caller,
    Choice,
    Head,
    Request,
    Upload,
    no_memory,
)
from extproc.pipeline.screening import Screening
from extproc.pipeline.tenants import Tenants
from extproc.pipeline.versions import applied, choose
from scorer import Reason, Unscorable
from scorer.estimates.leading import first_answer_of
from scorer.prompts import Api, api_of
from scorer.prompts.shape import shape_of

_INLINE_BYTES = 48 << 10
_INLINE_SECONDS = 0.004
_THREADS = 2
_MAX_PENDING = 256
_RECENT_JOBS = 8
_FRESH_LISTS_SECONDS = 0.15
# An id goes into the path of our own call, so it may have only these characters.
_STORED_ID = re.compile(r"\w[\w.:~-]{0,199}", re.ASCII)
_STORED_PATH = re.compile(rf"/v1/responses/({_STORED_ID.pattern})(?:[/?]|$)", re.ASCII)


@dataclass(slots=True, eq=False)
class _Job(BodyReading):
    """A body on its way through the pool."""

    is_started: bool = False
    """Whether a thread of the pool has taken it."""
    seconds: float | None = None
    """How long that thread took."""


class Reader:
    def __init__(self, config: Config, fleet: Fleet) -> None:
        self._config = config
        self._fleet = fleet
        self._screening = Screening(config)
        self._tenants = Tenants(config, fleet)
        self.headers = READ_HEADERS | self._tenants.headers
        """The headers that a `Head` must have."""
        self._pool = ThreadPoolExecutor(_THREADS, "read")
        self._engines = EngineTokenizer(fleet, self._pool)
        self._pending: dict[_Job, float] = {}
        """When each job that is in the pool or at an engine came, oldest first."""
        self._usual_seconds = 0.0

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def read(self, upload: Upload) -> Request:
        """Never raises: a request that cannot be scored must still be routed.

        If no endpoint lists the request's model, their lists may be stale, so we ask for fresh ones.
        """
        deadline = upload.arrived_at + self._config.deadline_seconds
        return await self._read_chosen(upload, deadline, self._config.patience_seconds)

    async def read_at_leisure(
        self,
        path: str,
        body: bytes,
        seconds: float,
        headers: Mapping[str, str] = NO_HEADERS,
        endpoint: Endpoint | None = None,
    ) -> Request:
        """For a body of the operator's, for which no client waits.

        With `endpoint`, it is read with the model that is configured for that engine, and not rewritten.
        """
        head = Head(path, headers, caller=Caller(hold_seconds=self._config.hold_seconds))
        upload = Upload(head, body, time.monotonic())
        return await self._read_chosen(upload, upload.arrived_at + seconds, math.inf, endpoint)

    async def _read_chosen(
        self, upload: Upload, deadline: float, patience: float, endpoint: Endpoint | None = None
    ) -> Request:
        """The first attempt stops after parsing if the name is unknown, or stands for several versions."""
        fleet, choice = self._fleet, None
        job = _Job(upload.head.path, upload.body, fleet.catalog, self._screening)
        request = await self._read(upload, job, deadline, patience)
        name = request.name
        is_listed = not name or fleet.eligibility.of(Need(name), time.monotonic()).is_listed
        if not is_listed and not job.catalog.targets_of(name) and (refresh := fleet.refresh_names()):
            await asyncio.wait([refresh], timeout=_FRESH_LISTS_SECONDS)
        catalog = fleet.catalog
        if upload.is_unread and catalog.rewrites and (not name or catalog.targets_of(name)):
            return request._replace(refusal=no_memory())
        if endpoint and endpoint.version and endpoint.model:
            choice = Choice(name, name, endpoint.version._replace(model=endpoint.model))
        elif catalog.has_choice(name):
            # All requests of a named session are one conversation, whatever their messages.
            first_answer = (
                0 if request.session else first_answer_of(job.skimmed.values if job.skimmed else {})
            )
            choice = choose(fleet, request, need_of(request, upload.subset), first_answer)
        is_unknown = request.problem and request.problem.reason is Reason.UNKNOWN_MODEL
        if (is_unknown or (choice and request.tokens)) and catalog.knows(choice.target if choice else name):
            job = _Job(job.path, job.raw, catalog, job.screening, job.body, job.skimmed, choice)
            request = await self._read(upload, job, deadline, patience)
        return applied(request, choice) if choice else request

    async def _read(self, upload: Upload, job: _Job, deadline: float, patience: float) -> Request:
        head, raw, started = upload.head, upload.body, time.monotonic()
        api, content_type = api_of(head.path), head.headers.get("content-type", "")
        has_form = api is None and is_form(content_type)
        tokens = problem = name = None
        try:
            if upload.is_unread:
                raise Unscorable(Reason.OVERLOADED, "the router had no memory or time for the body")
            if head.is_compressed:
                raise Unscorable(Reason.COMPRESSED, "the body is compressed")
            if has_form:
                with self._in_line(job, 0.0, patience):
                    name = await self._read_form(job, content_type, deadline)
            if raw and not has_form and overload(upload.backlog_seconds, patience):
                raise Unscorable(Reason.OVERLOADED, "the router has fallen behind")
            if len(raw) <= _INLINE_BYTES or has_form:
                _try_inline(job, min(started + _INLINE_SECONDS, deadline))
            if job.ask_engines or not job.is_done_here:
                with self._in_line(job, upload.backlog_seconds, patience):
                    await self._read_aside(job, deadline)
            tokens = job.request()
        except Unscorable as error:
            # A copy has no traceback, which would keep the body alive until the collector runs.
            problem = Unscorable(error.reason, str(error))
        except Exception:
            problem = Unscorable(Reason.INTERNAL_ERROR, "the body could not be read; see the log")
            log.exception("a body could not be read", extra=at_most_every(10, request_id=head.request_id))

        body, is_whole = job.body, not upload.is_unread and bool(raw or not head.has_body)
        job.skimmed = job.skimmed or (skim(raw, None, self._screening) if is_whole else Skim())
        values, conversation, edits, refusal = job.skimmed
        is_model_unread = not is_whole or head.is_compressed or (has_form and name is None)
        if name is None:
            name = (
                body.model
                if body
                else _text(values.get("model")) or model_in_start(b"" if is_whole else raw, job.catalog)
            )
        # After the deadline a thread may still be adding to the job.
        has_kinds = len(job.by_readers) > 1 and not (problem and problem.reason is Reason.DEADLINE)
        is_split = bool(self._config.disaggregation and body and body.fields)
        may_get_ids = tokens and api is Api.CHAT and self._fleet.tokenizer_check.sends_ids
        session, ends_session = self._tenants.session_of(head, values, name)
        if session:
            conversation = int.from_bytes(session[:8])
            for reading in filter(None, (tokens, *(each for _, each in tokens.readings)) if tokens else ()):
                reading.session, reading.ends_session = session, ends_session
        return Request(
            head=head,
            arrived_at=upload.arrived_at,
            is_audited=upload.is_audited,
            api=api,
            raw=raw,
            size=max(len(raw), head.content_length),
            is_unread=upload.is_unread,
            is_whole=is_whole,
            body=body,
            name=name,
            is_model_unread=is_model_unread,
            tokens=tokens,
            problem=problem,
            problem_by_kind=job.problems() if has_kinds else {},
            read_seconds=time.monotonic() - started,
            conversation=conversation,
            session=session,
            ends_session=ends_session,
            stored_id=_stored_id(head.path, api, values) if "/responses" in head.path else None,
            session_id=_tag_media(tokens, head) if tokens else None,
            tenant=self._tenants.tenant_of(head),
            priority=self._tenants.priority_of(head, values.get("priority")),
            deadlines=self._tenants.deadlines_of(head),
            edits=edits,
            refusal=refusal,
            can_split=is_split and can_split(values),
            must_stay_whole=is_split and needs_whole_engine(values),
            shape=shape_of(values) if may_get_ids else None,
        )

    async def _read_form(self, job: _Job, content_type: str, deadline: float) -> str:
        async with asyncio.timeout(deadline - time.monotonic()):
            return await asyncio.get_running_loop().run_in_executor(
                self._pool, model_in_form, content_type, job.raw
            )

    async def _read_aside(self, job: _Job, deadline: float) -> None:
        async with asyncio.timeout(deadline - time.monotonic()):
            if not job.is_done_here:
                await asyncio.get_running_loop().run_in_executor(self._pool, _read_in_pool, job, deadline)
            job.is_started = True
            for readers in job.ask_engines:
                try:
                    job.by_readers[readers] = await self._engines.read(
                        job.body_for(readers), job.masks[readers]
                    )
                except Unscorable as error:
                    job.failed(readers, error)

    @contextmanager
    def _in_line(self, job: _Job, waited: float, patience: float) -> Iterator[None]:
        """Refuses a job that would wait too long for a thread, and turns a timeout into `Unscorable`."""
        now = time.monotonic()
        queued = [came_at for each, came_at in self._pending.items() if not each.is_started]
        wait = max(now - queued[0], len(queued) * self._usual_seconds / _THREADS) if queued else 0.0
        if len(self._pending) >= _MAX_PENDING or overload(waited + wait, patience):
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
        job.read(lambda: time.monotonic() < until, in_pool=False)
    except Unscorable as error:
        if error.reason is not Reason.DEADLINE:
            raise


def _read_in_pool(job: _Job, deadline: float) -> None:
    job.is_started, started = True, time.monotonic()
    try:
        job.read(lambda: time.monotonic() < deadline, in_pool=True)
    finally:
        job.skimmed = job.skimmed or skim(job.raw, None, job.screening)
        job.seconds = time.monotonic() - started


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _stored_id(path: str, api: Api | None, values: Mapping[str, object]) -> str | None:
    if found := _STORED_PATH.search(path):
        return found[1]
    continued = _text(values.get("previous_response_id")) if api is Api.RESPONSES else ""
    return continued if _STORED_ID.fullmatch(continued) else None


def _tag_media(tokens: scorer.Request, head: Head) -> str | None:
    """Gives a request with an image a session id. Returns the id if we made it up."""
    if not tokens.prompts[-1].media and not tokens.readings:
        return None
    own = None
    for reading in (tokens, *(each for _, each in tokens.readings)):
        if reading and reading.prompts[-1].media and reading.session_id is None:
            reading.session_id = head.headers.get("x-session-id") or (own := own or secrets.token_hex(8))
    return own
