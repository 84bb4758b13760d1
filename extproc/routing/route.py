"""The steps of one request."""

import asyncio
import random
import time
from contextlib import suppress

from extproc.config.schema import Config
from extproc.fleet.eligibility import Need
from extproc.fleet.fleet import Fleet
from extproc.routing.admission import Admission, AskForTime
from extproc.routing.insight.ledger import Ledger
from extproc.routing.insight.shadow import Shadow, ShadowRoute
from extproc.routing.model_list import asks_for_models, list_models
from extproc.routing.paths import PathCheck
from extproc.routing.picker import Picker, no_endpoint
from extproc.routing.prepare import Prepared, Preparer
from extproc.routing.request import Incoming, OwnAnswer, Refused, Rewrite
from extproc.routing.routed import Route
from extproc.routing.screening import Screening
from extproc.routing.stored_responses import StoredResponses, stored_id
from scorer import Reason
from scorer.prompts import Api

_FRESH_LISTS_SECONDS = 0.15


class Routing:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        preparer: Preparer,
        picker: Picker,
        admission: Admission,
        shadow: Shadow,
        ledger: Ledger,
    ) -> None:
        self._deadline_seconds = config.deadline_seconds
        self._max_body_bytes = config.max_body_bytes
        self._fleet = fleet
        self._preparer = preparer
        self._picker = picker
        self._admission = admission
        self._shadow = shadow
        self._ledger = ledger
        self._stored = StoredResponses(fleet)
        self._paths = PathCheck(config.paths)
        self._screening = Screening(config)

    async def route(self, incoming: Incoming, ask_for_time: AskForTime) -> Route | ShadowRoute | OwnAnswer:
        """Raises `Refused` if no endpoint may take the request. The caller must end the route."""
        head = incoming.head
        if incoming.is_shadow:
            return await self._only_watch(incoming)
        if not head.is_shipped_envoy:
            self._paths.check(head.path)
        if head.path.partition("?")[0] == "/health":
            return self._health()
        if asks_for_models(head) and (union := await list_models(self._fleet, head, time.monotonic())):
            return union
        if response_id := stored_id(incoming):
            await self._pin_to_its_engine(incoming, response_id)
        prepared = await self._prepare(incoming)
        try:
            screened = self._screened(incoming, prepared)
            # The queue drops a held request's body, and this one may need its rank written into it.
            is_generate = prepared.body and prepared.body.api is Api.GENERATE and prepared.body.fields
            generate_body = incoming.body if is_generate else None
            decision = self._picker.decide(head, prepared)
            route = await self._admission.admit(incoming, prepared, decision, ask_for_time)
        except Refused as refused:
            self._ledger.refused(incoming, prepared, refused.code)
            raise
        route.is_screened = incoming.has_whole_body
        if screened:
            rewrite = route.rewrite or Rewrite({})
            route.rewrite = Rewrite(rewrite.headers, rewrite.body or screened)
        if generate_body:
            self._name_rank_in(generate_body, route)
        return route

    def _health(self) -> OwnAnswer:
        if not self._fleet.eligibility.of(Need(""), time.monotonic()).candidates.holders:
            raise no_endpoint()
        return OwnAnswer(b'{"status": "ok"}')

    def _screened(self, incoming: Incoming, prepared: Prepared) -> bytes | None:
        if incoming.is_unread:
            return None
        screened = self._screening.screened(incoming.body, prepared.body.fields if prepared.body else None)
        if screened:
            incoming.body = screened
            self._ledger.screened()
        return screened

    def _name_rank_in(self, body: bytes, route: Route) -> None:
        """SGLang's `/generate` ignores the rank header."""
        if (rank := route.summary.rank) is None:
            return
        rewrite = route.rewrite or Rewrite({})
        named = route.endpoint.engine.generate_on_rank(rewrite.body or body, rank)
        # Envoy would refuse a body that has outgrown its buffer.
        if named and len(named) <= self._max_body_bytes:
            route.rewrite = Rewrite(rewrite.headers, named)

    async def _only_watch(self, incoming: Incoming) -> ShadowRoute:
        prepared, decision = await self._tokenize(incoming), None
        with suppress(Refused):
            decision = self._picker.decide(incoming.head, prepared)
        route = self._shadow.watch(incoming, prepared, decision)
        members = self._fleet.members() if incoming.head.is_shipped_envoy else None
        if decision and members and len(members.takes_unpicked) < len(members.targets):
            # Envoy does not balance among such engines, so we do it in its place.
            route.targets = (
                self._fleet.catalog.endpoint_of[random.choice(decision.candidates.holders)].target,
            )
        return route

    async def _pin_to_its_engine(self, incoming: Incoming, response_id: str) -> None:
        head = incoming.head
        if endpoint := await self._stored.find(response_id, head.authorization):
            now, eligibility = time.monotonic(), self._fleet.eligibility
            only = frozenset([endpoint.target])
            is_allowed = head.subset is None or not head.subset.isdisjoint(
                [endpoint.target, endpoint.address]
            )
            if is_allowed and eligibility.of(Need("", only), now).candidates.holders:
                head.subset = only

    async def _prepare(self, incoming: Incoming) -> Prepared:
        """If no endpoint lists the request's model, their lists may be stale, so we ask for fresh ones."""
        prepared = await self._tokenize(incoming)
        name, fleet = prepared.name, self._fleet
        if name and not fleet.eligibility.of(Need(name), time.monotonic()).is_listed:
            if refresh := fleet.refresh_names():
                await asyncio.wait([refresh], timeout=_FRESH_LISTS_SECONDS)
            is_unknown = prepared.problem and prepared.problem.reason is Reason.UNKNOWN_MODEL
            if is_unknown and fleet.catalog.knows(name):
                return await self._tokenize(incoming)
        return prepared

    async def _tokenize(self, incoming: Incoming) -> Prepared:
        waited = time.monotonic() - incoming.arrived_at
        seconds = self._deadline_seconds - waited
        backlog = waited if incoming.is_behind else 0.0
        return await self._preparer.prepare(
            incoming.head, incoming.body, seconds, backlog, incoming.is_unread
        )
