"""The checks of `prefixroute doctor` that compare our token ids with an engine's."""

import json
from collections.abc import Iterator

from extproc.cli.findings import Verdict, failed, passed, skipped
from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.tokenizer_check import mismatches
from extproc.routing.prepare import Preparer
from extproc.routing.request import RequestHead
from scorer.prompts import Model
from scorer.prompts.mismatch import explain_mismatch
from scorer.prompts.probes import PROBE_NAMES, TOOL_CHATS
from scorer.prompts.settings import Json

_CHAT_PATH = "/v1/chat/completions"


def check_probes(endpoint: Endpoint, model: Model) -> Iterator[Verdict]:
    """Reports on the probes that the router sent when it first reached the engine."""
    differing, probes = mismatches(endpoint, model), model.probes()
    for name in PROBE_NAMES:
        check = f"tokens: {name.replace('_', '-')}"
        if name in differing:
            yield failed(check, f"ids differ {differing[name].place}", differing[name].fix)
        elif model.settings.tokenize == "engine":
            yield skipped(check, "the engine tokenizes for this model")
        elif name not in probes:
            yield skipped(check, "the model has no chat template, or it refuses such a chat")
        elif name in endpoint.probe_answers:
            yield passed(check, f"{len(endpoint.probe_answers[name])} ids are equal")
        else:
            yield skipped(check, "the engine did not tokenize the probe")


async def check_chat(endpoint: Endpoint, model: Model, preparer: Preparer, seconds: float) -> Verdict:
    """Sends the fullest chat that the engine takes, and compares the prompt that it reports with ours."""
    refusal = None
    for chat in TOOL_CHATS:
        # With this choice, the engine needs no tool parser, and its prompt still lists the tools.
        options = {"tool_choice": "none"} if "tools" in chat else {}
        body = {"model": endpoint.base_name, "max_tokens": 1, **chat, **options}
        prepared = await preparer.prepare(RequestHead(_CHAT_PATH), json.dumps(body).encode(), seconds)
        try:
            count, ids = await endpoint.engine.chat_prompt(endpoint.target, body, seconds)
        except EngineError as error:
            if error.status == 404:
                return skipped("chat", "the engine serves no chats")
            refusal = error if prepared.request or error.status is None else refusal
            if error.status is None:
                break
            continue
        if prepared.request is None:
            problem = f"the engine takes a chat that we cannot score: {prepared.problem}"
            return failed(
                "chat", problem, "set `chat_template` or `tokenizer_mode`; else set `tokenize: engine`"
            )
        ours = prepared.request.prompts[0].tokens.tolist()
        found = f"{_described(chat)}: predicted {len(ours)} prompt tokens, got {count}"
        if len(ours) == count and ids in (None, ours):
            return passed("chat", found)
        place, fix = explain_mismatch(model, "chat", ours, ids or [], mismatches(endpoint, model))
        return failed("chat", f"{found}; {place}" if ids else found, fix)
    if refusal is None:
        return skipped("chat", "neither we nor the engine can render a chat for this model")
    return failed("chat", str(refusal), "see the engine's log for why it refuses a plain chat")


def _described(chat: Json) -> str:
    parts = ["a system prompt"] * (chat["messages"][0]["role"] == "system") + ["tools"] * ("tools" in chat)
    return f"with {' and '.join(parts)}" if parts else "one question"
