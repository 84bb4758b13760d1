"""An entry under `models:`."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    model_validator,
)

from extproc.config.values import (
    Count,
    Many,
    Section,
    Text,
)
from scorer.prompts import ModelSettings


class ModelConfig(Section):
    name: Text
    aliases: Annotated[list[Text], Many] = []
    tokenizer: Text | None = None
    revision: Text | None = None
    chat_template: str | None = None
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    default_chat_template_kwargs: dict[str, Any] = {}
    trust_request_chat_template: bool = False
    exclude_tools_when_tool_choice_none: bool = False
    reasoning_effort_map: dict[str, str] = {}
    anthropic_disabled_thinking_effort: Text | None = None
    max_model_len: Annotated[Count, Field(ge=1)] | None = None
    max_prompt_chars: Annotated[Count, Field(ge=1024)] | None = None
    tokenize: Literal["local", "engine"] = "local"

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    def settings(self) -> ModelSettings:
        return ModelSettings(**self.model_dump(exclude={"aliases"}, exclude_none=True))
