"""Prompts on which our ids are compared with an engine's /tokenize."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import convert

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.settings import EngineTraits, Json, release_of

# Plain prose hides the differences between variants: digits, runs of white space, marks and case show them.
_AWKWARD = (
    " Steps:\n\n1. mix  12 eggs\n    34.5 ½ cup,\t1234567 x²\r\n\r\n"
    "I'LL don't WE'VE camelCaseWord a/b/\n/c cafe\u0301 café ﬁn \u212b\u00a0"
    "नमस्ते สวัสดี 你好，世界。 Привет 🙂👩\u200d💻   def f(x):\n        return {'k': [0x1F]}  \n\n\n"
)
_SYSTEM = {"role": "system", "content": "You answer questions about the harbour."}
_QUESTION = {"role": "user", "content": "When is high tide at pier 12?"}
_TURNS = [
    _QUESTION,
    {"role": "assistant", "content": "At 14:05.\n\n1. Come early."},
    {
        "role": "user",
        "content": [{"type": "text", "text": " And tomorrow?"}, {"type": "text", "text": "Thanks "}],
    },
]
_CALL_ID = "call12345"  # Mistral's templates demand nine letters and digits
_TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Times of the tide <in café style>",
        "parameters": {
            "type": "object",
            "properties": {"pier": {"type": "integer", "description": "Its number", "minimum": 1.0}},
            "required": ["pier"],
        },
    },
}
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "tide", "arguments": '{"pier": 12}'}}
_TOOL_TURNS = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL_ID, "content": "14:05"},
]
# For each probe, the chats to try until the template takes one.
_CHATS: dict[str, list[Json]] = {
    "plain": [{"messages": [_QUESTION]}, {"messages": [_SYSTEM, _QUESTION]}],
    "multi_turn": [{"messages": [_SYSTEM, *_TURNS]}, {"messages": _TURNS}],
    "tools": [
        {"messages": [_SYSTEM, *_TOOL_TURNS], "tools": [_TOOL]},
        {"messages": [_SYSTEM, _QUESTION], "tools": [_TOOL]},
        {"messages": _TOOL_TURNS, "tools": [_TOOL]},
        {"messages": [_QUESTION], "tools": [_TOOL]},
    ],
}
PROBE_NAMES = ("awkward", *_CHATS)
ENGINE_PROBES: dict[str, Json] = {
    "plain": _CHATS["plain"][0],
    "bare": {"prompt": "tide", "add_special_tokens": False},
    "with_specials": {"prompt": "tide", "add_special_tokens": True},
}
"""Where the engine tokenizes, these tell what we must know to adjust its answers."""
TOOL_CHATS = [*_CHATS["tools"], *reversed(_CHATS["plain"])]
"""From a chat with a system prompt, tools and a tool's result, down to a single question."""
CHAT_IDS = [1, 2, 3]
"""The probe `chat_ids` sends these beside a chat. An engine that takes a chat's ids gives them back."""


def traits_of(known: EngineTraits, answers: Mapping[str, Sequence[int]], version: str | None) -> EngineTraits:
    """From vLLM 0.36 on, a chat's own ids count only with a flag or a transfer connector."""
    if (release := release_of(version)) is None:
        return known
    takes_chat_ids = release < (0, 36) or list(answers.get("chat_ids", ())) == CHAT_IDS
    return replace(known, release=release, takes_chat_ids=takes_chat_ids)


def choose_probes(renderer: Renderer, special_token: str) -> dict[str, Json]:
    """By name, the bodies for /tokenize. A probe is left out only if the format refuses all its chats."""
    # What follows a special token shows whether each stretch of text gains a leading space.
    probes: dict[str, Json] = {"awkward": {"prompt": f"a{_AWKWARD}{special_token}b {special_token} c"}}
    for name, chats in _CHATS.items():
        if chat := next(
            (chat for chat in chats if renderer.sample(convert(chat, ChatRequest)) is not None), None
        ):
            probes[name] = chat
    return probes


def chat_sample(renderer: Renderer) -> str:
    """The text of a chat of several turns. It is empty if the format takes none."""
    samples = (renderer.sample(convert(chat, ChatRequest)) for chat in _CHATS["multi_turn"])
    return "".join(part for part in next(filter(None, samples), ()) if isinstance(part, str))


def prints_date(renderer: Renderer, probe: Json) -> bool:
    if "messages" not in probe:
        return False
    first, second = (
        renderer.with_traits(EngineTraits(date=date)).sample(convert(probe, ChatRequest))
        for date in (datetime.date(1999, 1, 1), datetime.date(2002, 2, 2))
    )
    return first != second
