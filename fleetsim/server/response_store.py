"""The Responses API's store, which vLLM keeps in one server's memory (`VLLM_ENABLE_RESPONSES_API_STORE`)."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass

from aiohttp import web

from fleetsim.server.replies import Json
from fleetsim.server.served_model import RequestError

_MOST_RESPONSES = 10_000


@dataclass(slots=True)
class _Stored:
    response: Json
    items: list[Json]
    """The input that it answered, with the turns before it."""
    task: asyncio.Task[None] | None = None


class ResponseStore:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._stored: dict[str, _Stored] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/responses/{response_id}", self._retrieve),
            web.post("/v1/responses/{response_id}/cancel", self._cancel),
        ]

    def with_history(self, body: Json) -> Json:
        """The body, with the turns that `previous_response_id` stands for at the start of its input."""
        if body.get("background") and not self._keeps(body):
            raise RequestError(400, "The background mode needs `store=True` and a server with a store.")
        if body.get("previous_response_id") is None:
            return body
        previous = self._find(str(body["previous_response_id"]))
        answers = [
            {"role": "assistant", "content": item["content"][0]["text"]}
            for item in previous.response["output"]
        ]
        return {**body, "previous_response_id": None, "input": [*previous.items, *answers, *_items(body)]}

    def keep(self, body: Json, response: Json) -> None:
        if self._keeps(body):
            self._stored[response["id"]] = _Stored(response, _items(body))
            if len(self._stored) > _MOST_RESPONSES:
                del self._stored[next(iter(self._stored))]

    def run_in_background(self, body: Json, queued: Json, work: Coroutine[None, None, None]) -> None:
        self.keep(body, queued)
        self._stored[queued["id"]].task = asyncio.create_task(work)

    def close(self) -> None:
        for stored in self._stored.values():
            if stored.task:
                stored.task.cancel()

    def _keeps(self, body: Json) -> bool:
        return self._enabled and bool(body.get("store", True))

    def _find(self, response_id: str) -> _Stored:
        if response_id not in self._stored:
            raise RequestError(404, f"Response with id '{response_id}' not found.", "invalid_request_error")
        return self._stored[response_id]

    async def _retrieve(self, request: web.Request) -> web.Response:
        return web.json_response(self._find(request.match_info["response_id"]).response)

    async def _cancel(self, request: web.Request) -> web.Response:
        stored = self._find(request.match_info["response_id"])
        if stored.task is None or stored.response["status"] != "queued":
            raise RequestError(400, "Cannot cancel a synchronous response.", "invalid_request_error")
        stored.task.cancel()
        stored.response["status"] = "cancelled"
        return web.json_response(stored.response)


def _items(body: Json) -> list[Json]:
    given = body.get("input")
    return given if isinstance(given, list) else [{"role": "user", "content": given}]
