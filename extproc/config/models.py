"""The entries under `models:`, whose defaults are those of `ModelSettings`, and under `rewrites:`."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field, model_validator

from extproc.config.values import Count, Many, Number, Section, Text
from scorer.prompts import ModelSettings
from scorer.prompts.settings import ContentFormat, Json, Tokenize, TokenizerMode

_DEFAULT = ModelSettings(name="")

Rewrites = Mapping[str, Mapping[str, float]]
"""For each name that clients send, the weight of each model that serves it."""
ANY_NAME = "*"
"""Its rewrite is for every name that has none of its own."""


class ModelConfig(Section):
    """A key that is None is not passed on, so it gets its default."""

    name: Text
    aliases: Annotated[list[Text], Many] = []
    tokenizer: Text | None = None
    revision: Text | None = None
    tokenizer_mode: TokenizerMode = _DEFAULT.tokenizer_mode
    chat_template: str | None = None
    chat_template_content_format: ContentFormat = _DEFAULT.chat_template_content_format
    default_chat_template_kwargs: Json = dict(_DEFAULT.default_chat_template_kwargs)
    trust_request_chat_template: bool = _DEFAULT.trust_request_chat_template
    exclude_tools_when_tool_choice_none: bool = _DEFAULT.exclude_tools_when_tool_choice_none
    reasoning_effort_map: dict[str, str] = dict(_DEFAULT.reasoning_effort_map)
    anthropic_disabled_thinking_effort: Text | None = None
    max_model_len: Annotated[Count, Field(ge=1)] | None = None
    max_prompt_chars: Annotated[Count, Field(ge=1024)] | None = None
    tokenize: Tokenize = _DEFAULT.tokenize

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: object) -> object:
        if isinstance(value, str) and value.startswith("name:"):
            raise ValueError("needs a plain space after `name:`")
        return {"name": value} if isinstance(value, str) else value

    def settings(self) -> ModelSettings:
        return ModelSettings(**self.model_dump(exclude={"aliases"}, exclude_none=True))


class TargetConfig(Section):
    model: Text
    weight: Annotated[Number, Field(ge=0, le=1_000_000)] = 1

    @model_validator(mode="before")
    @classmethod
    def _model_alone(cls, value: object) -> object:
        return {"model": value} if isinstance(value, str) else value


class RewriteConfig(Section):
    model: Text
    to: Annotated[list[TargetConfig], Many, Field(min_length=1, max_length=16)]

    @model_validator(mode="after")
    def _clear_shares(self) -> Self:
        if len({"weight" in each.model_fields_set for each in self.to}) > 1:
            raise ValueError(
                "gives only some of its models a weight; give each one, or none for equal shares"
            )
        if not any(each.weight for each in self.to):
            raise ValueError("has only weights of 0, so nothing would serve it; raise one")
        return self
