"""Reads a user's trace: JSON lines of Mooncake records, or of OpenAI requests."""

import gzip
import itertools
import json
import math
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from fleetsim.server.served_model import load_model
from fleetsim.simulate.workload import Call
from scorer.prompts import parse_body
from scorer.request import Unscorable

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Line = tuple[str, dict[str, Any]]
"""Where a record stands, for messages, and the record."""

_ID_SIZES = (512, 256, 128, 64, 32, 16, 1024, 2048)
_FINEST_MOONCAKE_BLOCK = 64
_OUTPUT_LENGTH = 256
# Above every vocabulary and every numbered hash id, so that no later prompt hits an output by chance.
_FIRST_OUTPUT_ID = 2**31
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


@dataclass(slots=True)
class Trace:
    calls: list[Call]
    block_size: int
    """As fine as the trace can tell prompts apart, or as is worth the time."""
    notes: list[str] = field(default_factory=list)
    """What had to be assumed."""


def read_trace(path: Path, tokenizer: str | None = None, seed: int = 0) -> Trace:
    lines = list(_lines(path))
    if not lines:
        raise BadTrace(f"{path} has no requests. {_FORMATS}")
    is_mooncake = not lines[0][1].keys().isdisjoint(("hash_ids", "input_length"))
    trace = _mooncake(lines) if is_mooncake else _openai(lines, tokenizer)
    if any("timestamp" in record for _, record in lines):
        times = [_seconds(where, record) for where, record in lines]
    else:
        trace.notes.append("The trace has no timestamps: requests come at random, 1 a second or at --rate.")
        rng = random.Random(seed)
        times = list(itertools.accumulate(rng.expovariate(1) for _ in lines))
    start = min(times)
    for call, time in zip(trace.calls, times, strict=True):
        call.at_s = time - start
    trace.calls.sort(key=lambda call: call.at_s)
    return trace


def _lines(path: Path) -> Iterator[_Line]:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        text = data.decode(json.detect_encoding(data))
    except (OSError, EOFError, zlib.error) as error:
        raise BadTrace(f"{path} cannot be read: {error}") from None
    except UnicodeDecodeError as error:
        raise BadTrace(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8.") from None
    # Not splitlines(): it also splits at characters that JSON allows inside strings.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        where = f"{path}, line {number}"
        if not line.strip():
            continue
        try:
            record = json.loads(line.strip().lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            detail = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise BadTrace(f"{where} is not JSON ({detail}). Write one object on each line.") from None
        if not isinstance(record, dict):
            raise BadTrace(f"{where} is not a JSON object. Write one on each line, as `jq -c '.[]'` does.")
        yield where, record


def _seconds(where: str, record: dict[str, Any]) -> float:
    stamp = record.get("timestamp")
    try:
        number = msgspec.convert(stamp, float, strict=False)
        if math.isfinite(number):
            # As milliseconds, these would lie weeks into the trace. As seconds they are dates since 2001.
            return number if 1e9 <= number < 1e10 else number / 1000
    except msgspec.ValidationError:
        pass
    try:
        moment = datetime.fromisoformat(str(stamp))
    except ValueError:
        raise BadTrace(
            f"{where}: timestamp is {str(stamp)[:40]}. Give every line milliseconds or an ISO 8601 time."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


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
    calls = []
    for position, record in enumerate(records):
        ids = [numbers.setdefault(str(each), len(numbers)) for each in record.hash_ids]
        own = _FIRST_OUTPUT_ID + position
        starts = range(0, record.input_length, size)
        prompt = [
            (each, min(size, record.input_length - at)) for each, at in zip([*ids, own], starts, strict=False)
        ]
        calls.append(Call.of(0, prompt, (own, max(1, record.output_length))))
    return Trace(calls, max(size, _FINEST_MOONCAKE_BLOCK))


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
        # The model's name separates cache lines, as an adapter's does.
        name = body.get("model")
        trace.calls.append(
            Call(0, ids, repeats, prompt.length, output_length, name and str(name), request.salt)
        )
    if guessed:
        trace.notes.append(
            f"{guessed} requests have no output_length or max_tokens: they get {_OUTPUT_LENGTH}."
        )
    return trace
