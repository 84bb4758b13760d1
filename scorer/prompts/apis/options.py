"""The fields of a body that bear on token ids or on the cache, checked for type. The rest are not read."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from scorer.prompts.settings import Json
from scorer.request import Prompt, Request

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Options(Struct, kw_only=True):
    cache_salt: Annotated[str, Meta(pattern=r"\A[^@/\\\x00\ud800-\udfff]{1,128}\Z")] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool = True
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=16_384)] | None = 1
    stream: bool | None = False
    stream_options: Json | None = None
    echo: bool | None = False
    prompt_logprobs: int | None = None
    vllm_xargs: Json | None = None
    session_id: object = None

    @property
    def max_output_tokens(self) -> int | None:
        return self.max_tokens

    @property
    def leaves_room_for_output(self) -> bool:
        return self.max_output_tokens != 0

    @property
    def echoes_logprobs(self) -> bool:
        return False

    @property
    def reads_cache(self) -> bool:
        return self.prompt_logprobs is None and not self.echoes_logprobs

    def request(
        self, model: str, adapter: str | None, prompts: tuple[Prompt, ...], has_usage: bool
    ) -> Request:
        streams_usage = bool(self.stream_options and self.stream_options.get("include_usage"))
        return Request(
            model,
            prompts,
            adapter,
            self.cache_salt,
            samples=self.n or 1,
            max_output_tokens=self.max_output_tokens,
            reads_cache=self.reads_cache,
            reannounces=bool(self.vllm_xargs and self.vllm_xargs.get("kv_cache_report_mode") == "full"),
            reports_usage=has_usage and (streams_usage or not self.stream),
            session_id=(self.session_id or None) if isinstance(self.session_id, str) else None,
        )


class CompletionRequest(Options, kw_only=True):
    prompt: Any = None
    prompt_embeds: Any = None
    suffix: str | None = None
    max_tokens: Count | None = 16
    logprobs: int | None = None

    @property
    def leaves_room_for_output(self) -> bool:
        return bool(self.max_tokens)

    @property
    def echoes_logprobs(self) -> bool:
        return bool(self.echo) and self.logprobs is not None


class ChatRequest(Options, kw_only=True):
    messages: Annotated[list[Any], Meta(min_length=1)]
    tools: list[Any] | None = None
    tool_choice: Any = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    kv_transfer_params: Json | None = None
    max_completion_tokens: Count | None = None
    top_logprobs: int | None = 0
    return_prompt_text: bool | None = None
    response_format: Json | None = None
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None

    @property
    def max_output_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def echoes_logprobs(self) -> bool:
        return bool(self.echo) and self.top_logprobs is not None


def truncate(
    prompt: Prompt,
    options: Options,
    pooling: bool,
    max_model_len: int | None,
    specials: tuple[int, int],
    release: tuple[int, int],
) -> Prompt:
    """Shorten a prompt as vLLM does. `specials` counts the ids that the tokenizer put before and after it."""
    keep = options.truncate_prompt_tokens
    if keep == -1:
        keep = max_model_len and max_model_len - options.leaves_room_for_output
    if keep is None or prompt.length <= keep:
        return prompt
    # The special tokens stay, unless vLLM slices the ids: with a side, before 0.36 or in a prompt with media.
    is_sliced = options.truncation_side and (release < (0, 36) or prompt.media)
    before, after = (0, 0) if is_sliced or keep < sum(specials) else specials
    tokens = prompt.tokens
    if (options.truncation_side or ("right" if pooling else "left")) == "left":
        if prompt.unknown_tokens:
            return Prompt(tokens[:before], keep - before)
        return Prompt(np.concatenate((tokens[:before], tokens[len(tokens) - keep + before :])))
    if prompt.unknown_tokens:
        head = tokens[: keep - after]
        return Prompt(head, keep - len(head))
    return Prompt(np.concatenate((tokens[: keep - after], tokens[len(tokens) - after :])))
