"""The ways in which an engine stops serving while `/health` still answers 200."""

from collections.abc import Sequence
from http import HTTPStatus

from aiohttp import web

from fleetsim.server.live_engine import LiveEngine
from fleetsim.server.served_model import RequestError

_ERROR_STATUSES = {str(status.value) for status in HTTPStatus if status >= 400}


class Faults:
    """The present faults of one server, and the routes that switch them.

    `POST /fake/fault?kind=status&status=N` answers every inference request at once with that status,
    and `kind=once` only the next one.
    `kind=full` lowers the queue limit to one request, `kind=hung` stops the engine core, or with `&rank=N`
    that of one rank, and `kind=none` ends any of these. The other routes are vLLM's own.
    """

    def __init__(self, ranks: Sequence[LiveEngine]) -> None:
        self.status: int | None = None
        self.is_once = False
        self.sleep_level: int | None = None
        self.paused = False
        self.full = False
        self._hung: Sequence[LiveEngine] = ()
        self._ranks = ranks

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/fake/fault", self._fault),
            web.post("/sleep", self._sleep),
            web.post("/wake_up", self._wake_up),
            web.get("/is_sleeping", self._is_sleeping),
            web.post("/pause", self._pause),
            web.post("/resume", self._resume),
        ]

    def switch(self, kind: str, status: int = 500, rank: int | None = None) -> None:
        """Replace the present fault with `status`, `once`, `full`, `hung` or `none`."""
        if kind not in ("status", "once", "full", "hung", "none"):
            raise RequestError(400, "kind must be status, once, full, hung or none.")
        self.status = status if kind in ("status", "once") else None
        self.is_once = kind == "once"
        self.full = kind == "full"
        self._hung = () if kind != "hung" else self._ranks if rank is None else self._ranks[rank : rank + 1]
        self._set_stepping()

    def sleep(self, level: int = 1) -> None:
        """Open requests are aborted, and new ones hang until `wake_up`. Levels 1 and 2 empty the cache."""
        self.sleep_level = level
        self._stop_work(clear_cache=level > 0)
        self._set_stepping()

    def wake_up(self) -> None:
        self.sleep_level = None
        self._set_stepping()

    def pause(self) -> None:
        """Open requests are aborted, the cache is emptied, and the engine core refuses new requests."""
        self.paused = True
        self._stop_work(clear_cache=True)

    def resume(self) -> None:
        self.paused = False

    def _stop_work(self, clear_cache: bool) -> None:
        for rank in self._ranks:
            rank.abort_all()
            if clear_cache:
                rank.engine.reset_cache()

    def _set_stepping(self) -> None:
        for rank in self._ranks:
            if rank in self._hung or self.sleep_level is not None:
                rank.freeze()
            else:
                rank.thaw()

    async def _fault(self, request: web.Request) -> web.Response:
        kind, status = request.query.get("kind", ""), request.query.get("status", "500")
        if status not in _ERROR_STATUSES:
            raise RequestError(400, "status must be an HTTP error status, such as 503.")
        rank = request.query.get("rank", "")
        self.switch(kind, int(status), int(rank) if rank.isdecimal() else None)
        return web.json_response({"kind": kind})

    async def _sleep(self, request: web.Request) -> web.Response:
        level = request.query.get("level", "1")
        if level not in ("0", "1", "2"):
            raise RequestError(400, "level must be 0, 1 or 2.")
        self.sleep(int(level))
        return web.json_response({"status": "sleeping", "level": int(level)})

    async def _wake_up(self, _: web.Request) -> web.Response:
        self.wake_up()
        return web.json_response({"status": "awake", "tags": None})

    async def _is_sleeping(self, _: web.Request) -> web.Response:
        return web.json_response({"is_sleeping": self.sleep_level is not None})

    async def _pause(self, _: web.Request) -> web.Response:
        self.pause()
        return web.json_response({"status": "paused"})

    async def _resume(self, _: web.Request) -> web.Response:
        self.resume()
        return web.json_response({"status": "resumed"})
