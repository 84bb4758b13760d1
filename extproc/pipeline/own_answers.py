"""Answers `/health` and `GET /v1/models` for the whole pool."""

import asyncio
import json
import math

from extproc.config.schema import ANY_NAME
from extproc.engines.calls import EngineError
from extproc.fleet.eligibility import Need
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.pipeline.request import OwnAnswer, Upload, no_endpoint

_LEAST_SECONDS = 0.4


def health(fleet: Fleet, now: float) -> OwnAnswer:
    if not fleet.can_serve(now):
        raise no_endpoint()
    return OwnAnswer(b'{"status": "ok"}')


async def list_models(fleet: Fleet, upload: Upload, now: float, deadline: float) -> OwnAnswer | Upload:
    """Returns the union of the engines' lists, or the request if one engine should answer it.

    The engines are asked with the client's own credentials, so it sees only what they would show it. Where
    some engines list everything, the request is narrowed to them. No engine lists a rewritten name.
    """
    holders = fleet.eligibility.of(Need("", upload.subset), now).candidates.holders
    alike: dict[frozenset[str] | None, list[Endpoint]] = {}
    for endpoint in dict.fromkeys(map(fleet.catalog.endpoint_of.__getitem__, holders)):
        names = None if endpoint.names is None else frozenset(name.id for name in endpoint.names)
        alike.setdefault(names, []).append(endpoint)
    # Without `api_key` we know no list, so each such endpoint may have another.
    unknown = alike.pop(None, [])
    everything = frozenset[str]().union(*filter(None, alike))
    rewrites = {name: each for name, each in fleet.catalog.rewrites.items() if name != ANY_NAME}
    if everything in alike and not unknown and not rewrites:
        return upload._replace(subset=frozenset(each.target for each in alike[everything]))
    asked = [group[0] for group in alike.values()] + unknown
    if len(asked) < 2 and not rewrites:
        return upload
    seconds = max(deadline - now, _LEAST_SECONDS)
    lists = await asyncio.gather(*(_cards(each, upload.head.authorization, seconds) for each in asked))
    cards = {card.get("id"): card for each in lists for card in each if isinstance(card.get("id"), str)}
    for name, weights in rewrites.items():
        # A client may get any of the targets, so it is told of the shortest context.
        if theirs := [cards[target] for target, weight in weights.items() if weight and target in cards]:
            cards[name] = {**min(theirs, key=_context_tokens), "id": name}
    return (
        OwnAnswer(json.dumps({"object": "list", "data": list(cards.values())}).encode()) if cards else upload
    )


def _context_tokens(card: dict[str, object]) -> float:
    return length if isinstance(length := card.get("max_model_len"), int) else math.inf


async def _cards(endpoint: Endpoint, authorization: str | None, seconds: float) -> list[dict[str, object]]:
    try:
        return await endpoint.engine.model_cards(endpoint.target, authorization, seconds)
    except EngineError:
        return []
