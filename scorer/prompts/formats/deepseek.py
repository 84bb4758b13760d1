"""The prompt formats of DeepSeek V3.2 and V4, which have no Jinja template.

DeepSeek's own library is not used: it lacks V3.2, and vLLM's renderer does not use it either.
"""

import json
from collections.abc import Iterator, Mapping

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import STAND_INS, Part, end_at_first_item, split_at_markers
from scorer.prompts.chat.messages import Conversation, Message
from scorer.prompts.chat.renderer import Renderer, refusal
from scorer.prompts.formats import deepseek_texts as texts
from scorer.prompts.settings import Json

BOS, _EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
_THINK, _END_THINK = "<think>", "</think>"
_IMAGE = "<｜deepseek_image｜>"
_USER_ROLES = ("user", "developer")
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class _DeepSeekRenderer(Renderer):
    takes_parts: bool
    markers: Mapping[str, str]

    def render(self, chat: ChatRequest, validated: bool, budget: Budget) -> list[Part]:
        variables = self.variables(chat, self.settings.default_chat_template_kwargs, budget)
        conversation = Conversation(chat.messages, self.takes_parts, budget, validated, self.traits)
        text = BOS + "".join(self.write(conversation.messages, variables, budget))
        if not conversation.media:
            return [text]
        if parts := split_at_markers(text, self.markers, conversation.media, chat):
            return parts
        places = (text.find(marker) for marker in (_IMAGE, *STAND_INS.values()))
        first = min((at for at in places if at >= 0), default=0)
        return end_at_first_item(text, first, len(conversation.media))

    def write(self, messages: list[Message], variables: Json, budget: Budget) -> Iterator[str]:
        """Yield the text after BOS. The messages are copies, and may be changed."""
        raise NotImplementedError


class DeepSeekV32Renderer(_DeepSeekRenderer):
    format = "deepseek_v32"
    takes_parts = False
    markers = STAND_INS

    def write(self, messages: list[Message], variables: Json, budget: Budget) -> Iterator[str]:
        thinks = bool(variables.get("thinking") or variables.get("enable_thinking"))
        # Before 0.35, vLLM ignores both flags, and never opens a turn after an assistant's message.
        obeys_flags = self.traits.release >= (0, 35)
        continues = obeys_flags and variables["continue_final_message"]
        generates = not obeys_flags or (variables["add_generation_prompt"] and not continues)
        last, last_user = len(messages) - 1, last_user_index(messages)
        calls = results = 0
        if variables.get("tools"):
            yield tool_list(texts.V32_TOOLS, variables["tools"])
        for at, message in enumerate(messages):
            budget.step()
            role, content = message["role"], message["content"]
            opening = _THINK if thinks and at >= last_user else _END_THINK
            if role == "system":
                yield content
            elif role in _USER_ROLES:
                yield _USER
                if role == "developer":
                    yield tool_list(texts.V32_TOOLS, message["tools"]) + texts.V32_DEVELOPER
                yield content
                if generates or at < last:
                    yield _ASSISTANT + opening
            elif role == "tool":
                results += 1
                if results == 1:
                    yield "\n\n<function_results>"
                yield f"\n<result>{content}</result>"
                if results == calls:
                    yield f"\n</function_results>\n\n{opening}"
            elif role == "assistant":
                calls, results = len(message.get("tool_calls", ())), 0
                is_open = continues and at == last
                if thinks and at > last_user:
                    yield message.get("reasoning") or ""
                    if content or calls or not is_open:
                        yield _END_THINK
                yield content + _tool_calls("function_calls", message) + ("" if is_open else _EOS)
                if obeys_flags and generates and at == last:
                    yield _ASSISTANT + opening
            else:
                raise refusal(f"DeepSeek V3.2 has no role {role!r:.60}")


class DeepSeekV4Renderer(_DeepSeekRenderer):
    format = "deepseek_v4"
    takes_parts = True
    markers = {"image": _IMAGE}  # noqa: RUF012

    def write(self, messages: list[Message], variables: Json, budget: Budget) -> Iterator[str]:
        switches = [variables[key] for key in ("thinking", "enable_thinking") if key in variables]
        effort = variables.get("reasoning_effort")
        thinks = (any(switches) or not switches) and effort != "none"
        if thinks and effort not in ("minimal", "low", "medium"):
            yield texts.V4_MAX_EFFORT if effort == "max" else texts.V4_HIGH_EFFORT
        if variables.get("tools"):
            if not any(message["role"] == "system" for message in messages):
                messages.insert(0, {"role": "system", "content": ""})
            next(message for message in messages if message["role"] == "system")["tools"] = variables["tools"]
        turns = _with_results_in_user_turns(messages, budget)
        keeps_reasoning = not variables.get("drop_thinking", True) or any(turn.get("tools") for turn in turns)
        if thinks and not keeps_reasoning:
            # Earlier developer messages go together with earlier reasoning.
            kept, last_user = ("user", "system", "assistant", "latest_reminder"), last_user_index(turns)
            turns = [turn for at, turn in enumerate(turns) if at >= last_user or turn["role"] in kept]
        last_user = last_user_index(turns)
        for at, turn in enumerate(turns):
            budget.step()
            role, task = turn["role"], turn.get("task")
            reasons = thinks and (keeps_reasoning or at >= last_user)
            if role == "assistant" and reasons and not (at and "task" in turns[at - 1]):
                yield (turn.get("reasoning") or "") + _END_THINK
            yield _v4_turn(turn)
            following = turns[at + 1]["role"] if at + 1 < len(turns) else None
            if following not in (None, "assistant", "latest_reminder"):
                continue
            if task is not None:
                if task not in _TASKS:
                    raise refusal(f"DeepSeek V4 has no task {task!r:.60}")
                if task == "action":
                    yield _ASSISTANT + (_THINK if thinks else _END_THINK)
                yield f"<｜{task}｜>"
            elif role in _USER_ROLES or (role == "system" and following != "latest_reminder"):
                yield _ASSISTANT + (_THINK if reasons else _END_THINK)


def _v4_turn(turn: Message) -> str:
    role = turn["role"]
    if role == "user":
        return _USER + "\n\n".join(_v4_block(message) for message in turn["blocks"])
    text = _v4_text(turn["content"])
    if role == "assistant":
        return text + _tool_calls("tool_calls", turn) + _EOS
    if role == "latest_reminder":
        return f"<｜latest_reminder｜>{text}"
    if role not in ("system", "developer"):
        raise refusal(f"DeepSeek V4 has no role {role!r:.60}")
    return (_USER if role == "developer" else "") + text + tool_list(texts.V4_TOOLS, turn.get("tools"))


def _v4_block(message: Message) -> str:
    content = message["content"]
    if message["role"] == "user":
        return _v4_text(content)
    if not isinstance(content, str):
        content = "\n\n".join(
            part["text"] if part["type"] == "text" else f"[Unsupported {part['type']}]" for part in content
        )
    return f"<tool_result>{content}</tool_result>"


def _v4_text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(_IMAGE if part["type"] == "image" else part["text"] for part in content)


def _with_results_in_user_turns(messages: list[Message], budget: Budget) -> list[Message]:
    """V4 has no tool role. User and tool messages in a row become the `blocks` of one user turn.

    The results in a turn trade places so that they stand in the order of their calls.
    """
    turns: list[Message] = []
    call_order: dict[str, int] = {}
    for message in messages:
        budget.step()
        role = message["role"]
        if role not in ("user", "tool"):
            turns.append(message)
            if message.get("tool_calls"):
                call_order = {call.get("id"): at for at, call in enumerate(message["tool_calls"])}
        elif turns and turns[-1]["role"] == "user" and (role == "tool" or "task" not in turns[-1]):
            turns[-1]["blocks"].append(message)
        else:
            turns.append({"role": "user", "blocks": [message], "call_order": call_order})
            if role == "user" and "task" in message:
                turns[-1]["task"] = message["task"]
    for turn in turns:
        if len(blocks := turn.get("blocks", ())) > 1:
            order = turn["call_order"]
            results = [block for block in blocks if block["role"] == "tool"]
            results.sort(key=lambda result: order.get(result.get("tool_call_id") or False, 0))
            in_order = iter(results)
            turn["blocks"] = [next(in_order) if block["role"] == "tool" else block for block in blocks]
    return turns


def last_user_index(messages: list[Message]) -> int:
    return next((at for at in reversed(range(len(messages))) if messages[at]["role"] in _USER_ROLES), -1)


def tool_list(frame: tuple[str, str], tools: list[Json] | None) -> str:
    if not tools:
        return ""
    return frame[0] + "\n".join(_to_json(tool["function"]) for tool in tools) + frame[1]


def _tool_calls(tag: str, message: Message) -> str:
    calls = [_tool_call(call["function"]) for call in message.get("tool_calls", ())]
    return f"\n\n<｜DSML｜{tag}>\n{''.join(calls)}</｜DSML｜{tag}>" if calls else ""


def _tool_call(function: Json) -> str:
    lines = []
    for name, value in function["arguments"].items():
        is_string, text = ("true", value) if isinstance(value, str) else ("false", _to_json(value))
        lines.append(f'<｜DSML｜parameter name="{name}" string="{is_string}">{text}</｜DSML｜parameter>')
    parameters = "\n".join(lines)
    return f'<｜DSML｜invoke name="{function["name"]}">\n{parameters}\n</｜DSML｜invoke>\n'
