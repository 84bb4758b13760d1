"""Engine mode: what to ask an engine's /tokenize, so that it renders a prompt as its chat route would."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from scorer.prompts.apis.body import Api
from scorer.prompts.apis.harmony_responses import EmptyTurn
from scorer.prompts.apis.options import ChatRequest, Options
from scorer.prompts.budget import Budget
from scorer.prompts.chat.jinja import JinjaRenderer
from scorer.prompts.chat.media import count_media
from scorer.prompts.chat.messages import Message, with_reasoning_renamed, with_short_call_ids
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.formats import harmony_ids
from scorer.prompts.formats.choice import choose_format
from scorer.prompts.parts import TOKENS_PER_MEDIA_ITEM
from scorer.prompts.settings import Json, ModelSettings
from scorer.prompts.tokenizer.encoder import CHARS_PER_TOKEN
from scorer.prompts.tokenizer.files import ModelFiles, read_model
from scorer.request import Reason, Unscorable

UNKNOWN_FORMAT = "engine"
_MISTRAL_BOS, _MISTRAL_END_OF_TURN = 1, 4


def engine_renderer(settings: ModelSettings, files: ModelFiles | None = None) -> Renderer:
    """A renderer that only tells how to convert and adjust requests. It knows what the files show.

    With no files given, a folder is read if there is one. The hub is not asked, and no file is required.
    """
    source = settings.tokenizer or settings.name
    renderer = JinjaRenderer(settings, {}, {}) if files is None else Renderer(settings)
    renderer.format = UNKNOWN_FORMAT if settings.tokenizer_mode == "auto" else settings.tokenizer_mode
    with suppress(Exception):
        if files is None and Path(source).expanduser().is_dir():
            files = read_model(source, None)
        if files is not None:
            name = choose_format(settings, files)
            if name in ("hf", "repository code"):
                renderer = JinjaRenderer(settings, files.data, {})
            renderer.format = name
    if renderer.format == UNKNOWN_FORMAT and settings.chat_template is None:
        renderer.merges_system = None
    return renderer


def format_of_ids(chat_ids: Sequence[int]) -> str | None:
    """Tell Harmony and Mistral's format by the ids of a chat that ends with a user's message."""
    if chat_ids and chat_ids[0] == harmony_ids.START:
        return "harmony"
    if chat_ids and (chat_ids[0], chat_ids[-1]) == (_MISTRAL_BOS, _MISTRAL_END_OF_TURN):
        return "mistral"
    return None


def recognize(renderer: Renderer, chat_ids: Sequence[int]) -> Renderer:
    """Let an engine's ids for a chat tell the format, unless the model's files have named one."""
    other = copy.copy(renderer)
    if renderer.format in (UNKNOWN_FORMAT, "hf") and (found := format_of_ids(chat_ids)):
        other.format = found
        other.merges_system = renderer.merges_system is not False
    return other


def special_counts(answers: Mapping[str, Sequence[int]]) -> tuple[int, int] | None:
    """How many ids the engine's tokenizer puts before and after a text. A truncation keeps those."""
    bare, whole = answers.get("bare"), answers.get("with_specials", ())
    if not bare or bare[0] not in whole:
        return None
    before = whole.index(bare[0])
    return before, max(len(whole) - len(bare) - before, 0)


def tokenize_query(
    options: Options, prompt: ChatRequest | str, api: Api, renderer: Renderer, budget: Budget
) -> Json:
    query: Json = {"add_special_tokens": options.add_special_tokens}
    if isinstance(prompt, str):
        return query | {"prompt": prompt}
    has_late_system = api is Api.MESSAGES and any(each["role"] == "system" for each in prompt.messages[1:])
    if has_late_system and renderer.merges_system is None:
        raise Unscorable(Reason.ENGINE_TOKENIZE, "only the model's template tells where system messages go")
    # That route lacks `documents` and `reasoning_effort` in 0.33, but takes any variable as a kwarg.
    variables = renderer.request_variables(prompt)
    flags = {flag: variables.pop(flag) for flag in ("add_generation_prompt", "continue_final_message")}
    if renderer.format == "kimi_k3":
        variables |= _kimi_variables(prompt)
    # The engine would fetch media, and give the same ids for any image: it is asked only about what precedes.
    count = _messages_before_media(prompt)
    if count == 0:
        raise Unscorable(Reason.ENGINE_TOKENIZE, "the first message holds media")
    if count < len(prompt.messages):
        flags = dict.fromkeys(flags, False)
    messages = []
    for message in prompt.messages[:count]:
        budget.step()
        messages.append(_as_the_chat_route_has_it(message, api is not Api.RESPONSES, renderer.format))
    optional = {
        "tools": renderer.tools(prompt, budget),
        "chat_template": prompt.chat_template,
        "chat_template_kwargs": variables,
        "response_format": renderer.traits.release >= (0, 34) and prompt.response_format,
    }
    return query | {"messages": messages, **flags} | {key: value for key, value in optional.items() if value}


def unasked_tokens(prompt: ChatRequest | str, was_asked: bool) -> int:
    """Estimate the length of what `tokenize_query` left out of a prompt."""
    if isinstance(prompt, str):
        return 0 if was_asked else len(prompt) // CHARS_PER_TOKEN + 1
    rest = prompt.messages[_messages_before_media(prompt) if was_asked else 0 :]
    return sum(
        1
        + _text_chars(message.get("content")) // CHARS_PER_TOKEN
        + count_media(message) * TOKENS_PER_MEDIA_ITEM
        for message in rest
    )


def _as_the_chat_route_has_it(message: Message, validated: bool, prompt_format: str) -> Message:
    if isinstance(message, EmptyTurn):
        raise Unscorable(Reason.ENGINE_TOKENIZE, "/tokenize drops an empty item of gpt-oss's /v1/responses")
    if validated:
        message = with_reasoning_renamed(message)
    if prompt_format == "mistral":
        message = with_short_call_ids(message)
        if message.get("content") is None:
            # With null content, /tokenize leaves the tool calls in a form that Mistral's library refuses.
            message = message | {"content": ""}
    content = message.get("content")
    if validated or not isinstance(content, list):
        return message
    # The chat schema refuses the names that /v1/responses has for a text part.
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    renamed = ("input_text", "output_text")
    return message | {"content": [p | {"type": "text"} if p.get("type") in renamed else p for p in parts]}


def _kimi_variables(chat: ChatRequest) -> Json:
    """Kimi K3 prints these two fields, which its renderer takes as variables too."""
    variables: Json = {}
    if chat.tools and (choice := chat.tool_choice) not in (None, "auto"):
        is_named = isinstance(choice, dict)
        variables["tool_choice"] = (
            {"function": choice["function"], "type": "function"} if is_named else choice
        )
    if wanted := chat.response_format:
        variables["response_format"] = {"type": wanted["type"]}
        if schema := wanted.get("json_schema"):
            fields = {key: schema.get(key) for key in ("name", "description")}
            fields |= {"json_schema": schema.get("schema"), "strict": schema.get("strict")}
            variables["response_format"]["json_schema"] = {k: v for k, v in fields.items() if v is not None}
    return variables


def _messages_before_media(chat: ChatRequest) -> int:
    return next((at for at, message in enumerate(chat.messages) if count_media(message)), len(chat.messages))


def _text_chars(content: str | list[Json | str] | None) -> int:
    if isinstance(content, list):
        return sum(len(part if isinstance(part, str) else part.get("text") or "") for part in content)
    return len(content or "")
