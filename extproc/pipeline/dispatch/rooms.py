"""SGLang's handshake: both engines get the request at once, and meet in a room at the prefiller's port."""

import asyncio
import secrets
from weakref import WeakKeyDictionary

import msgspec

from extproc import addresses
from extproc.engines.calls import NO_SUCH_ROUTE, EngineCalls, EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.pipeline.body import Changes
from extproc.pipeline.request import AskForTime

_DEFAULT_PORT = 8998
_ASK_SECONDS = 10.0
# The proxy gives us half a second beyond the deadline for tokenizing.
_WAIT_SECONDS = 0.3


class _PortInfo(msgspec.Struct):
    disaggregation_bootstrap_port: int | None = None


def room_fields(prefiller: str, port: int, position: int | None, ranks: int) -> dict[str, object]:
    """`position` is the prefiller's rank. The decoder is told it, and can also tell it from the room."""
    host = addresses.split(prefiller)[0]
    # Prompt i of a list takes room + i, so rooms lie far apart and well below 2^63.
    room = (1 + secrets.randbits(52)) * ranks + (position or 0)
    fields: dict[str, object] = {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room}
    return fields if position is None else fields | {"disagg_prefill_dp_rank": position}


def prefill_changes(room: dict[str, object]) -> Changes:
    """A rank that the client names is meant for the decoder. `/generate` reads ours only from the body."""
    dropped = dict.fromkeys(("stream_options", "data_parallel_rank", "background"))
    rank = room.get("disagg_prefill_dp_rank")
    return {"stream": False, **dropped, "routed_dp_rank": rank, **room}


async def bootstrap_port(calls: EngineCalls, target: str) -> int:
    try:
        info = await calls.json(target, "/server_info", _PortInfo, seconds=_ASK_SECONDS)
    except EngineError as error:
        if error.status not in (200, *NO_SUCH_ROUTE):
            raise
        return _DEFAULT_PORT
    return info.disaggregation_bootstrap_port or _DEFAULT_PORT


class BootstrapPorts:
    """Asks each prefiller for its port once, and again after it has failed."""

    def __init__(self) -> None:
        self._asked: WeakKeyDictionary[Endpoint, asyncio.Task[int | None]] = WeakKeyDictionary()

    async def of(self, prefiller: Endpoint, calls: EngineCalls, ask_for_time: AskForTime | None) -> int:
        """`ask_for_time` is None if the proxy gives none."""
        task = self._asked.get(prefiller)
        if task is None or (task.done() and task.result() is None):
            task = self._asked[prefiller] = asyncio.create_task(_ask(calls, prefiller.target))
        if not task.done():
            if ask_for_time:
                await ask_for_time()
            await asyncio.wait([task], timeout=_ASK_SECONDS if ask_for_time else _WAIT_SECONDS)
        return (task.result() if task.done() else None) or _DEFAULT_PORT

    def forget(self, prefiller: Endpoint) -> None:
        self._asked.pop(prefiller, None)


async def _ask(calls: EngineCalls, target: str) -> int | None:
    try:
        return await bootstrap_port(calls, target)
    except EngineError:
        return None
