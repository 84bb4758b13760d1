"""Writes live traffic as a Mooncake trace. `docs/capacity.md` describes the format."""

import secrets
import time
from dataclasses import dataclass

import msgspec

from extproc.observers.trace_file import TraceFile
from extproc.pipeline.outcomes import Ended, Ending, Passed, UsageRead
from scorer import Request
from scorer.conversations import Conversations
from scorer.index.keys import chain, root_key
from scorer.misses import Miss
from scorer.misses.history import STEP

_VERSION = 1
_BLOCK_TOKENS = 512
# JSON readers keep integers exact up to this many bits.
_ID_BITS = 53
_MAX_TENANT_CHARS = 128
# A template may write the last few tokens of a prompt differently in the next turn.
_UNSETTLED_TOKENS = 8
_STEPS_SEARCHED = 3


class _Record(msgspec.Struct, omit_defaults=True, kw_only=True):
    version: int
    timestamp: int | None = None
    input_length: int
    output_length: int
    hash_ids: list[int]
    model: str
    tenant: str = ""
    session_id: str
    delay: int | None = None
    shared_length: int | None = None
    estimated: list[str] = []


@dataclass(slots=True)
class _LastTurn:
    session_id: str
    ended_at: float
    is_end_estimated: bool
    epoch: int


@dataclass(slots=True)
class _Open:
    """A request that will be written once it ends."""

    record: _Record
    arrived_at: float
    before: _LastTurn | None
    mark: int | None
    """The fingerprint by which the conversation's next turn will be recognised."""
    estimated_seconds: float


class Recorder:
    def __init__(self, file: TraceFile, conversations: Conversations) -> None:
        self._file = file
        self._last_turns = conversations.by_name
        self._open: dict[int, _Open] = {}
        self._unix_offset = time.time() - time.monotonic()
        self._encode = msgspec.json.Encoder().encode

    def begin(
        self,
        number: int,
        request: Request,
        miss: Miss,
        best_tokens: int,
        tenant: str,
        arrived_at: float,
        output_tokens: int,
        seconds: float,
    ) -> None:
        """A request continues a conversation if its prompt goes on where an earlier prompt ended.

        `output_tokens` and `seconds` are estimates, for a request whose response or end we will not see.
        """
        seen_steps = miss.seen_tokens // STEP
        marks = miss.prints[max(seen_steps - _STEPS_SEARCHED, 0) : seen_steps].tolist()
        earlier = (self._last_turns.pop(mark, None) for mark in reversed(marks))
        before = next((each for each in earlier if isinstance(each, _LastTurn)), None)
        record = _Record(
            version=_VERSION,
            input_length=request.prompt_tokens,
            output_length=output_tokens,
            estimated=["output_length"],
            hash_ids=_hash_ids(request),
            model=request.adapter or request.model,
            tenant=tenant[:_MAX_TENANT_CHARS],
            session_id=secrets.token_hex(6),
            shared_length=min(max(miss.seen_tokens, best_tokens), request.prompt_tokens),
        )
        # A mark inside a shared prefix would join strangers into one conversation.
        steps = (len(request.prompts[-1].tokens) - _UNSETTLED_TOKENS) // STEP
        mark = int(miss.prints[steps - 1]) if steps > seen_steps else None
        self._open[number] = _Open(record, arrived_at, before, mark, seconds)

    def on_usage_read(self, read: UsageRead) -> None:
        if (turn := self._open.get(read.leg.number)) and read.output_tokens is not None:
            turn.record.output_length, turn.record.estimated = read.output_tokens, []

    def on_ended(self, ended: Ended) -> None:
        if ended.leg.role != "prefill":
            self.on_passed(Passed(ended.leg.number, ended.ending, ended.status, ended.now))

    def on_passed(self, passed: Passed) -> None:
        turn = self._open.pop(passed.number, None)
        if turn is None or passed.ending is Ending.CANCELLED or (passed.status or 200) >= 400:
            return
        is_end_seen = passed.ending is Ending.SEEN
        ended_at = passed.now if is_end_seen else turn.arrived_at + turn.estimated_seconds
        record, before, epoch = turn.record, turn.before, self._file.epoch
        if before and before.epoch == epoch:
            record.session_id = before.session_id
            record.delay = max(round(1000 * (turn.arrived_at - before.ended_at)), 0)
            if before.is_end_estimated:
                record.estimated.append("delay")
        else:
            record.timestamp, record.shared_length = round(1000 * (turn.arrived_at + self._unix_offset)), None
        self._file.append(self._encode(record) + b"\n")
        if turn.mark is not None:
            self._last_turns[turn.mark] = _LastTurn(record.session_id, ended_at, not is_end_seen, epoch)


def _hash_ids(request: Request) -> list[int]:
    """Keys start from a secret of this process, so nobody can test a guess at a prompt against them."""
    tokens = request.prompts[-1].tokens
    root = root_key(request.adapter or request.model, request.salt)
    keys = chain(root, tokens.data.cast("B"), _BLOCK_TOKENS)
    if len(rest := tokens[len(keys) * _BLOCK_TOKENS :]):
        keys += chain(keys[-1] if keys else root, rest.data.cast("B"), len(rest))
    # Tokens that we do not know, such as those of an image, match nothing.
    unknown_blocks = -(-request.prompt_tokens // _BLOCK_TOKENS) - len(keys)
    return [key >> (64 - _ID_BITS) for key in keys] + [
        secrets.randbits(_ID_BITS) for _ in range(unknown_blocks)
    ]
