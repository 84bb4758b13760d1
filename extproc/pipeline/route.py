"""The steps of one request. `route` steers it, and `shadow` only watches."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from extproc.fleet.fleet import Fleet
from extproc.pipeline.constraints import StoredResponses, need_of
from extproc.pipeline.dispatch.plain import Dispatcher
from extproc.pipeline.dispatch.sessions import EngineSessions
from extproc.pipeline.dispatch.token_ids import IdSender
from extproc.pipeline.outcomes import LEFT, NotPlanned, Observers
from extproc.pipeline.own_answers import health, list_models
from extproc.pipeline.paths import PathCheck
from extproc.pipeline.read import Reader
from extproc.pipeline.request import Answer, AskForTime, Follower, OwnAnswer, Refused, Request, Upload
from extproc.pipeline.schedule import Scheduler, Waiting
from scorer import Decision


class Pipeline(NamedTuple):
    fleet: Fleet
    deadline_seconds: float
    paths: PathCheck
    reader: Reader
    stored: StoredResponses
    scheduler: Scheduler
    ids: IdSender
    sessions: EngineSessions
    dispatcher: Dispatcher
    observers: Observers
    watch: Callable[[Request, Decision | None], Follower]
    """Follows a request that we do not steer, given what we would have picked."""

    async def route(self, upload: Upload, ask_for_time: AskForTime) -> Answer | OwnAnswer:
        """Raises `Refused` if no endpoint may take the request. The caller must end the answer's follower."""
        head, path = upload.head, upload.head.path.partition("?")[0]
        deadline = upload.arrived_at + self.deadline_seconds
        if not head.caller.is_shipped_envoy:
            self.paths.check(head.path)
        if path == "/health":
            return health(self.fleet, time.monotonic())
        if path == "/v1/models" and head.method == "GET":
            listed = await list_models(self.fleet, upload, time.monotonic(), deadline)
            if isinstance(listed, OwnAnswer):
                return listed
            upload = listed

        request = await self.reader.read(upload)
        try:
            while True:
                need = need_of(request, upload.subset, self.fleet.given_up_on(request.prompt_hash))
                if request.stored_id:
                    request, need = await self.stored.pinned(request, need, deadline)
                self.dispatcher.check(request)
                if not self.fleet.is_empty(need):
                    break
                request = request._replace(body=None, tokens=None)
                waited = await self.scheduler.wait_for_engine(request, need, ask_for_time)
                # Only now do we know how the engine reads a body, and perhaps which model it has.
                upload = upload._replace(arrived_at=time.monotonic(), backlog_seconds=0)
                deadline, held = upload.arrived_at + self.deadline_seconds, request.held_seconds + waited
                again = await self.reader.read(upload)
                request = again._replace(arrived_at=request.arrived_at, held_seconds=held)
            del upload
            booked = self.scheduler.place(request, need)
            if isinstance(booked, Waiting):
                # A held request keeps its token ids, and its body only if that is still needed.
                is_edited = self.dispatcher.edits(request) or self.sessions.edits(request)
                raw = request.raw if is_edited or request.shape is not None else b""
                request = request._replace(body=None, raw=raw)
                booked = await self.scheduler.wait(booked, ask_for_time)
            request, booked = self.ids.with_ids(request, booked)
            request = self.sessions.named(request, booked.flight)
            return await self.dispatcher.send(request, booked, ask_for_time)
        except Refused as refused:
            self.observers.emit(NotPlanned(request, refused.code))
            refused.arrival = request.arrival
            raise
        except asyncio.CancelledError:
            self.observers.emit(NotPlanned(request, LEFT))
            raise

    async def shadow(self, upload: Upload, _: AskForTime) -> Answer:
        request = await self.reader.read(upload)
        decision = self.scheduler.would_pick(request, need_of(request, upload.subset), time.monotonic())
        follower, catalog = self.watch(request, decision), self.fleet.catalog
        if decision and upload.head.caller.is_shipped_envoy and catalog.needs_picks:
            # Envoy does not balance among engines that could answer for another model, so we do it for it.
            return Answer(follower, (catalog.endpoint_of[random.choice(decision.candidates.holders)].target,))
        return Answer(follower)
