"""Compares our token ids with each engine's, and has each model read requests as most of its engines do."""

import asyncio
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.logs import fields, log
from scorer.prompts import Model
from scorer.prompts.mismatch import Mismatch, explain_mismatch
from scorer.prompts.probes import ENGINE_PROBES

_WATCH_SECONDS = 1.0
_AT_ONCE = 16
_T = TypeVar("_T")


@dataclass
class _Ballot:
    """What one engine answered. Ids are packed, since Python remembers the hash of bytes."""

    model: Model
    answers: dict[str, bytes] = field(default_factory=dict)
    version: str | None = None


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
            return
        _pass_on_flags(endpoint, model)
        if model is not endpoint.model:
            await asyncio.to_thread(model.wait_until_ready)
        ballot, answers, failure = _Ballot(model), {}, None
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
        with suppress(EngineError, OverflowError):
            ballot.version = await endpoint.engine.version(endpoint.target)
            for name, query in endpoint.engine.flag_probes(ballot.version).items():
                ids = await endpoint.engine.tokenize(endpoint.target, {"model": endpoint.base_name, **query})
                ballot.answers[name] = _packed(ids)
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
                answers = {name: array("I", ids) for name, ids in winner.answers.items()}
                await asyncio.to_thread(model.adopt, answers, winner.version)
                self._adopted[model], self._our_answers[model] = winner, _answers_of(model)
                if model.variant != variant:
                    log.info(
                        "switched to the tokenizer variant that most engines agree with",
                        extra=fields(model=model.name, variant=model.variant),
                    )
            for endpoint, ballot in self._ballots.items():
                if ballot.model is model:
                    _judge(endpoint, ballot, self._our_answers[model])

    async def _watch(self) -> None:
        last_round = _date_round()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                gone = [
                    endpoint
                    for endpoint in self._ballots
                    if self._endpoints.get(endpoint.address) is not endpoint or endpoint.is_down
                ]
                models = {self._ballots.pop(endpoint).model for endpoint in gone}
                for endpoint, ballot in self._ballots.items():
                    _pass_on_flags(endpoint, ballot.model)
                if last_round != (last_round := _date_round()):
                    models |= await self._ask_for_the_date()
                for model in models:
                    await self._vote(model)
            except Exception:
                log.exception("the tokenizers could not be checked")

    async def _ask_for_the_date(self) -> set[Model]:
        """Probes the engines of all models whose prompts show the date, and returns those models."""
        dated = {endpoint: each.model for endpoint, each in self._ballots.items() if each.model.prints_date}
        endpoints = list(dated)
        for start in range(0, len(endpoints), _AT_ONCE):
            await asyncio.gather(*map(self._ask, endpoints[start : start + _AT_ONCE]))
        for model in dated.values():
            self._our_answers.pop(model, None)  # Our own date may have changed as well.
        return set(dated.values())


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
        log.error(
            f"our token ids differ from the engine's, so its cache is only estimated: {place}; {fix}",
            extra=fields(endpoint=endpoint.address, model=ballot.model.name, probes=",".join(found)),
        )
    endpoint.tokenizer_differs = differs
    endpoint.choose_estimates()
