"""What an operator says about a model. The names follow the vLLM flags that they mirror."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


class ModelError(Exception):
    """A model cannot be loaded. The message names the cause and the fix."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    name: str
    tokenizer: str | None = None
    """A hub id or a folder. The default is the name."""
    revision: str | None = None
    chat_template: str | None = None
    """A path, the template itself, or the name of one of the tokenizer's templates."""
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_request_chat_template: bool = False
    exclude_tools_when_tool_choice_none: bool = False
    reasoning_effort_map: Mapping[str, str] = field(default_factory=dict)
    anthropic_disabled_thinking_effort: str = "auto"
    max_model_len: int | None = None
    tokenize: Literal["local", "engine"] = "local"
    max_prompt_chars: int = 6_000_000
    """How much of a request's text is tokenized. A million tokens of prose are about 4.5 million."""
