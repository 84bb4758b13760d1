"""SGLang's handshake: both engines get the request at once, and meet in a room at the prefiller's port."""

import secrets

import msgspec

from extproc import addresses
from extproc.engines.body import Changes
from extproc.engines.calls import NO_SUCH_ROUTE, EngineCalls, EngineError

DEFAULT_PORT = 8998
ASK_SECONDS = 10.0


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
        info = await calls.json(target, "/server_info", _PortInfo, seconds=ASK_SECONDS)
    except EngineError as error:
        if error.status not in (200, *NO_SUCH_ROUTE):
            raise
        return DEFAULT_PORT
    return info.disaggregation_bootstrap_port or DEFAULT_PORT
