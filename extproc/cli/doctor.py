"""`prefixroute doctor`: runs the router's own parts against each endpoint, and names each fault's fix."""

import asyncio
import json
import logging
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import uvloop

from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSet
from extproc.discovery.sources import open_sources
from extproc.engines.calls import EngineError
from extproc.events.replay import ReplaySilent, replay
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet, load_models
from extproc.fleet.ranks import Rank
from extproc.fleet.tokenizer_check import TOKENIZER_FIX, differing_probes
from extproc.logs import log
from extproc.routing.prepare import Preparer
from extproc.routing.request import RequestHead
from scorer import Request, cached_tokens
from scorer.prompts import Model

_EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", """
    """"replay_endpoint": "tcp://*:5558"}'"""
)
_EVENT_WAIT_SECONDS = 3.0
_PROBE_SECONDS = 120.0
_PROBE_BLOCKS = 3
_AT_ONCE = 16


@dataclass(frozen=True)
class Finding:
    endpoint: str
    check: str
    result: str
    found: str
    fix: str | None = None
    """Set for a failure."""


_Outcome = tuple[str, str, str, str | None]


def _judge(check: str, passed: bool, found: str, fix: str) -> _Outcome:
    return (check, "ok", found, None) if passed else (check, "FAIL", found, fix)


def examine(config: Config) -> list[Finding]:
    log.setLevel(logging.CRITICAL)
    return uvloop.run(_examine(config, load_models(config)))


async def _examine(config: Config, models: Mapping[str, Model]) -> list[Finding]:
    fleet = Fleet(config, models)
    endpoint_set = EndpointSet(config, fleet.sync)
    preparer = Preparer(fleet)
    tasks = []
    at_once = asyncio.Semaphore(_AT_ONCE)

    async def findings(endpoint: Endpoint) -> list[Finding]:
        async with at_once:
            checks = _Examination(fleet, preparer, endpoint).checks()
            return [Finding(endpoint.address, *outcome) async for outcome in checks]

    try:
        await endpoint_set.refresh()
        fleet.listen()
        tasks = [asyncio.create_task(job) for job in await open_sources(config, endpoint_set)]
        with suppress(TimeoutError):
            await asyncio.wait_for(endpoint_set.complete.wait(), 15)
        await fleet.warm_up()
        if not fleet.endpoints:
            return [Finding("-", "endpoints", "FAIL", "none found", "check `endpoints` and `discovery`")]
        found = await asyncio.gather(*map(findings, list(fleet.endpoints.values())))
        served = {endpoint.model for endpoint in fleet.endpoints.values()}
        return [finding for each in found for finding in each] + [
            Finding(
                "-",
                "model",
                "FAIL",
                f"no endpoint serves {model.name}",
                "start vLLM with --served-model-name",
            )
            for model in dict.fromkeys(models.values())
            if model not in served
        ]
    finally:
        for task in tasks:
            task.cancel()
        preparer.close()
        await fleet.close()


@dataclass
class _Examination:
    fleet: Fleet
    preparer: Preparer
    endpoint: Endpoint

    async def checks(self) -> AsyncIterator[_Outcome]:
        endpoint, api = self.endpoint, self.endpoint.engine
        try:
            await api.check_health(endpoint.target)
        except EngineError as error:
            yield "reachable", "FAIL", str(error), "start vLLM, with --host 0.0.0.0 and this --port"
            return
        yield "reachable", "ok", "/health answers", None
        try:
            names = await api.names(endpoint.target)
        except EngineError as error:
            yield "model", "FAIL", str(error), "set api_key or PREFIXROUTE_API_KEY to vLLM's --api-key"
            return
        model = endpoint.model
        yield _judge(
            "model",
            any(name.id in self.fleet.models for name in names),
            "serves " + ", ".join(name.id for name in names[:3]),
            "start vLLM with --served-model-name as under `models:`, or add its name there",
        )
        if model is None:
            return
        if model.settings.tokenize == "local":
            differing = differing_probes(endpoint, model)
            for name in model.probes():
                check = f"tokens: {name.replace('_', '-')}"
                if name in endpoint.probe_answers:
                    found = "ids differ" if name in differing else "ids are equal"
                    yield _judge(check, name not in differing, found, TOKENIZER_FIX)
                else:
                    yield check, "skipped", "/tokenize gave no answer to compare", None
        for number, rank in list(endpoint.ranks.items()):
            async for check, *rest in self._check_rank(rank, model):
                yield check + (f" (rank {number})" if len(endpoint.ranks) > 1 else ""), *rest  # type: ignore[misc]

    async def _check_rank(self, rank: Rank, model: Model) -> AsyncIterator[_Outcome]:
        try:
            path, body, request = await self._probe(model)
            events_before = self.endpoint.counters.events["stored"]
            try:
                await self._send(rank, path, body)
            except EngineError as error:
                if error.status != 404:
                    raise
                path, body = "/v1/embeddings", {"model": body["model"], "input": body["prompt"]}
                await self._send(rank, path, body)
            predicted = await self._await_events(rank, request)
            arrived = self.endpoint.counters.events["stored"] > events_before
            yield _judge(
                "events",
                arrived,
                f"blocks of {rank.holder.block_size}"
                if arrived
                else f"none from {rank.source.events or 'anywhere'}",
                f"start vLLM with --enable-prefix-caching {_EVENTS_FLAG}; before 0.31 also set `events`; "
                "if its endpoint is a plain host and port, set `events_listen`",
            )
            yield await self._check_replay(rank)
            if not arrived:
                return
            usage = await self._send(rank, path, body)
        except EngineError as error:
            yield "probe", "FAIL", str(error), "see the engine's log for why it refuses a plain completion"
            return
        if path == "/v1/embeddings":
            yield _judge(
                "prediction", predicted > 0, f"{predicted} tokens; embeddings report none", TOKENIZER_FIX
            )
        elif usage is None:
            yield (
                "prediction",
                "FAIL",
                "no cached_tokens in usage",
                "start vLLM with --enable-prompt-tokens-details",
            )
        else:
            yield _judge(
                "prediction",
                predicted > 0 and usage == (request.prompt_tokens, predicted),
                f"predicted {predicted} of {request.prompt_tokens} tokens, got {usage[1]} of {usage[0]}",
                "fix any failed token check; else see the limits in docs/exactness.md",
            )

    async def _probe(self, model: Model) -> tuple[str, dict[str, Any], Request]:
        """A prompt of a few blocks that no engine has seen."""
        block_size = None
        with suppress(EngineError):
            block_size = (await self.endpoint.engine.metrics(self.endpoint.target)).block_size
        wanted = min(_PROBE_BLOCKS * (block_size or 256) + 8, (model.max_model_len or 1 << 30) * 3 // 4)
        path, nonce, words = "/v1/completions", secrets.token_hex(6), 1
        while True:
            prompt = nonce + " the" * words
            body = {"model": self.endpoint.base_name, "prompt": prompt, "max_tokens": 1, "temperature": 0}
            prepared = await self.preparer.prepare(
                RequestHead(path), json.dumps(body).encode(), _PROBE_SECONDS
            )
            if prepared.request is None:
                raise EngineError(f"the probe cannot be tokenized: {prepared.problem}")
            missing = wanted - prepared.request.prompt_tokens
            if missing <= 0 or words > wanted:
                return path, body, prepared.request
            words += max(missing // 4, 1)

    async def _send(self, rank: Rank, path: str, body: dict[str, Any]) -> tuple[int, int] | None:
        position = self.endpoint.rank_position(rank.holder)
        return await self.endpoint.engine.send(self.endpoint.target, path, body, _PROBE_SECONDS, position)

    async def _await_events(self, rank: Rank, request: Request) -> int:
        """The prediction, once it covers the whole probe or the wait is over."""
        holder = rank.holder
        for _ in range(int(_EVENT_WAIT_SECONDS / 0.05)):
            await asyncio.sleep(0.05)
            predicted = cached_tokens(self.fleet.router.index, request, [holder])[holder]
            if predicted and request.prompt_tokens - predicted <= holder.block_size:
                break
        return predicted

    async def _check_replay(self, rank: Rank) -> _Outcome:
        url = rank.source.replay
        if url is None:
            return (
                "replay",
                "skipped",
                'none set; "replay_endpoint" in --kv-events-config heals lost events',
                None,
            )
        try:
            async with aclosing(
                replay(self.fleet.sockets.context, self.endpoint.engine.events, url, 0)
            ) as batches:
                await anext(batches, None)
        except ReplaySilent:
            return (
                "replay",
                "FAIL",
                f"{url} does not answer",
                f"start vLLM with {_EVENTS_FLAG}, or correct `replay`",
            )
        return "replay", "ok", f"{url} answers", None
