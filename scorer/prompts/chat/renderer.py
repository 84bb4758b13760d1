"""A chat request as text: which template, with which variables."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError

from scorer.prompts.apis.options import Chat
from scorer.prompts.budget import Budget
from scorer.prompts.chat.messages import Conversation
from scorer.prompts.chat.template import SAMPLE_STEPS, ChatTemplate
from scorer.prompts.chat.tools import rebuild_tool
from scorer.prompts.settings import ModelError, ModelSettings
from scorer.prompts.tokenizer.files import NAMED_TEMPLATES, read_template
from scorer.prompts.tokenizer.variants import json_file
from scorer.request import Reason, Unscorable

_MAX_REQUEST_TEMPLATE_CHARS = 64_000  # compiling cannot be interrupted
_VARIABLE_CHARS = 200  # what copying a variable costs the budget
_STAND_IN = "\U0010fffd"
# Arguments of `apply_chat_template` and Jinja's own globals: a kwarg of such a name never reaches a template.
_RESERVED = frozenset(
    ("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs")
) | frozenset(("range", "dict", "lipsum", "cycler", "joiner", "namespace"))


def template_sources(files: Mapping[str, bytes]) -> dict[str, str]:
    """The tokenizer's templates by name. Template files replace those in its config."""
    sources = {
        name.removeprefix(f"{NAMED_TEMPLATES}/").removesuffix(".jinja"): data.decode()
        for name, data in files.items()
        if name.startswith(NAMED_TEMPLATES)
    }
    if "chat_template.jinja" in files:
        sources["default"] = files["chat_template.jinja"].decode()
    listed = sources or json_file(files, "tokenizer_config.json").get("chat_template") or {}
    if isinstance(listed, list):
        return {entry["name"]: entry["template"] for entry in listed}
    return {"default": listed} if isinstance(listed, str) else listed


def request_variables(chat: Chat, settings: ModelSettings) -> dict[str, Any]:
    """The template variables that the request itself sets, apart from its tools."""
    given = chat.chat_template_kwargs
    variables = {key: value for key, value in given.items() if value not in (None, "auto")} if given else {}
    variables["add_generation_prompt"] = chat.add_generation_prompt
    variables["continue_final_message"] = chat.continue_final_message
    if chat.documents is not None:
        variables["documents"] = chat.documents
    if chat.reasoning_effort is not None:
        effort = settings.reasoning_effort_map.get(chat.reasoning_effort, chat.reasoning_effort)
        if effort != "auto":
            variables["reasoning_effort"] = effort
        if not given or "enable_thinking" not in given:
            variables["enable_thinking"] = effort != "none"
    return variables


def request_tools(chat: Chat, settings: ModelSettings, budget: Budget) -> list[Any] | None:
    if chat.tools is None or (chat.tool_choice == "none" and settings.exclude_tools_when_tool_choice_none):
        return None
    return [rebuild_tool(tool, budget) for tool in chat.tools]


class Renderer:
    def __init__(
        self, settings: ModelSettings, files: Mapping[str, bytes], special_tokens: Mapping[str, str]
    ) -> None:
        self._settings = settings
        self._defaults = {"tools": None, "documents": None, **special_tokens}
        self._defaults |= _without_reserved(settings.default_chat_template_kwargs)
        self._named = sources = template_sources(files)
        if settings.chat_template is not None:
            plain = with_tools = sources.get(settings.chat_template) or read_template(settings.chat_template)
        else:
            # Multimodal models keep their processor's template in a file of its own.
            plain = json_file(files, "chat_template.json").get("chat_template") or sources.get("default", "")
            with_tools = sources.get("tool_use") or sources.get("default") or plain
        self._plain = self._compile(plain)
        self._with_tools = self._plain if with_tools == plain else self._compile(with_tools)
        self.merges_system = not all(
            template and template.accepts_late_system_message()
            for template in (self._plain, self._with_tools)
        )
        """Whether /v1/messages moves system messages to the front."""
        self.disabled_thinking_effort = self._find_disabled_thinking_effort()

    def render(self, chat: Chat, validated: bool, budget: Budget) -> tuple[str, int | None, int]:
        """The text, how many of its characters precede the first media item, and the count of those items."""
        variables = self._defaults | request_variables(chat, self._settings)
        if chat.chat_template_kwargs:
            budget.build(len(variables) * _VARIABLE_CHARS)
            variables = _without_reserved(variables)
        if chat.tools is not None:
            tools = request_tools(chat, self._settings, budget)
            if tools is not None and (chat.chat_template_kwargs or {}).get("tools") in (None, "auto"):
                variables["tools"] = tools
        template = self._choose(chat, variables)
        conversation = Conversation(chat.messages, template.takes_parts, budget, validated)
        if not conversation.media_items:
            return (
                template.render(conversation.messages, variables, conversation.has_developer, budget),
                None,
                0,
            )
        # Where the template puts media is its own affair: see where the text changes without any.
        other = Conversation(chat.messages, template.takes_parts, budget, validated, _STAND_IN)
        text, other_text = (
            template.render(each.messages, dict(variables), each.has_developer, budget)
            for each in (conversation, other)
        )
        return text, _common_length(text, other_text), conversation.media_items

    def sample(self, chat: Chat) -> str | None:
        """The text of a small chat, or None if the template refuses it."""
        try:
            return self.render(chat, True, Budget(steps=SAMPLE_STEPS))[0]
        except Unscorable:
            return None

    def _choose(self, chat: Chat, variables: dict[str, Any]) -> ChatTemplate:
        in_kwargs = variables.pop("chat_template", None)
        source = chat.chat_template or (in_kwargs if self._settings.chat_template is None else None)
        if source:
            source = self._named.get(source, source)
            if len(source) > _MAX_REQUEST_TEMPLATE_CHARS:
                raise Unscorable(Reason.TOO_LARGE, "the request's chat template is too long")
            return _request_template(source, self._settings.chat_template_content_format)
        template = self._plain if variables["tools"] is None else self._with_tools
        if template is None:
            raise Unscorable(
                Reason.TEMPLATE_ERROR, "the model has no chat template: set `chat_template` as for vLLM"
            )
        return template

    def _compile(self, source: str) -> ChatTemplate | None:
        try:
            return ChatTemplate(source, self._settings.chat_template_content_format) if source else None
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template does not compile: line {error.lineno}: {error.message} "
                "Set `chat_template` to the template that vLLM uses"
            ) from error

    def _find_disabled_thinking_effort(self) -> str:
        """`none`, unless the template refuses that effort or does not tell it from another."""
        if self._settings.anthropic_disabled_thinking_effort != "auto":
            return self._settings.anthropic_disabled_thinking_effort
        if self._plain is None:
            return "none"
        none, *others = (
            self.sample(Chat(messages=[{"role": "user", "content": "Hi"}], reasoning_effort=effort))
            for effort in ("none", "low", "medium", "high", "xhigh", "max")
        )
        return "low" if none is None or none in others else "none"


@lru_cache(maxsize=16)
def _request_template(source: str, content_format: str) -> ChatTemplate:
    try:
        return ChatTemplate(source, content_format)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise Unscorable(Reason.TEMPLATE_ERROR, f"the request's template does not compile: {error}") from None


def _without_reserved(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in variables.items() if key not in _RESERVED}


def _common_length(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if second.startswith(first[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
