"""The dispatcher for direct mode, in which we call the prefiller ourselves.

- For vLLM we wait for its answer, which goes into the decoder's body. If it fails, the next best prefiller is
  tried, and at last the decoder computes the prompt alone.
- For SGLang the call runs beside the decoder's. If it fails, so does the request, and at once.
"""

import asyncio
import time
from functools import partial

from extproc.config.schema import Config
from extproc.engines.body import Changes, edited
from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.logs import at_most_every, log
from extproc.pipeline.dispatch.calls import BootstrapPorts, PrefillCalls
from extproc.pipeline.dispatch.plain import Dispatcher, answer
from extproc.pipeline.flight import Flight
from extproc.pipeline.outcomes import Ending, Leg, Observers, Split
from extproc.pipeline.request import (
    MAX_RETRIES_HEADER,
    RETRIED_STATUSES_HEADER,
    Answer,
    AskForTime,
    Refused,
    Request,
    no_memory,
)
from extproc.pipeline.schedule import Booked, Scheduler

_MAX_PREFILLERS_TRIED = 3
# With these the prefiller has begun no work. With any other below 500, the decoder will tell the client why.
_WORTH_ANOTHER_TRY = (200, 404, 408, 429, 503)
# A decoder that gets the same bad request says more about it than we could.
_OWN_REFUSAL_SECONDS = 1.0


class DirectDispatcher(Dispatcher):
    def __init__(
        self, config: Config, scheduler: Scheduler, calls: PrefillCalls, observers: Observers
    ) -> None:
        super().__init__(config, observers)
        self._scheduler = scheduler
        self._calls = calls
        self._ports = BootstrapPorts()

    def check(self, request: Request) -> None:
        super().check(request)
        if not request.is_whole:
            # It could name a host for the decoder to dial.
            raise no_memory()

    def edits(self, request: Request) -> bool:
        return True

    async def send(self, request: Request, booked: Booked, ask_for_time: AskForTime) -> Answer:
        flight = booked.flight
        if flight.prefill is None:
            return _answer(request, booked, {})
        try:
            if flight.leg.endpoint.needs_prefiller:
                return await self._prefill_beside(request, booked, flight.prefill, ask_for_time)
            return await self._prefill_first(request, booked, await ask_for_time())
        except BaseException:
            flight.cancel(time.monotonic())
            raise

    async def _prefill_first(self, request: Request, booked: Booked, must_end_at: float) -> Answer:
        flight, failed, edits = booked.flight, list[Endpoint](), request.edits
        engine = flight.leg.endpoint.engine
        asked = edited(request.raw, {**edits, **engine.prefill_changes(request.raw, request.api, edits)})
        until = min(must_end_at, time.monotonic() + self._config.prefill_seconds)
        outcome = "unsplittable" if asked is None else "prefill_failed"
        while (leg := flight.prefill) and asked is not None:
            seconds = until - time.monotonic()
            if seconds <= 0 or not self._calls.has_room(len(asked)):
                outcome = outcome if failed else "no_time" if seconds <= 0 else "overloaded"
                break
            try:
                offer = engine.decoder_fields(await self._calls.start(leg, request, asked, seconds), edits)
            except EngineError as error:
                _failed(flight, leg, error)
                failed.append(leg.endpoint)
                if _may_have_crashed(error) or len(failed) == _MAX_PREFILLERS_TRIED:
                    break
                self._scheduler.replace_prefiller(request, booked, failed)
                continue
            flight.end_prefill(200, now := time.monotonic())
            split = _answer(request, booked, offer)
            # Envoy would refuse a body that has outgrown its buffer.
            if len(split.body or b"") <= self._config.max_body_bytes:
                self._emit(Split("split", now - leg.sent_at))
                return split
            outcome = "unsplittable"
            break
        if flight.prefill:
            flight.compute_alone(time.monotonic())
        self._emit(Split(outcome))
        return _answer(request, booked, {})

    async def _prefill_beside(
        self, request: Request, booked: Booked, leg: Leg, ask_for_time: AskForTime
    ) -> Answer:
        flight, prefiller, engine = booked.flight, leg.endpoint, leg.endpoint.engine
        position = prefiller.rank_position(leg.holder)
        port = await self._ports.of(prefiller, ask_for_time if request.head.caller.hold_seconds else None)
        room = engine.room_fields(prefiller.target, port, position, len(prefiller.ranks))
        edits = {**request.edits, **room}
        asked = edited(request.raw, {**edits, **engine.prefill_changes(request.raw, request.api, edits)})
        split = _answer(request, booked, room)
        if asked is None or split.body is None:
            raise Refused(400, "unreadable_body", "The request body is not a JSON object.")
        if len(split.body) > self._config.max_body_bytes:
            raise Refused(413, "body_too_large", "The request body leaves no room for transfer parameters.")
        if not self._calls.has_room(len(asked)):
            raise no_memory()
        call = self._calls.start(leg, request, asked, self._config.prefill_seconds)
        call.add_done_callback(partial(self._ended_beside, flight, leg))
        flight.stop_prefill = lambda seconds: call.get_loop().call_later(seconds, call.cancel)
        if stream_task := asyncio.current_task():
            flight.interrupt = stream_task.cancel
        return split

    def _ended_beside(self, flight: Flight, leg: Leg, call: asyncio.Task[bytes]) -> None:
        flight.stop_prefill, now, seconds = None, time.monotonic(), None
        if call.cancelled():
            flight.end_prefill(None, now, Ending.CANCELLED)
        elif isinstance(error := call.exception(), EngineError):
            _failed(flight, leg, error)
            self._ports.forget(leg.endpoint)
            # The decoder would wait five minutes for the KV.
            if error.status and 400 <= error.status < 500 and error.status != 429:
                refused = Refused(error.status, "prefill_failed", "The prefill engine refused the request.")
                call.get_loop().call_later(_OWN_REFUSAL_SECONDS, flight.fail, refused)
            else:
                flight.fail(Refused(503, "prefill_failed", "The prefill engine failed. Try again shortly."))
        else:
            flight.end_prefill(200, now)
            seconds = now - leg.sent_at
        self._emit(Split("split", seconds))


def _answer(request: Request, booked: Booked, transfer: Changes) -> Answer:
    """Transfer parameters reach one decoder, once.

    A decoder that refuses a request frees its prefiller's blocks, which another prompt may then take. The
    shipped Envoy still tries another decoder if it cannot connect. No response has the status 0.
    """
    leg = booked.flight.leg
    once = RETRIED_STATUSES_HEADER if request.head.caller.is_shipped_envoy else MAX_RETRIES_HEADER
    return answer(
        request, booked, leg.endpoint.rank_position(leg.holder), {once: "0"} if transfer else {}, transfer
    )


def _may_have_crashed(error: EngineError) -> bool:
    """Whether the request itself may be at fault. It then gets one more engine at most: its decoder."""
    return error.timed_out or (error.status not in _WORTH_ANOTHER_TRY if error.status else error.was_sent)


def _failed(flight: Flight, leg: Leg, error: EngineError) -> None:
    flight.end_prefill(error.status if error.status not in (None, 200) else 502, time.monotonic())
    if error.status not in (400, 401, 403, 422):
        details = at_most_every(10, endpoint=leg.endpoint.address, cause=error, request_id=leg.request_id)
        log.warning("a prefill failed", extra=details)
