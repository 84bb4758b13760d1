"""The bodies and stream chunks of vLLM's answers, one class for each API."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class TokenCounts:
    prompt: int
    output: int
    cached: int | None
    """It is None on a server without `--enable-prompt-tokens-details`."""


def data_line(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


def _named(kind: str, **payload: Any) -> bytes:
    return f"event: {kind}\n".encode() + data_line({"type": kind, **payload})


class FakeReply:
    """`whole` is an answer that is not streamed. A stream is `opening`, each `token`, then `closing`."""

    id_prefix = ""
    finish_reason = "length"

    def __init__(self, model: str, body: Json) -> None:
        self.body = body
        self.head = {"id": self.id_prefix + uuid.uuid4().hex[:16], "model": model}
        self.created = int(time.time())

    def whole(self, texts: Sequence[str], usage: TokenCounts) -> Json:
        raise NotImplementedError

    def opening(self, choices: int, usage: TokenCounts) -> bytes:
        return b""

    def token(self, index: int, text: str, last: bool) -> bytes:
        return b""

    def closing(self, texts: Sequence[str], usage: TokenCounts) -> bytes:
        return b""

    def failure(self, error: Json) -> bytes:
        """The end of a stream that fails after its headers were sent."""
        return _named("error", **error)


class CompletionReply(FakeReply):
    id_prefix = "cmpl-"
    whole_kind = chunk_kind = "text_completion"

    def whole(self, texts: Sequence[str], usage: TokenCounts) -> Json:
        choices = [self._choice(index, self._text(text), True) for index, text in enumerate(texts)]
        return {**self._frame(self.whole_kind, choices), "usage": self._usage(usage)}

    def token(self, index: int, text: str, last: bool) -> bytes:
        return data_line(self._frame(self.chunk_kind, [self._choice(index, self._delta(text), last)]))

    def closing(self, texts: Sequence[str], usage: TokenCounts) -> bytes:
        options = self.body.get("stream_options")
        wanted = isinstance(options, dict) and options.get("include_usage")
        chunk = (
            data_line({**self._frame(self.chunk_kind, []), "usage": self._usage(usage)}) if wanted else b""
        )
        return chunk + b"data: [DONE]\n\n"

    def failure(self, error: Json) -> bytes:
        return data_line(error) + b"data: [DONE]\n\n"

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str) -> Json:
        return {"text": text}

    def _frame(self, kind: str, choices: list[Json]) -> Json:
        return {**self.head, "object": kind, "created": self.created, "choices": choices}

    def _choice(self, index: int, content: Json, last: bool) -> Json:
        reason = self.finish_reason if last else None
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    @staticmethod
    def _usage(usage: TokenCounts) -> Json:
        return {
            "prompt_tokens": usage.prompt,
            "total_tokens": usage.prompt + usage.output,
            "completion_tokens": usage.output,
            "prompt_tokens_details": None if usage.cached is None else {"cached_tokens": usage.cached},
        }


class ChatReply(CompletionReply):
    id_prefix = "chatcmpl-"
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def opening(self, choices: int, usage: TokenCounts) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        frames = (self._frame(self.chunk_kind, [self._choice(i, role, False)]) for i in range(choices))
        return b"".join(map(data_line, frames))

    def _text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text}}


class TokensReply(CompletionReply):
    id_prefix = "generate-tokens-"

    def _text(self, text: str) -> Json:
        """Its texts are ids, each followed by a space."""
        return {"token_ids": list(map(int, text.split()))}

    _delta = _text

    def _frame(self, kind: str, choices: list[Json]) -> Json:
        return {"request_id": self.head["id"], "choices": choices}


class Response(FakeReply):
    id_prefix = "resp_"

    def __init__(self, model: str, body: Json) -> None:
        super().__init__(model, body)
        # vLLM takes the body's `request_id` as it is. The `X-Request-Id` header has no effect on this API.
        self.head["id"] = str(body.get("request_id", self.head["id"]))

    def queued(self) -> Json:
        return {**self._frame("queued", []), "usage": None}

    def whole(self, texts: Sequence[str], usage: TokenCounts) -> Json:
        content = [{"type": "output_text", "text": texts[0], "annotations": []}]
        item = {"id": "msg_0", "type": "message", "role": "assistant", "status": "completed"}
        return {
            **self._frame("completed", [{**item, "content": content}]),
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached or 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt + usage.output,
            },
        }

    def opening(self, choices: int, usage: TokenCounts) -> bytes:
        return _named("response.created", response={**self._frame("in_progress", []), "usage": None})

    def token(self, index: int, text: str, last: bool) -> bytes:
        return _named(
            "response.output_text.delta", item_id="msg_0", output_index=0, content_index=0, delta=text
        )

    def closing(self, texts: Sequence[str], usage: TokenCounts) -> bytes:
        return _named("response.completed", response=self.whole(texts, usage))

    def _frame(self, status: str, output: list[Json]) -> Json:
        return {
            **self.head,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "output": output,
        }


class MessageReply(FakeReply):
    id_prefix = "msg_"

    def whole(self, texts: Sequence[str], usage: TokenCounts) -> Json:
        return {
            **self.head,
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": text} for text in texts],
            "stop_reason": "max_tokens" if texts else None,
            "usage": self._usage(usage),
        }

    def opening(self, choices: int, usage: TokenCounts) -> bytes:
        start = _named("message_start", message=self.whole([], TokenCounts(usage.prompt, 0, None)))
        return start + _named("content_block_start", index=0, content_block={"type": "text", "text": ""})

    def token(self, index: int, text: str, last: bool) -> bytes:
        return _named("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def closing(self, texts: Sequence[str], usage: TokenCounts) -> bytes:
        delta = _named("message_delta", delta={"stop_reason": "max_tokens"}, usage=self._usage(usage))
        return _named("content_block_stop", index=0) + delta + _named("message_stop")

    @staticmethod
    def _usage(usage: TokenCounts) -> Json:
        counts = {"input_tokens": usage.prompt - (usage.cached or 0), "output_tokens": usage.output}
        if usage.cached is not None:
            counts |= {"cache_read_input_tokens": usage.cached, "cache_creation_input_tokens": 0}
        return counts


class Embedding(FakeReply):
    id_prefix = "embd-"

    def whole(self, texts: Sequence[str], usage: TokenCounts) -> Json:
        data = [{"index": i, "object": "embedding", "embedding": [0.6, 0.8]} for i in range(len(texts))]
        counts = {"prompt_tokens": usage.prompt, "total_tokens": usage.prompt, "completion_tokens": 0}
        return {**self.head, "object": "list", "created": self.created, "data": data, "usage": counts}


REPLIES: dict[str, type[FakeReply]] = {
    "/v1/completions": CompletionReply,
    "/v1/chat/completions": ChatReply,
    "/v1/responses": Response,
    "/v1/messages": MessageReply,
    "/v1/embeddings": Embedding,
}
