"""Request bodies that cost the router a full tokenization, and the client and the engines very little."""

import itertools
import random

from fleetsim.stack import MODEL
from fleetsim.tiny_model import words

SHORT_READ = {"x-fake-prompt-characters": "200"}
"""With this header a fake engine reads only the start of the prompt."""


class NewPrompts:
    """Completions whose prompts are different stretches of one long text, so that no cache has seen them.

    Each asks to keep only its last 15 tokens. The router must tokenize all of it to find those, and then
    expects no block of it. Otherwise it would hold requests for engines that never announce these prompts.
    """

    def __init__(self, seed: int, size: int = 32_000) -> None:
        self._rng = random.Random(seed)
        self._text = words(self._rng, 100_000).encode()
        self._text *= 1 + size // len(self._text)
        self._size = size
        self._numbers = itertools.count()

    def body(self) -> bytes:
        start = self._rng.randrange(len(self._text) - self._size)
        prompt = b"%d %s" % (next(self._numbers), self._text[start : start + self._size])
        return b'{"model":"%s","max_tokens":1,"truncate_prompt_tokens":15,"prompt":"%s"}' % (
            MODEL.encode(),
            prompt,
        )
