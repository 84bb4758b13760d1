"""Reads the settings that SGLang shows at `/server_info`."""

import re
from typing import Annotated

import msgspec

from extproc import addresses
from extproc.config import MAX_RANKS
from extproc.engines.adapter import EventSource

# The last release whose events do not name each key of the cache.
_UNNAMED_UP_TO = {"salt": (0, 5, 17), "adapter": (0, 5, 20)}


class _Descriptor(msgspec.Struct):
    endpoint_port_base: int
    endpoint_host: str = "*"
    replay_endpoint_port_base: int | None = None
    dp_size: Annotated[int, msgspec.Meta(ge=1)] = 1


class _EventsFlag(msgspec.Struct):
    publisher: str = "null"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None


class ServerInfo(msgspec.Struct):
    version: str = ""
    enable_cache_report: bool = False
    enable_session_radix_cache: bool = False
    disable_radix_cache: bool = False
    schedule_low_priority_values_first: bool = False
    disaggregation_mode: str | None = None
    chat_template: str | None = None
    reasoning_parser: str | None = None
    enable_multimodal: bool | None = None
    kv_events: _Descriptor | None = None
    kv_events_config: str | None = None
    """The flag as it was given. It names the sockets in a release that has no `kv_events`."""
    dp_size: int | None = None

    @property
    def unnamed_keys(self) -> tuple[str, ...]:
        """A build from source calls itself 0.0.0, and counts as new."""
        release = tuple(map(int, re.findall(r"\d{1,4}", self.version)[:3]))
        return tuple(key for key, last in _UNNAMED_UP_TO.items() if (0, 1) < release <= last)

    def event_sources(self) -> dict[int, EventSource]:
        """Rank r adds r to both ports. It raises ValueError for a socket that we cannot use."""
        if found := self.kv_events:
            host, replay_port = found.endpoint_host.strip("[]"), found.replay_endpoint_port_base
            events = addresses.join(host, found.endpoint_port_base)
            replay = addresses.join(host, replay_port) if replay_port else None
            ranks = found.dp_size
        else:
            flag = msgspec.json.decode(self.kv_events_config or "{}", type=_EventsFlag)
            if flag.publisher != "zmq":
                return {}
            events, replay, ranks = flag.endpoint, flag.replay_endpoint, self.dp_size or 1
        return {
            rank: EventSource(_of_rank(events, rank), replay and _of_rank(replay, rank))
            for rank in range(min(ranks, MAX_RANKS))
        }


def _of_rank(first: str, rank: int) -> str:
    url = addresses.parse_socket(first)
    if rank and not url.startswith("tcp://"):
        raise ValueError("only TCP sockets have a port for each rank")
    return addresses.parse_socket(addresses.move_socket(url, port_offset=rank))
