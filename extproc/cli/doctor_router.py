"""Lets `prefixroute doctor` check engines that send their events to a running router.

With `events_listen`, an engine connects to one socket, and the router holds it. So `doctor` sends its probe
as usual, and asks the router what it predicts.
"""

import asyncio
import json
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import quote

from extproc.cli.admin_client import AdminClient
from extproc.config.schema import Config
from extproc.errors import ConfigError
from scorer.prompts.settings import Json

_ANSWER_SECONDS = 10


class Heard(NamedTuple):
    """What the events of one rank say about a probe."""

    cached_tokens: int
    block_size: int


@dataclass(frozen=True)
class RunningRouter:
    client: AdminClient

    async def heard(self, address: str, position: int | None, path: str, body: Json) -> Heard:
        """`position` is the rank's place among the endpoint's ranks. It raises ConfigError on no answer."""
        path += f"?endpoint={quote(address)}"
        explained = await asyncio.to_thread(self.client.explain_body, json.dumps(body), path)
        row = self._row(explained, address)
        by_rank = row.get("cached_tokens_by_rank")
        if by_rank and position is not None:
            cached = by_rank[position] if position < len(by_rank) else 0
        else:
            cached = row["cached_tokens"] if position in (None, row["rank"]) else 0
        if not cached:
            return Heard(0, 0)
        return Heard(cached, self._row(await asyncio.to_thread(self.client.status), address)["block_size"])

    def _row(self, answer: Json, address: str) -> Json:
        row: Json | None = next((each for each in answer["endpoints"] if each["address"] == address), None)
        if row is None:
            raise ConfigError(f"the router at {self.client.address} does not have this endpoint")
        return row


def find_router(config: Config, admin: str | None) -> RunningRouter | ConfigError | None:
    """Returns the router that gets the engines' events, or why none was found. None means that we need none.

    We ask before we try to listen, since on another machine, or on an ipc:// path, listening would succeed.
    """
    if not config.events_listen and not any(each.events_listen for each in config.endpoints):
        return None
    client = replace(AdminClient.of(config, admin), seconds=_ANSWER_SECONDS)
    try:
        client.status()
    except ConfigError as error:
        if admin:
            raise
        return error
    return RunningRouter(client)


def without_own_listeners(config: Config) -> Config:
    """Moves each endpoint's `events_listen` to the top level, which a fleet opens only in `listen`.

    Left out altogether, the fleet would dial the address that the engine reports, which is the router's.
    """
    own = [each.events_listen for each in config.endpoints if each.events_listen]
    endpoints = [each.model_copy(update={"events_listen": None}) for each in config.endpoints]
    return config.model_copy(update={"endpoints": endpoints, "events_listen": config.events_listen + own})
