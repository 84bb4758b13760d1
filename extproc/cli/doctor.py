"""`prefixroute doctor`: runs the router's own parts against each endpoint, and names each fault's fix."""

import asyncio
import json
import logging
import secrets
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass

import uvloop

from extproc.cli.doctor_engine import (
    as_read_by,
    check_cache,
    check_chat,
    check_load,
    check_probes,
    check_token_ids,
)
from extproc.cli.doctor_pairs import check_pairs
from extproc.cli.doctor_router import Heard, RunningRouter, find_router, without_own_listeners
from extproc.cli.findings import Verdict, failed, judged, passed, skipped
from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSet
from extproc.discovery.sources import open_sources
from extproc.engines.adapter import Usage
from extproc.engines.calls import EngineError
from extproc.engines.kinds import DEFAULT_KIND
from extproc.errors import ConfigError
from extproc.events.subscription import ReplaySilent, replay
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet, load_models
from extproc.fleet.ranks import Rank
from extproc.logs import log
from extproc.pipeline.read import Reader
from scorer import Candidates, Request, cached_tokens
from scorer.prompts import Model
from scorer.prompts.settings import Json

_EVENT_WAIT_SECONDS = 3.0
_PROBE_SECONDS = 120.0
_PROBE_BLOCKS = 3
# A hybrid model can hit in blocks this long, though its metrics give a smaller size.
_LEAST_PROBE_BLOCK = 256
_AT_ONCE = 16
_DROPS_BLOCK = "it computes a hit's last block again, as with EAGLE or MTP, which audits teach the router"
_EMBEDDINGS_FIX = (
    "set `expect_events: false`, since most embedding models cannot cache a prefix; "
    "one with causal attention and last-token pooling can, and needs --kv-events-config"
)
_PREDICTION_FIX = "fix any failed token check; else see the limits in docs/exactness.md"


class _CannotListen(ConfigError):
    pass


def examine(config: Config, admin: str | None = None) -> list[Verdict]:
    """`admin` is the admin port of a running router, where it is not the config's."""
    log.setLevel(logging.CRITICAL)
    models, router = load_models(config), find_router(config, admin)
    if isinstance(router, RunningRouter):
        return uvloop.run(_examine(config, models, router, may_listen=False))
    try:
        return uvloop.run(_examine(config, models))
    except _CannotListen as error:
        if router is None:
            raise
        fix = f"if a router has the socket, give its admin port with --admin. We tried: {router}"
        findings = uvloop.run(_examine(config, models, may_listen=False))
        return [*findings, failed("events_listen", str(error), fix)]


async def _examine(
    config: Config, models: Mapping[str, Model], router: RunningRouter | None = None, may_listen: bool = True
) -> list[Verdict]:
    if not may_listen:
        config = without_own_listeners(config)
    fleet = Fleet(config, models)
    endpoint_set = EndpointSet(config, fleet.sync)
    reader = Reader(config, fleet)
    tasks = []
    at_once = asyncio.Semaphore(_AT_ONCE)

    async def findings(endpoint: Endpoint) -> list[Verdict]:
        async with at_once:
            checks = _Examination(fleet, reader, endpoint, router, may_listen).checks()
            return [verdict._replace(endpoint=endpoint.address) async for verdict in checks]

    try:
        await endpoint_set.refresh()
        try:
            if may_listen:
                fleet.listen()
        except ConfigError as error:
            raise _CannotListen(str(error)) from None
        tasks = [
            asyncio.create_task(job)
            for job in await open_sources(config, endpoint_set, fleet.set_cluster_rewrites)
        ]
        with suppress(TimeoutError):
            await asyncio.wait_for(endpoint_set.complete.wait(), 15)
        await fleet.warm_up()
        if not fleet.endpoints:
            return [failed("endpoints", "none found", "check `endpoints` and `discovery`")]
        found = await asyncio.gather(*map(findings, list(fleet.endpoints.values())))
        found.append(await check_pairs(config, fleet))
        fix = "correct the name under `rewrites`, or start an engine with it"
        found.append([failed("rewrites", each, fix) for each in fleet.catalog.unserved_targets()])
        served = {endpoint.model for endpoint in fleet.endpoints.values()}
        return [finding for each in found for finding in each] + [
            failed("model", f"no endpoint serves {model.name}", fleet.engine.fixes.model_name)
            for model in dict.fromkeys(models.values())
            if model not in served
        ]
    finally:
        for task in tasks:
            task.cancel()
        reader.close()
        await fleet.close()


@dataclass
class _Examination:
    """The checks of one endpoint. It stops at a failure that the later checks depend on."""

    fleet: Fleet
    reader: Reader
    endpoint: Endpoint
    router: RunningRouter | None
    may_listen: bool

    async def checks(self) -> AsyncIterator[Verdict]:
        endpoint, engine = self.endpoint, self.endpoint.engine
        if endpoint.spec.target is None:
            yield failed(
                "reachable", "its name does not resolve", "correct it, or run this where DNS knows it"
            )
            return
        try:
            await engine.check_health(endpoint.target)
        except EngineError as error:
            yield failed("reachable", str(error), engine.fixes.unreachable)
            return
        yield passed("reachable", "the health check answers")
        try:
            names = await engine.names(endpoint.target)
        except EngineError as error:
            yield failed("model", str(error), engine.fixes.api_key)
            return
        if engine.kind != DEFAULT_KIND:
            yield passed("engine", f"{engine.kind}, checked at {engine.health_path}")
            yield await check_load(endpoint)
        model = endpoint.reader
        found = "serves " + ", ".join(name.id for name in names[:3])
        if model is not None:
            found += f"; prompt format: {model.format}"
        yield judged(
            "model", any(name.id in self.fleet.models for name in names), found, engine.fixes.model_name
        )
        if model is None:
            return
        for verdict in check_probes(endpoint, model):
            yield verdict
        yield await check_chat(endpoint, model, self.reader, _PROBE_SECONDS)
        yield check_token_ids(endpoint, self.fleet.tokenizer_check)
        for number, rank in list(endpoint.ranks.items()):
            suffix = f" (rank {number})" if len(endpoint.ranks) > 1 else ""
            async for verdict in self._check_rank(rank, model):
                yield verdict._replace(check=verdict.check + suffix)

    async def _check_rank(self, rank: Rank, model: Model) -> AsyncIterator[Verdict]:
        """Sends a new prompt twice. The first must cause events, and the second must hit as predicted."""
        endpoint, fixes = self.endpoint, self.endpoint.engine.fixes
        if not endpoint.engine.caches_alone(endpoint.spec.role):
            yield skipped("cache", "it caches only the prompts that it serves as one of a pair")
            if endpoint.expects_events:
                yield await self._check_replay(rank)
            return
        is_estimated = not (endpoint.expects_events or rank.stream.is_connected)
        if is_estimated or model.settings.tokenize == "none":
            why = "none are expected" if is_estimated else "they are of no use without a tokenizer"
            yield skipped("events", f"{why}, so the router estimates")
            yield await check_cache(endpoint, endpoint.rank_position(rank.holder), _PROBE_SECONDS)
            return
        sends_elsewhere = not self.may_listen and rank.socket is None
        router = self.router if sends_elsewhere else None
        if sends_elsewhere and router is None:
            yield skipped("events", "they go to `events_listen`")
            yield await self._check_replay(rank)
            yield skipped("prediction", "it needs events")
            return
        try:
            path, body, request = await self._probe(model)
            # Where a model has only windows, its events are read with the help of the booked prompt.
            picker, now = self.fleet.router, time.monotonic()
            picker.release(picker.book(picker.decide(request, Candidates([rank.holder]), now), now))
            events_before = self.endpoint.counters.events["stored"]
            try:
                await self._send(rank, path, body)
            except EngineError as error:
                if error.status != 404:
                    raise
                path, body = "/v1/embeddings", {"model": body["model"], "input": body["prompt"]}
                await self._send(rank, path, body)
            predicted, block_size = await self._await_events(rank, router, path, body, request)
            arrived = predicted > 0 if router else self.endpoint.counters.events["stored"] > events_before
            if arrived:
                yield passed(
                    "events", f"blocks of {block_size}" + ", heard by the running router" * bool(router)
                )
            elif path == "/v1/embeddings" and not endpoint.expects_events:
                yield skipped("events", "none came, and none are expected")
            elif path == "/v1/embeddings":
                yield failed("events", "none came for an embedding", _EMBEDDINGS_FIX)
            elif router:
                yield failed("events", "the running router heard none for the probe", fixes.no_events)
            else:
                fix = self.endpoint.rank_set.problem or fixes.no_events
                yield failed("events", f"none from {rank.source.events or 'anywhere'}", fix)
            yield await self._check_replay(rank)
            if not arrived:
                yield skipped("prediction", "it needs events")
                return
            usage = await self._send(rank, path, body)
        except ConfigError as error:
            yield failed("events", str(error), "give the config and the --admin of the running router")
            return
        except EngineError as error:
            yield failed("probe", str(error), "see the engine's log for why it refuses a plain completion")
            return
        if path == "/v1/embeddings":
            yield judged(
                "prediction", predicted > 0, f"{predicted} tokens; embeddings report none", _PREDICTION_FIX
            )
        elif usage is None:
            yield failed("prediction", "no cached_tokens in usage", fixes.no_cached_tokens)
        else:
            is_exact = predicted > 0 and usage == (request.prompt_tokens, predicted)
            found = f"predicted {predicted} of {request.prompt_tokens} tokens, got {usage[1]} of {usage[0]}"
            if usage[1] and usage == (request.prompt_tokens, predicted - block_size):
                yield passed("prediction", f"{found}; {_DROPS_BLOCK}")
            else:
                yield judged("prediction", is_exact, found, _PREDICTION_FIX)
        if rank.holder.offload_needs_tokens:
            yield failed(
                "offload", "its chunks come without tokens, and earn no credit", fixes.no_offload_tokens
            )

    async def _probe(self, model: Model) -> tuple[str, Json, Request]:
        """Makes a prompt of a few blocks that no engine has seen."""
        block_size, lengths = None, [min(model.max_model_len or sys.maxsize, self.endpoint.context_tokens)]
        with suppress(EngineError):
            metrics = await self.endpoint.engine.metrics(self.endpoint.target)
            block_size = metrics.block_size
            lengths += filter(None, (report.kv_capacity_tokens for report in metrics.reports.values()))
        wanted = min(_PROBE_BLOCKS * max(block_size or 0, _LEAST_PROBE_BLOCK) + 8, min(lengths) * 3 // 4)
        path, nonce, words = "/v1/completions", secrets.token_hex(6), 1
        while True:
            prompt = nonce + " the" * words
            body = {"model": self.endpoint.base_name, "prompt": prompt, "max_tokens": 1, "temperature": 0}
            read = await self.reader.read_at_leisure(
                path, json.dumps(body).encode(), _PROBE_SECONDS, endpoint=self.endpoint
            )
            if (request := as_read_by(self.endpoint, read.tokens)) is None:
                raise EngineError(f"the probe cannot be tokenized: {read.problem}")
            missing = wanted - request.prompt_tokens
            if missing <= 0 or words > wanted:
                return path, body, request
            words += max(missing // 4, 1)

    async def _send(self, rank: Rank, path: str, body: Json) -> Usage | None:
        position = self.endpoint.rank_position(rank.holder)
        return await self.endpoint.engine.send(self.endpoint.target, path, body, _PROBE_SECONDS, position)

    async def _await_events(
        self, rank: Rank, router: RunningRouter | None, path: str, body: Json, request: Request
    ) -> Heard:
        """Returns the prediction, once it covers the whole probe or the wait is over."""
        holder, endpoint = rank.holder, self.endpoint
        pause = 0.25 if router else 0.05
        for _ in range(int(_EVENT_WAIT_SECONDS / pause)):
            await asyncio.sleep(pause)
            if router:
                heard = await router.heard(endpoint.address, endpoint.rank_position(holder), path, body)
            else:
                heard = Heard(
                    cached_tokens(self.fleet.router.index, request, [holder])[holder], holder.block_size
                )
            if heard.cached_tokens and request.prompt_tokens - heard.cached_tokens <= heard.block_size:
                break
        return heard

    async def _check_replay(self, rank: Rank) -> Verdict:
        engine, url = self.endpoint.engine, rank.source.replay
        if url is None:
            return skipped("replay", f"none set; {engine.fixes.no_replay}")
        try:
            async with aclosing(replay(self.fleet.sockets.context, url, 0)) as batches:
                await anext(batches, None)
        except ReplaySilent:
            return failed("replay", f"{url} does not answer", engine.fixes.silent_replay)
        return passed("replay", f"{url} answers")
