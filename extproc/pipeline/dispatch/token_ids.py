"""Adds our token ids to a chat, so that its engine need not render and tokenize it again.

No engine compares the ids with the messages, so a wrong id changes the answer. They therefore go only where
`TokenizerCheck` allows it, for the pick and for every engine that a retry could reach. Usage then only
repeats our own count, so engines are asked for their ids of some real requests, beside those requests.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from extproc.config.schema import Config
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.fleet.tokenizer_check import Proof
from extproc.pipeline.engine_tokenize import EngineTokenizer
from extproc.pipeline.request import Request
from extproc.pipeline.schedule import Booked
from scorer import Unscorable
from scorer.prompts import parse_body
from scorer.request import TokenIds

_ID_BYTES = 8
_OTHER_EDITS_BYTES = 256
_MAX_COMPARISONS = 4
# An engine tokenizes one prompt at a time, so the request itself must get there first.
_HEAD_START_SECONDS = 0.25


class IdSender:
    def __init__(self, config: Config, fleet: Fleet, has_room: Callable[[int], bool]) -> None:
        """`has_room` says whether we have the memory for a body of that size."""
        self._fleet = fleet
        self._check = fleet.tokenizer_check
        self._has_room = has_room
        self._max_body_bytes = config.max_body_bytes
        self._has_sidecar = config.disaggregation == "sidecar"
        self._engines = EngineTokenizer(fleet)
        self._comparisons: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for task in self._comparisons:
            task.cancel()

    def with_ids(self, request: Request, booked: Booked) -> tuple[Request, Booked]:
        """Adds the ids to the edits of a request that is about to be sent, where that is safe."""
        if self._check.sends_ids and request.api:
            outcome = self._try(request, booked)
            booked.flight.leg.endpoint.counters.token_ids[outcome if type(outcome) is str else "sent"] += 1
            if isinstance(outcome, tuple):
                return outcome
        return request, booked

    def _try(self, request: Request, booked: Booked) -> tuple[Request, Booked] | str:
        """Returns what to send, or why it gets no ids."""
        flight, shape = booked.flight, request.shape
        picked, slot = flight.leg.endpoint, flight.leg.holder.slot
        tokens = request.tokens and request.tokens.as_read_by(slot)
        # While the request was held, its name may have come to stand for another model.
        if tokens is None or tokens.prompts[0].unknown_tokens or tokens.model != flight.leg.holder.model:
            return "inexact"
        if shape is None:
            return "shape"
        if flight.prefill and self._has_sidecar:
            return "sidecar"  # It replaces the transfer parameters, of which vLLM's ids are a part.
        if isinstance(proof := self._check.proof_for(picked, request.arrived_at), str):
            return proof
        ids = tokens.prompts[0].tokens
        if len(ids) >= picked.context_tokens:
            return "too_long"  # Given ids, vLLM words its refusal otherwise, and agents go by those words.

        follows_list = request.head.caller.limits_retries and not flight.prefill
        reach = self._reach(request, booked.targets if follows_list else None)
        alike = {
            each: theirs
            for each in reach
            if isinstance(theirs := self._check.proof_for(each, request.arrived_at), Proof)
            and theirs.model is proof.model
            and len(ids) < each.context_tokens
        }
        safe = {each.target for each, theirs in alike.items() if shape <= theirs.shapes}
        for each, theirs in alike.items():
            is_new, is_due = each.target not in safe, time.monotonic() >= theirs.due_at
            if (is_new and theirs.takes_new_shapes) or (is_due and (is_new or each is picked)):
                self._start_comparison(each, theirs, request, ids)
        if picked.target not in safe:
            return "new_shape"
        # A request may lose fallbacks for its ids, but never the last one.
        if len(safe) < (min(len(reach), 2) if follows_list else len(reach)):
            return "retry"
        size = len(request.raw) + _ID_BYTES * len(ids) + _OTHER_EDITS_BYTES
        if size > self._max_body_bytes or not self._has_room(size):
            return "no_room"
        edits = {**request.edits, **picked.engine.id_fields(msgspec.Raw(as_json(ids)))}
        targets = tuple(each for each in booked.targets if each in safe)
        is_confined = follows_list or booked.is_confined
        return request._replace(edits=edits), booked._replace(targets=targets, is_confined=is_confined)

    def _reach(self, request: Request, targets: tuple[str, ...] | None) -> list[Endpoint]:
        """The engines that may get the body. Without a list, a retry or another prefiller could be any."""
        catalog = self._fleet.catalog
        if targets:
            return [each for each in catalog.endpoints if each.target in targets]
        serves, answers_any = catalog.could_serve, catalog.may_answer_for_another
        return [each for each in catalog.endpoints if serves(each, request.name) or answers_any(each)]

    def _start_comparison(self, endpoint: Endpoint, proof: Proof, request: Request, ids: TokenIds) -> None:
        if len(self._comparisons) < _MAX_COMPARISONS:
            proof.comparison_started()
            task = asyncio.create_task(self._compare(endpoint, proof, request._replace(body=None), ids))
            self._comparisons.add(task)
            task.add_done_callback(self._comparisons.discard)

    async def _compare(self, endpoint: Endpoint, proof: Proof, request: Request, ids: TokenIds) -> None:
        await asyncio.sleep(_HEAD_START_SECONDS)
        started, is_equal = time.monotonic(), None
        try:
            body = await asyncio.to_thread(parse_body, request.head.path, request.raw)
            theirs = await self._engines.ask(endpoint, proof.model, replace(body, model=None))
            is_equal = np.array_equal(theirs.prompts[0].tokens, ids)
        except Unscorable:
            pass
        finally:
            proof.comparison_ended(request.shape if is_equal else None, time.monotonic() - started)
        self._check.compared(endpoint, proof, is_equal, request.head.request_id)


def as_json(ids: TokenIds) -> bytes:
    """Each id is spelled only once, at a fixed width. That is 15 times faster than a JSON encoder."""
    spelled = _spellings(int(ids.max()).bit_length()).take(ids)
    return b"".join((b"[", spelled.view(np.uint8)[:-1].data, b"]"))


@cache
def _spellings(bits: int) -> NDArray[np.uint64]:
    return np.frombuffer(b"%7d," * (1 << bits) % tuple(range(1 << bits)), np.uint64)
