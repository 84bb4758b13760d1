"""Prepares requests, and the stub engines' answers and events for them, before any timing starts."""

from dataclasses import dataclass
from itertools import count

import msgspec
import numpy as np

from bench.kv_events import BLOCK_SIZE, StoredBatch, chain_steps, new_hashes
from bench.report import InvalidRun
from bench.texts import Texts
from scorer.prompts import Model, ModelSettings, parse_body
from scorer.request import TokenIds

MODEL = "bench"
PATH = "/v1/chat/completions"
MARK = b"~job~"
"""A request's last message ends with this and the job's number, by which a stub engine finds the job."""
NUMBER_DIGITS = 9

_PREFIXES = 8
_QUESTION_BYTES = 160
_FRAME_BYTES, _TURN_FRAME_BYTES = 60, 55
_numbers = count()

_Message = dict[str, str]


@dataclass(frozen=True)
class Work:
    """A kind of request: its size, whether it has a shared prefix, and the length of its answer."""

    size: int
    """The body's size in bytes."""
    is_shared: bool
    output_tokens: int = 0
    """If any, the response is a stream of that many chunks."""
    token_seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.size / 1000:.0f} kB, {'shared prefix' if self.is_shared else 'never seen'}"

    def requests_in(self, seconds: float) -> int:
        """Guess how many requests take that long. It is a formula, so every side gets the same number."""
        return max(round(seconds / (0.0012 + self.size * (5e-8 if self.is_shared else 2e-7))), 3)


@dataclass(eq=False)
class SharedPrefix:
    """A conversation with which many requests begin."""

    messages: list[_Message]
    tokens: TokenIds
    """The tokens of the whole blocks that those requests share."""
    last_hash: int
    steps: list[StoredBatch]


@dataclass(slots=True)
class BenchJob:
    """One request as raw HTTP, with the events that it will cause."""

    work: Work
    number: int
    request: bytes
    prompt_tokens: int
    rendered: bytes
    """vLLM's answer at /render."""
    prefix: SharedPrefix | None
    steps: list[StoredBatch]
    """The events for the blocks that follow the shared prefix."""


class JobMaker:
    def __init__(self, tokenizer: str) -> None:
        self.tokenizer = tokenizer
        self._model = Model.load(ModelSettings(name=MODEL, tokenizer=tokenizer))
        self._texts = Texts(seed=1)
        self._prefixes: dict[int, list[SharedPrefix]] = {}

    def make(self, work: Work, requests: int) -> list[BenchJob]:
        if not work.is_shared:
            return [self._job(work, None) for _ in range(requests)]
        prefixes = self.prefixes(work)
        return [self._job(work, prefixes[turn % len(prefixes)]) for turn in range(requests)]

    def prefixes(self, work: Work) -> list[SharedPrefix]:
        if work.is_shared and work.size not in self._prefixes:
            self._prefixes[work.size] = [self._prefix(work.size) for _ in range(_PREFIXES)]
        return self._prefixes[work.size] if work.is_shared else []

    def size_of(self, tokens: int) -> int:
        """The body size at which a chat has that many tokens on average."""
        size = 4 * tokens
        sample = self.make(Work(size, is_shared=False), 32)
        return round(size * tokens * len(sample) / sum(job.prompt_tokens for job in sample))

    def _history(self, size: int) -> list[_Message]:
        """A system message and whole exchanges: 3 turns at 2 kB, 9 at 32 kB and 31 at 400 kB."""
        turns = int(size**0.5 / 42) * 2 + 1
        each = (size - _FRAME_BYTES - _QUESTION_BYTES) // turns - _TURN_FRAME_BYTES
        roles = ["system", *["user", "assistant"] * (turns // 2)]
        return [{"role": role, "content": self._texts.mixed(each)} for role in roles]

    def _prefix(self, size: int) -> SharedPrefix:
        messages = self._history(size)
        first, second = (self._tokenize(_body(messages, question)) for question in ("a", "b"))
        blocks = int(np.argmax(first != second)) // BLOCK_SIZE
        tokens, hashes = first[: blocks * BLOCK_SIZE], new_hashes(blocks)
        return SharedPrefix(messages, tokens, int(hashes[-1]), chain_steps(tokens, hashes))

    def _job(self, work: Work, prefix: SharedPrefix | None) -> BenchJob:
        number = next(_numbers)
        options: dict[str, object] = {"max_tokens": work.output_tokens or 16}
        if work.output_tokens:
            options |= {"stream": True, "stream_options": {"include_usage": True}}
        history = prefix.messages if prefix else self._history(work.size)
        mark = f" {MARK.decode()}{number:0{NUMBER_DIGITS}}"
        body = _body(history, self._texts.question(_QUESTION_BYTES - len(mark)) + mark, **options)
        own = tokens = self._tokenize(body)
        if prefix:
            shared, own = np.split(tokens, [len(prefix.tokens)])
            if not np.array_equal(shared, prefix.tokens):
                raise InvalidRun("a request does not start with the tokens of its prefix")
        steps = chain_steps(own, new_hashes(len(own) // BLOCK_SIZE), prefix.last_hash if prefix else None)
        head = f"POST {PATH} HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        request = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
        rendered = msgspec.json.encode({"token_ids": tokens.tolist()})
        return BenchJob(work, number, request, len(tokens), rendered, prefix, steps)

    def _tokenize(self, body: bytes) -> TokenIds:
        return self._model.read(parse_body(PATH, body)).prompts[0].tokens


def _body(history: list[_Message], question: str, **options: object) -> bytes:
    messages = [*history, {"role": "user", "content": question}]
    return msgspec.json.encode({"model": MODEL, "messages": messages, **options})
