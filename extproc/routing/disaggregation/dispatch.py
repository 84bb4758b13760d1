"""Takes a request from its pick to its route, in a pool with roles.

In `sidecar` mode we only name the prefiller in a header. In `direct` mode we call it ourselves:

- For vLLM we wait for its answer, which goes into the decoder's body. If it fails, the next best prefiller is
  tried, and at last the decoder computes the prompt alone.
- For SGLang the call runs beside the decoder's. If it fails, so does the request, and at once.
"""

import asyncio
import time
from functools import partial

from extproc.config.schema import Config
from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.logs import fields, log
from extproc.metrics import Metrics
from extproc.routing.admission import Admission, AskForTime
from extproc.routing.body import edited
from extproc.routing.disaggregation import nixl, rooms
from extproc.routing.disaggregation.calls import PrefillCalls
from extproc.routing.disaggregation.legs import PrefillLeg, SplitRoute
from extproc.routing.disaggregation.picks import SplitPicker
from extproc.routing.prepare import Prepared
from extproc.routing.request import (
    MAX_RETRIES_HEADER,
    RETRIED_STATUSES_HEADER,
    Incoming,
    Refused,
    RequestHead,
    Rewrite,
)
from extproc.routing.routed import Route
from extproc.routing.screening import PREFILLER_HEADERS
from extproc.routing.tenants import Tenants
from scorer import Decision
from scorer.prompts import api_of

_MAX_PREFILLERS_TRIED = 3
_LOG_PAUSE_SECONDS = 10.0
_NO_TIME = (
    "the proxy gives no time for a prefill, so nothing is split; "
    "run `envoy-config` again, or for a gateway set queue.proxy_hold_seconds"
)
# With any other status below 500, the request is at fault, and its decoder will tell the client why.
_WORTH_ANOTHER_TRY = (200, 404, 408, 429)


class _ProxyClock:
    """Envoy grants more time only once for a message, so the queue and the prefill share one grant."""

    def __init__(self, ask_for_time: AskForTime, seconds: float) -> None:
        self._ask_for_time = ask_for_time
        self._seconds = seconds
        self._ends_at: float | None = None

    async def ask(self, _: float = 0.0) -> None:
        await self.end()

    async def end(self) -> float:
        if self._ends_at is None:
            self._ends_at = time.monotonic() + self._seconds
            await self._ask_for_time(self._seconds)
        return self._ends_at


class SplitAdmission(Admission):
    _picker: SplitPicker

    def __init__(
        self, config: Config, fleet: Fleet, picker: SplitPicker, tenants: Tenants, metrics: Metrics
    ) -> None:
        super().__init__(fleet.queue, picker, tenants, metrics)
        self._config = config
        self._is_direct = config.disaggregation == "direct"
        self._fleet = fleet
        self._calls = PrefillCalls(fleet, metrics, config.max_body_bytes)
        self._ports = rooms.BootstrapPorts()
        self._log_from = 0.0

    async def admit(
        self, incoming: Incoming, prepared: Prepared, decision: Decision, ask_for_time: AskForTime
    ) -> Route:
        if self._is_direct and not incoming.has_whole_body:
            # It could name a host for the decoder to dial.
            raise _overloaded()
        body = incoming.body if self._is_direct else b""
        clock = _ProxyClock(ask_for_time, incoming.head.hold_seconds)
        route = await super().admit(
            incoming, prepared, decision, clock.ask if self._is_direct else ask_for_time
        )
        if prepared.stays_whole == "no_time" and not route.endpoint.needs_prefiller:
            self._warn(_NO_TIME)
        if not (isinstance(route, SplitRoute) and route.prefill):
            return route
        try:
            if not self._is_direct:
                outcome = _name_prefiller(route, route.prefill)
            elif route.endpoint.needs_prefiller:
                outcome = await self._prefill_beside(incoming, route, route.prefill, body, clock)
            else:
                outcome = await self._prefill_first(incoming, prepared, route, body, await clock.end())
        except BaseException:
            route.cancel()
            raise
        self._metrics.splits.labels(outcome).inc()
        return route

    async def _prefill_first(
        self, incoming: Incoming, prepared: Prepared, route: SplitRoute, body: bytes, must_end_at: float
    ) -> str:
        head, failed = incoming.head, list[Endpoint]()
        asked = edited(body, nixl.prefill_changes(body, api_of(head.path)))
        until = min(must_end_at, time.monotonic() + self._config.prefill_seconds)
        outcome = "unsplittable" if asked is None else "prefill_failed"
        while (leg := route.prefill) and asked is not None:
            seconds = until - time.monotonic()
            if seconds <= 0 or not self._calls.has_room(len(asked)):
                outcome = outcome if failed else "no_time" if seconds <= 0 else "overloaded"
                break
            try:
                spliced = edited(
                    body, nixl.decoder_fields(await self._calls.start(leg, head, asked, seconds))
                )
            except EngineError as error:
                self._failed(leg, error, head.request_id)
                failed.append(leg.endpoint)
                is_clients_fault = (error.status or 500) < 500 and error.status not in _WORTH_ANOTHER_TRY
                if is_clients_fault or error.timed_out or len(failed) == _MAX_PREFILLERS_TRIED:
                    break
                self._picker.replace_prefiller(incoming, prepared, route, failed)
                continue
            leg.finish(200, time.monotonic())
            # Envoy would refuse a body that has outgrown its buffer.
            if spliced is None or len(spliced) > self._config.max_body_bytes:
                outcome = "unsplittable"
                break
            route.rewrite = Rewrite(_only_once(head), spliced)
            return "split"
        if route.prefill:
            route.compute_alone(time.monotonic())
        return outcome

    async def _prefill_beside(
        self, incoming: Incoming, route: SplitRoute, leg: PrefillLeg, body: bytes, clock: _ProxyClock
    ) -> str:
        prefiller = leg.endpoint
        position, ranks = leg.rank_position, len(prefiller.ranks)
        calls = self._fleet.connections.calls_for("prefill")
        port = await self._ports.of(prefiller, calls, clock.ask if incoming.head.hold_seconds else None)
        room = rooms.room_fields(prefiller.target, port, position, ranks)
        asked, spliced = edited(body, rooms.prefill_changes(room)), edited(body, room)
        if asked is None or spliced is None:
            raise Refused(400, "unreadable_body", "The request body is not a JSON object.")
        if len(spliced) > self._config.max_body_bytes:
            raise Refused(413, "body_too_large", "The request body leaves no room for transfer parameters.")
        if not self._calls.has_room(len(asked)):
            raise _overloaded()
        call = self._calls.start(leg, incoming.head, asked, self._config.prefill_seconds)
        call.add_done_callback(partial(self._ended_beside, route, leg, incoming.head.request_id))
        route.rewrite = Rewrite(_only_once(incoming.head), spliced)
        route.stop_prefill = lambda seconds: call.get_loop().call_later(seconds, call.cancel)
        if stream_task := asyncio.current_task():
            route.interrupt = stream_task.cancel
        return "split"

    def _ended_beside(
        self, route: SplitRoute, leg: PrefillLeg, request_id: str | None, call: asyncio.Task[bytes]
    ) -> None:
        route.stop_prefill = None
        if call.cancelled():
            leg.cancel()
        elif isinstance(error := call.exception(), EngineError):
            self._failed(leg, error, request_id)
            self._ports.forget(leg.endpoint)
            # The decoder refuses a bad request itself. Otherwise it would wait five minutes for the KV.
            if not error.status or error.status >= 500 or error.status == 429:
                route.fail(Refused(503, "prefill_failed", "The prefill engine failed. Try again shortly."))
        else:
            leg.finish(200, time.monotonic())

    def _failed(self, leg: PrefillLeg, error: EngineError, request_id: str | None) -> None:
        leg.finish(None if error.status == 200 else error.status, time.monotonic())
        if error.status not in (400, 401, 403, 422):
            self._warn("a prefill failed", endpoint=leg.endpoint.address, cause=error, request_id=request_id)

    def _warn(self, message: str, **details: object) -> None:
        if (now := time.monotonic()) >= self._log_from:
            self._log_from = now + _LOG_PAUSE_SECONDS
            log.warning(message, extra=fields(**details))


def _name_prefiller(route: SplitRoute, leg: PrefillLeg) -> str:
    route.is_through_sidecar = True
    leg.follow_by_reports(time.monotonic())
    route.rewrite = Rewrite(dict.fromkeys(PREFILLER_HEADERS, leg.endpoint.target))
    return "split"


def _only_once(head: RequestHead) -> dict[str, str]:
    """A decoder that refuses a request frees its prefiller's blocks, which another prompt may then take.

    The shipped Envoy still tries another decoder if it cannot connect. No response has the status 0.
    """
    return {RETRIED_STATUSES_HEADER: "0"} if head.is_shipped_envoy else {MAX_RETRIES_HEADER: "0"}


def _overloaded() -> Refused:
    return Refused(429, "overloaded", "The router has no memory for this request. Try again shortly.")
