"""Requests, with all that the stub engines will need for them worked out before the clock starts."""

from dataclasses import dataclass
from itertools import count

import msgspec
import numpy as np

from bench.kv_events import BLOCK_SIZE, Step, chain_steps, new_hashes
from bench.report import Invalid
from bench.texts import Texts
from scorer.prompts import Model, ModelSettings, parse_body
from scorer.request import TokenIds

MODEL = "bench"
PATH = "/v1/chat/completions"
MARK = b"~job~"
"""Stands before a job's number at the end of its last message, which every side passes on."""
NUMBER_DIGITS = 9

_FAMILIES = 8
_QUESTION_BYTES = 160
_FRAME_BYTES, _TURN_FRAME_BYTES = 60, 55
_numbers = count()

_Message = dict[str, str]


@dataclass(frozen=True)
class Work:
    size: int
    """Of the body, in bytes."""
    is_shared: bool
    output_tokens: int = 0
    """If any, the response is a stream of that many chunks."""
    token_seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.size / 1000:.0f} kB, {'shared prefix' if self.is_shared else 'never seen'}"

    def requests_in(self, seconds: float) -> int:
        """By a rough cost, so that every side gets the same requests."""
        return max(round(seconds / (0.0012 + self.size * (5e-8 if self.is_shared else 2e-7))), 3)


@dataclass(eq=False)
class Family:
    """A conversation that many requests go on from."""

    messages: list[_Message]
    tokens: TokenIds
    """The whole blocks that they share."""
    last_hash: int
    steps: list[Step]


@dataclass(slots=True)
class Job:
    work: Work
    number: int
    request: bytes
    prompt_tokens: int
    rendered: bytes
    """vLLM's answer at /render."""
    family: Family | None
    steps: list[Step]
    """For the blocks after the family's."""


class JobMaker:
    def __init__(self, tokenizer: str) -> None:
        self.tokenizer = tokenizer
        self._model = Model.load(ModelSettings(name=MODEL, tokenizer=tokenizer))
        self._texts = Texts(seed=1)
        self._families: dict[int, list[Family]] = {}

    def make(self, work: Work, requests: int) -> list[Job]:
        if not work.is_shared:
            return [self._job(work, None) for _ in range(requests)]
        families = self.families(work)
        return [self._job(work, families[turn % len(families)]) for turn in range(requests)]

    def families(self, work: Work) -> list[Family]:
        if work.is_shared and work.size not in self._families:
            self._families[work.size] = [self._family(work.size) for _ in range(_FAMILIES)]
        return self._families[work.size] if work.is_shared else []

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

    def _family(self, size: int) -> Family:
        messages = self._history(size)
        first, second = (self._tokenize(_body(messages, question)) for question in ("a", "b"))
        blocks = int(np.argmax(first != second)) // BLOCK_SIZE
        tokens, hashes = first[: blocks * BLOCK_SIZE], new_hashes(blocks)
        return Family(messages, tokens, int(hashes[-1]), chain_steps(tokens, hashes))

    def _job(self, work: Work, family: Family | None) -> Job:
        number = next(_numbers)
        options: dict[str, object] = {"max_tokens": work.output_tokens or 16}
        if work.output_tokens:
            options |= {"stream": True, "stream_options": {"include_usage": True}}
        history = family.messages if family else self._history(work.size)
        mark = f" {MARK.decode()}{number:0{NUMBER_DIGITS}}"
        body = _body(history, self._texts.question(_QUESTION_BYTES - len(mark)) + mark, **options)
        own = tokens = self._tokenize(body)
        if family:
            shared, own = np.split(tokens, [len(family.tokens)])
            if not np.array_equal(shared, family.tokens):
                raise Invalid("a request does not start with the tokens of its family")
        steps = chain_steps(own, new_hashes(len(own) // BLOCK_SIZE), family.last_hash if family else None)
        head = f"POST {PATH} HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        request = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
        rendered = msgspec.json.encode({"token_ids": tokens.tolist()})
        return Job(work, number, request, len(tokens), rendered, family, steps)

    def _tokenize(self, body: bytes) -> TokenIds:
        return self._model.read(parse_body(PATH, body)).prompts[0].tokens


def _body(history: list[_Message], question: str, **options: object) -> bytes:
    messages = [*history, {"role": "user", "content": question}]
    return msgspec.json.encode({"model": MODEL, "messages": messages, **options})
