"""The kinds of value that settings take, each with its checks."""

import os
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
)

from extproc import addresses

MAX_RANKS = 256


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _fits_a_header(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("must be one non-empty line of ASCII text")
    return SecretStr(text)


def from_environment(name: str) -> Any:
    return Field(default_factory=lambda: os.environ.get(name) or None, validate_default=True)


Address = Annotated[str, BeforeValidator(addresses.parse_address)]
Listen = Annotated[str, BeforeValidator(addresses.parse_listen)]
Socket = Annotated[str, BeforeValidator(addresses.parse_socket)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Secret = Annotated[SecretStr, AfterValidator(_fits_a_header)]
Count = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[float, BeforeValidator(_no_boolean)]
Share = Annotated[Number, Field(ge=0, le=1)]
Port = Annotated[Count, Field(ge=1, le=65535)]
Ranks = Annotated[Count, Field(ge=1, le=MAX_RANKS)]
Many = BeforeValidator(_one_or_many)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)
