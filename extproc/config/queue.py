"""The `queue:` section."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from extproc.config.values import Count, Number, Section, Text
from scorer.queue import QueueLimits

_DEFAULTS = QueueLimits()
# Envoy allows a message an hour, and the pick takes some of that.
LONGEST_WAIT_SECONDS = 3500
_Seconds = Annotated[Number, Field(ge=0, le=LONGEST_WAIT_SECONDS)]
_SECRET_HEADERS = ("authorization", "proxy-authorization", "x-api-key", "api-key", "cookie")


def _no_secret(name: str) -> str:
    if name in _SECRET_HEADERS:
        raise ValueError(
            f"{name} holds clients' keys, which would reach labels and reports; "
            "have a filter ahead of the router put the key's owner in another header"
        )
    return name


_HeaderName = Annotated[
    str,
    StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^\s*[\w-]+\s*$"),
    AfterValidator(_no_secret),
]


class Deadlines(Section):
    ttft_seconds: Annotated[Number, Field(gt=0, le=LONGEST_WAIT_SECONDS)] | None = None
    ttl_seconds: _Seconds | None = None


class QueueConfig(Section):
    enabled: bool = True
    max_wait_seconds: _Seconds = _DEFAULTS.longest_wait_s
    proxy_hold_seconds: _Seconds | None = None
    max_requests: Annotated[Count, Field(ge=1, le=100_000)] = _DEFAULTS.max_requests
    max_bytes: Annotated[ByteSize, Field(ge=1024)] = ByteSize(_DEFAULTS.max_bytes)
    overflow: Literal["send", "refuse"] = "send"
    tenant_header: _HeaderName | None = None
    objectives: dict[Text, Count] = {}
    deadlines: dict[Text, Deadlines] = {}
    tenant_weights: dict[Text, Annotated[Number, Field(ge=0.001, le=1000)]] = {}
    trust_priority: bool = False

    @model_validator(mode="before")
    @classmethod
    def _switch_alone(cls, value: object) -> object:
        try:
            return {"enabled": TypeAdapter(bool).validate_python(value)}
        except ValidationError:
            return value

    def limits(self) -> QueueLimits:
        longest_wait = self.max_wait_seconds if self.enabled else 0
        return QueueLimits(longest_wait, self.max_requests, self.max_bytes, self.overflow == "refuse")
