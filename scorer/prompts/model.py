"""One served model: reads a body into the token ids that its engines will compute."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from msgspec import ValidationError

from scorer.prompts import engine
from scorer.prompts.apis.body import Api, Body
from scorer.prompts.apis.inputs import Input, inputs_of, token_ids
from scorer.prompts.apis.options import Chat, Options
from scorer.prompts.apis.truncation import truncate
from scorer.prompts.budget import Budget
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.probes import chat_sample, choose_probes
from scorer.prompts.settings import ModelError, ModelSettings
from scorer.prompts.tokenizer.encoder import Encoder
from scorer.prompts.tokenizer.files import read_files
from scorer.prompts.tokenizer.variants import EXPORT_FIX, Variants
from scorer.request import Prompt, Reason, Request, TokenIds, Unscorable

_NO_SPECIALS = (0, 0)


class Model:
    """Safe to use from several threads. Only `load` does I/O."""

    def __init__(self, settings: ModelSettings, renderer: Renderer, variants: Variants | None) -> None:
        self.name = settings.name
        self.settings = settings
        self.max_model_len = settings.max_model_len
        """What `truncate_prompt_tokens: -1` means. While it is None, such prompts are left whole."""
        self.variant = variants.names[0] if variants else "engine"
        self._renderer = renderer
        self._variants = variants
        self._encoder: Encoder | None = None
        self._probes: dict[str, dict[str, Any]] = {}
        self._probe_ids: dict[str, dict[str, list[int]]] = {}
        self._adopting = threading.Lock()
        if variants:
            self._probes = choose_probes(renderer, variants.special_tokens.get("eos_token", ""))
            self._encoder = self._build(self.variant)

    @classmethod
    def load(cls, settings: ModelSettings) -> Self:
        source = settings.tokenizer or settings.name
        try:
            if settings.tokenize == "engine":
                return cls(settings, Renderer(settings, {}, {}), None)
            files = read_files(source, settings.revision)
            variants = Variants(source, files)
            return cls(settings, Renderer(settings, files, variants.special_tokens), variants)
        except ModelError as error:
            raise ModelError(f"model {settings.name}: {error}.") from error
        except Exception as error:
            raise ModelError(
                f"model {settings.name}: the files of {source} do not make a tokenizer and a chat template "
                f"({error!r:.300}). {EXPORT_FIX}."
            ) from error

    def read(
        self, body: Body, adapter: str | None = None, keep_going: Callable[[], bool] | None = None
    ) -> Request:
        """Raises only `Unscorable`. `keep_going` is polled often, and False ends the work."""
        try:
            budget = Budget(keep_going)
            options, inputs = self._inputs(body, budget)
            encoder = self._encoder
            chars_left = self.settings.max_prompt_chars
            prompts = []
            for each in inputs:
                if isinstance(each, np.ndarray):
                    prompts.append(self._finish(Prompt(each), body, options, _NO_SPECIALS))
                    continue
                if encoder is None:
                    raise Unscorable(Reason.ENGINE_TOKENIZE, "only an engine can tokenize for this model")
                if isinstance(each, str):
                    text, known, media_items = each, None, 0
                else:
                    text, known, media_items = self._renderer.render(
                        each, body.api is not Api.RESPONSES, budget
                    )
                budget.build(len(text))
                if len(text) > chars_left:
                    known = chars_left if known is None else min(known, chars_left)
                chars_left = max(chars_left - len(text), 0)
                prompt = encoder.encode(text, options.add_special_tokens, options.cache_salt, budget, known)
                prompt.unknown_tokens += media_items * engine.TOKENS_PER_MEDIA_ITEM
                specials = encoder.special_counts if options.add_special_tokens else _NO_SPECIALS
                prompts.append(self._finish(prompt, body, options, specials))
            return options.request(self.name, adapter, tuple(prompts), _has_usage(body))
        except Exception as error:
            raise _unscorable(error) from None

    def needs_engine(self, body: Body) -> bool:
        """Whether to use `engine_query` and `read_ids`. If not, `read` gives the ids or the reason."""
        if self._encoder is not None:
            return False
        try:
            return not isinstance(self._inputs(body, Budget())[1][0], np.ndarray)
        except Exception:
            return False

    def engine_query(self, body: Body) -> dict[str, Any]:
        """What to POST to /tokenize, less `model`. For a list of prompts it asks about the first."""
        try:
            options, inputs = self._inputs(body, Budget())
            if isinstance(inputs[0], np.ndarray):
                raise Unscorable(Reason.ENGINE_TOKENIZE, "the body already holds token ids")
            return engine.tokenize_query(options, inputs[0], self.settings)
        except Exception as error:
            raise _unscorable(error) from None

    def read_ids(self, body: Body, token_ids: Sequence[int], adapter: str | None = None) -> Request:
        """As `read`, given the engine's answer to `engine_query`."""
        answer = _engine_answer(token_ids)
        try:
            options, inputs = self._inputs(body, Budget())
            prompts = []
            for at, each in enumerate(inputs):
                if isinstance(each, np.ndarray):
                    prompt = Prompt(each)
                else:
                    prompt = Prompt(
                        answer[:0] if at else answer, engine.unasked_tokens(each, was_asked=not at)
                    )
                prompts.append(self._finish(prompt, body, options, _NO_SPECIALS))
            return options.request(self.name, adapter, tuple(prompts), _has_usage(body))
        except Exception as error:
            raise _unscorable(error) from None

    def probes(self) -> dict[str, dict[str, Any]]:
        """By name, what to POST to /tokenize, less `model`. Empty where the engine tokenizes."""
        return copy.deepcopy(self._probes)

    def probe_ids(self, name: str) -> list[int]:
        return list(self._probe_ids[self.variant][name])

    def adopt(self, answers: Mapping[str, Sequence[int]]) -> list[str]:
        """Keep the variant that agrees best with an engine. Returns the probes that still differ."""

        def differing(variant: str) -> list[str]:
            ours = self._probe_ids[variant]
            return [name for name in self._probes if name in answers and list(answers[name]) != ours[name]]

        if self._variants is None:
            return []
        with self._adopting:
            best, encoder = self.variant, self._encoder
            for variant in self._variants.names:
                if not differing(best):
                    break
                try:
                    built = None if variant in self._probe_ids else self._build(variant)
                except Exception:
                    continue  # this class does not fit this vocabulary, so no engine runs it
                if len(differing(variant)) < len(differing(best)):
                    best, encoder = variant, built or self._build(variant)
            self.variant, self._encoder = best, encoder
            return differing(best)

    def decode(self, ids: Sequence[int]) -> str:
        """The text, special tokens included. With no tokenizer, the ids themselves."""
        return self._encoder.decode(ids) if self._encoder else "".join(f"[{number}]" for number in ids)

    def _inputs(self, body: Body, budget: Budget) -> tuple[Options, Sequence[Input]]:
        options, inputs = inputs_of(body, self._renderer, budget)
        if isinstance(options, Chat) and not self.settings.trust_request_chat_template:
            kwargs = options.chat_template_kwargs
            if options.chat_template is not None or (kwargs and kwargs.get("chat_template") is not None):
                raise Unscorable(
                    Reason.UNTRUSTED_TEMPLATE,
                    "the request brings a template: see `trust_request_chat_template`",
                )
        return options, inputs

    def _finish(self, prompt: Prompt, body: Body, options: Options, specials: tuple[int, int]) -> Prompt:
        if options.truncate_prompt_tokens is not None:
            prompt = truncate(prompt, options, body.api is Api.EMBEDDINGS, self.max_model_len, specials)
        if not len(prompt.tokens) and not prompt.unknown_tokens:
            raise Unscorable(Reason.BAD_REQUEST, "the prompt is empty")
        return prompt

    def _build(self, variant: str) -> Encoder:
        """Also notes the variant's ids for the probes, so that it is never built again just to compare."""
        assert self._variants is not None
        definition = self._variants.definition(variant)
        encoder = Encoder(definition, chat_sample(self._renderer), self._variants.splits_special_tokens)
        ids = {}
        for name, probe in self._probes.items():
            is_text = "prompt" in probe
            text = probe["prompt"] if is_text else self._renderer.sample(Chat(**probe))
            ids[name] = encoder.encode(text or "", is_text, None, Budget()).tokens.tolist()
        self._probe_ids[variant] = ids
        return encoder


def _has_usage(body: Body) -> bool:
    """Whether the API's answer has a place for cached tokens."""
    if body.api is Api.RESPONSES:
        return not body.fields.get("background")
    return body.api is not Api.EMBEDDINGS


def _engine_answer(ids: Sequence[int]) -> TokenIds:
    try:
        return token_ids(ids)
    except (TypeError, ValueError, OverflowError):
        raise Unscorable(Reason.ENGINE_TOKENIZE, "the engine's answer is not a list of token ids") from None


def _unscorable(error: Exception) -> Unscorable:
    """Bodies are not checked field by field: one of the wrong shape fails where it is used."""
    if isinstance(error, Unscorable):
        return error
    if isinstance(error, KeyError):
        return Unscorable(Reason.BAD_REQUEST, f"the request lacks {error!s:.100}")
    if isinstance(error, MemoryError | RecursionError):
        return Unscorable(Reason.TOO_LARGE, "the request is too large or too deeply nested")
    shape_errors = (ValidationError, TypeError, ValueError, AttributeError, IndexError, OverflowError)
    if isinstance(error, shape_errors):
        return Unscorable(Reason.BAD_REQUEST, f"the request is malformed: {error!s:.300}")
    return Unscorable(Reason.INTERNAL_ERROR, f"reading the request failed: {error!r:.300}")
