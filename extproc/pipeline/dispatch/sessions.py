"""Names a request's session to an engine that keeps sessions' blocks longer, and closes it there again.

SGLang never closes one by itself. We do when it ends, moves or has been idle, and when the router stops.
"""

import asyncio
from collections.abc import Set

from extproc.config.schema import Config
from extproc.engines.calls import EngineError
from extproc.fleet.draining import IDLE_SECONDS
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.logs import at_most_every, log
from extproc.pipeline.flight import Flight
from extproc.pipeline.outcomes import Ended, Moved
from extproc.pipeline.request import Request

_MAX_OPEN = 8192
_EDIT_BYTES = 512
_CLOSE_SECONDS = 2.0


class EngineSessions:
    """It also observes the requests that it has named."""

    def __init__(self, config: Config, fleet: Fleet) -> None:
        self._longest_body = config.max_body_bytes - _EDIT_BYTES
        self._fleet = fleet
        self.in_flight: dict[int, tuple[bytes, bool]] = {}
        """By the number of its legs, a request's session and whether it ends it."""
        self._open: dict[bytes, tuple[Set[Endpoint], asyncio.TimerHandle]] = {}
        """The one that has been idle for longest comes first."""
        self._calls: set[asyncio.Task[None]] = set()

    def edits(self, request: Request) -> bool:
        """A request whose API has no sessions, such as one to count tokens, moves no session."""
        engines = (each.engine for each in self._fleet.endpoints.values() if each.engine.keeps_sessions)
        return bool(request.session) and any(each.session_fields(request.api, None) for each in engines)

    def named(self, request: Request, flight: Flight) -> Request:
        """Adds the session to the edits of a request that is about to be sent."""
        session, ends = request.session, request.ends_session
        if not session or not self.edits(request):
            return request
        legs = filter(None, (flight.leg, flight.prefill))
        keepers = {leg.endpoint for leg in legs if leg.endpoint.engine.keeps_sessions}
        if keepers and request.is_whole and 0 < len(request.raw) <= self._longest_body:
            # A last turn that named its session could open it again after we have closed it.
            fields = next(iter(keepers)).engine.session_fields(request.api, None if ends else session.hex())
            request = request._replace(edits={**request.edits, **fields})
        self.in_flight[flight.leg.number] = session, ends
        if not ends:
            self.keep_on(session, keepers)
        return request

    def keep_on(self, session: bytes, endpoints: Set[Endpoint] = frozenset()) -> None:
        """Closes the session wherever else it is open."""
        if before := self._open.pop(session, None):
            before[1].cancel()
            for endpoint in before[0] - endpoints:
                self._calls.add(call := asyncio.create_task(_close(endpoint, session)))
                call.add_done_callback(self._calls.discard)
        if endpoints:
            timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.keep_on, session)
            self._open[session] = endpoints, timer
        if len(self._open) > _MAX_OPEN:
            self.keep_on(next(iter(self._open)))

    def on_moved(self, moved: Moved) -> None:
        session, ends = self.in_flight.get(moved.before.number, (b"", True))
        if not ends and moved.after and moved.after.endpoint.engine.keeps_sessions:
            others = self._open[session][0] - {moved.before.endpoint} if session in self._open else set()
            self.keep_on(session, others | {moved.after.endpoint})

    def on_ended(self, ended: Ended) -> None:
        if ended.leg.role != "prefill":
            session, ends = self.in_flight.pop(ended.leg.number, (b"", False))
            if ends:
                self.keep_on(session)

    async def close(self) -> None:
        for session in list(self._open):
            self.keep_on(session)
        await asyncio.gather(*self._calls)


async def _close(endpoint: Endpoint, session: bytes) -> None:
    try:
        await endpoint.engine.close_session(endpoint.target, session.hex(), _CLOSE_SECONDS)
    except EngineError as error:
        log.warning("a session stays open", extra=at_most_every(10, endpoint=endpoint.address, cause=error))
