"""What all renderers share. A renderer turns a chat request into the parts of its prompt."""

import copy
import datetime
from collections.abc import Mapping
from typing import Self

from msgspec import convert

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.budget import VARIABLE_CHARS, Budget
from scorer.prompts.chat.media import Part
from scorer.prompts.chat.messages import rebuild_tool
from scorer.prompts.settings import EngineTraits, Json, ModelSettings
from scorer.request import Reason, Unscorable

SAMPLE_STEPS = 50_000
"""The budget of the small chats that are rendered at start-up, so that an endless template cannot hang it."""


class Renderer:
    """Subclasses render one prompt format each. Once built, a renderer is safe to use from any thread."""

    format = "hf"
    """The name of the prompt format, as in `tokenizer_mode`."""
    adds_special_tokens = False
    """Whether a rendered chat always gains the tokenizer's own BOS."""
    writes_ids = False
    """True if special tokens come as ids. Text that spells a special token is then ordinary text."""
    merges_system: bool | None = True
    """Whether /v1/messages moves system messages to the front. None if we lack the template that tells."""
    shows_tool_references = False
    """Whether the prompt can name a tool that a tool search has loaded, in place of its schema."""
    varies = False
    """Whether its template may read the clock or draw lots, for any chat at all."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.traits = EngineTraits()
        self._disabled_effort: str | None = None

    def with_traits(self, traits: EngineTraits) -> Self:
        other = copy.copy(self)
        other.traits = traits
        return other

    def render(self, chat: ChatRequest, validated: bool, budget: Budget) -> list[Part]:
        """`validated` says that vLLM passes the messages through its chat schema, which Responses skips."""
        raise refusal("only an engine can render this format")

    def sample(self, chat: Json) -> list[Part] | None:
        """Render a small chat of our own. Returns None if the format refuses it."""
        try:
            return self.render(convert(chat, ChatRequest), True, Budget(steps=SAMPLE_STEPS))
        except Unscorable:
            return None

    def disabled_thinking_effort(self) -> str:
        """The effort that /v1/messages uses for disabled thinking.

        vLLM takes `none`, unless the format refuses that effort or does not tell it from another.
        """
        if self.settings.anthropic_disabled_thinking_effort != "auto":
            return self.settings.anthropic_disabled_thinking_effort
        if self.format == "harmony":
            return "low"
        if self._disabled_effort is None:
            none, *others = (
                self.sample({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort})
                for effort in ("none", "low", "medium", "high", "xhigh", "max")
            )
            self._disabled_effort = "low" if any(others) and (none is None or none in others) else "none"
        return self._disabled_effort

    def set_date(self, variables: Json) -> None:
        """Have a template print the engines' date, where that is not ours."""
        if (date := self.traits.date) is not None:
            now = datetime.datetime.combine(date, datetime.datetime.now().time())
            variables["strftime_now"] = lambda pattern: now.strftime(pattern)

    def effort(self, chat: ChatRequest) -> str | None:
        given = chat.reasoning_effort
        return given and self.settings.reasoning_effort_map.get(given, given)

    def tools(self, chat: ChatRequest, budget: Budget) -> list[Json] | None:
        """The request's tools, as vLLM's schema leaves them."""
        excluded = chat.tool_choice == "none" and self.settings.exclude_tools_when_tool_choice_none
        return None if chat.tools is None or excluded else [rebuild_tool(tool, budget) for tool in chat.tools]

    def request_variables(self, chat: ChatRequest) -> Json:
        """The template variables that the request itself sets, apart from its tools."""
        given = chat.chat_template_kwargs or {}
        variables = {key: value for key, value in given.items() if value not in (None, "auto")}
        variables["add_generation_prompt"] = chat.add_generation_prompt
        variables["continue_final_message"] = chat.continue_final_message
        if chat.documents is not None:
            variables["documents"] = chat.documents
        if chat.reasoning_effort is not None and (effort := self.effort(chat)) is not None:
            if effort != "auto":
                variables["reasoning_effort"] = effort
            if "enable_thinking" not in given:
                variables["enable_thinking"] = effort != "none"
        return variables

    def variables(self, chat: ChatRequest, defaults: Mapping[str, object], budget: Budget) -> Json:
        """All template variables. The request's override the defaults, and its kwargs override its tools."""
        variables = {**defaults, **self.request_variables(chat)}
        kwargs = chat.chat_template_kwargs
        if kwargs:
            budget.build(len(variables) * VARIABLE_CHARS)
        tools = None if chat.tools is None else self.tools(chat, budget)
        if tools is not None and (kwargs or {}).get("tools") in (None, "auto"):
            variables["tools"] = tools
        return variables


def refusal(problem: str) -> Unscorable:
    """The error for a chat that a prompt format cannot express. The engine refuses it too."""
    return Unscorable(Reason.TEMPLATE_ERROR, problem)
