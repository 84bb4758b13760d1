"""The dispatcher that calls no engine: for a pool without roles, and for one with llm-d's sidecar."""

import time
from collections.abc import Mapping

from extproc.config.schema import Config
from extproc.engines.body import Changes, edited
from extproc.pipeline.model_name import renamed_in_form
from extproc.pipeline.outcomes import Observers, Split
from extproc.pipeline.request import MAX_RETRIES_HEADER, NO_HEADERS, Answer, AskForTime, Request
from extproc.pipeline.schedule import Booked
from extproc.pipeline.screening import PREFILLER_HEADERS
from scorer.prompts import Api


class Dispatcher:
    """A plan has a prefiller here only in sidecar mode, where the sidecar makes the call."""

    def __init__(self, config: Config, observers: Observers) -> None:
        self._config = config
        self._emit = observers.emit

    def check(self, request: Request) -> None:
        """Raises `Refused` for a request that must not be sent."""
        if request.refusal:
            raise request.refusal

    def edits(self, request: Request) -> bool:
        """Whether it may have to change the body."""
        return bool(request.edits) or request.api is Api.GENERATE

    async def send(self, request: Request, booked: Booked, ask_for_time: AskForTime) -> Answer:
        """If it raises, it has cancelled the flight."""
        flight, headers = booked.flight, NO_HEADERS
        position = flight.leg.endpoint.rank_position(flight.leg.holder)
        if prefill := flight.prefill:
            flight.hand_prefill_to_sidecar(time.monotonic())
            self._emit(Split("split"))
            headers = dict.fromkeys(PREFILLER_HEADERS, prefill.endpoint.target)
            # The sidecar copies the rank header to the prefiller, which refuses a rank that it lacks.
            position = position if (position or 0) < len(prefill.endpoint.ranks) else None
        ranked = answer(request, booked, position, headers, {})
        # Envoy would refuse a body that has outgrown its buffer.
        fits = len(ranked.body or b"") <= self._config.max_body_bytes
        return ranked if fits else answer(request, booked, None, headers, {})


def answer(
    request: Request, booked: Booked, position: int | None, headers: Mapping[str, str], changes: Changes
) -> Answer:
    """The one place where a client's body is edited. `position` is that of the decoder's rank."""
    engine = booked.flight.leg.endpoint.engine
    ours = dict(engine.rank_headers(position))
    if request.session_id:
        ours |= engine.session_headers(request.session_id)
    if booked.is_confined:
        # Once Envoy has tried our list, it would go on to any engine.
        ours[MAX_RETRIES_HEADER] = str(len(booked.targets) - 1)
    changes = {**request.edits, **changes}
    if position is not None and request.api is Api.GENERATE and request.is_whole:
        changes["routed_dp_rank"] = position  # This route of SGLang's ignores the rank header.
    body = edited(request.raw, changes) if changes else None
    if body is None and "model" in changes:
        body = renamed_in_form(
            request.head.headers.get("content-type", ""), request.raw, str(changes["model"])
        )
    return Answer(booked.flight, booked.targets, {**ours, **headers}, body, booked.scores, request.is_whole)
