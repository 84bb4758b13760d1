"""Keeps one endpoint's health, models, event sockets, tokenizer check and load up to date."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from extproc.engines.adapter import EngineMetrics, ServedName
from extproc.engines.calls import KEY_REFUSED, EngineError
from extproc.fleet.catalog import model_of
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.health.signals import State
from extproc.fleet.prober import Prober
from extproc.fleet.tokenizer_check import TokenizerCheck
from extproc.logs import fields, log
from scorer.prompts import Model

_HEALTH_SECONDS = 1.0
_NAMES_SECONDS = 3.0
_METRICS_SECONDS = 0.25
_RETRY_SECONDS = 0.25
_IDENTIFY_SECONDS = 0.5
_PROBES_SECONDS = 10.0
# A poll costs a few hundred microseconds, so in a large fleet each endpoint is polled less often.
_POLLS_PER_SECOND = 64
# The load of a busy engine changes fast. Up to 200 of them, its report is never a second old.
_BUSY_METRICS_SECONDS, _BUSY_POLLS_PER_SECOND = 0.75, 270
_TICK_SECONDS = 0.05
_WAIT_SECONDS = 0.001
_SMALL_FLEET = 16


def _on_tick(seconds: float) -> float:
    """Waking up costs more than a poll, so the polls that are due at about the same time go together."""
    tick = 2 * _TICK_SECONDS if seconds > 2 * _METRICS_SECONDS else _TICK_SECONDS
    return seconds + -(time.monotonic() + seconds) % tick if seconds > tick else seconds


class PollTurns:
    """Starts polls one at a time and between requests, since a dozen at once would add 10 ms to one."""

    def __init__(self, is_deciding: Callable[[], bool]) -> None:
        self._is_deciding = is_deciding
        self._lock = asyncio.Lock()

    async def wait(self, seconds: float) -> None:
        await asyncio.sleep(_on_tick(seconds * random.uniform(0.9, 1.1)))
        # On a loop that is overloaded the line would hardly move, and the reports would go stale.
        with suppress(TimeoutError):
            async with asyncio.timeout(_TICK_SECONDS), self._lock:
                await asyncio.sleep(0)
                while self._is_deciding():
                    await asyncio.sleep(_WAIT_SECONDS)


@dataclass(eq=False)
class Poller:
    _endpoint: Endpoint
    _pool: Mapping[str, Endpoint]
    _models: Mapping[str, Model]
    _tokenizer_check: TokenizerCheck
    _prober: Prober
    _turns: PollTurns

    def __post_init__(self) -> None:
        self._timeouts = 0
        self._names_at = 0.0
        self._must_ask_again = False
        self._sources_unanswered = False
        self._tokenizer_unchecked = False
        self._tokenizer_is_due, self._tokenizer_was_checked = asyncio.Event(), asyncio.Event()
        self._was_scraped = self._scrape_passed = self._may_skip_check = False
        self._complaint: str | None = None
        self._was_asked = self._endpoint.spec.target is None
        self._tasks = [
            asyncio.create_task(self._repeat(step))
            for step in (self._check, self._check_tokenizer, self._poll_metrics)
            if self._endpoint.spec.target
        ]

    @property
    def is_settled(self) -> bool:
        """Whether the start-up questions have been answered, or the engine is not there to answer them."""
        has_questions = self._tokenizer_unchecked or not self._was_scraped
        return self._was_asked and not (has_questions and self._endpoint.is_up)

    @property
    def _names_are_due(self) -> bool:
        return time.monotonic() - self._names_at > self._paced(_NAMES_SECONDS, _POLLS_PER_SECOND / 2)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _repeat(self, step: Callable[[], Awaitable[float]]) -> None:
        while True:
            try:
                pause = await step()
            except Exception:
                log.exception(
                    "an endpoint could not be checked", extra=fields(endpoint=self._endpoint.address)
                )
                pause = _NAMES_SECONDS
            await self._turns.wait(pause)

    def _paced(self, seconds: float, polls_per_second: float) -> float:
        return max(seconds, len(self._pool) / polls_per_second)

    async def _check(self) -> float:
        endpoint = self._endpoint
        pause = self._paced(_HEALTH_SECONDS, 2 * _POLLS_PER_SECOND)
        # In a large fleet, an idle engine's scrape stands in for every second check.
        may_skip, self._may_skip_check = self._may_skip_check and not endpoint.open_requests, False
        if may_skip and self._scrape_passed and not endpoint.rank_set.may_have_restarted:
            return pause
        # The kind of engine decides which route tells its health. The wrong one can be too slow to pass.
        if not self._was_asked or (self._timeouts > 1 and self._names_are_due):
            await self._identify()
        try:
            await endpoint.engine.check_health(endpoint.target)
        except EngineError as error:
            self._was_asked = True
            self._timeouts = self._timeouts + 1 if error.timed_out else 0
            if self._timeouts != 1:
                failed = State.UNREADY if error.was_sent else State.DOWN
                endpoint.checked(State.SILENT if error.timed_out else failed, str(error))
                endpoint.rank_set.may_have_restarted = True
            return self._paced(_RETRY_SECONDS, 2 * _POLLS_PER_SECOND)
        self._timeouts = 0
        is_new, endpoint.rank_set.may_have_restarted = endpoint.rank_set.may_have_restarted, False
        endpoint.starts += is_new
        if is_new or self._names_are_due:
            self._names_at = time.monotonic()
            await self.learn_names()
            is_new, self._must_ask_again = is_new or self._must_ask_again, False
            if is_new or self._sources_unanswered or endpoint.rank_set.wants_sources:
                await self._learn_sources()
            await endpoint.learn_release(is_new)
        self._tokenizer_unchecked |= is_new
        if self._tokenizer_unchecked:
            self._tokenizer_is_due.set()
            self._tokenizer_was_checked.clear()
            is_joining = endpoint.is_down or (endpoint.starts == 1 and not endpoint.is_up)
            if is_joining and self._prober.peers(endpoint):
                # It may be another version, which must not take over conversations before we know that.
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._tokenizer_was_checked.wait(), _PROBES_SECONDS)
        self._was_asked = True
        endpoint.checked(State.HEALTHY)
        self._may_skip_check, self._scrape_passed = len(self._pool) > _SMALL_FLEET, False
        return pause

    async def _identify(self) -> None:
        endpoint, self._names_at = self._endpoint, time.monotonic()
        with suppress(EngineError):
            if names := await endpoint.engine.names(endpoint.target, _IDENTIFY_SECONDS):
                endpoint.identify(names)

    def match_model(self, names: list[ServedName] | None) -> Model | None:
        """Gives the endpoint the configured model that it serves. With no list, it is the only one."""
        models = set(self._models.values())
        model = (
            model_of(names, self._models) if names is not None else models.pop() if len(models) == 1 else None
        )
        self._tokenizer_unchecked |= model is not self._endpoint.model
        self._endpoint.set_names(names, model)
        return model

    async def learn_names(self) -> None:
        endpoint = self._endpoint
        complaint = None
        try:
            names = await endpoint.engine.names(endpoint.target)
        except EngineError as error:
            if error.status:
                endpoint.key_refusal = error.status if error.status in KEY_REFUSED else None
            fix = "; set api_key or PREFIXROUTE_API_KEY" if endpoint.key_refusal else ""
            complaint = f"the endpoint's models are unknown: {error}{fix}"
        else:
            # It may also have refused to tell its sockets, or to answer the tokenizer check.
            self._must_ask_again |= bool(endpoint.key_refusal)
            endpoint.key_refusal = None
            if not names and endpoint.names:
                return  # An engine always serves something, so this is one odd answer.
            self._must_ask_again |= bool(names) and endpoint.identify(names)
            model = self.match_model(names)
            if model is None and self._models:
                served = ", ".join(name.id for name in names[:5])[:300]
                complaint = f"the endpoint serves {served or 'nothing'}; add that under `models:` to score it"
        if complaint and complaint != self._complaint:
            log.warning(complaint, extra=fields(endpoint=endpoint.address))
        self._complaint = complaint

    async def _learn_sources(self) -> None:
        endpoint = self._endpoint
        try:
            endpoint.rank_set.saw_sources(await endpoint.engine.event_sources(endpoint.target))
            self._sources_unanswered = False
        except EngineError as error:
            self._sources_unanswered = error.status is None

    async def _check_tokenizer(self) -> float:
        endpoint = self._endpoint
        await self._tokenizer_is_due.wait()
        asked = endpoint.starts, endpoint.model
        try:
            await self._tokenizer_check.run(endpoint)
        finally:
            self._tokenizer_is_due.clear()
            self._tokenizer_was_checked.set()
            self._tokenizer_unchecked = asked != (endpoint.starts, endpoint.model)
        return _RETRY_SECONDS

    async def _poll_metrics(self) -> float:
        endpoint = self._endpoint
        if not endpoint.is_up:
            return _RETRY_SECONDS
        try:
            metrics, pause = await endpoint.engine.metrics(endpoint.target), _METRICS_SECONDS
        except EngineError:
            metrics, pause = EngineMetrics({}, None, {}, None, endpoint.ejection == "asleep"), _HEALTH_SECONDS
        if metrics.is_asleep:
            others = [each for each, _ in self._prober.peers(endpoint) if each is not endpoint]
            metrics.is_asleep = self._prober.is_enabled and bool(others)
        endpoint.scraped(metrics, time.monotonic())
        self._was_scraped, self._scrape_passed = True, pause == _METRICS_SECONDS
        if pause == _METRICS_SECONDS and endpoint.open_requests:
            most = self._paced(_BUSY_METRICS_SECONDS, _BUSY_POLLS_PER_SECOND)
            return min(self._paced(pause, _POLLS_PER_SECOND), most)
        return self._paced(pause, _POLLS_PER_SECOND)
