"""DeepSeek V3.2's format in SGLang, which puts the tools after the system prompt and not before it."""

from collections.abc import Mapping

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import Part
from scorer.prompts.formats.deepseek import BOS, DeepSeekV32Renderer, last_user_index, tool_list
from scorer.prompts.formats.deepseek_texts import V32_TOOLS
from scorer.prompts.settings import Json, ModelSettings
from scorer.prompts.sglang.messages import rebuild_messages, split_last_answer
from scorer.prompts.sglang.renderer import SglangRenderer


class SglangDeepSeekRenderer(SglangRenderer):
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
