"""Asks vLLM for a prompt's token ids."""

from collections.abc import Mapping

import msgspec

from extproc.engines.adapter import ChatPrompt
from extproc.engines.calls import EngineCalls, EngineError
from scorer.prompts import Api

_RENDER_PATHS = {
    Api.CHAT: "/v1/chat/completions/render",
    Api.COMPLETIONS: "/v1/completions/render",
    Api.MESSAGES: "/v1/messages/render",
    Api.RESPONSES: "/v1/responses/render",
}
# vLLM answers 403 without --enable-scale-out. Older releases lack some of the routes.
_ROUTE_IS_OFF = (403, 404, 405, 501)


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Rendered(msgspec.Struct):
    token_ids: list[int]


class _Usage(msgspec.Struct):
    prompt_tokens: int


class _ChatAnswer(msgspec.Struct):
    usage: _Usage
    prompt_token_ids: list[int] | None = None


async def tokenize(
    calls: EngineCalls, target: str, query: Mapping[str, object] | bytes, seconds: float
) -> list[int]:
    return (await calls.json(target, "/tokenize", _Tokens, query, seconds)).tokens


async def render(
    calls: EngineCalls, target: str, api: Api, body: bytes, seconds: float
) -> list[list[int]] | None:
    try:
        if api is Api.COMPLETIONS:
            prompts = await calls.json(target, _RENDER_PATHS[api], list[_Rendered], body, seconds)
        else:
            prompts = [await calls.json(target, _RENDER_PATHS[api], _Rendered, body, seconds)]
    except EngineError as error:
        if error.status in _ROUTE_IS_OFF:
            return None
        raise
    return [prompt.token_ids for prompt in prompts]


async def chat_prompt(
    calls: EngineCalls, target: str, body: Mapping[str, object], seconds: float
) -> ChatPrompt:
    asked = {**body, "return_token_ids": True}
    answer = await calls.json(target, "/v1/chat/completions", _ChatAnswer, asked, seconds)
    return ChatPrompt(answer.usage.prompt_tokens, answer.prompt_token_ids)
