"""Reads a user's trace: JSON lines of Mooncake records, or of OpenAI requests."""

import codecs
import gzip
import io
import itertools
import json
import math
import random
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from fleetsim.server.served_model import load_model
from fleetsim.simulate.recorded import RecordedTurn, as_recorded, block_size_for, rebuild
from fleetsim.simulate.workload import Call, Piece
from scorer.prompts import parse_body
from scorer.request import Unscorable

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Line = tuple[str, dict[str, Any]]
"""The file and line number, for messages, and the record on that line."""

_ID_SIZES = (512, 256, 128, 64, 32, 16, 1024, 2048)
_FINEST_MOONCAKE_BLOCK = 64
_OUTPUT_LENGTH = 256
# Above every vocabulary and every numbered hash id, so that no later prompt hits an output by chance.
_FIRST_OUTPUT_ID = 2**31
_RECORD_START = '{"version":1,'
_PATHS = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/responses"}
_FORMATS = (
    "Each line must be a Mooncake record (timestamp, input_length, output_length, hash_ids) or an OpenAI "
    "request (messages or prompt, at the top or under body)."
)


class BadTrace(Exception):
    pass


class _MooncakeRecord(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    output_length: _Count
    hash_ids: list[int | str]
    session_id: Any = None
    timestamp: Any = None


@dataclass(slots=True)
class Trace:
    calls: list[Call]
    block_size: int
    """The finest block at which the trace tells prompts apart, unless that would be slow to simulate."""
    notes: list[str] = field(default_factory=list)
    """Tells the user what had to be assumed."""

    def first_calls(self, requests: int | None) -> list[Call]:
        """The earliest whole conversations that together have `requests` requests, or all of them."""
        counts = itertools.accumulate((1 + len(call.later_turns) for call in self.calls), initial=0)
        return [
            call for call, before in zip(self.calls, counts, strict=False) if before < (requests or math.inf)
        ]


def read_trace(path: Path, tokenizer: str | None = None, seed: int = 0) -> Trace:
    lines, damaged = _lines(path)
    if not lines:
        raise BadTrace(f"{path} has no requests. {_FORMATS}")
    is_mooncake = not lines[0][1].keys().isdisjoint(("hash_ids", "input_length"))
    turns = as_recorded([record for _, record in lines]) if is_mooncake else None
    if turns:
        trace = _recorded(turns, lines)
    else:
        trace = _mooncake(lines) if is_mooncake else _openai(lines, tokenizer)
    if damaged:
        numbers = ", ".join(map(str, damaged[:10])) + (", ..." if len(damaged) > 10 else "")
        trace.notes.append(
            f"{path}: skipped what is torn or damaged on {len(damaged):,} of its lines: line {numbers}."
        )
    for call, (_, record) in zip(trace.calls, lines, strict=True):
        call.tenant = "" if record.get("tenant") is None else str(record["tenant"])
    openings = _join_conversations(trace, lines)
    if any("timestamp" in record for _, record in lines):
        times = [_seconds(where, record) for where, record in openings]
        if not turns and _look_like_seconds(times):
            trace.notes.append(
                f"The timestamps are read as milliseconds, so {len(times):,} requests start within "
                f"{max(times) - min(times):.3g} s. If they are in seconds, multiply them and any "
                "delay by 1000."
            )
    else:
        trace.notes.append("The trace has no timestamps: requests come at random, 1 a second or at --rate.")
        rng = random.Random(seed)
        times = list(itertools.accumulate(rng.expovariate(1) for _ in openings))
    start = min(times)
    for call, time in zip(trace.calls, times, strict=True):
        call.at_s = time - start
    trace.calls.sort(key=lambda call: call.at_s)
    return trace


def _look_like_seconds(times: list[float]) -> bool:
    """Times that count from 0 do not show their unit. Seconds make a day pass in 86 s, at a high rate."""
    span = max(times) - min(times)
    if not span or min(times) >= 1e9:
        return False
    has_fractions = any(round(time * 1000, 6) % 1 for time in times)
    rate = (len(times) - 1) / span
    return rate > 200 or (span < 100 and (rate > 10 or has_fractions))


def _join_conversations(trace: Trace, lines: list[_Line]) -> list[_Line]:
    """Moves each later turn from `trace.calls` into its conversation, and returns the other calls' lines.

    A later turn has the `session_id` of an earlier line, a `delay` and no `timestamp` of its own.
    """
    turns_of: dict[str, list[Call]] = {}
    calls, trace.calls, openings = trace.calls, [], []
    for call, (where, record) in zip(calls, lines, strict=True):
        session, delay_s = record.get("session_id"), _delay_seconds(record)
        turns = None if session is None else turns_of.get(str(session))
        if turns is not None and delay_s is not None and record.get("timestamp") in (None, ""):
            call.at_s = delay_s
            turns.append(call)
        else:
            call.later_turns = turns_of[str(session)] = []
            trace.calls.append(call)
            openings.append((where, record))
    return openings


def _delay_seconds(record: dict[str, Any]) -> float | None:
    try:
        milliseconds = msgspec.convert(record.get("delay"), float, strict=False)
    except msgspec.ValidationError:
        return None
    return milliseconds / 1000 if 0 <= milliseconds < math.inf else None


def _lines(path: Path) -> tuple[list[_Line], list[int]]:
    """Returns the records, and the numbers of the lines that are damaged.

    Any file may end in half a line. In the router's own, records may also follow the tear of a crash.
    """
    text = _text(path)
    is_recorded = _RECORD_START in text
    lines: list[_Line] = []
    damaged: dict[int, str] = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        where = f"{path}, line {number}"
        if not line.strip():
            continue
        try:
            # Files that were joined with `cat` can have a byte order mark on any line.
            record = json.loads(line.strip().lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            detail = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            damaged[number] = f"{where} is not JSON ({detail}). Write one object on each line."
            if not is_recorded and line.endswith("\n"):
                raise BadTrace(damaged[number]) from None
            lines += [(where, record) for record in _whole_records(line)]
            continue
        if not isinstance(record, dict):
            raise BadTrace(f"{where} is not a JSON object. Write one on each line, as `jq -c '.[]'` does.")
        lines.append((where, record))
    if damaged and not lines:
        raise BadTrace(damaged[min(damaged)])
    return lines, list(damaged)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        if _RECORD_START.encode() in data:
            # A crash may tear a character, or leave zeros, which would pass for UTF-32.
            return data.decode(errors="replace")
        # This decoder leaves out half a character at the end.
        return codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
    except (OSError, EOFError, zlib.error) as error:
        raise BadTrace(f"{path} cannot be read: {error}") from None
    except UnicodeError as error:
        raise BadTrace(f"{path} is not UTF-8 text ({error}): save it as UTF-8.") from None


def _whole_records(damaged_line: str) -> Iterator[dict[str, Any]]:
    for start in re.finditer(re.escape(_RECORD_START), damaged_line):
        with suppress(ValueError, RecursionError):
            yield json.JSONDecoder().raw_decode(damaged_line, start.start())[0]


def _seconds(where: str, record: dict[str, Any]) -> float:
    stamp = record.get("timestamp")
    try:
        number = msgspec.convert(stamp, float, strict=False)
        if math.isfinite(number):
            # Unix time shows its unit by its size. As milliseconds, 1e9 would be weeks into the trace.
            return number / next((unit for unit in (1, 1e6, 1e9) if 1e9 <= number / unit < 1e10), 1000)
    except msgspec.ValidationError:
        pass
    try:
        moment = datetime.fromisoformat(str(stamp))
    except ValueError:
        raise BadTrace(
            f"{where}: timestamp is {str(stamp)[:40]}. Give every line milliseconds or an ISO 8601 time, or "
            "else the session_id of an earlier line and a delay of 0 or more milliseconds."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _recorded(turns: list[RecordedTurn], lines: list[_Line]) -> Trace:
    trace = Trace(rebuild(turns), block_size_for(turns))
    if estimated := sum(bool(turn.estimated) for turn in turns):
        trace.notes.append(f"The router estimated an output length or a delay in {estimated:,} records.")
    if len(models := {turn.model for turn in turns}) > 1:
        trace.notes.append(
            f"The trace has {len(models)} models or adapters, and every engine serves them all."
        )
    # In a file that was cut, a conversation may lack its start. It then starts with the one before it.
    latest = next((record["timestamp"] for _, record in lines if "timestamp" in record), None)
    sessions = set()
    for turn, (_, record) in zip(turns, lines, strict=True):
        if turn.session_id not in sessions and latest is not None:
            latest = record.setdefault("timestamp", latest)
        sessions.add(turn.session_id)
    return trace


def _mooncake(lines: list[_Line]) -> Trace:
    records = []
    sizes = list(_ID_SIZES)
    for where, line in lines:
        try:
            record = msgspec.convert(line, _MooncakeRecord, strict=False)
        except msgspec.ValidationError as error:
            raise BadTrace(f"{where}: {error}. {_FORMATS}") from None
        # Some traces give the last, partial block an id and some do not.
        fitting = [size for size in sizes if abs(record.input_length - len(record.hash_ids) * size) < size]
        if not fitting:
            raise BadTrace(
                f"{where}: {len(record.hash_ids)} hash_ids do not fit an input_length of "
                f"{record.input_length}. Give one id for each {sizes[0]} tokens."
            )
        sizes = fitting
        records.append(record)

    size = sizes[0]
    numbers: dict[str, int] = {}
    trace = Trace([], max(size, _FINEST_MOONCAKE_BLOCK))
    continuing = _turns_with_only_new_tokens(records, size, trace.notes)
    history: dict[str, list[Piece]] = {}
    for position, record in enumerate(records):
        ids = [numbers.setdefault(str(each), len(numbers)) for each in record.hash_ids]
        own = _FIRST_OUTPUT_ID + position
        starts = range(0, record.input_length, size)
        prompt = [
            (each, min(size, record.input_length - at)) for each, at in zip([*ids, own], starts, strict=False)
        ]
        if position in continuing:
            prompt = history[str(record.session_id)] + prompt
        output = own, max(1, record.output_length)
        history[str(record.session_id)] = [*prompt, output]
        trace.calls.append(Call.of(0, prompt, output))
    return trace


def _turns_with_only_new_tokens(records: list[_MooncakeRecord], size: int, notes: list[str]) -> set[int]:
    """In aiperf's form, a later turn leaves out the session's earlier prompts and answers.

    No field says so. But a whole prompt starts with the first id of the turn before, and is no shorter.
    """
    last_turns: dict[str, _MooncakeRecord] = {}
    untimed = set()
    repeating = fresh = 0
    for position, record in enumerate(records):
        if record.session_id in (None, ""):
            continue
        if before := last_turns.get(str(record.session_id)):
            if record.timestamp in (None, ""):
                untimed.add(position)
            if record.hash_ids and str(record.hash_ids[0]) in map(str, before.hash_ids[:1]):
                repeating += 1
            elif before.input_length >= size or record.input_length < before.input_length:
                fresh += 1
        last_turns[str(record.session_id)] = record
    if untimed and fresh > repeating:
        notes.append(
            f"Later turns list only their new tokens, as in aiperf's traces: {len(untimed):,} of them get "
            "their session's earlier prompts and answers in front."
        )
        return untimed
    # A few such turns are usual, since agents compact their context.
    if fresh > repeating / 10:
        notes.append(
            f"{fresh:,} later turns share no prefix with the turn before, and are read as whole prompts. If "
            "they list only their new tokens, as in aiperf's traces, give each its whole prompt."
        )
    return set()


def _openai(lines: list[_Line], tokenizer: str | None) -> Trace:
    model = load_model("trace", tokenizer)
    trace = Trace([], block_size=16)
    if tokenizer is None:
        trace.notes.append("With no --tokenizer, real text comes out about three times too long in tokens.")
    guessed = 0
    for position, (where, record) in enumerate(lines):
        body = record.get("body", record)
        guess = next((path for key, path in _PATHS.items() if isinstance(body, dict) and key in body), None)
        if guess is None:
            raise BadTrace(f"{where} is not a request. {_FORMATS}")
        path = str(record.get("url") or record.get("path") or guess)
        try:
            request = model.read(parse_body(path, json.dumps(body).encode()), None)
            output_length = msgspec.convert(record.get("output_length"), _Count | None, strict=False)
        except Unscorable as error:
            raise BadTrace(f"{where} cannot be tokenized: {error}") from None
        except msgspec.ValidationError as error:
            raise BadTrace(f"{where}: output_length: {error}") from None
        if output_length is None:
            output_length = 1 if path.endswith("/embeddings") else request.max_output_tokens
        guessed += output_length is None
        prompt = request.prompts[-1]
        if len(request.prompts) > 1 or not prompt.length:
            raise BadTrace(f"{where} has no prompt, or a list of them. Give each prompt its own line.")
        output_length = _OUTPUT_LENGTH if output_length is None else max(1, output_length)
        ids = np.append(prompt.tokens, np.uint32(_FIRST_OUTPUT_ID + position))
        repeats = np.append(np.ones_like(prompt.tokens), np.uint32(prompt.unknown_tokens + output_length))
        # Requests for different models share no blocks, so the model's name is used as an adapter's.
        name = body.get("model")
        trace.calls.append(
            Call(0, ids, repeats, prompt.length, output_length, name and str(name), request.salt)
        )
    if guessed:
        trace.notes.append(
            f"{guessed} requests have no output_length or max_tokens: they get {_OUTPUT_LENGTH}."
        )
    return trace
