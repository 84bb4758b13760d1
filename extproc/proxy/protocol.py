"""The endpoint-picker protocol: what we read from ext_proc messages, and our answers as bytes.

Protobuf merges serialized messages that are joined, so an answer is put together from cached parts.
"""

import json
import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from envoy_data_plane.envoy.config.core.v3 import HeaderValueOptionHeaderAppendAction as Append
from envoy_data_plane.envoy.extensions.filters.http.ext_proc import v3 as ext_proc
from google.protobuf.struct_pb2 import Value

from extproc.pipeline.request import Caller, Head, Refused, Summary
from extproc.proxy import names
from extproc.proxy.messages import Headers, ProcessingResponse, ProxyMessage

NO_BODY = int(ext_proc.ProcessingModeBodySendMode.NONE)
STREAMED = int(ext_proc.ProcessingModeBodySendMode.STREAMED)
BUFFERED = int(ext_proc.ProcessingModeBodySendMode.BUFFERED)
FULL_DUPLEX = int(ext_proc.ProcessingModeBodySendMode.FULL_DUPLEX_STREAMED)
_SEND = int(ext_proc.ProcessingModeHeaderSendMode.SEND)

# Some Envoy builds refuse a streamed piece above 64 KiB.
_PIECE_BYTES = 62_000
_RETRY_AFTER_SECONDS = 5
_DECISION_NUMBERS = ("cached_tokens", "prompt_tokens", "wait_ms", "predicted_ttft_ms")
_DOUBLE = struct.Struct("<d")
_MOST_TEXT = 128
HEAD_HEADERS = frozenset((":path", ":method", "content-length"))


class BodyModes(NamedTuple):
    request: int
    response: int | None
    """None if the proxy has not stated it and we could not find out."""


def read_modes(first: ProxyMessage) -> BodyModes | None:
    if not first.HasField("protocol_config"):
        return None
    stated = first.protocol_config
    return BodyModes(stated.request_body_mode, stated.response_body_mode)


def read_head(headers: Headers, wanted: frozenset[str], caller: Caller) -> Head:
    """`wanted` must have `HEAD_HEADERS`."""
    found = {
        key: header.raw_value.decode(errors="replace") or header.value
        for header in headers.headers.headers
        if (key := header.key) in wanted
    }
    path, method = found.pop(":path", ""), found.pop(":method", "POST")
    length = found.pop("content-length", "")
    size = int(length) if length.isdecimal() and len(length) < 20 else 0
    return Head(path, found, method, size, not headers.end_of_stream, caller)


def read_response(headers: Headers) -> tuple[int, bool]:
    """Returns the status, and whether the engine has finished. It has if it knows the response's length."""
    status = key = ""
    for header in headers.headers.headers:
        if (key := header.key) == ":status":
            status = header.raw_value.decode("latin-1") or header.value
        elif key == "content-length":
            break
    return int(status) if status.isdecimal() else 0, headers.end_of_stream or key == "content-length"


def read_subset(message: ProxyMessage) -> frozenset[str] | None:
    value = _metadata(message, names.SUBSET_NAMESPACE, names.SUBSET)
    if value is None:
        return None
    listed = [each.string_value for each in value.list_value.values] or value.string_value.split(",")
    return frozenset(filter(None, map(str.strip, listed)))


def read_served(message: ProxyMessage) -> str | None:
    value = _metadata(message, names.LB_NAMESPACE, names.SERVED)
    return None if value is None else value.string_value or None


def _metadata(message: ProxyMessage, namespace: str, key: str) -> Value | None:
    namespaces = message.metadata_context.filter_metadata
    return namespaces[namespace].fields.get(key) if namespace in namespaces else None


def _bytes(answer: Any) -> bytes:
    serialized: bytes = answer.SerializeToString()
    return serialized


def _answer(**fields: object) -> bytes:
    return _bytes(ProcessingResponse(**fields))


def _dynamic(namespace: str, **values: object) -> bytes:
    return _answer(dynamic_metadata={"fields": {namespace: {"struct_value": {"fields": values}}}})


def _set_headers(mutation: Any, headers: Mapping[str, str]) -> None:
    for key, value in headers.items():
        option = mutation.set_headers.add(append_action=int(Append.OVERWRITE_IF_EXISTS_OR_ADD))
        option.header.key, option.header.raw_value = key, value.encode()


@lru_cache
def go_on(phase: str) -> bytes:
    """Answers a message of that phase in kind, changing nothing."""
    return _answer(**{phase: {}})


def more_time(seconds: float) -> bytes:
    """Asks Envoy to wait that long for the answer that is due. It ignores a time above its own limit."""
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return _answer(override_message_timeout={"seconds": whole, "nanos": milliseconds * 1_000_000})


@lru_cache
def drop_headers(phase: str, dropped: tuple[str, ...]) -> bytes:
    """Envoy removes headers before it sets any, so the same answer may also set these."""
    return _answer(**{phase: {"response": {"header_mutation": {"remove_headers": dropped}}}})


NOTHING = more_time(0)
"""A message that Envoy ignores."""
AWAIT_BODY = drop_headers("request_headers", (names.DESTINATION,))
"""Drops the client's own choice, so that none is left should we fail before the pick."""
SCREENED = _dynamic(names.SCREENED_NAMESPACE, body={"bool_value": True})
"""Tells the shipped Envoy's guard that it need not look at the body."""
_BODY_MODES = {"request_body_mode": BUFFERED, "response_body_mode": STREAMED}
_HEADER_MODES = {"response_header_mode": _SEND, "response_trailer_mode": _SEND}
SHOW_RESPONSE = _answer(mode_override=_BODY_MODES | _HEADER_MODES)
"""Asks a proxy in the buffered mode for the response's body. Envoy replaces the whole mode."""


def rewrite(phase: str, headers: Mapping[str, str], buffered_body: bytes | None = None) -> bytes:
    """Sets headers, and replaces the body if one is given."""
    answer = ProcessingResponse()
    response = getattr(answer, phase).response
    _set_headers(response.header_mutation, headers)
    if buffered_body is not None:
        response.body_mutation.body = buffered_body
    return _bytes(answer)


@lru_cache(maxsize=8192)
def destination(phase: str, targets: str) -> bytes:
    metadata = _dynamic(names.LB_NAMESPACE, **{names.DESTINATION: {"string_value": targets}})
    return rewrite(phase, {names.DESTINATION: targets}) + metadata


def scores(targets: str, by_target: Mapping[str, float]) -> bytes:
    """Goes after `destination`, whose `envoy.lb` entry it replaces."""
    answer = ProcessingResponse()
    entries = answer.dynamic_metadata.fields[names.LB_NAMESPACE].struct_value.fields
    entries[names.DESTINATION].string_value = targets
    for target, score in by_target.items():
        entries[names.SCORES].struct_value.fields[target].number_value = score
    return _bytes(answer)


def decision(summary: Summary) -> bytes:
    """For the access log. Its numbers differ each time, so they are written into a cached form."""
    endpoint, cached, reason, rank, prefiller, arrival, prompt_tokens, sent_at, first_token_at = summary
    at, name, tenant = arrival[:3] if arrival else (sent_at, None, None)
    form, places = _decision_form(
        endpoint, reason, rank, prefiller, name and name[:_MOST_TEXT], tenant and tenant[:_MOST_TEXT]
    )
    message = bytearray(form)
    numbers = cached, prompt_tokens, round((sent_at - at) * 1e3), round(max(first_token_at - at, 0) * 1e3)
    for place, number in zip(places, numbers, strict=False):
        _DOUBLE.pack_into(message, place, number)
    return bytes(message)


@lru_cache(maxsize=8192)
def _decision_form(*values: str | int | None) -> tuple[bytes, list[int]]:
    """Returns the message, and the place of each number in it. No text has the bytes that mark those."""
    answer, is_read = ProcessingResponse(), values[-1] is not None
    marks = [b"\xff" * 7 + bytes([at]) for at in range(len(_DECISION_NUMBERS) if is_read else 1)]
    entries = answer.dynamic_metadata.fields[names.DECISION_NAMESPACE].struct_value.fields
    for key, value in zip(
        ("endpoint", "reason", "rank", "prefiller", "model", "tenant"), values, strict=True
    ):
        if isinstance(value, str):
            entries[key].string_value = value.encode(errors="replace").decode()
        elif value is not None:
            entries[key].number_value = value
    for key, mark in zip(_DECISION_NUMBERS, marks, strict=False):
        (entries[key].number_value,) = _DOUBLE.unpack(mark)
    return (form := _bytes(answer)), [form.index(mark) for mark in marks]


def decision_headers(summary: Summary) -> bytes:
    named = zip(("endpoint", "cached-tokens", "reason", "rank", "prefiller"), summary, strict=False)
    headers = {f"x-prefixroute-{name}": str(value) for name, value in named if value is not None}
    return rewrite("response_headers", headers)


def echo(phase: str, body: bytes, ends_stream: bool) -> Iterable[bytes]:
    """In full duplex mode Envoy keeps no copy of a body, so every byte must go back."""
    if len(body) <= _PIECE_BYTES:
        return (_piece(phase, body, ends_stream),)
    return (
        _piece(phase, body[start : start + _PIECE_BYTES], ends_stream and start + _PIECE_BYTES >= len(body))
        for start in range(0, len(body), _PIECE_BYTES)
    )


def _piece(phase: str, body: bytes, ends_stream: bool) -> bytes:
    answer = ProcessingResponse()
    piece = getattr(answer, phase).response.body_mutation.streamed_response
    piece.body, piece.end_of_stream = body, ends_stream
    return _bytes(answer)


def own_answer(body: bytes, status: int = 200, details: str = "prefixroute", cause: str = "") -> bytes:
    """Answers the client with JSON, in place of an engine."""
    answer = ProcessingResponse()
    response = answer.immediate_response
    response.status.code, response.details, response.body = status, details, body
    _set_headers(response.headers, {"content-type": "application/json"})
    if cause:
        _set_headers(response.headers, {"x-llm-d-request-dropped-reason": cause})
    if status == 429:
        _set_headers(response.headers, {"retry-after": str(_RETRY_AFTER_SECONDS)})
    return _bytes(answer)


def refusal(refused: Refused, now: float) -> bytes:
    """An answer to the client, in the form of OpenAI's errors."""
    status, code = refused.status, refused.code
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    body = json.dumps({"error": {"message": str(refused), "type": kind, "param": None, "code": code}})
    summary = Summary("", 0, code, arrival=refused.arrival, sent_at=now)
    return own_answer(body.encode(), status, f"prefixroute_{code}", refused.cause) + decision(summary)
