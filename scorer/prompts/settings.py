"""What an operator says about a model, and what the router learns about the model's engines."""

import datetime
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
"""A JSON object, as a client or a model's file gave it."""
ContentFormat = Literal["auto", "string", "openai"]
Tokenize = Literal["local", "engine", "none"]
TokenizerMode = Literal["auto", "hf", "harmony", "mistral", "deepseek_v32", "deepseek_v4"]


class ModelError(Exception):
    """A model cannot be loaded. The message names the cause and the fix."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """An entry under `models:`. The names follow the vLLM flags that they mirror."""

    name: str
    tokenizer: str | None = None
    """A hub id or a folder. The default is the name."""
    revision: str | None = None
    tokenizer_mode: TokenizerMode = "auto"
    """How chats are rendered. With `auto`, the model's files decide, as they do in vLLM."""
    chat_template: str | None = None
    """A path, the template itself, or the name of one of the tokenizer's templates."""
    chat_template_content_format: ContentFormat = "auto"
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_request_chat_template: bool = False
    exclude_tools_when_tool_choice_none: bool = False
    reasoning_effort_map: Mapping[str, str] = field(default_factory=dict)
    anthropic_disabled_thinking_effort: str = "auto"
    max_model_len: int | None = None
    tokenize: Tokenize = "local"
    max_prompt_chars: int = 6_000_000
    """How much of a request's text is tokenized. A million tokens of prose are about 4.5 million."""


@dataclass(frozen=True)
class EngineTraits:
    """The ways in which two servers of one kind with equal flags can still render a chat differently."""

    release: tuple[int, int] = (0, 33)
    takes_chat_ids: bool = True
    """Whether a chat's `kv_transfer_params.prompt_token_ids` stand in for its messages."""
    date: datetime.date | None = None
    """The date that the engines print in prompts, where it is not today's date on this machine."""
    instructions_in_system: bool = False
    """Whether the engines run gpt-oss with VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS."""
    fixed_tool_keys: bool = False
    """Whether a tool's keys have a fixed order and include `strict`, as up to SGLang 0.5.20."""


def release_of(version: str | None) -> tuple[int, int] | None:
    """The major and minor number of an engine's version."""
    found = re.match(r"(\d{1,4})\.(\d{1,4})", version or "")
    return (int(found[1]), int(found[2])) if found else None
