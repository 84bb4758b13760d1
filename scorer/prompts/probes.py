"""Prompts on which our ids are compared with an engine's /tokenize."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from scorer.prompts.budget import Budget
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.parts import encode_parts
from scorer.prompts.settings import EngineTraits, Json, release_of
from scorer.prompts.tokenizer.encoder import Encoder
from scorer.prompts.tokenizer.variants import Variants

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
Answers = Mapping[str, Sequence[int]]
"""An engine's ids for each probe that it answered."""
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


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
        if chat := next((chat for chat in chats if renderer.sample(chat) is not None), None):
            probes[name] = chat
    return probes


def chat_sample(renderer: Renderer) -> str:
    """The text of a chat of several turns. It is empty if the format takes none."""
    samples = (renderer.sample(chat) for chat in _CHATS["multi_turn"])
    return "".join(part for part in next(filter(None, samples), ()) if isinstance(part, str))


def prints_date(renderer: Renderer, probe: Json) -> bool:
    if "messages" not in probe:
        return False
    dates = datetime.date(1999, 1, 1), datetime.date(2002, 2, 2)
    first, second = (renderer.with_traits(EngineTraits(date=date)).sample(probe) for date in dates)
    return first != second


@dataclass(frozen=True)
class Reading:
    """One way to read a model's requests. It is replaced as a whole, so that a thread sees no mixture."""

    variant: str
    renderer: Renderer
    encoder: Encoder

    @property
    def chat_encoder(self) -> Encoder:
        return self.encoder.plain if self.renderer.writes_ids else self.encoder

    def probe_ids(self, probe: Json) -> list[int]:
        if "prompt" in probe:
            prompt = self.encoder.encode(probe["prompt"], True, None, Budget())
        else:
            parts = self.renderer.sample(probe) or []
            adds = self.renderer.adds_special_tokens
            prompt = encode_parts(parts, self.chat_encoder, adds, None, Budget(), 1 << 30)
        ids: list[int] = prompt.tokens.tolist()
        return ids


class Calibration:
    """Finds the variant and the traits with which our ids for the probes equal an engine's."""

    def __init__(self, renderer: Renderer, variants: Variants) -> None:
        self._variants = variants
        self.probes = choose_probes(renderer, variants.special_tokens.get("eos_token", ""))
        self.dated = {name for name, probe in self.probes.items() if prints_date(renderer, probe)}
        """The names of the probes whose prompt shows the date."""
        # Each variant's ids for the other probes are kept, since a tokenizer takes seconds to build.
        self._undated_ids: dict[str, dict[str, list[int]]] = {}
        self.reading = self._build(variants.names[0], renderer)

    def differing(self, answers: Answers, reading: Reading) -> list[str]:
        answered = (name for name in self.probes if name in answers)
        return [name for name in answered if list(answers[name]) != reading.probe_ids(self.probes[name])]

    def adopt(self, answers: Answers, version: str | None) -> list[str]:
        """Keep the reading that agrees best, and return the probes that still differ. Callers take turns."""
        reading = self._best_variant(answers)
        traits = traits_of(reading.renderer.traits, answers, version)
        candidates = (
            replace(reading, renderer=reading.renderer.with_traits(each))
            for each in self._possible_traits(traits, answers, reading.encoder)
        )
        self.reading = min(candidates, key=lambda each: len(self.differing(answers, each)))
        return self.differing(answers, self.reading)

    def _best_variant(self, answers: Answers) -> Reading:
        def misses(variant: str) -> int:
            ours = self._undated_ids[variant]
            return sum(name in answers and list(answers[name]) != ids for name, ids in ours.items())

        best = self.reading
        for variant in self._variants.names:
            if not misses(best.variant):
                break
            try:
                built = None if variant in self._undated_ids else self._build(variant, best.renderer)
            except Exception:
                continue  # This class does not fit this vocabulary, so no engine runs it.
            if misses(variant) < misses(best.variant):
                best = built or self._build(variant, best.renderer)
        return best

    def _possible_traits(
        self, traits: EngineTraits, answers: Answers, encoder: Encoder
    ) -> Iterator[EngineTraits]:
        """The likeliest come first. An engine's date differs in another time zone, or where it is pinned."""
        answered = [answers[name] for name in self.dated if name in answers]
        if not answered:
            yield traits
            return
        today = datetime.date.today()
        dates = [None, *(today + datetime.timedelta(days) for days in (0, -1, 1))]
        if printed := _ISO_DATE.search(encoder.decode(answered[0])):
            with suppress(ValueError):
                dates.append(datetime.date.fromisoformat(printed[0]))
        for in_system in (False, True) if self.reading.renderer.format == "harmony" else (False,):
            yield from (replace(traits, date=date, instructions_in_system=in_system) for date in dates)

    def _build(self, variant: str, renderer: Renderer) -> Reading:
        reading = Reading(variant, renderer, self._variants.encoder(variant, chat_sample(renderer)))
        self._undated_ids[variant] = {
            name: reading.probe_ids(probe) for name, probe in self.probes.items() if name not in self.dated
        }
        return reading
