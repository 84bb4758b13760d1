"""The fields of a body that bear on SGLang's token ids or on its cache, checked for type."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from scorer.prompts.apis.options import ChatRequest, Count
from scorer.prompts.settings import Json
from scorer.request import Prompt, Reason, Request, Unscorable

_MAX_KEY_CHARS = 1024
_PerPrompt = str | list[str | None] | None


class SglangFields(Struct, kw_only=True):
    """What all routes share. Each route reads only some of them."""

    cache_salt: _PerPrompt = None
    extra_key: _PerPrompt = None
    lora_path: _PerPrompt = None
    session_id: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=16_384)] = 1
    stream: bool | None = False
    stream_options: Json | None = None


class SglangRequest(ChatRequest, kw_only=True):
    """A request to any route. For a text or token ids, it has no messages."""

    add_special_tokens: bool = True
    adapter: str | None = None
    """The adapter that the body's `lora_path` names."""
    adapter_in_name: bool = True
    """Whether the route reads `model` as `base:adapter`."""
    model: str | None = None
    cache_limit: int | None = None
    """The most tokens that may come from the cache, since the client wants the logprobs of the rest."""
    has_extra_key: bool = False
    unnamed_keys: tuple[str, ...] = ()
    """Those of `salt` and `adapter` that this release's events leave out, so that no match finds them."""
    chat_body: Json | None = None
    """The same chat as a body for the chat route."""

    def request(
        self, model: str, adapter: str | None, prompts: tuple[Prompt, ...], has_usage: bool
    ) -> Request:
        if self.cache_limit:
            prompts = tuple(_known_up_to(prompt, self.cache_limit) for prompt in prompts)
        adapter = self._named_adapter(model, adapter) or self.adapter
        for key, value in (("salt", self.cache_salt), ("adapter", adapter)):
            if value and key in self.unnamed_keys:
                raise Unscorable(Reason.SERVER_STATE, f"the events of this SGLang release name no {key}")
        # Events do not tell an `extra_key`, and the usage of a list is a sum. Neither can be audited.
        is_predictable = len(prompts) == 1 and not self.has_extra_key
        request = super().request(model, adapter, prompts, has_usage and is_predictable)
        request.reads_cache, request.has_hidden_key = self.cache_limit != 0, self.has_extra_key
        return request

    def _named_adapter(self, base: str, listed: str | None) -> str | None:
        """`listed` is the adapter that the caller takes the name for. Alone, it gets the base model."""
        name = self.model or ""
        if not self.adapter_in_name:
            return None
        if name.startswith(f"{base}:"):
            return name[len(base) + 1 :].strip() or None
        return listed if listed != name and ":" in name else None


def request_of(fields: SglangFields, model: str | None, **more: Any) -> SglangRequest:
    limit = fields.max_completion_tokens
    return SglangRequest(
        **{
            "messages": [],
            "model": model,
            "cache_salt": one_key(fields.cache_salt, "cache_salt"),
            "has_extra_key": one_key(fields.extra_key, "extra_key") is not None,
            "adapter": one_key(fields.lora_path, "lora_path"),
            "session_id": fields.session_id or None,
            "max_tokens": fields.max_tokens if limit is None else limit,
            "n": fields.n,
            "stream": fields.stream,
            "stream_options": fields.stream_options,
            **more,
        }
    )


def one_key(value: _PerPrompt, name: str) -> str | None:
    """A key of the cache. A list has one for each prompt, and an empty key counts as none."""
    if not value:
        return None
    key = one_for_all(value, name) or None
    if key and len(key.encode()) > _MAX_KEY_CHARS:
        raise Unscorable(Reason.TOO_LARGE, f"`{name}` has more than {_MAX_KEY_CHARS} bytes")
    return key


def one_for_all(value: Any, name: str) -> Any:
    if not isinstance(value, list):
        return value
    if value.count(value[0]) != len(value):
        raise Unscorable(Reason.ENGINE_TOKENIZE, f"a list whose prompts differ in `{name}` cannot be scored")
    return value[0]


def engine_only(subject: str) -> Unscorable:
    """The error for a request that SGLang serves, but whose token ids we cannot know."""
    return Unscorable(Reason.ENGINE_TOKENIZE, f"only SGLang knows the token ids of {subject}")


def invalid(problem: str) -> Unscorable:
    """The error for a request that SGLang refuses too."""
    return Unscorable(Reason.BAD_REQUEST, problem)


def _known_up_to(prompt: Prompt, limit: int) -> Prompt:
    return Prompt(prompt.tokens[:limit], prompt.length - min(limit, len(prompt.tokens)))
