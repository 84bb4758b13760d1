"""The check of `prefixroute doctor` that a prefill engine can hand a prompt to a decode engine."""

import asyncio
import json
import secrets
from collections.abc import Mapping

from extproc import addresses
from extproc.cli.findings import Verdict, failed, judged, passed, skipped
from extproc.config.schema import Config
from extproc.engines.body import Changes, edited
from extproc.engines.calls import EngineError
from extproc.engines.vllm import nixl
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.pipeline.pairing import can_pair
from extproc.pipeline.screening import PREFILLER_HEADERS
from scorer.prompts import Api

_PATH = "/v1/completions"
_PROBE_WORDS = 600
_SECONDS = 120.0
_NO_PAIR_FIX = "give the model a prefill and a decode engine of the same kind, both vLLM or both SGLang"
_TRANSFER_FIX = "run both with the same release and connector, and let them reach each other's transfer ports"


async def check_pairs(config: Config, fleet: Fleet) -> list[Verdict]:
    """Every engine that has a role is tried in at least one pair."""
    if not config.disaggregation:
        return []
    endpoints = [each for each in fleet.endpoints.values() if each.is_up]
    pairs: list[tuple[Endpoint, Endpoint]] = []
    findings = []
    for number, endpoint in enumerate(endpoints):
        if any(endpoint in pair for pair in pairs):
            continue
        possible = [
            (prefiller, decoder)
            for other in endpoints
            for prefiller, decoder in ((endpoint, other), (other, endpoint))
            if prefiller.spec.role != "decode" and decoder.spec.role != "prefill"
            if prefiller.model is decoder.model and prefiller is not decoder and can_pair(decoder, prefiller)
        ]
        if possible:
            pairs.append(possible[number % len(possible)])
        elif endpoint.spec.role == "prefill" or endpoint.needs_prefiller:
            findings.append(failed("pair", f"none for {endpoint.address}", _NO_PAIR_FIX))
    for prefiller, decoder in pairs:
        verdict = await _check_pair(config, fleet, prefiller, decoder)
        found = f"{prefiller.address} to {decoder.address}: {verdict.found}"
        findings.append(verdict._replace(found=found))
    return findings or [skipped("pair", "no engine can prefill for another")]


async def _check_pair(config: Config, fleet: Fleet, prefiller: Endpoint, decoder: Endpoint) -> Verdict:
    words = min(_PROBE_WORDS, prefiller.context_tokens // 2, decoder.context_tokens // 2)
    fields = {"model": decoder.base_name, "prompt": secrets.token_hex(6) + " the" * words, "max_tokens": 1}
    body = json.dumps(fields).encode()
    named = dict.fromkeys(PREFILLER_HEADERS, prefiller.target) if config.disaggregation == "sidecar" else None
    try:
        if decoder.needs_prefiller:
            await (_send(fleet, decoder, body, named) if named else _meet(fleet, prefiller, decoder, body))
            return passed("pair", "the decoder answered from the prefiller's KV")
        # A decoder reports its prefiller's hit. So with a prompt that only the prefiller has, a hit proves
        # that the handshake was made.
        for position in [*range(len(prefiller.ranks)), 0]:
            rank = position if len(prefiller.ranks) > 1 else None
            own = await prefiller.engine.send(prefiller.target, _PATH, fields, _SECONDS, rank)
        for_decoder = body
        if not named:
            answer = await _send(
                fleet, prefiller, _with(body, nixl.prefill_changes(body, Api.COMPLETIONS, {}))
            )
            for_decoder = _with(body, nixl.decoder_fields(answer, {}))
            if _names_itself_wrongly(answer, prefiller):
                fix = "set VLLM_NIXL_SIDE_CHANNEL_HOST on the prefiller to its own address"
                return failed("pair", "the prefiller tells decoders to pull from localhost", fix)
        reader = decoder.engine.usage_reader()
        reader.feed(await _send(fleet, decoder, for_decoder, named))
    except EngineError as error:
        return failed("pair", str(error), _TRANSFER_FIX)
    if not (own and own.cached_tokens and (usage := reader.usage())):
        return skipped("pair", "it answered, but with no cached_tokens to prove the handshake")
    found = f"the decoder reported {usage.cached_tokens} of the prefiller's {own.cached_tokens} cached tokens"
    fix = "start the decoder with the NixlConnector, as a kv_consumer"
    if named:
        fix = "put llm-d's sidecar in front of the decoder"
    return judged("pair", usage.cached_tokens > 0, found, fix)


def _names_itself_wrongly(answer: bytes, prefiller: Endpoint) -> bool:
    host = str(json.loads(answer.decode(errors="replace"))[nixl.FIELD].get("remote_host"))
    return addresses.is_loopback(host) and not addresses.is_loopback(addresses.split(prefiller.target)[0])


async def _meet(fleet: Fleet, prefiller: Endpoint, decoder: Endpoint, body: bytes) -> None:
    engine, ranks = prefiller.engine, len(prefiller.ranks)
    port = await engine.bootstrap_port(prefiller.target, _SECONDS)
    room = engine.room_fields(prefiller.target, port, 0 if ranks > 1 else None, ranks)
    asked = _with(body, {**room, **engine.prefill_changes(body, Api.COMPLETIONS, room)})
    legs = [
        asyncio.create_task(_send(fleet, prefiller, asked)),
        asyncio.create_task(_send(fleet, decoder, _with(body, room))),
    ]
    try:
        await asyncio.gather(*legs)
    finally:
        for leg in legs:
            leg.cancel()


def _with(body: bytes, changes: Changes) -> bytes:
    return edited(body, changes) or body


async def _send(
    fleet: Fleet, endpoint: Endpoint, body: bytes, headers: Mapping[str, str] | None = None
) -> bytes:
    rank = endpoint.engine.rank_headers(0 if len(endpoint.ranks) > 1 else None)
    calls = fleet.connections.calls_for(endpoint.spec.role)
    try:
        return await calls.call(endpoint.target, _PATH, body, _SECONDS, {**rank, **(headers or {})})
    except EngineError as error:
        raise EngineError(f"at {endpoint.address}, {error}") from None
