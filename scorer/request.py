"""What is left of a request once its body has been read: all that scoring and picking need."""

from dataclasses import dataclass, field
from enum import StrEnum
from sys import getsizeof

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.uint32]
"""One-dimensional and contiguous, so that it can be hashed without a copy."""
_OBJECT_BYTES = 400  # The headers of an array and of the objects around it.


class Reason(StrEnum):
    """Why a request has no score. The values are metric labels."""

    NO_BODY = "no_body"
    BAD_JSON = "bad_json"
    BAD_REQUEST = "bad_request"
    COMPRESSED = "compressed"
    UNKNOWN_PATH = "unknown_path"
    UNKNOWN_MODEL = "unknown_model"
    NO_TOKENIZER = "no_tokenizer"
    TEMPLATE_ERROR = "template_error"
    UNTRUSTED_TEMPLATE = "untrusted_template"
    SERVER_STATE = "server_state"
    TOO_LARGE = "too_large"
    ENGINE_TOKENIZE = "engine_tokenize"
    DEADLINE = "deadline"
    OVERLOADED = "overloaded"
    INTERNAL_ERROR = "internal_error"


class Unscorable(Exception):
    """The request's token ids cannot be known. The message may quote the request: never log it."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(slots=True)
class MediaItem:
    """An image, a sound or a video. The engine replaces its marker with ids that we must learn."""

    fingerprint: int
    """A 64-bit hash of all that the request says about the item. Equal items have equal fingerprints."""
    following: TokenIds
    """The ids after the item's marker, up to the next marker or the end of the prompt."""


@dataclass(slots=True)
class Prompt:
    tokens: TokenIds
    """The leading ids that are known exactly."""
    unknown_tokens: int = 0
    """An estimate of the rest: what follows the first media item, or the tokenized head."""
    media: tuple[MediaItem, ...] = ()
    """The media items, in the order of the prompt. Empty unless all the text around them is known."""
    before_media: TokenIds | None = field(default=None, repr=False)
    """Set where known items are spliced into `tokens`."""

    @property
    def head(self) -> TokenIds:
        """The ids before the first media item."""
        return self.tokens if self.before_media is None else self.before_media

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unknown_tokens


@dataclass(slots=True)
class Request:
    model: str
    """The configured name of the base model, whichever alias or adapter the client named."""
    prompts: tuple[Prompt, ...]
    """Never empty. More than one for a list of prompts."""
    adapter: str | None = None
    salt: str | None = None
    samples: int = 1
    max_output_tokens: int | None = None
    reads_cache: bool = True
    """False where vLLM skips its cache, as it does for prompt logprobs."""
    reannounces: bool = False
    """The engine will announce the reused blocks again (`kv_cache_report_mode: full`)."""
    has_hidden_key: bool = False
    """It has a cache of its own that events do not show (SGLang's `extra_key`), so a match is an estimate."""
    reports_usage: bool = False
    """The response will carry usage with a place for cached tokens."""
    session_id: str | None = None
    """The engine repeats this in the request's events, which tells requests with the same text apart."""
    session: bytes | None = None
    """A hash of the session that the client has named, and of its tenant and model."""
    ends_session: bool = False
    """The client says that no turn follows this one."""
    readings: "tuple[tuple[int, Request | None], ...]" = ()
    """The same body as other kinds of engine read it, or None if we cannot tell, each with a bit for the
    slot of every holder of that kind. The remaining holders read it as this request."""

    @property
    def prompt_tokens(self) -> int:
        prompts = self.prompts
        return prompts[0].length if len(prompts) == 1 else sum([prompt.length for prompt in prompts])

    @property
    def kept_bytes(self) -> int:
        """The memory that keeping the request takes. Whatever keeps requests must count this."""
        size = getsizeof(self.adapter) + getsizeof(self.salt) + getsizeof(self.session_id)
        for prompt in self.prompts:
            size += _array_bytes(prompt.tokens)
            if prompt.media:
                size += sum([_array_bytes(item.following) for item in prompt.media])
                size += 0 if prompt.before_media is None else _array_bytes(prompt.before_media)
        for _, reading in self.readings:
            size += reading.kept_bytes if reading else 0
        return size

    def as_read_by(self, slot: int) -> "Request | None":
        return next((reading for mask, reading in self.readings if mask >> slot & 1), self)

    def by_mask(self, holders: int) -> "list[tuple[int, Request]]":
        """Parts a mask of holders by the way in which they read the request, where that is known."""
        parts = [(holders & mask, reading) for mask, reading in self.readings]
        parts.append((holders & ~sum([mask for mask, _ in self.readings]), self))
        return [(mask, reading) for mask, reading in parts if mask and reading]


def _array_bytes(tokens: TokenIds) -> int:
    """A slice, such as a truncated prompt, keeps alive the whole array that it was cut from."""
    return _OBJECT_BYTES + (tokens.base if isinstance(tokens.base, np.ndarray) else tokens).nbytes


def common_tokens(first: TokenIds, second: TokenIds) -> int:
    """The length of the prefix that both share."""
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    at = int(np.argmax(differs))
    return at if differs[at] else length
