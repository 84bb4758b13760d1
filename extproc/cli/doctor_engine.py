"""The checks of `prefixroute doctor` on what one engine answers: its token ids, its load and its cache."""

import json
import secrets
from collections.abc import Iterator

from extproc.cli.findings import Verdict, failed, judged, passed, skipped
from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.tokenizer_check import TokenizerCheck, mismatches
from extproc.pipeline.read import Reader
from scorer import Request
from scorer.prompts import Model
from scorer.prompts.mismatch import explain_mismatch
from scorer.prompts.probes import PROBE_NAMES, TOOL_CHATS
from scorer.prompts.settings import Json

_CHAT_PATH = "/v1/chat/completions"
_NO_TOKENIZER = "the model has `tokenize: none`"
_PROBE_WORDS = 300
_NO_HIT_FIX = "turn on the engine's prefix cache; without one, routing cannot save any work"


def check_probes(endpoint: Endpoint, model: Model) -> Iterator[Verdict]:
    """Reports on the probes that the router sent when it first reached the engine."""
    differing, probes = mismatches(endpoint, model), model.probes()
    for name in PROBE_NAMES:
        check = f"tokens: {name.replace('_', '-')}"
        if name in differing:
            yield failed(check, f"ids differ {differing[name].place}", differing[name].fix)
        elif model.settings.tokenize == "engine":
            yield skipped(check, "the engine tokenizes for this model")
        elif model.settings.tokenize == "none":
            yield skipped(check, _NO_TOKENIZER)
        elif name not in probes:
            yield skipped(check, "the model has no chat template, or it refuses such a chat")
        elif name in endpoint.probe_answers:
            yield passed(check, f"{len(endpoint.probe_answers[name])} ids are equal")
        else:
            yield skipped(check, "the engine did not tokenize the probe")


async def check_chat(endpoint: Endpoint, model: Model, reader: Reader, seconds: float) -> Verdict:
    """Sends the fullest chat that the engine takes, and compares the prompt that it reports with ours."""
    if model.settings.tokenize == "none":
        return skipped("chat", _NO_TOKENIZER)
    refusal = None
    for chat in TOOL_CHATS:
        options = endpoint.engine.tool_options if "tools" in chat else {}
        body = {"model": endpoint.base_name, "max_tokens": 1, **chat, **options}
        read = await reader.read_at_leisure(_CHAT_PATH, json.dumps(body).encode(), seconds, endpoint=endpoint)
        request = as_read_by(endpoint, read.tokens)
        try:
            count, ids = await endpoint.engine.chat_prompt(endpoint.target, body, seconds)
        except EngineError as error:
            if error.status == 404:
                return skipped("chat", "the engine serves no chats")
            refusal = error if request or error.status is None else refusal
            if error.status is None:
                break
            continue
        if request is None:
            problem = f"the engine takes a chat that we cannot score: {read.problem}"
            return failed(
                "chat", problem, "set `chat_template` or `tokenizer_mode`; else set `tokenize: engine`"
            )
        ours = request.prompts[0].tokens.tolist()
        found = f"{_described(chat)}: predicted {len(ours)} prompt tokens, got {count}"
        if len(ours) == count and ids in (None, ours):
            return passed("chat", found)
        if not endpoint.expects_events and not endpoint.counters.batches:
            return passed("chat", f"{found}; estimates need no equal ids")
        place, fix = explain_mismatch(model, "chat", ours, ids or [], mismatches(endpoint, model))
        return failed("chat", f"{found}; {place}" if ids else found, fix)
    if refusal is None:
        return skipped("chat", "neither we nor the engine can render a chat for this model")
    return failed("chat", str(refusal), "see the engine's log for why it refuses a plain chat")


def check_token_ids(endpoint: Endpoint, check: TokenizerCheck) -> Verdict:
    """It fails only where `send_token_ids` is on, and the engine's flags keep it from taking the ids."""
    why, fix = check.proof_for(endpoint), endpoint.engine.fixes.no_token_ids
    if not isinstance(why, str):
        return passed(
            "send_token_ids", "it takes our ids" + ", but the setting is off" * (not check.sends_ids)
        )
    if why == "template":
        return skipped("send_token_ids", "the chat template may print the time, so it gets no ids")
    if why != "not_taken":
        return skipped("send_token_ids", "it gets no ids until it passes every token check")
    if fix and check.sends_ids:
        return failed("send_token_ids", "it does not take a chat's ids", fix)
    return skipped("send_token_ids", "it does not take a chat's ids" + f"; {fix}" * bool(fix))


def as_read_by(endpoint: Endpoint, request: Request | None) -> Request | None:
    """In a mixed pool, a request has other token ids for each kind of engine."""
    readings = request.by_mask(1 << endpoint.holders[0].slot) if request else ()
    return next((reading for _, reading in readings), None)


def _described(chat: Json) -> str:
    parts = ["a system prompt"] * (chat["messages"][0]["role"] == "system") + ["tools"] * ("tools" in chat)
    return f"with {' and '.join(parts)}" if parts else "one question"


async def check_load(endpoint: Endpoint) -> Verdict:
    """The router also works with no reports, by counting its own requests."""
    engine = endpoint.engine
    try:
        metrics = await engine.metrics(endpoint.target)
    except EngineError as error:
        return skipped("load", f"{error}; {engine.fixes.no_load}")
    if not metrics.reports:
        return skipped("load", f"none in its metrics; {engine.fixes.no_load}")
    tokens = sum(report.kv_capacity_tokens or 0 for report in metrics.reports.values())
    found = f"reported, with a cache of {tokens} tokens" if tokens else "reported, but not its cache size"
    if metrics.totals is None and engine.fixes.no_totals:
        found += f"; {engine.fixes.no_totals}"
    return passed("load", found)


async def check_cache(endpoint: Endpoint, position: int | None, seconds: float) -> Verdict:
    """Sends a new prompt twice. Estimates are of use only if the second one hits."""
    engine = endpoint.engine
    prompt = secrets.token_hex(6) + " the" * min(_PROBE_WORDS, endpoint.context_tokens // 2)
    body = {"model": endpoint.base_name, "prompt": prompt, "max_tokens": 1}
    try:
        for _ in range(2):
            usage = await engine.send(endpoint.target, "/v1/completions", body, seconds, position)
    except EngineError as error:
        if error.status == 404:
            return skipped("cache", "the engine serves no completions")
        return failed("probe", str(error), "see the engine's log for why it refuses a plain completion")
    if usage is None:
        return skipped("cache", f"no audit can correct the estimates; {engine.fixes.no_cached_tokens}")
    found = f"a repeated prompt hit {usage.cached_tokens} of {usage.prompt_tokens} tokens"
    return judged("cache", usage.cached_tokens > 0, found, _NO_HIT_FIX)
