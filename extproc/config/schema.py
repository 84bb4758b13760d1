"""Every setting, with its default and its bounds. `docs/configuration.md` describes them."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    SecretStr,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from extproc import addresses
from extproc.config import MAX_RANKS
from extproc.engines.kinds import KINDS
from extproc.engines.kinds import EngineKind as EngineKind
from scorer.index.block_index import MAX_BLOCKS
from scorer.prompts import ModelSettings
from scorer.prompts.settings import ContentFormat, Json, Tokenize, TokenizerMode
from scorer.queue import QueueLimits
from scorer.scores import Scale

Rewrites = Mapping[str, Mapping[str, float]]
"""For each name that clients send, the weight of each model that serves it."""
ANY_NAME = "*"
"""Its rewrite is for every name that has none of its own."""
# Envoy allows a message an hour, and the pick takes some of that.
LONGEST_WAIT_SECONDS = 3500
_MODEL = ModelSettings(name="")
_QUEUE = QueueLimits()
_SECRET_HEADERS = ("authorization", "proxy-authorization", "x-api-key", "api-key", "cookie")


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
_Seconds = Annotated[Number, Field(ge=0, le=LONGEST_WAIT_SECONDS)]
Many = BeforeValidator(_one_or_many)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class ModelConfig(Section):
    """Its defaults are those of `ModelSettings`. A key that is None is not passed on, so it gets its own."""

    name: Text
    aliases: Annotated[list[Text], Many] = []
    tokenizer: Text | None = None
    revision: Text | None = None
    tokenizer_mode: TokenizerMode = _MODEL.tokenizer_mode
    chat_template: str | None = None
    chat_template_content_format: ContentFormat = _MODEL.chat_template_content_format
    default_chat_template_kwargs: Json = dict(_MODEL.default_chat_template_kwargs)
    trust_request_chat_template: bool = _MODEL.trust_request_chat_template
    exclude_tools_when_tool_choice_none: bool = _MODEL.exclude_tools_when_tool_choice_none
    reasoning_effort_map: dict[str, str] = dict(_MODEL.reasoning_effort_map)
    anthropic_disabled_thinking_effort: Text | None = None
    max_model_len: Annotated[Count, Field(ge=1)] | None = None
    max_prompt_chars: Annotated[Count, Field(ge=1024)] | None = None
    tokenize: Tokenize = _MODEL.tokenize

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
    max_wait_seconds: _Seconds = _QUEUE.longest_wait_s
    proxy_hold_seconds: _Seconds | None = None
    max_requests: Annotated[Count, Field(ge=1, le=100_000)] = _QUEUE.max_requests
    max_bytes: Annotated[ByteSize, Field(ge=1024)] = ByteSize(_QUEUE.max_bytes)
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


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


_AnyCase = BeforeValidator(_lower)
MAX_KEYS = 8
Role = Literal["prefill", "decode", "both"]


def _host_name(name: str | None) -> str | None:
    if name is not None and (
        addresses.is_ip(name) or not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*", name, re.A)
    ):
        raise ValueError(f"{name!r:.80} is not a DNS name; write it like vllm.models.svc")
    return name


def _switch_or_time(value: object) -> bool | datetime:
    """A duration, or a time with no zone, would mean something else to each replica and after a restart."""
    with suppress(ValueError):
        return TypeAdapter(bool).validate_python(value)
    with suppress(ValueError):
        if (until := datetime.fromisoformat(re.sub(" ?(UTC|GMT|Z)$", "Z", str(value).upper()))).tzinfo:
            return until
    example = datetime.now(UTC) + timedelta(minutes=30)
    raise ValueError(f"{value!r:.80} is not true, false or a time with its zone, such as {example:%FT%RZ}")


class EndpointConfig(Section):
    address: Address
    events: Socket | None = None
    events_listen: Socket | None = None
    replay: Socket | None = None
    ranks: Ranks | None = None
    drain: Annotated[bool | datetime, PlainValidator(_switch_or_time)] = False
    weight: Annotated[Number, Field(ge=0.01, le=1000)] = 1.0
    engine: Annotated[EngineKind | None, _AnyCase] = None
    role: Annotated[Role, _AnyCase] = "both"
    expect_events: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _address_alone(cls, value: object) -> object:
        return {"address": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_direction(self) -> Self:
        if self.events and self.events_listen:
            raise ValueError("has both events (we connect) and events_listen (the engine connects); keep one")
        return self


class KubernetesConfig(Section):
    namespace: Text | None = None
    service: Text | None = None
    port: Text | None = None
    inference_pool: Text | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.service) == bool(self.inference_pool):
            raise ValueError("needs either service or inference_pool, and not both")
        return self


class DiscoveryConfig(Section):
    dns: Annotated[list[Address], Many] = []
    prefill_dns: Annotated[list[Address], Many] = []
    kubernetes: KubernetesConfig | None = None
    events_port: Port | None = None
    replay_port: Port | None = None
    ranks: Ranks | None = None

    @model_validator(mode="after")
    def _some_source(self) -> Self:
        if not (self.dns or self.prefill_dns or self.kubernetes):
            raise ValueError("needs dns or kubernetes")
        if both := set(self.dns) & set(self.prefill_dns):
            raise ValueError(f"has {min(both)} in dns and in prefill_dns; give each role a name of its own")
        return self


class TlsConfig(Section):
    cert: Text
    key: Text
    client_ca: Text | None = None


class EndpointTlsConfig(Section):
    ca: Text | None = None
    server_name: Annotated[Text | None, AfterValidator(_host_name)] = None
    verify: bool = True
    prefill: bool | None = None

    @model_validator(mode="after")
    def _one_way_to_trust(self) -> Self:
        if self.verify and not self.ca:
            raise ValueError(
                "needs ca, or `verify: false` for a certificate that llm-d's sidecar made itself"
            )
        if self.ca and not self.verify:
            raise ValueError("has both ca and `verify: false`; keep one")
        return self


class LeaseConfig(Section):
    name: Text
    service: Text | None = None
    handover_seconds: Annotated[Number, Field(ge=0, le=600)] = 5


def _path_entry(entry: str) -> str:
    if entry.lower() in ("inference", "all"):
        return entry.lower()
    segments = entry.removesuffix("/").split("/")
    if segments[0] or not all(
        re.fullmatch(r"\*\*?|(?!\.\.?$)[\w.~:@=+-]+", each, re.A) for each in segments[1:]
    ):
        raise ValueError(
            f"{entry!r:.80} is not `inference`, `all` or a path such as /tokenize; list several as [a, b], "
            "with * for one whole segment and ** for several"
        )
    return entry


def _paths(value: object) -> object:
    """A key with nothing after it has its default."""
    return ["inference"] if value is None else value


PathEntry = Annotated[Text, AfterValidator(_path_entry)]


class Config(Section):
    grpc: Listen = "127.0.0.1:9002"
    grpc_health: Listen | None = None
    metrics: Listen = "127.0.0.1:9090"
    admin: Listen = "127.0.0.1:9091"
    admin_token: Secret | None = from_environment("PREFIXROUTE_ADMIN_TOKEN")
    api_key: Annotated[list[Secret], Field(max_length=MAX_KEYS), Many] | None = from_environment(
        "PREFIXROUTE_API_KEY"
    )
    api_key_file: Text | None = from_environment("PREFIXROUTE_API_KEY_FILE")
    tls: TlsConfig | None = None
    transport: Annotated[Literal["grpcio", "nghttp2"], _AnyCase] = "grpcio"
    paths: Annotated[list[PathEntry], Field(min_length=1, max_length=256), BeforeValidator(_paths), Many] = [
        "inference"
    ]
    trust_clients: bool = False

    models: Annotated[list[ModelConfig], Many] = []
    """With none, the models are those that the engines list."""
    rewrites: Annotated[list[RewriteConfig], Field(max_length=256)] = []
    endpoints: Annotated[list[EndpointConfig], Many] = []
    discovery: DiscoveryConfig | None = None
    events_listen: Annotated[list[Socket], Many] = []
    lease: LeaseConfig | None = None
    engine: Annotated[EngineKind | None, _AnyCase] = None
    expect_events: bool = True
    disaggregation: Annotated[Literal["sidecar", "direct"] | None, _AnyCase] = None
    prefill_seconds: Annotated[Number, Field(ge=0.1, le=LONGEST_WAIT_SECONDS)] = 60
    endpoint_tls: EndpointTlsConfig | None = None

    shadow: bool = False
    ejection: bool = True
    send_token_ids: bool = False
    record: Text | None = None
    tenants: Annotated[list[Text], Many, Field(max_length=256)] = []

    score: Scale = Scale.SHARE
    tier_weights: dict[Annotated[str, StringConstraints(to_lower=True)], Share] = {}
    shared_tiers: Annotated[list[Annotated[str, StringConstraints(to_lower=True)]], Many] = []
    fallbacks: Annotated[Count, Field(ge=0, le=8)] = 0
    max_waiting: Annotated[Count, Field(ge=0)] | None = None
    queue: QueueConfig = QueueConfig()
    audit_share: Share = 0.01
    response_headers: bool = False
    score_metadata: bool = False

    max_body_bytes: Annotated[ByteSize, Field(ge=1024, le=1 << 30)] = ByteSize(32 << 20)
    max_index_blocks: Annotated[Count, Field(ge=1)] = MAX_BLOCKS
    deadline_seconds: Annotated[Number, Field(ge=0.001, le=60)] = 0.5
    grace_seconds: Annotated[Number, Field(ge=0, le=86400)] = 25

    log_format: Annotated[Literal["text", "json"], _AnyCase] = "text"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = "info"

    @property
    def patience_seconds(self) -> float:
        """A request that has waited this long for the router is not tokenized, but picked by load at once."""
        return self.deadline_seconds / 4

    @property
    def hold_seconds(self) -> float:
        """The longest that the shipped Envoy must wait for us: in the queue, and then for a prefiller."""
        prefill = self.prefill_seconds if self.disaggregation == "direct" else 0
        return min(self.queue.max_wait_seconds + prefill, LONGEST_WAIT_SECONDS)

    @property
    def has_roles(self) -> bool:
        """Whether the engines may be set up for KV transfers, as far as this file tells."""
        by_name = self.discovery and self.discovery.prefill_dns
        return bool(self.disaggregation or by_name or any(each.role != "both" for each in self.endpoints))

    @field_validator("models")
    @classmethod
    def _distinct_names(cls, models: list[ModelConfig]) -> list[ModelConfig]:
        _refuse_repeats([name for model in models for name in (model.name, *model.aliases)])
        return models

    @property
    def weights_by_name(self) -> Rewrites:
        return {each.model: {target.model: target.weight for target in each.to} for each in self.rewrites}

    @field_validator("rewrites")
    @classmethod
    def _distinct_rewrites(cls, rewrites: list[RewriteConfig]) -> list[RewriteConfig]:
        _refuse_repeats(names := [each.model for each in rewrites])
        for each in rewrites:
            _refuse_repeats(targets := [target.model for target in each.to])
            if chained := set(targets) & {*names, ANY_NAME} - ({each.model} - {ANY_NAME}):
                raise ValueError(
                    f"{each.model!r} goes to {min(chained)!r}, but a name is rewritten only once; "
                    "list the models that the engines serve"
                )
        return rewrites

    @field_validator("endpoints")
    @classmethod
    def _distinct_endpoints(cls, endpoints: list[EndpointConfig]) -> list[EndpointConfig]:
        _refuse_repeats([endpoint.address for endpoint in endpoints])
        # One socket on two endpoints would credit one engine's blocks to both.
        sockets = [url for each in endpoints for url in (each.events, each.replay) if url]
        own = [url for url in sockets if not addresses.is_wildcard(addresses.socket_host(url) or "")]
        _refuse_repeats(own + [each.events_listen for each in endpoints if each.events_listen])
        return endpoints

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if "endpoints" not in self.model_fields_set and not self.discovery:
            raise ValueError("names no engines; add endpoints or discovery")
        if not self.admin_token and not addresses.is_loopback(addresses.split(self.admin)[0]):
            raise ValueError(
                f"admin: {self.admin} would show other machines what is cached; "
                "keep it on 127.0.0.1, or set admin_token or PREFIXROUTE_ADMIN_TOKEN"
            )
        if len({self.grpc, self.metrics, self.admin}) < 3:
            raise ValueError("grpc, metrics and admin share an address; give each a port of its own")
        if self.lease and not (self.discovery and self.discovery.kubernetes):
            raise ValueError("lease needs discovery.kubernetes; elsewhere, use `envoy-config --standby`")
        if self.grpc_health in (self.grpc, self.metrics, self.admin):
            raise ValueError("grpc_health shares its address with another setting; give it a port of its own")
        return self

    @model_validator(mode="after")
    def _workable_roles(self) -> Self:
        discovery = self.discovery
        if discovery and (discovery.dns or discovery.kubernetes):
            return self
        decoders = [each for each in self.endpoints if each.role != "prefill"]
        prefillers = [each for each in self.endpoints if each.role == "prefill"]
        if (prefillers or discovery) and not decoders:
            raise ValueError("every engine only prefills, so none can answer; add one with `role: decode`")
        kinds = {each.engine or self.engine for each in prefillers}
        if self.disaggregation and not discovery and None not in kinds:
            for each in decoders:
                kind = each.engine or self.engine
                if each.role == "decode" and kind and kind not in kinds and KINDS[kind].has_fixed_roles:
                    title = KINDS[kind].title
                    raise ValueError(
                        f"{each.address} is an {title} decoder, which cannot serve alone; "
                        f"add an {title} endpoint with `role: prefill`"
                    )
        return self


def _refuse_repeats(values: list[str]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{value!r} appears twice; keep one")
        seen.add(value)
