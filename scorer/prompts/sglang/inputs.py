"""The prompts of a body, for each of SGLang's routes: each is a chat, a text or token ids."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, convert

from scorer.prompts.apis.body import Api, Body
from scorer.prompts.apis.inputs import Input, check_count, prompts_of, token_ids
from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import count_media
from scorer.prompts.settings import Json
from scorer.prompts.sglang.anthropic import messages_as_chat
from scorer.prompts.sglang.choice import is_multimodal
from scorer.prompts.sglang.options import SglangFields, SglangRequest, engine_only, one_for_all, request_of
from scorer.prompts.sglang.renderer import SglangRenderer
from scorer.prompts.sglang.responses import responses_as_chat
from scorer.request import Reason, Unscorable

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max")
# What bears on a chat's prompt, in any format.
_CHAT_FIELDS = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "continue_final_message"),
    *("chat_template_kwargs", "reasoning_effort", "reasoning", "thinking", "task"),
)
_WITH_USAGE = {"stream_options": {"include_usage": True}}  # The other routes' streams always end with it.
_NOT_ONLY_TEXT = (
    *("image_data", "video_data", "audio_data", "input_embeds"),
    *("positional_embed_overrides", "bidir_prefix_len", "embed_overrides"),
)


class _ChatFields(SglangFields, kw_only=True):
    messages: Annotated[list[Any], Meta(min_length=1)]
    tools: list[Any] | None = None
    tool_choice: Any = None
    response_format: Json | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | float | None = None
    reasoning: Any = None
    thinking: Any = None
    input_ids: list[Any] | None = None


class _CompletionFields(SglangFields, kw_only=True):
    prompt: Any
    echo: bool = False
    logprobs: int | None = None


def inputs_of(
    body: Body, renderer: SglangRenderer, server_flags: Mapping[str, Any], budget: Budget
) -> tuple[SglangRequest, Sequence[Input]]:
    if body.api is Api.TOKENS:
        raise Unscorable(Reason.UNKNOWN_PATH, "only vLLM serves /inference/v1/generate")
    fields = body.fields
    if body.api is Api.COMPLETIONS:
        completion = convert({"max_tokens": 16} | fields, _CompletionFields, strict=False)
        limit = 0 if completion.echo and completion.logprobs else None
        request = request_of(completion, body.model, cache_limit=limit)
        return request, _prompts(completion.prompt)
    if body.api in (Api.GENERATE, Api.EMBEDDINGS):
        if any(fields.get(key) is not None for key in _NOT_ONLY_TEXT):
            raise engine_only("a prompt that is more than text")
        return _generation(fields) if body.api is Api.GENERATE else _embedding(body)
    sees_images = is_multimodal(renderer.config, server_flags)
    if body.api is Api.MESSAGES:
        parser = (server_flags["reasoning_parser"] or "") if "reasoning_parser" in server_flags else None
        shared = _only(fields, "cache_salt", "max_tokens", "stream")
        fields = shared | _WITH_USAGE | messages_as_chat(fields, renderer, parser, budget)
    elif body.api is Api.RESPONSES:
        shared = _only(fields, "cache_salt", "extra_key", "session_id", "stream")
        shared["max_tokens"] = fields.get("max_output_tokens")
        fields = shared | _WITH_USAGE | responses_as_chat(fields, renderer, sees_images, budget)
    chat = convert(fields, _ChatFields, strict=False)
    check_count(chat.messages, "messages")
    effort, kwargs = _effort_and_kwargs(chat)
    request = request_of(
        chat,
        body.model,
        messages=chat.messages,
        tools=chat.tools,
        tool_choice=chat.tool_choice,
        response_format=chat.response_format,
        continue_final_message=chat.continue_final_message,
        chat_template_kwargs=kwargs,
        reasoning_effort=effort,
        add_special_tokens=sees_images or renderer.adds_special_tokens,
        chat_body=fields,
        adapter_in_name=body.api is not Api.RESPONSES,
    )
    return request, (request if chat.input_ids is None else token_ids(chat.input_ids),)


def tokenize_query(prompt: Input) -> Json:
    """What to POST to /tokenize, less `model`. That route renders a chat as the chat route does."""
    if not isinstance(prompt, SglangRequest):
        return {"prompt": prompt}
    if any(map(count_media, prompt.messages)):
        raise engine_only("a prompt with images, audio or video")
    return _only(prompt.chat_body or {}, *_CHAT_FIELDS)


def _only(fields: Json, *keys: str) -> Json:
    return {key: fields[key] for key in keys if fields.get(key) is not None}


def _prompts(given: Any) -> Sequence[Input]:
    if isinstance(given, list) and given and isinstance(given[0], dict):
        raise engine_only("a prompt that is more than text")
    return prompts_of(given)


def _generation(fields: Json) -> tuple[SglangRequest, Sequence[Input]]:
    if (fields.get("session_params") or {}).get("id"):
        raise Unscorable(Reason.SERVER_STATE, "session_params names history that only one engine holds")
    sampling = fields.get("sampling_params") or {}
    sampling = sampling[0] if isinstance(sampling, list) else sampling
    shared = _only(fields, "cache_salt", "extra_key", "lora_path", "session_id", "stream")
    shared |= {"n": sampling.get("n", 1), "max_tokens": sampling.get("max_new_tokens", 128)}
    limit = None
    if one_for_all(fields.get("return_logprob"), "return_logprob"):
        start = convert(one_for_all(fields.get("logprob_start_len"), "logprob_start_len"), int | None)
        limit = start if start is not None and start >= 0 else None
    options = convert(shared | _WITH_USAGE, SglangFields, strict=False)
    request = request_of(options, None, cache_limit=limit)
    given = fields.get("input_ids")
    return request, _prompts(fields.get("text") if given is None else given)


def _embedding(body: Body) -> tuple[SglangRequest, Sequence[Input]]:
    shared = convert(_only(body.fields, "lora_path"), SglangFields)
    return request_of(shared, body.model, max_tokens=0), _prompts(body.fields["input"])


def _effort_and_kwargs(chat: _ChatFields) -> tuple[str | float | None, Json | None]:
    """Three fields can set the effort and switch thinking. `thinking` wins, and then `reasoning`."""
    effort, thinks = chat.reasoning_effort, None
    if isinstance(reasoning := chat.reasoning, dict):
        effort = _first(reasoning.get("effort"), reasoning.get("reasoning_effort"), effort)
        enabled = _first(reasoning.get("enabled"), reasoning.get("enable"))
        if isinstance(enabled, str):
            enabled = enabled.strip().lower() in ("1", "true", "yes", "y", "on")
        thinks = True if enabled else None
    thinking = chat.thinking if isinstance(chat.thinking, dict) else {}
    if (effort := _first(thinking.get("effort"), effort)) is not None:
        effort = "none" if effort == "off" else effort if effort in _EFFORTS else float(effort)
        thinks = effort != "none"
    if thinking.get("type") is not None:
        thinks = thinking["type"] != "disabled"
    elif thinks is None and isinstance(chat.thinking, dict):
        thinks = True
    if thinks is None:
        return effort, chat.chat_template_kwargs
    return effort, {"thinking": thinks, "enable_thinking": thinks} | (chat.chat_template_kwargs or {})


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
