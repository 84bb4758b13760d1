"""Endless varied text: prose and code recombined from Python's standard library, and made-up non-Latin text.

Real traffic keeps bringing words that a tokenizer's word cache has not met, so every kind has new ones.
"""

import random
import re
import sysconfig
from functools import cache
from itertools import accumulate
from pathlib import Path

_PHRASE_WORDS = 5
_NEW_WORD_SHARE = 0.03
_NAME = re.compile(r"[A-Za-z_]{4,}")
_ENGLISH = re.compile(r"^[ #]*([A-Za-z][a-z]*(?: [^\s=]+){5,})$", re.MULTILINE)
_SYLLABLES = [a + b + c for a in "bcdfghklmnprstvwz" for b in "aeiou" for c in ("", "", "n", "r", "s", "l")]


class _Zipf:
    def __init__(self, words: list[str]) -> None:
        self._words = words
        self._weights = list(accumulate(1 / rank for rank in range(3, len(words) + 3)))

    def draw(self, rng: random.Random, count: int) -> list[str]:
        return rng.choices(self._words, cum_weights=self._weights, k=count)


class _Corpus:
    def __init__(self) -> None:
        library = Path(sysconfig.get_path("stdlib"))
        paths = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
        left_out = ("test", "site-packages", "encodings")
        source = "\n".join(p.read_text("utf-8", "ignore") for p in paths if p.parent.name not in left_out)
        self.lines = source.splitlines()
        words = " ".join(_ENGLISH.findall(source)).split()
        self.phrases = [
            " ".join(words[at : at + _PHRASE_WORDS]) for at in range(0, len(words), _PHRASE_WORDS)
        ]
        rng = random.Random(0)
        self.cyrillic = _vocabulary(rng, "бвгдзклмнпрстхчш", "аеиоуыя")
        self.devanagari = _vocabulary(rng, "कगचजतदनपबमयरलवसह", "ािीुेो")
        # The common characters of GB 2312.
        han = [bytes((row, cell)).decode("gb2312") for row in range(0xB0, 0xD7) for cell in range(0xA1, 0xFF)]
        self.han = _Zipf(rng.sample(han, len(han)))


def _vocabulary(rng: random.Random, consonants: str, vowels: str) -> _Zipf:
    syllables = [consonant + vowel for consonant in consonants for vowel in vowels]
    lengths = (min(rank.bit_length() // 4 + 1, 4) for rank in range(100_000))
    return _Zipf(["".join(rng.choices(syllables, k=length)) for length in lengths])


@cache
def _corpus() -> _Corpus:
    return _Corpus()


class Texts:
    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._corpus = _corpus()

    def mixed(self, size: int) -> str:
        """About `size` bytes in JSON: by passage, 60% prose, 25% code and 15% non-Latin."""
        kinds = (self._prose, self._code, self._cyrillic, self._devanagari, self._chinese)
        passages = [self._new_word() + self._new_word()]
        while size > 0:
            passage = self._rng.choices(kinds, (60, 25, 6, 3, 6))[0]()
            length = len(passage.encode()) + passage.count("\n") + passage.count('"') + 4
            passages.append(passage[: len(passage) * size // length])
            size -= length
        return "\n\n".join(passages)

    def question(self, size: int) -> str:
        return f"{self._new_word()}{self._new_word()}: {self._prose()}"[:size]

    def _new_word(self) -> str:
        return "".join(self._rng.choices(_SYLLABLES, k=3))

    def _prose(self) -> str:
        rng = self._rng
        phrases = rng.choices(self._corpus.phrases, k=20)
        for _ in range(round(len(phrases) * _PHRASE_WORDS * _NEW_WORD_SHARE)):
            phrases.insert(rng.randrange(len(phrases)), self._new_word())
        return " ".join(phrases)

    def _code(self) -> str:
        start = self._rng.randrange(len(self._corpus.lines))
        code = "\n".join(self._corpus.lines[start : start + 16])
        for name in self._rng.choices(_NAME.findall(code) or ["self"], k=2):
            code = code.replace(name, self._new_word())
        return f"```python\n{code}\n```"

    def _cyrillic(self) -> str:
        return ". ".join(" ".join(self._corpus.cyrillic.draw(self._rng, 11)).capitalize() for _ in range(5))

    def _devanagari(self) -> str:
        return "। ".join(" ".join(self._corpus.devanagari.draw(self._rng, 10)) for _ in range(4))

    def _chinese(self) -> str:
        rng = self._rng
        return "，".join("".join(self._corpus.han.draw(rng, rng.randint(5, 18))) for _ in range(16)) + "。"
