"""The router's own calls to prefillers, in direct mode. They are bounded in number, bytes and time."""

import asyncio
from functools import partial
from urllib.parse import quote
from weakref import WeakKeyDictionary

from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.pipeline.outcomes import Leg
from extproc.pipeline.request import AskForTime, Head, Request

PASSED_ON_HEADERS = frozenset(
    (
        "x-api-key",
        "api-key",
        "anthropic-version",
        "anthropic-beta",
        "x-vllm-priority",
        "x-override-priority",
        "x-request-id",
        "x-session-id",
    )
)
"""What a prefiller gets of the client's headers, beside `Authorization` and the trace context."""
_MAX_OPEN_CALLS = 4096
_LEAST_OPEN_BYTES = 128 << 20
_LOOK_SECONDS = 0.25
# The proxy gives us half a second beyond the deadline for tokenizing.
_WAIT_SECONDS = 0.3
_ASK_SECONDS = 10.0


class PrefillCalls:
    def __init__(self, fleet: Fleet, max_body_bytes: int) -> None:
        self._fleet = fleet
        self._max_bytes = max(_LEAST_OPEN_BYTES, 2 * max_body_bytes)
        self._open: dict[asyncio.Task[bytes], Leg] = {}
        self._bytes = 0
        self._given_up: set[asyncio.Task[bytes]] = set()
        self._timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._open)

    def has_room(self, body_bytes: int) -> bool:
        return len(self._open) < _MAX_OPEN_CALLS and self._bytes + body_bytes <= self._max_bytes

    def start(self, leg: Leg, request: Request, body: bytes, seconds: float) -> asyncio.Task[bytes]:
        """The task gives the answer or raises `EngineError`. Cancelling it closes the connection."""
        engine = leg.endpoint.engine
        headers = {**_headers_of(request.head), **engine.rank_headers(leg.endpoint.rank_position(leg.holder))}
        if request.session_id:
            headers |= engine.session_headers(request.session_id)
        task = asyncio.create_task(self._call(leg.endpoint, request.head, headers, body, seconds))
        self._open[task] = leg
        self._bytes += len(body)
        task.add_done_callback(partial(self._ended, len(body)))
        self._timer = self._timer or asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)
        return task

    async def _call(
        self, endpoint: Endpoint, head: Head, headers: dict[str, str], body: bytes, seconds: float
    ) -> bytes:
        # The router's own API key must not open the prefiller to a client that the decoder will refuse.
        calls = self._fleet.connections.calls_for(endpoint.spec.role).as_client(head.authorization)
        try:
            return await calls.call(endpoint.target, _path_of(head), body, seconds, headers)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) in self._given_up and task and not task.uncancel():
                raise EngineError("it has stopped serving") from None
            raise

    def _look(self) -> None:
        """A prefiller that hangs, or whose node is gone, closes no connection. But the fleet finds it out."""
        for task, leg in self._open.items():
            if task not in self._given_up and leg.endpoint.has_stopped(leg.holder):
                self._given_up.add(task)
                task.cancel()
        self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look) if self._open else None

    def _ended(self, body_bytes: int, task: asyncio.Task[bytes]) -> None:
        del self._open[task]
        self._given_up.discard(task)
        self._bytes -= body_bytes


class BootstrapPorts:
    """Asks each prefiller for its port once, and again after it has failed."""

    def __init__(self) -> None:
        self._asked: WeakKeyDictionary[Endpoint, asyncio.Task[int | None]] = WeakKeyDictionary()

    async def of(self, prefiller: Endpoint, ask_for_time: AskForTime | None) -> int | None:
        """`ask_for_time` is None if the proxy gives none."""
        task = self._asked.get(prefiller)
        if task is None or (task.done() and task.result() is None):
            task = self._asked[prefiller] = asyncio.create_task(_ask(prefiller))
        if not task.done():
            if ask_for_time:
                await ask_for_time()
            await asyncio.wait([task], timeout=_ASK_SECONDS if ask_for_time else _WAIT_SECONDS)
        return task.result() if task.done() else None

    def forget(self, prefiller: Endpoint) -> None:
        self._asked.pop(prefiller, None)


async def _ask(prefiller: Endpoint) -> int | None:
    try:
        return await prefiller.engine.bootstrap_port(prefiller.target, _ASK_SECONDS)
    except EngineError:
        return None


def _headers_of(head: Head) -> dict[str, str]:
    headers = {name: value for name, value in head.headers.items() if name in PASSED_ON_HEADERS}
    headers |= head.caller.trace_context
    return {
        name: value for name, value in headers.items() if value and value.isascii() and value.isprintable()
    }


def _path_of(head: Head) -> str:
    return quote(head.path, safe="/?&=%:@+,", encoding="latin-1", errors="replace")
