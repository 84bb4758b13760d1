"""Renders a chat as SGLang does: with the model's Jinja template, or in DeepSeek V3.2's format."""

import re
from collections.abc import Mapping

from jinja2 import nodes

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.budget import VARIABLE_CHARS, Budget
from scorer.prompts.chat import sandbox
from scorer.prompts.chat.content_format import sglang_loops_over_content
from scorer.prompts.chat.media import Part
from scorer.prompts.chat.renderer import Renderer, refusal
from scorer.prompts.chat.template import LATE_SYSTEM_TEXT, ChatTemplate, request_template
from scorer.prompts.formats.deepseek import BOS, DeepSeekV32Renderer, last_user_index, tool_list
from scorer.prompts.formats.deepseek_texts import V32_TOOLS
from scorer.prompts.settings import Json, ModelSettings
from scorer.prompts.sglang.messages import rebuild_messages, rebuild_tool, split_last_answer, with_fixed_keys
from scorer.prompts.sglang.options import engine_only, invalid
from scorer.request import Reason, Unscorable

# Arguments of `apply_chat_template`. SGLang passes the first ones itself, and refuses them as kwargs.
_TAKEN = frozenset(("conversation", "messages", "tools", "add_generation_prompt", "tokenize", "return_dict"))
_NOT_VARIABLES = ("padding", "truncation", "max_length", "return_tensors", "tokenizer_kwargs")
_MEDIA_WORD = re.compile("image|audio|video|vision")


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
            budget.build(len(given) * VARIABLE_CHARS)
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
        self._takes_parts = bool(_MEDIA_WORD.search(source)) or sglang_loops_over_content(tree)
        self._has_low_effort = "low_effort" in source and "truncate_history_thinking" in source
        names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
        self._reads_response_format = "response_format" in names
        self.thinking_switch = next((name for name in ("enable_thinking", "thinking") if name in names), None)
        self.reads_reasoning = any(map(_reads_reasoning, tree.find_all((nodes.Getattr, nodes.Const))))
        self.mentions_thinking = "think" in source.lower() or "reasoning" in source
        shown = self._template and self._template.with_late_system_message()
        self.merges_system = LATE_SYSTEM_TEXT not in (shown or "")

    def render(self, chat: ChatRequest, validated: bool, budget: Budget) -> list[Part]:
        variables = self._variables(chat, budget)
        source = variables.pop("chat_template", None)
        template = self._template if source is None else request_template(source, "string")
        if template is None:
            raise refusal("the model has no chat template: set `chat_template` as SGLang's --chat-template")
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
        self.set_date(variables)
        return variables


def _reads_reasoning(node: nodes.Node) -> bool:
    return "reasoning_content" in (getattr(node, "attr", None), getattr(node, "value", None))


class SglangDeepSeekRenderer(SglangRenderer):
    """SGLang puts the tools after the system prompt, and not before it."""

    format = "deepseek_v32"
    is_local = True
    thinking_switch = "thinking"
    reads_reasoning = True
    adds_special_tokens = True

    def __init__(self, settings: ModelSettings, config: Json, special_tokens: Mapping[str, str]) -> None:
        super().__init__(settings, config, special_tokens)
        self._writer = DeepSeekV32Renderer(settings)

    def render(self, chat: ChatRequest, validated: bool, budget: Budget) -> list[Part]:
        thinks = bool(self.kwargs(chat, budget).get("thinking"))
        messages = rebuild_messages(chat.messages, False, validated, budget)
        answer = split_last_answer(messages, chat.continue_final_message)
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        if chat.tools and self.shown_tools(chat, False, budget):
            # Here a `tool_choice` that names one function hides none of the others.
            messages[0]["tools"] = self.rebuilt_tools(chat.tools, validated, budget)
        if thinks:
            last_user = last_user_index(messages)
            messages = [m for at, m in enumerate(messages) if at >= last_user or m["role"] != "developer"]
        for message in messages:
            message["reasoning"] = message.get("reasoning_content")
            tools = message.setdefault("tools", None)
            if message["role"] == "system":
                message["content"] += tool_list(V32_TOOLS, tools)
        text = BOS + "".join(self._writer.write(messages, {"thinking": thinks}, budget))
        return [text, answer] if answer else [text]
