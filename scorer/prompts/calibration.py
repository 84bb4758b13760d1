"""Finds the tokenizer variant and the engine traits with which our ids for the probes equal an engine's."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec import convert

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.budget import Budget
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.parts import encode_parts
from scorer.prompts.probes import chat_sample, choose_probes, prints_date, traits_of
from scorer.prompts.settings import EngineTraits, Json
from scorer.prompts.tokenizer.encoder import Encoder
from scorer.prompts.tokenizer.variants import Variants

Answers = Mapping[str, Sequence[int]]
"""An engine's ids for each probe that it answered."""
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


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
            parts = self.renderer.sample(convert(probe, ChatRequest)) or []
            adds = self.renderer.adds_special_tokens
            prompt = encode_parts(parts, self.chat_encoder, adds, None, Budget(), 1 << 30)
        ids: list[int] = prompt.tokens.tolist()
        return ids


class Calibration:
    def __init__(self, renderer: Renderer, variants: Variants) -> None:
        self._variants = variants
        self.probes = choose_probes(renderer, variants.special_tokens.get("eos_token", ""))
        self.dated = {name for name, probe in self.probes.items() if prints_date(renderer, probe)}
        """The names of the probes whose prompt shows the date."""
        # Each variant's ids for the other probes are kept, since a tokenizer takes seconds to build.
        self._undated_ids: dict[str, dict[str, list[int]]] = {}
        self.reading = self._build(variants.names[0], renderer)

    def differing(self, answers: Answers, reading: Reading) -> list[str]:
        probes = self.probes.items()
        return [
            name
            for name, probe in probes
            if name in answers and list(answers[name]) != reading.probe_ids(probe)
        ]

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
