"""Finds the engine that has a stored response of the Responses API.

We ask the engines and keep no table, so the answer is the same on every replica and after a restart.
"""

import asyncio
import re

from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint, Health
from extproc.fleet.fleet import Fleet
from extproc.routing.request import Incoming
from scorer.prompts import Api, api_of

# An id goes into the path of our own call, so it may have only these characters.
_ID = r"(\w[\w.:~-]{0,199})"
_IN_PATH = re.compile(rf"/v1/responses/{_ID}(?:[/?]|$)", re.ASCII)
_IN_BODY = re.compile(rf'"previous_response_id"\s*:\s*"{_ID}"'.encode())
_SECONDS = 0.3
_MAX_OPEN_CALLS = 4096


class StoredResponses:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._open_calls = 0

    async def find(self, response_id: str, authorization: str | None) -> Endpoint | None:
        """Returns None if no engine says in time that it has the response."""
        endpoints = [each for each in self._fleet.endpoints.values() if each.health is not Health.DOWN]
        if len(endpoints) < 2 or self._open_calls + len(endpoints) > _MAX_OPEN_CALLS:
            return None

        async def ask(endpoint: Endpoint) -> Endpoint | None:
            try:
                await endpoint.engine.check_stored(endpoint.target, response_id, authorization, _SECONDS)
            except EngineError:
                return None
            return endpoint

        calls = [asyncio.create_task(ask(each)) for each in endpoints]
        self._open_calls += len(calls)
        try:
            for call in asyncio.as_completed(calls):
                if found := await call:
                    return found
            return None
        finally:
            # The other calls run on to their end, since cancelling one would close its connection.
            asyncio.gather(*calls).add_done_callback(lambda _: self._ended(len(calls)))

    def _ended(self, calls: int) -> None:
        self._open_calls -= calls


def stored_id(incoming: Incoming) -> str | None:
    """Returns the id of the stored response that the request reads, cancels or continues."""
    path = incoming.head.path
    if "/responses" not in path:
        return None
    if found := _IN_PATH.search(path):
        return found[1]
    continued = _IN_BODY.search(incoming.body) if api_of(path) is Api.RESPONSES else None
    return continued[1].decode() if continued else None
