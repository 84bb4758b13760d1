"""Renders a chat as SGLang does: with the model's Jinja template, or in DeepSeek V3.2's format."""

import datetime
import re
from collections.abc import Mapping
from functools import lru_cache

from jinja2 import TemplateSyntaxError, Undefined, nodes

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.budget import Budget
from scorer.prompts.chat import sandbox
from scorer.prompts.chat.media import Part
from scorer.prompts.chat.renderer import SAMPLE_STEPS, Renderer, refusal
from scorer.prompts.chat.template import ChatTemplate
from scorer.prompts.settings import Json, ModelSettings
from scorer.prompts.sglang.messages import rebuild_messages, rebuild_tool, split_last_answer, with_fixed_keys
from scorer.prompts.sglang.options import engine_only, invalid
from scorer.request import Reason, Unscorable

_MAX_REQUEST_TEMPLATE_CHARS = 64_000  # compiling cannot be interrupted
_VARIABLE_CHARS = 200  # what copying a variable costs the budget
# Arguments of `apply_chat_template`. SGLang passes the first ones itself, and refuses them as kwargs.
_TAKEN = frozenset(("conversation", "messages", "tools", "add_generation_prompt", "tokenize", "return_dict"))
_NOT_VARIABLES = ("padding", "truncation", "max_length", "return_tensors", "tokenizer_kwargs")
_MEDIA_WORD = re.compile("image|audio|video|vision")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\b")


class SglangRenderer(Renderer):
    """On its own it renders nothing, and stands for a model whose prompts only the engine can render."""

    format = "engine"
    is_local = False
    """If False, the attributes below are not known."""
    thinking_switch: str | None = None
    """The template variable that turns thinking on and off."""
    reads_reasoning = False
    """Whether the format shows a message's `reasoning_content`."""
    mentions_thinking = True
    """False if the format has nothing of a reasoning model's."""

    def __init__(self, settings: ModelSettings, config: Json, special_tokens: Mapping[str, str]) -> None:
        """`config` is the model's config.json."""
        super().__init__(settings)
        self.config = config
        self.special_tokens = special_tokens

    def shown_tools(self, chat: ChatRequest, repairs: bool, budget: Budget) -> list[Json] | None:
        choice, tools = chat.tool_choice, chat.tools or []
        if isinstance(choice, dict):
            tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
        return None if choice == "none" else self.rebuilt_tools(tools, repairs, budget) or None

    def rebuilt_tools(self, tools: list[Json], repairs: bool, budget: Budget) -> list[Json]:
        rebuilt = [rebuild_tool(tool, repairs, budget) for tool in tools]
        return list(map(with_fixed_keys, rebuilt)) if self.traits.fixed_tool_keys else rebuilt

    def kwargs(self, chat: ChatRequest, budget: Budget) -> Json:
        """The request's template variables. The server's default effort beats the field of that name."""
        given = dict(chat.chat_template_kwargs or ())
        if given:
            budget.build(len(given) * _VARIABLE_CHARS)
            if given.get("reasoning_effort") is None:
                given.pop("reasoning_effort", None)
        effort = {} if chat.reasoning_effort is None else {"reasoning_effort": chat.reasoning_effort}
        return effort | dict(self.settings.default_chat_template_kwargs) | given


class SglangJinjaRenderer(SglangRenderer):
    format = "hf"
    is_local = True

    def __init__(
        self, settings: ModelSettings, config: Json, special_tokens: Mapping[str, str], source: str
    ) -> None:
        super().__init__(settings, config, special_tokens)
        self._template = ChatTemplate(source, "string", settings.name) if source else None
        self.varies = bool(self._template and self._template.varies)
        self._defaults = {"documents": None, **special_tokens}
        tree = sandbox.parse(source)
        self._takes_parts = bool(_MEDIA_WORD.search(source)) or _loops_over_content(tree)
        self._has_low_effort = "low_effort" in source and "truncate_history_thinking" in source
        names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
        self._reads_response_format = "response_format" in names
        self.thinking_switch = next((name for name in ("enable_thinking", "thinking") if name in names), None)
        self.reads_reasoning = any(map(_reads_reasoning, tree.find_all((nodes.Getattr, nodes.Const))))
        self.mentions_thinking = "think" in source.lower() or "reasoning" in source
        self.merges_system = bool(_GENERATION_TAG.search(source)) or not self._shows_late_system_message()

    def render(self, chat: ChatRequest, validated: bool, budget: Budget) -> list[Part]:
        variables = self._variables(chat, budget)
        template = self._choose(variables.pop("chat_template", None))
        messages = rebuild_messages(chat.messages, self._takes_parts, validated, budget)
        answer = split_last_answer(messages, chat.continue_final_message)
        tools = self.shown_tools(chat, validated, budget)
        try:
            text = template.render(messages, variables | {"tools": tools}, False, budget, chat.cache_salt)
        except Unscorable as error:
            if not tools or error.reason is not Reason.TEMPLATE_ERROR:
                raise
            # Some templates want each tool's function alone.
            variables["tools"] = [tool["function"] for tool in tools]
            text = template.render(messages, variables, False, budget, chat.cache_salt)
        return [text, answer] if answer else [text]

    def _variables(self, chat: ChatRequest, budget: Budget) -> Json:
        if self._reads_response_format and (chat.response_format or {}).get("type") not in (None, "text"):
            raise engine_only("a chat whose template may print its `response_format`")
        variables = self.kwargs(chat, budget)
        if variables:
            if not _TAKEN.isdisjoint(variables) or variables.get("continue_final_message"):
                raise invalid("`chat_template_kwargs` has a key that SGLang sets itself")
            for name in _NOT_VARIABLES:
                variables.pop(name, None)
            asked = (chat.chat_template_kwargs or {}).get("reasoning_effort") or chat.reasoning_effort
            if self._has_low_effort and (asked or variables.get("reasoning_effort")) == "low":
                variables.setdefault("low_effort", True)
        variables = self._defaults | variables | {"add_generation_prompt": True}
        if (date := self.traits.date) is not None:
            now = datetime.datetime.combine(date, datetime.datetime.now().time())
            variables["strftime_now"] = lambda pattern: now.strftime(pattern)
        return variables

    def _choose(self, source: str | None) -> ChatTemplate:
        if source is not None:
            if len(source) > _MAX_REQUEST_TEMPLATE_CHARS:
                raise Unscorable(Reason.TOO_LARGE, "the request's chat template is too long")
            return _compile(source)
        if self._template is None:
            raise refusal("the model has no chat template: set `chat_template` as SGLang's --chat-template")
        return self._template

    def _shows_late_system_message(self) -> bool:
        """SGLang tries this in plain Jinja with no special tokens. A template that needs more fails."""
        mark = "\U0010fffd"
        turns = (("system", "t"), ("user", "t"), ("system", mark), ("user", "t"))
        messages = [{"role": role, "content": content} for role, content in turns]
        variables = {"add_generation_prompt": False, "strftime_now": Undefined()}
        try:
            return mark in self._choose(None).render(messages, variables, False, Budget(steps=SAMPLE_STEPS))
        except Unscorable:
            return False


@lru_cache(maxsize=16)
def _compile(source: str) -> ChatTemplate:
    try:
        return ChatTemplate(source, "string")
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise refusal(f"the request's template does not compile: {error}") from None


def _loops_over_content(tree: nodes.Template) -> bool:
    """SGLang knows a message only by these three names."""
    for loop in tree.find_all(nodes.For):
        node: nodes.Node | None = loop.iter
        while isinstance(node, nodes.Filter | nodes.Test) or (
            isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        ):
            node = node.node
        match node:
            case (
                nodes.Getattr(node=nodes.Name(name="message" | "msg" | "m"), attr="content")
                | nodes.Getitem(
                    node=nodes.Name(name="message" | "msg" | "m"), arg=nodes.Const(value="content")
                )
            ):
                return True
    return False


def _reads_reasoning(node: nodes.Node) -> bool:
    return "reasoning_content" in (getattr(node, "attr", None), getattr(node, "value", None))
