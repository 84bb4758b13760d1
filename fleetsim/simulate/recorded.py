"""Rebuilds the prompts of a trace that the router recorded, more finely than its blocks of 512 tokens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec

from fleetsim.simulate.workload import Call, Piece

_VERSION = "1"
_BLOCK_TOKENS = 512
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class RecordedTurn(msgspec.Struct):
    """One line of the trace. docs/capacity.md describes the fields."""

    input_length: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    output_length: _Count
    hash_ids: list[int]
    session_id: str
    model: str
    shared_length: _Count = 0
    estimated: list[str] = []


def as_recorded(records: Sequence[dict[str, Any]]) -> list[RecordedTurn] | None:
    """Returns None for any other trace, which may use the name `version` for something of its own."""
    if any(str(record.get("version")).removesuffix(".0") != _VERSION for record in records):
        return None
    try:
        turns = msgspec.convert(records, list[RecordedTurn], strict=False)
    except msgspec.ValidationError:
        return None
    fits = all(len(turn.hash_ids) == -(-turn.input_length // _BLOCK_TOKENS) for turn in turns)
    return turns if fits else None


def rebuild(turns: Sequence[RecordedTurn]) -> list[Call]:
    """Makes a call for each turn, whose first `shared_length` tokens are the turn before and its answer.

    A hash id stands for the same tokens wherever it appears, so conversations still share their blocks.
    """
    _correct_estimated_outputs(turns)
    new_ids = itertools.count()
    blocks: dict[int, list[Piece]] = {}
    last_text: dict[str, list[Piece]] = {}
    calls = []
    for turn in turns:
        before = last_text.get(turn.session_id, [])
        prompt: list[Piece] = []
        for start, hash_id in zip(range(0, turn.input_length, _BLOCK_TOKENS), turn.hash_ids, strict=True):
            end = min(start + _BLOCK_TOKENS, turn.input_length)
            if _length(blocks.get(hash_id, ())) != end - start:
                pieces = list(_cut(before, start, min(end, turn.shared_length)))
                if rest := end - start - _length(pieces):
                    pieces.append((next(new_ids), rest))
                blocks[hash_id] = pieces
            prompt += blocks[hash_id]
        output = next(new_ids), max(1, turn.output_length)
        last_text[turn.session_id] = [*prompt, output]
        calls.append(Call.of(0, prompt, output))
    return calls


def block_size_for(turns: Sequence[RecordedTurn]) -> int:
    """Coarse blocks are faster to simulate. These understate the hit rate by less than half a point."""
    mean_length = sum(turn.input_length for turn in turns) / len(turns)
    return next((size for size in (512, 256, 128, 64, 32) if size <= mean_length / 128), 16)


def _correct_estimated_outputs(turns: Sequence[RecordedTurn]) -> None:
    """An answer was at least as long as the part of it that the next turn repeats."""
    last_turns: dict[str, RecordedTurn] = {}
    for turn in turns:
        before = last_turns.get(turn.session_id)
        if before and "output_length" in before.estimated and turn.shared_length > before.input_length:
            # The last token of an answer is never cached, so `shared_length` cannot include it.
            before.output_length = max(before.output_length, turn.shared_length - before.input_length + 1)
        last_turns[turn.session_id] = turn


def _length(pieces: Sequence[Piece]) -> int:
    return sum(count for _, count in pieces)


def _cut(pieces: Sequence[Piece], start: int, end: int) -> Iterator[Piece]:
    at = 0
    for token, count in pieces if start < end else ():
        if (overlap := min(at + count, end) - max(at, start)) > 0:
            yield token, overlap
        at += count
