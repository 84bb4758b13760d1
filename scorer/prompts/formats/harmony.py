"""Harmony, the prompt format of gpt-oss.

OpenAI's library writes the system message and the tools' signatures. The text is then encoded with the
model's `tokenizer.json`, which has the same vocabulary. That is faster than the library's own tokenizer,
which also takes quadratic time on a long word and holds the GIL meanwhile.
"""

import datetime
import json
import os
import re
from functools import cache, lru_cache
from typing import NamedTuple

import openai_harmony as library

from scorer.prompts.apis.harmony_responses import EmptyTurn, joined_text
from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.budget import Budget
from scorer.prompts.byte_cache import ByteCache
from scorer.prompts.chat.media import Part
from scorer.prompts.chat.messages import Message
from scorer.prompts.chat.renderer import Renderer, refusal
from scorer.prompts.formats.harmony_ids import CALL, CHANNEL, EFFORTS, END, MESSAGE, START
from scorer.prompts.settings import Json, ModelSettings
from scorer.prompts.tokenizer.id_cache import IdCache
from scorer.request import Reason, Unscorable

_INSTRUCTION_ROLES = ("system", "developer")
_SLOT = "\0"
_SIGNATURE_CACHE_BYTES = 8 << 20
# These bound the time of one call into the library.
_MAX_TOOL_CHARS = 200_000
_MAX_WORD_CHARS = 2000
# In JSON text, this finds punctuation after a letter or a digit that does not belong to an escape.
_WORD_END = re.compile(r'[ ,.:"，。、](?<=[^\W_].)(?<!\\..)(?<!\\u00...)')


class _Turn(NamedTuple):
    author: str
    texts: list[str]
    channel: str | None = None
    end: int = END


class HarmonyRenderer(Renderer):
    format = "harmony"
    writes_ids = True

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._signatures = IdCache(ByteCache(_SIGNATURE_CACHE_BYTES))

    def render(self, chat: ChatRequest, validated: bool, budget: Budget) -> list[Part]:
        messages, instructions = chat.messages, None
        if messages[0]["role"] in _INSTRUCTION_ROLES:
            messages, instructions = messages[1:], _joined(messages[0].get("content"))
        tools = self._tool_section(self.tools(chat, budget), chat.cache_salt, budget)
        in_system = self.traits.instructions_in_system
        turns = [self._system(self.effort(chat), instructions if in_system else None, bool(tools))]
        if tools or (instructions and not in_system):
            turns.append(_developer(None if in_system else instructions, tools))
        names = {
            call.get("id"): call["function"]["name"]
            for message in messages
            for call in message.get("tool_calls") or ()
        }
        for message in messages:
            budget.step()
            role = message["role"]
            if role not in _INSTRUCTION_ROLES:
                turns += _turns(message, names)
            elif (text := _joined(message.get("content"))) is not None:
                if in_system and role == "system":
                    turns.append(self._system(None, text, bool(tools)))
                else:
                    turns.append(_developer(None if in_system else text))
        return _parts(turns)

    def _system(self, effort: str | None, instructions: str | None, has_tools: bool) -> _Turn:
        if effort is not None and effort not in EFFORTS:
            raise refusal(f"gpt-oss has no reasoning effort {effort!r:.60}")
        date = self.traits.date or os.environ.get("VLLM_SYSTEM_START_DATE") or datetime.date.today()
        head, tail = _system_text(effort or "medium", str(date), has_tools)
        return _Turn("system", [head + tail if instructions is None else f"{head}\n{instructions}{tail}"])

    def _tool_section(self, tools: list[Json] | None, salt: str | None, budget: Budget) -> str:
        if not tools:
            return ""
        head, tail = _tool_frame()
        return head + "".join(self._signature(tool["function"], salt, budget) for tool in tools) + tail

    def _signature(self, function: Json, salt: str | None, budget: Budget) -> str:
        """The tool as a TypeScript declaration."""
        fields = function["name"], function["description"] or "", function["parameters"]
        key = json.dumps(fields, ensure_ascii=False)
        if (known := self._signatures.piece(salt, key)) is not None:
            return known.decode()
        budget.step()
        if len(key) > _MAX_TOOL_CHARS or max(map(len, _WORD_END.split(key))) > _MAX_WORD_CHARS:
            raise Unscorable(Reason.TOO_LARGE, "a tool's schema, or one word in it, is too long")
        head, tail = _tool_frame()
        signature = _tools_text([library.ToolDescription.new(*fields)])[len(head) : -len(tail)]
        self._signatures.keep_piece(salt, key, signature.encode())
        return signature


def _turns(message: Message, tool_names: dict[str, str]) -> list[_Turn]:
    """A chat message as Harmony's messages. vLLM leaves media out, as the model takes none."""
    role, content = message["role"], message.get("content") or ""
    if isinstance(message, EmptyTurn):
        return [_Turn(role, [], message.channel)]
    if role == "tool":
        author = f"functions.{tool_names.get(message.get('tool_call_id', ''), '')}"
        return [_Turn(author, [_joined(content) or ""], "commentary to=assistant")]
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    if role == "user":
        return [_Turn(role, texts)]
    if role != "assistant":
        raise refusal(f"gpt-oss has no role {role!r:.60}")
    reasoning = message.get("reasoning")
    if reasoning is None:
        reasoning = message.get("reasoning_content")
    turns = [_Turn(role, [reasoning], "analysis")] if reasoning else []
    if not message.get("tool_calls"):
        return [*turns, _Turn(role, texts, "final")] if texts[0] else turns
    if preamble := _joined(content):
        turns.insert(0, _Turn(role, [preamble], "commentary"))
    for call in message["tool_calls"]:
        # vLLM keeps the header that the model was trained on, and not the one that the library now writes.
        author = f"assistant to=functions.{call['function']['name']}"
        turns.append(_Turn(author, [call["function"].get("arguments") or ""], "commentary json", CALL))
    return turns


def _joined(content: object) -> str | None:
    """Where vLLM joins a chat message's parts, it loses them all if one has a type of the Responses API."""
    if isinstance(content, list) and any(part["type"] in ("input_text", "output_text") for part in content):
        return None
    return joined_text(content)


def _parts(turns: list[_Turn]) -> list[Part]:
    """Reasoning that comes before the last final answer is left out."""
    last_answer = max((at for at, turn in enumerate(turns) if turn.channel == "final"), default=-1)
    parts: list[Part] = []
    for at, (author, texts, channel, end) in enumerate(turns):
        if channel == "analysis" and at < last_answer:
            continue
        if not all(isinstance(text, str) for text in texts):
            raise Unscorable(Reason.BAD_REQUEST, "a message's text must be a string")
        parts += (START, author) if channel is None else (START, author, CHANNEL, channel)
        parts += (MESSAGE, *texts, end)
    return [*parts, START, "assistant"]


def _developer(instructions: str | None, tools: str = "") -> _Turn:
    sections = [] if instructions is None else ["# Instructions", instructions]
    return _Turn("developer", ["\n\n".join([*sections, tools] if tools else sections)])


@lru_cache(maxsize=64)
def _system_text(effort: str, date: str, has_tools: bool) -> list[str]:
    """The system message, split at the end of the model's identity, where vLLM may add instructions."""
    content = library.SystemContent.new().with_conversation_start_date(date)
    content.with_reasoning_effort(library.ReasoningEffort[effort.upper()])
    content.with_model_identity(f"{content.model_identity}{_SLOT}")
    return _text_of(library.Role.SYSTEM, content, has_tools).split(_SLOT)


@cache
def _tool_frame() -> tuple[str, str]:
    """The text before the first tool's signature, and the text after the last."""
    tool = library.ToolDescription.new("a", "", None)
    one, two = _tools_text([tool]), _tools_text([tool, tool])
    start = one.index("type a")
    return one[:start], one[start + len(two) - len(one) :]


def _tools_text(tools: list[library.ToolDescription]) -> str:
    return _text_of(library.Role.DEVELOPER, library.DeveloperContent.new().with_function_tools(tools), True)


def _text_of(role: library.Role, content: library.Content, has_tools: bool) -> str:
    options = library.RenderOptions(conversation_has_function_tools=has_tools)
    try:
        ids = _encoding().render(library.Message.from_role_and_content(role, content), options)
    except library.HarmonyError as error:
        raise refusal(f"Harmony refuses the message: {error!s:.300}") from None
    return str(_encoding().decode(ids[ids.index(MESSAGE) + 1 : -1]))


@cache
def _encoding() -> library.HarmonyEncoding:
    return library.load_harmony_encoding(library.HarmonyEncodingName.HARMONY_GPT_OSS)
