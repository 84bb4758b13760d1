"""What a request asks of an endpoint: its model, its context, the proxy's subset and any stored response."""

import asyncio
import time

from extproc.engines.calls import EngineError
from extproc.engines.choice import KINDS_WITHOUT
from extproc.fleet.eligibility import Need
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.fleet.ranks import Rank
from extproc.pipeline.reading import REFUSALS
from extproc.pipeline.request import Request
from extproc.pipeline.versions import applied

_LEAST_SECONDS = 0.3
_MAX_OPEN_CALLS = 4096
_Found = tuple[Endpoint, str | None]
"""The endpoint that has a stored response, and the model that gave it."""


def need_of(
    request: Request, subset: frozenset[str] | None, given_up_on: frozenset[Rank] = frozenset()
) -> Need:
    if tokens := request.tokens:
        context = max([prompt.length for prompt in tokens.prompts]) + (tokens.max_output_tokens or 1)
    else:
        context = request.unscored_tokens
    refusing = [kind for kind, problem in request.problem_by_kind.items() if problem.reason in REFUSALS]
    return Need(
        request.name,
        subset,
        context,
        refusing_kinds=KINDS_WITHOUT.get(request.api) or frozenset(refusing),
        may_name_model=bool(request.name) or request.is_model_unread,
        must_stay_whole=request.must_stay_whole,
        given_up_on=given_up_on,
        version=request.choice.version.label if request.choice and request.choice.version else None,
    )


class StoredResponses:
    """We ask the engines and keep no table, so every replica gives the same answer, also after a restart."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._open_calls = 0

    async def pinned(self, request: Request, need: Need, deadline: float) -> tuple[Request, Need]:
        """Narrows the need to the engine that has the stored response, if that may take the request.

        A rewritten name then stands for the model that gave the response.
        """
        seconds = max(deadline - time.monotonic(), _LEAST_SECONDS)
        if not request.stored_id or not (
            found := await self._find(request.stored_id, request.head.authorization, seconds)
        ):
            return request, need
        (endpoint, its_model), catalog = found, self._fleet.catalog
        only = frozenset([endpoint.target])
        is_allowed = need.subset is None or not need.subset.isdisjoint([endpoint.target, endpoint.address])
        if (
            not is_allowed
            or not self._fleet.eligibility.of(Need("", only), time.monotonic()).candidates.holders
        ):
            return request, need
        if (choice := request.choice) and (targets := catalog.targets_of(choice.name)):
            served = [each for each in targets if catalog.lists(endpoint, each)]
            if not served:
                return request, need
            target = its_model if its_model in served else served[0]
            request = applied(request, choice._replace(target=target, reason="conversation"))
        return request, need._replace(name=request.name, subset=only)

    async def _find(self, response_id: str, authorization: str | None, seconds: float) -> _Found | None:
        """Returns None if no engine says in time that it has the response."""
        endpoints = [each for each in self._fleet.endpoints.values() if not each.is_down]
        has_choice = len(endpoints) > 1 or self._fleet.catalog.rewrites
        if not has_choice or self._open_calls + len(endpoints) > _MAX_OPEN_CALLS:
            return None

        async def ask(endpoint: Endpoint) -> _Found | None:
            try:
                return endpoint, await endpoint.engine.stored_model(
                    endpoint.target, response_id, authorization, seconds
                )
            except EngineError:
                return None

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
