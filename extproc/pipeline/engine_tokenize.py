"""Has an engine tokenize a body, for models that the router cannot render itself."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from weakref import WeakKeyDictionary

import msgspec

from extproc.engines.calls import EngineError
from extproc.fleet.eligibility import Need
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from scorer import Reason, Request, Unscorable
from scorer.prompts import Api, Body, Model

_CALL_SECONDS = 60.0
_RETRY_RENDER_SECONDS = 60.0


class EngineTokenizer:
    """Asks the eligible endpoints in turn. The caller enforces the deadline, by cancelling `read`.

    An engine's render route takes the body as it is, so it is tried first. Where it is off, the engine gets a
    query that stands for the body. All work that grows with the body runs in the pool.
    """

    def __init__(self, fleet: Fleet, pool: Executor | None = None) -> None:
        self._fleet = fleet
        self._pool = pool
        self._turn = 0
        self._render_off_until: WeakKeyDictionary[Endpoint, dict[Api, float]] = WeakKeyDictionary()

    async def read(self, body: Body, mask: int = -1) -> Request:
        """Only an engine with a holder whose slot is in `mask` is asked."""
        catalog = self._fleet.catalog
        base, adapter = catalog.meaning(body.model)
        eligible = self._fleet.eligibility.of(Need(body.model)).candidates.holders
        holders = [holder for holder in eligible if mask >> holder.slot & 1]
        if not holders:
            raise Unscorable(Reason.ENGINE_TOKENIZE, "no endpoint is there to tokenize")
        self._turn += 1
        endpoint = catalog.endpoint_of[holders[self._turn % len(holders)]]
        model = endpoint.version.model if endpoint.version else base
        return await self.ask(endpoint, model.for_engine(endpoint.engine.kind), body, adapter)

    async def ask(self, endpoint: Endpoint, model: Model, body: Body, adapter: str | None = None) -> Request:
        engine, name = endpoint.engine, body.model or endpoint.base_name
        in_pool = partial(asyncio.get_running_loop().run_in_executor, self._pool)
        off_until = self._render_off_until.setdefault(endpoint, {})
        is_wanted = True
        try:
            if off_until.get(body.api, 0) <= time.monotonic() and (
                data := await in_pool(_whole, model, body, name)
            ):
                if (
                    prompts := await engine.render(endpoint.target, body.api, data, _CALL_SECONDS)
                ) is not None:
                    return await in_pool(model.read_rendered, body, prompts, adapter)
                off_until[body.api] = time.monotonic() + _RETRY_RENDER_SECONDS
            query = await in_pool(_query, model, body, name, lambda: is_wanted)
            token_ids = await engine.tokenize(endpoint.target, query, _CALL_SECONDS)
            return await in_pool(model.read_ids, body, token_ids, adapter)
        except EngineError as error:
            raise Unscorable(Reason.ENGINE_TOKENIZE, str(error)) from None
        finally:
            is_wanted = False


def _whole(model: Model, body: Body, name: str | None) -> bytes | None:
    return _encoded(body.fields | {"model": name}) if model.suits_render_route(body) else None


def _query(model: Model, body: Body, name: str | None, keep_going: Callable[[], bool]) -> bytes:
    query = {"model": name, **model.engine_query(body, keep_going)}
    if body.api is Api.CHAT and "tools" in query:
        query["tools"] = body.fields["tools"]  # The engine rebuilds them, and perhaps not as we do.
    return _encoded(query)


def _encoded(fields: object) -> bytes:
    try:
        return msgspec.json.encode(fields)
    except (UnicodeEncodeError, RecursionError):
        raise Unscorable(
            Reason.BAD_REQUEST, "the body is not valid Unicode, or is nested too deeply"
        ) from None
