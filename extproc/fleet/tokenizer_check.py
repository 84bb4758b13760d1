"""Compares our token ids with each engine's, and has each model read requests as most of its engines do.

Engines with other ids are a version of their own. It also decides which engines may be sent our ids.
"""

import asyncio
import math
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar
from weakref import WeakSet

from xxhash import xxh32_hexdigest

from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint, Version
from extproc.logs import fields, log
from scorer.prompts import Model
from scorer.prompts.mismatch import Mismatch, explain_mismatch
from scorer.prompts.probes import CHAT_IDS, ENGINE_PROBES
from scorer.prompts.shape import Shape, shape_of

_WATCH_SECONDS = 1.0
_AT_ONCE = 16
_MAX_FEATURES = 1024
# Comparisons that are only due by time take at most this share of an engine's time for tokenizing.
_COMPARING_SHARE, _LEAST_PAUSE_SECONDS = 0.01, 1.0
_CHAT_IDS = array("I", CHAT_IDS).tobytes()
_MAY_PASS_LATER = ("unchecked", "not_taken")  # A probe may only have timed out.
_T = TypeVar("_T")


@dataclass(slots=True, eq=False)
class Proof:
    """An engine has answered every probe with our ids. It compares one real request at a time."""

    model: Model
    since: float
    shapes: Shape
    """The features of all chats for which it has given our ids."""
    due_at: float = 0.0
    takes_new_shapes: bool = True
    """Whether to compare a new shape at once, without waiting for `due_at`."""

    def comparison_started(self) -> None:
        self.due_at, self.takes_new_shapes = math.inf, False

    def comparison_ended(self, proved: Shape | None, seconds: float) -> None:
        self.due_at = time.monotonic() + max(seconds / _COMPARING_SHARE, _LEAST_PAUSE_SECONDS)
        if proved and len(self.shapes) < _MAX_FEATURES:
            self.shapes, self.takes_new_shapes = self.shapes | proved, True


@dataclass
class _Ballot:
    """What one engine answered. Ids are packed, since Python remembers the hash of bytes."""

    model: Model
    answers: dict[str, bytes] = field(default_factory=dict)
    version: str | None = None
    starts: int = 0
    """The endpoint's count of starts when it was asked."""
    proof: Proof | None = None


class TokenizerCheck:
    """The vote is taken again whenever an engine answers anew, leaves or goes down.

    Each kind of engine has a vote of its own, since each has its own `Model`.
    """

    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._endpoints = endpoints
        self._ballots: dict[Endpoint, _Ballot] = {}
        self._adopted: dict[Model, _Ballot] = {}
        self._our_answers: dict[Model, dict[str, bytes]] = {}
        self._one_at_a_time = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None
        self.sends_ids = False
        self.stopped: WeakSet[Model] = WeakSet()
        """The models for which an engine has given other ids than ours for a real request."""

    def proof_for(self, endpoint: Endpoint, read_at: float = math.inf) -> Proof | str:
        """Returns what lets the engine have ids that we made at that time, or else the reason why not."""
        if endpoint.model in self.stopped:
            return "stopped"
        ballot = self._ballots.get(endpoint)
        is_same_run = ballot and ballot.starts == endpoint.starts and not endpoint.rank_set.may_have_restarted
        if not (ballot and is_same_run and ballot.model is endpoint.reader):
            return "unchecked"
        if ballot.model.varies:
            return "template"
        if ballot.answers.get("chat_ids") != _CHAT_IDS or not endpoint.engine.id_fields(CHAT_IDS):
            return "not_taken"
        return ballot.proof if ballot.proof and ballot.proof.since <= read_at else "unchecked"

    def compared(
        self, endpoint: Endpoint, proof: Proof, is_equal: bool | None, request_id: str | None
    ) -> None:
        """Takes the result for a real request. It is None if the engine gave no ids."""
        if self.proof_for(endpoint) is not proof:
            return  # The engine may have restarted meanwhile, and its probes will tell.
        endpoint.counters.token_id_checks[{True: "equal", False: "different", None: "failed"}[is_equal]] += 1
        if is_equal is False and endpoint.model:
            self.stopped.add(endpoint.model)
            log.error(
                "the engine has other token ids than ours for a real request, so no engine of this model "
                "gets ours any more; run `prefixroute doctor`",
                extra=fields(endpoint=endpoint.address, model=proof.model.name, request_id=request_id),
            )

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def run(self, endpoint: Endpoint) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._watch())
        earlier = self._ballots.get(endpoint)
        await self._ask(endpoint)
        for model in {endpoint.reader, earlier and earlier.model}:
            if model:
                await self._vote(model)

    async def _ask(self, endpoint: Endpoint) -> None:
        model = endpoint.reader
        self._ballots.pop(endpoint, None)
        if model is None or model.settings.tokenize == "none":
            endpoint.probe_answers, endpoint.tokenizer_differs = {}, False
            endpoint.set_own_version(None)
            return
        _pass_on_flags(endpoint, model)
        if model is not endpoint.model:
            await asyncio.to_thread(model.wait_until_ready)
        ballot, answers, failure = _Ballot(model, starts=endpoint.starts), {}, None
        for name, query in (model.probes() or ENGINE_PROBES).items():
            try:
                ids = await endpoint.engine.tokenize(endpoint.target, {"model": endpoint.base_name, **query})
                ballot.answers[name], answers[name] = _packed(ids), ids
            except OverflowError:
                failure = "its answer holds a number that is not a token id"
            except EngineError as error:
                failure = str(error)
                if error.status is None:
                    break
        with suppress(EngineError):
            ballot.version = await endpoint.engine.version(endpoint.target)
        with suppress(EngineError, OverflowError):
            if answers and (with_ids := endpoint.engine.id_fields(CHAT_IDS)):
                query = {"model": endpoint.base_name, **ENGINE_PROBES["plain"], **with_ids}
                ballot.answers["chat_ids"] = _packed(await endpoint.engine.tokenize(endpoint.target, query))
        if unchecked := [name for name in model.probes() if name not in answers]:
            log.info(
                f"the tokenizer is {'partly ' * bool(answers)}unchecked: {failure}",
                extra=fields(endpoint=endpoint.address, probes=",".join(unchecked)),
            )
        endpoint.probe_answers, self._ballots[endpoint] = answers, ballot

    async def _vote(self, model: Model) -> None:
        async with self._one_at_a_time:
            ballots = [ballot for ballot in self._ballots.values() if ballot.model is model]
            ours = self._our_answers.get(model) or _answers_of(model)
            adopted = self._adopted.get(model) or _Ballot(model)
            winner = _Ballot(model, version=_most_common((each.version for each in ballots), adopted.version))
            for name in {name for ballot in ballots for name in ballot.answers}:
                if ids := _most_common((ballot.answers.get(name) for ballot in ballots), ours.get(name)):
                    winner.answers[name] = ids
            if winner != adopted or model not in self._our_answers:
                variant = model.variant
                for ballot in ballots:
                    ballot.proof = None  # Our own ids are about to change.
                answers = {name: array("I", ids) for name, ids in winner.answers.items()}
                await asyncio.to_thread(model.adopt, answers, winner.version)
                self._adopted[model], self._our_answers[model] = winner, _answers_of(model)
                if model.variant != variant:
                    log.info(
                        "switched to the tokenizer variant that most engines agree with",
                        extra=fields(model=model.name, variant=model.variant),
                    )
            ours = self._our_answers[model]
            # Where the engines tokenize, we have no ids of our own, so most engines' take their place.
            usual = ours or {name: winner.answers[name] for name in ENGINE_PROBES if name in winner.answers}
            for endpoint, ballot in list(self._ballots.items()):
                if ballot.model is model:
                    endpoint.set_own_version(await self._version_of(endpoint, ballot, usual))
            for endpoint, ballot in self._ballots.items():
                if ballot.model is model:
                    _judge(endpoint, ballot, ours)
            if not ballots:
                # A reload may have replaced the model, and we must not keep its tokenizer in memory.
                del self._adopted[model], self._our_answers[model]

    async def _version_of(
        self, endpoint: Endpoint, ballot: _Ballot, usual: Mapping[str, bytes]
    ) -> Version | None:
        """Returns None for an engine with the usual ids, and for one whose cache is estimated anyway."""
        own = [ballot.answers[name] for name, ids in usual.items() if ballot.answers.get(name, ids) != ids]
        if not own or not endpoint.expects_events:
            return None
        label = f"{ballot.model.name}@{xxh32_hexdigest(b''.join(own))}"
        for each in self._endpoints.values():
            if each.own_version and each.own_version.label == label:
                return each.own_version
        model = await asyncio.to_thread(Model.load, replace(ballot.model.settings, tokenize="engine"))
        reader = model.for_engine(endpoint.engine.kind)
        reader.adopt({name: array("I", ids) for name, ids in ballot.answers.items()}, ballot.version)
        return Version(label, model)

    async def _watch(self) -> None:
        last_round = _date_round()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                gone = [
                    endpoint
                    for endpoint in self._ballots
                    if self._endpoints.get(endpoint.address) is not endpoint
                    or (endpoint.is_down and endpoint.rank_set.may_have_restarted)
                ]
                models = {self._ballots.pop(endpoint).model for endpoint in gone}
                for endpoint, ballot in self._ballots.items():
                    _pass_on_flags(endpoint, ballot.model)
                if last_round != (last_round := _date_round()):
                    models |= await self._ask_again()
                for model in models:
                    await self._vote(model)
            except Exception:
                log.exception("the tokenizers could not be checked")

    async def _ask_again(self) -> set[Model]:
        """Probes the engines whose prompts show the date or that could get our ids. Returns their models."""
        asked = {
            endpoint: each.model
            for endpoint, each in self._ballots.items()
            if each.model.prints_date or (self.sends_ids and self.proof_for(endpoint) in _MAY_PASS_LATER)
        }
        endpoints = list(asked)
        for start in range(0, len(endpoints), _AT_ONCE):
            await asyncio.gather(*map(self._ask, endpoints[start : start + _AT_ONCE]))
        for model in asked.values():
            if model.prints_date:
                self._our_answers.pop(model, None)  # Our own date may have changed as well.
        return set(asked.values())


def mismatches(endpoint: Endpoint, model: Model) -> dict[str, Mismatch]:
    """For each probe that the engine answered with other ids than ours, the place and the fix."""
    theirs = endpoint.probe_answers
    ours = {name: model.probe_ids(name) for name in model.probes() if name in theirs}
    differing = [name for name in ours if ours[name] != theirs[name]]
    return {name: explain_mismatch(model, name, ours[name], theirs[name], differing) for name in differing}


def _pass_on_flags(endpoint: Endpoint, model: Model) -> None:
    """A busy engine may show its flags only after its probes have been answered."""
    if flags := endpoint.engine.server_flags:
        model.server_flags = flags
        if endpoint.own_version:
            endpoint.own_version.model.for_engine(endpoint.engine.kind).server_flags = flags


def _date_round() -> tuple[float, float]:
    """This changes just after each quarter hour, when a day can begin somewhere, and again a minute later.

    The second time is for engines whose clocks are behind.
    """
    now = time.time()
    return (now - 2) // 900, (now - 60) // 900


def _packed(ids: Iterable[int]) -> bytes:
    return array("I", ids).tobytes()


def _answers_of(model: Model) -> dict[str, bytes]:
    return {name: _packed(model.probe_ids(name)) for name in model.probes()}


def _most_common(votes: Iterable[_T | None], on_a_tie: _T | None) -> _T | None:
    counts = Counter(vote for vote in votes if vote is not None)
    return max(counts, key=lambda vote: (counts[vote], vote == on_a_tie), default=None)


def _judge(endpoint: Endpoint, ballot: _Ballot, ours: Mapping[str, bytes]) -> None:
    differs = any(ballot.answers.get(name, ids) != ids for name, ids in ours.items())
    if differs and not endpoint.tokenizer_differs and (found := mismatches(endpoint, ballot.model)):
        place, fix = next(iter(found.values()))
        so = "it is asked to tokenize its requests" if endpoint.own_version else "its cache is only estimated"
        log.warning(
            f"our token ids differ from the engine's, so {so}: {place}; {fix}",
            extra=fields(endpoint=endpoint.address, model=ballot.model.name, probes=",".join(found)),
        )
    endpoint.tokenizer_differs = differs
    if differs or not ours or not ours.keys() <= ballot.answers.keys():
        ballot.proof = None
    elif ballot.proof is None:
        shapes = filter(None, map(shape_of, ballot.model.probes().values()))
        ballot.proof = Proof(ballot.model, time.monotonic(), frozenset().union(*shapes))
    endpoint.choose_estimates()
