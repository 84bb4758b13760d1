"""The pick in a pool with roles: which engines may pair up, and the booking of both legs."""

import time
from collections.abc import Collection
from dataclasses import replace

from extproc.config.schema import Config
from extproc.fleet.catalog import Catalog
from extproc.fleet.eligibility import FOR_OPTIONAL_PREFILLS, FOR_PREFILLS, Eligibility, Eligible
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from extproc.routing.disaggregation import nixl
from extproc.routing.disaggregation.legs import PrefillLeg, SplitRoute
from extproc.routing.insight.ledger import Ledger
from extproc.routing.picker import Picker, as_read_by, need_of, tag_media, unscored_tokens
from extproc.routing.prepare import Prepared
from extproc.routing.request import Incoming, RequestHead
from extproc.routing.routed import Route
from scorer import Candidates, Decision
from scorer.prompts import Api, api_of
from scorer.split import Legs, Roles, Splitter, legs_of

NO_PREFILLER = "no prefiller for its decoder"
_MAX_REMEMBERED = 256


def generates(head: RequestHead) -> bool:
    """Only such a request has a prefill and a decode phase."""
    return head.method == "POST" and api_of(head.path) not in (None, Api.EMBEDDINGS)


def can_pair(decoder: Endpoint, prefiller: Endpoint) -> bool:
    if prefiller.engine.kind == "sglang":
        return prefiller.spec.role == "prefill" and decoder.needs_prefiller
    return decoder.engine.kind == prefiller.engine.kind == "vllm" and decoder is not prefiller


class _Prefillers:
    """Which engines may prefill, in one state of the fleet."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.fit = Eligibility(catalog, FOR_OPTIONAL_PREFILLS)
        self.at_a_pinch = Eligibility(catalog, FOR_PREFILLS)
        self.with_decoders: dict[tuple[object, ...], Eligible] = {}


class SplitPicker(Picker):
    def __init__(self, config: Config, fleet: Fleet, metrics: Metrics, ledger: Ledger) -> None:
        super().__init__(config, fleet, metrics, ledger)
        self._splitter = Splitter(fleet.router, fleet.queue)
        self._decide = self._splitter.decide
        self._prefillers = _Prefillers(fleet.catalog)

    def eligible(self, head: RequestHead, prepared: Prepared, now: float) -> Eligible:
        """Its candidates are `Roles` if the request has two phases."""
        decoders = super().eligible(head, prepared, now)
        if self._fleet.is_shadow or not generates(head):
            return decoders
        if self._prefillers.catalog is not self._fleet.catalog:
            self._prefillers = _Prefillers(self._fleet.catalog)
        prefillers, remembered = self._prefillers, self._prefillers.with_decoders
        need = need_of(head, prepared)._replace(over_weight=frozenset())
        fit, at_a_pinch = prefillers.fit.of(need, now), prefillers.at_a_pinch.of(need, now)
        may_choose = prepared.stays_whole is None
        key = decoders.candidates, fit.candidates, at_a_pinch.candidates, may_choose
        if (known := remembered.get(key)) is None:
            if len(remembered) >= _MAX_REMEMBERED:
                remembered.clear()
            known = remembered[key] = self._give_roles(decoders, fit, at_a_pinch, may_choose)
        return known

    def decide(self, head: RequestHead, prepared: Prepared) -> Decision:
        """The result is for the queue. Only `legs` tells where the request goes."""
        if not (prepared.body and prepared.body.fields and nixl.can_split(prepared.body.fields)):
            prepared.stays_whole = "unsplittable"
        elif self._config.disaggregation == "direct" and not head.hold_seconds:
            prepared.stays_whole = "no_time"
        return super().decide(head, prepared)

    def legs(self, head: RequestHead, prepared: Prepared, decision: Decision, now: float) -> Legs:
        """The cost rule knows nothing of kinds of engine, so in a mixed pool its pair may need mending."""
        legs, endpoint_of = legs_of(decision), self._fleet.catalog.endpoint_of
        decoder = endpoint_of[legs.decode.holder]
        if legs.prefill and can_pair(decoder, endpoint_of[legs.prefill.holder]):
            return legs
        if decoder.needs_prefiller:
            return replace(legs, prefill=self._other_prefiller(head, prepared, decoder, (), now))
        return replace(legs, prefill=None) if legs.prefill else legs

    def book(self, incoming: Incoming, prepared: Prepared, decision: Decision) -> Route:
        head, now, endpoint_of = incoming.head, time.monotonic(), self._fleet.catalog.endpoint_of
        legs = self.legs(head, prepared, decision, now)
        if legs.prefill is None:
            if generates(head):
                outcome = prepared.stays_whole or ("local" if legs.costs else "no_prefiller")
                self._context.metrics.splits.labels(outcome).inc()
            return super().book(incoming, prepared, legs.decode)

        decoder, prefiller = endpoint_of[legs.decode.holder], endpoint_of[legs.prefill.holder]
        request, wants_scores = legs.decode.request, self._config.score_metadata
        scores = self._scores(request, legs.decode.candidates) if request and wants_scores else None
        decode = as_read_by(decoder, prepared, legs.decode)
        prefill = legs.prefill.as_read_by(legs.prefill.holder)
        position = decoder.rank_position(decode.holder)
        targets = [
            target
            for target in self._targets(decode, position, head.fallbacks)
            if (fallback := self._fleet.endpoint_at(target)) and can_pair(fallback, prefiller)
        ]
        headers = {**decoder.engine.rank_headers(position), **self._retry_limit(head, prepared, targets)}
        if prepared.request and (session_id := tag_media(prepared.request, head)):
            head.session_id = session_id
            headers = {**headers, **decoder.engine.session_headers(session_id)}
        self._count(incoming, prepared, decode, decoder)
        recording = self._count_tokens(incoming, prepared, prefill, prefiller)
        # The prefiller is booked first, so that the conversation is remembered on the decoder.
        leg = self._book_prefill(incoming, prepared, prefill, now)
        route = SplitRoute(
            self._context,
            head,
            decode,
            prepared.outcome,
            now,
            targets=targets,
            headers=headers,
            scores=scores,
            prediction=None,
            recording=recording,
        )
        route.pull_from(leg, self._splitter)
        return route

    def replace_prefiller(
        self, incoming: Incoming, prepared: Prepared, route: SplitRoute, failed: Collection[Endpoint]
    ) -> None:
        """Books the next best prefiller, or with none left the decoder alone."""
        now = time.monotonic()
        if other := self._other_prefiller(incoming.head, prepared, route.endpoint, failed, now):
            route.pull_from(self._book_prefill(incoming, prepared, other, now), self._splitter)
        else:
            route.compute_alone(now)

    def _give_roles(
        self, decoding: Eligible, fit: Eligible, at_a_pinch: Eligible, may_choose: bool
    ) -> Eligible:
        """A decoder that can serve alone takes only a `fit` prefiller. Any other takes what there is."""
        endpoint_of = self._fleet.catalog.endpoint_of
        decoders, skipped = decoding.candidates.holders, dict(decoding.skipped)
        prefillers = [
            holder
            for holder in (fit.candidates.holders if may_choose else ())
            if endpoint_of[holder].engine.kind == "vllm"
        ]
        if needy := {holder for holder in decoders if endpoint_of[holder].needs_prefiller}:
            decoder = endpoint_of[next(iter(needy))]
            theirs = [each for each in at_a_pinch.candidates.holders if can_pair(decoder, endpoint_of[each])]
            prefillers += theirs
            if not theirs:
                skipped |= {endpoint_of[holder]: NO_PREFILLER for holder in needy}
                decoders, needy = [holder for holder in decoders if holder not in needy], set()
        used = {endpoint_of[holder] for holder in prefillers}
        skipped |= {
            each: reason
            for each, reason in fit.skipped.items()
            if each.spec.role == "prefill" and each not in used
        }
        roles = Roles(decoders, prefillers, must_split=len(needy) == len(decoders))
        return replace(decoding, candidates=roles, skipped=skipped)

    def _with_room(self, candidates: Candidates, max_waiting: int, now: float) -> Candidates:
        with_room = super()._with_room(candidates, max_waiting, now)
        if with_room is candidates or not isinstance(candidates, Roles):
            return with_room
        return Roles(with_room.holders, candidates.prefillers.holders, candidates.must_split)

    def _other_prefiller(
        self,
        head: RequestHead,
        prepared: Prepared,
        decoder: Endpoint,
        failed: Collection[Endpoint],
        now: float,
    ) -> Decision | None:
        roles, endpoint_of = self.eligible(head, prepared, now).candidates, self._fleet.catalog.endpoint_of
        holders = [
            holder
            for holder in (roles.prefillers.holders if isinstance(roles, Roles) else ())
            if endpoint_of[holder] not in failed and can_pair(decoder, endpoint_of[holder])
        ]
        if not holders:
            return None
        tokens = unscored_tokens(prepared)
        return self._decide(prepared.request, Candidates(holders), now, tokens, prepared.conversation)

    def _book_prefill(
        self, incoming: Incoming, prepared: Prepared, prefill: Decision, now: float
    ) -> PrefillLeg:
        prefill = prefill.as_read_by(prefill.holder)
        prefiller = self._fleet.catalog.endpoint_of[prefill.holder]
        return PrefillLeg(
            self._context,
            incoming.head,
            prefill,
            prepared.outcome,
            now,
            targets=[prefiller.target],
            headers=prefiller.engine.rank_headers(prefiller.rank_position(prefill.holder)),
            scores=None,
            prediction=self._predict(prefill) if incoming.is_audited else None,
            recording=None,
        )
