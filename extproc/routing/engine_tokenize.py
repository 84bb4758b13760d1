"""Has an engine tokenize a body, for models that the router cannot render itself."""

from extproc.engines.calls import EngineError
from extproc.fleet.eligibility import Need
from extproc.fleet.fleet import Fleet
from scorer import Reason, Request, Unscorable
from scorer.prompts import Body


class EngineTokenizer:
    """Asks the eligible endpoints in turn. The caller enforces the deadline."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._turn = 0

    async def read(self, body: Body) -> Request:
        catalog = self._fleet.catalog
        model, adapter = catalog.meaning(body.model)
        holders = self._fleet.eligibility.of(Need(body.model)).candidates.holders
        if not holders:
            raise Unscorable(Reason.ENGINE_TOKENIZE, "no endpoint is there to tokenize")
        self._turn += 1
        endpoint = catalog.endpoint_of[holders[self._turn % len(holders)]]
        query = {"model": body.model or endpoint.base_name, **model.engine_query(body)}
        try:
            token_ids = await endpoint.engine.tokenize(endpoint.target, query, seconds=60)
        except EngineError as error:
            raise Unscorable(Reason.ENGINE_TOKENIZE, str(error)) from None
        return model.read_ids(body, token_ids, adapter)
