"""A request's path and bytes, as parsed JSON."""

import json
from dataclasses import dataclass
from enum import StrEnum

import msgspec
import numpy as np

from scorer.prompts.settings import Json
from scorer.request import Reason, Unscorable

# Parsing holds the GIL, and a value costs up to 30 times its text. Smaller bodies cannot reach these.
_COUNTED_BYTES = 1_000_000
_PIECE_BYTES = 512 << 10
_MAX_CONTAINERS = 500_000
_MAX_KEYS = 500_000
_MAX_VALUES = 2_500_000
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")


class Api(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    MESSAGES = "messages"
    EMBEDDINGS = "embeddings"
    GENERATE = "generate"
    """SGLang's own route. It takes a text or token ids, and names no model."""
    TOKENS = "tokens"
    """vLLM's route for token ids in and out, which RL rollouts use."""


_TOKENS_PATH = "/inference/v1/generate"
_PATHS = {
    "/v1/chat/completions": Api.CHAT,
    "/v1/completions": Api.COMPLETIONS,
    "/v1/responses": Api.RESPONSES,
    "/v1/messages": Api.MESSAGES,
    "/v1/embeddings": Api.EMBEDDINGS,
    "/generate": Api.GENERATE,
    _TOKENS_PATH: Api.TOKENS,
}
_OTHER_GENERATE = ("/v1/generate", "/api/generate")  # These take other bodies.


@dataclass(slots=True)
class Body:
    api: Api
    model: str | None
    """The model's name as the client wrote it."""
    fields: Json
    """Reading a body never changes these, so it can be read again."""
    oversized: bool = False
    """True if the body has too many values to parse. Its model is still known, so it is routed by load."""
    max_model_len: int | None = None
    """That of the engines for which it is read. It counts only if the body `cuts_to_context`."""

    @property
    def cuts_to_context(self) -> bool:
        """Whether it may ask the engine to shorten a prompt to the engine's own `max_model_len`."""
        fields = self.fields
        return (
            fields.get("truncate_prompt_tokens") in (-1, "-1")
            or fields.get("truncation", "disabled") != "disabled"
        )

    @property
    def brings_template(self) -> bool:
        kwargs = self.fields.get("chat_template_kwargs")
        return self.fields.get("chat_template") is not None or (
            isinstance(kwargs, dict) and kwargs.get("chat_template") is not None
        )


class _ModelOnly(msgspec.Struct):
    model: str | None = None


_decode = msgspec.json.Decoder().decode


def api_of(path: str) -> Api | None:
    """The API that a path belongs to, behind any prefix and before any query string."""
    if path in _PATHS:
        return _PATHS[path]
    path = path.partition("?")[0].rstrip("/")
    if path.endswith(_TOKENS_PATH):
        return Api.TOKENS
    if path.endswith("/generate") and not path.endswith(_OTHER_GENERATE):
        return Api.GENERATE
    return _PATHS.get(path[path.rfind("/v1/") :])


def parse_body(path: str, body: bytes) -> Body:
    api = api_of(path)
    if api is None:
        raise Unscorable(Reason.UNKNOWN_PATH, f"only these paths are scored: {', '.join(_PATHS)}")
    if not body:
        raise Unscorable(Reason.NO_BODY, "the request has no body")
    try:
        if has_too_many_values(body):
            return Body(api, msgspec.json.decode(body, type=_ModelOnly).model or None, {}, oversized=True)
        try:
            fields = _decode(body)
        except msgspec.DecodeError:
            # vLLM uses Python's parser, which also takes NaN, 1e999, lone surrogates and a byte order mark.
            fields = json.loads(body)
    except RecursionError:
        raise Unscorable(Reason.BAD_JSON, "the body is nested too deeply") from None
    except (ValueError, msgspec.DecodeError) as error:
        if body.startswith(_COMPRESSED):
            raise Unscorable(Reason.COMPRESSED, "the body is compressed") from None
        raise Unscorable(Reason.BAD_JSON, f"the body is not JSON: {error}") from None
    if type(fields) is not dict:
        raise Unscorable(Reason.BAD_REQUEST, "the body must be a JSON object")
    model = None if api is Api.GENERATE else fields.get("model")
    if model is not None and not (type(model) is str and model.isprintable()):
        raise Unscorable(Reason.BAD_REQUEST, "`model` must be printable text")
    return Body(api, model or None, fields)


def has_too_many_keys(data: bytes) -> bool:
    return len(data) > _COUNTED_BYTES and _count(data, b":") > _MAX_KEYS


def has_too_many_values(data: bytes) -> bool:
    """Count the punctuation, without parsing. Punctuation inside strings counts too."""
    if len(data) <= _COUNTED_BYTES:
        return False
    containers = _count(data, b"{") + _count(data, b"[")
    return containers > _MAX_CONTAINERS or has_too_many_keys(data) or _count(data, b",") > _MAX_VALUES


def _count(data: bytes, mark: bytes) -> int:
    """`bytes.count` takes longer than parsing does. This compares many bytes at a time."""
    view, code = np.frombuffer(data, np.uint8), mark[0]
    pieces = (view[start : start + _PIECE_BYTES] for start in range(0, len(view), _PIECE_BYTES))
    return sum(int(np.count_nonzero(piece == code)) for piece in pieces)
