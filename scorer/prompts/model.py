"""One served model: reads a body into the token ids that its engines will compute."""

import copy
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from msgspec import ValidationError

from scorer.prompts import engine
from scorer.prompts.apis.body import Api, Body
from scorer.prompts.apis.inputs import Input, TokensRequest, inputs_of, token_ids
from scorer.prompts.apis.options import ChatRequest, Options, truncate
from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import Part, count_media
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.formats import harmony_ids
from scorer.prompts.formats.choice import LOCAL_FORMATS, choose_format, load_format
from scorer.prompts.parts import encode_parts
from scorer.prompts.probes import Calibration, traits_of
from scorer.prompts.settings import Json, ModelError, ModelSettings
from scorer.prompts.sglang import inputs as sglang_inputs
from scorer.prompts.sglang.choice import choose_renderer
from scorer.prompts.sglang.renderer import SglangRenderer
from scorer.prompts.sglang.tokenizer import SglangVariants, encode_continued
from scorer.prompts.tokenizer.files import ModelFiles, read_model
from scorer.prompts.tokenizer.variants import EXPORT_FIX, HfVariants, Variants
from scorer.request import Prompt, Reason, Request, TokenIds, Unscorable

logger = logging.getLogger(__name__)

_NO_SPECIALS = (0, 0)
_POLL_SECONDS = 0.001


class Model:
    """Reads as vLLM does, and `for_engine` gives its sibling for SGLang.

    It is safe to use from several threads. Only `load` does I/O.
    """

    def __init__(self, settings: ModelSettings, renderer: Renderer, variants: Variants | None) -> None:
        self.name = settings.name
        self.settings = settings
        """Its `tokenize` is `engine` also where `load` found that only an engine can render the prompts."""
        self.max_model_len = settings.max_model_len
        """What `truncate_prompt_tokens: -1` means. It is used where the body has none of its own."""
        self.variant = variants.names[0] if variants else "engine"
        self.engine_kind = "sglang" if isinstance(renderer, SglangRenderer) else "vllm"
        self.server_flags: Mapping[str, Any] = {}
        """What SGLang's /server_info says that bears on reading a request, once an engine has told it."""
        self._renderer = renderer
        self._variants = variants
        self._engine_specials = _NO_SPECIALS
        self._adopting = threading.Lock()
        self._calibration: Calibration | None = None
        self._siblings: dict[str, Model] = {self.engine_kind: self}
        # SGLang's sibling may need a tokenizer of its own, so it gets ready only once it is asked for.
        self._ready: Future[None] | None = None
        if self.engine_kind == "vllm":
            self._calibration = Calibration(renderer, variants) if variants else None
            self._set_sglang(SglangRenderer(settings, {}, {}), None)

    @classmethod
    def load(cls, settings: ModelSettings) -> Self:
        source = settings.tokenizer or settings.name
        try:
            if settings.tokenize == "engine":
                return cls(settings, engine.engine_renderer(settings), None)
            if settings.tokenize == "none":
                return cls(settings, Renderer(settings), None)
            files = read_model(source, settings.revision, settings.tokenizer_mode == "mistral")
            name = choose_format(settings, files)
            if name not in LOCAL_FORMATS:
                logger.warning(
                    "Only vLLM can render the prompts of %s (format: %s), so it runs with "
                    "`tokenize: engine`. Start vLLM with --enable-scale-out to make every request exact",
                    *(settings.name, name),
                )
                settings = replace(settings, tokenize="engine")
                return cls(settings, engine.engine_renderer(settings, files), None)
            model = cls(settings, *load_format(name, settings, files))
            if name == "harmony" and model.decode([harmony_ids.START]) != "<|start|>":
                raise ModelError(
                    f"{source} does not have gpt-oss's vocabulary. Set `tokenizer` to one that has"
                )
            model._load_sglang(files)
            return model
        except ModelError as error:
            raise ModelError(f"model {settings.name}: {error}.") from error
        except Exception as error:
            raise ModelError(
                f"model {settings.name}: the files of {source} do not make a tokenizer and a chat template "
                f"({error!r:.300}). {EXPORT_FIX}."
            ) from error

    def _load_sglang(self, files: ModelFiles) -> None:
        """Files that do not suit SGLang's rules must not stop a pool of vLLM. SGLang is then asked."""
        if not isinstance(self._variants, HfVariants) or self._calibration is None:
            return
        with suppress(Exception):
            renderer = choose_renderer(self.settings, files, self._variants.special_tokens)
            built = {self.variant: self._calibration.reading.encoder}
            variants = SglangVariants(self._variants, files.data, built) if renderer.is_local else None
            self._set_sglang(renderer, variants)

    def _set_sglang(self, renderer: SglangRenderer, variants: Variants | None) -> None:
        asks = variants is None and self.settings.tokenize == "local"
        sibling = Model(
            replace(self.settings, tokenize="engine") if asks else self.settings, renderer, variants
        )
        sibling._siblings = self._siblings
        self._siblings["sglang"] = sibling

    def for_engine(self, kind: str) -> "Model":
        """The same model, read as engines of this kind do. Any kind but `sglang` counts as vLLM.

        It never waits. A sibling gets ready in a thread of its own: until then, `read` waits as long as its
        `keep_going` allows, and the methods for probes wait to the end.
        """
        sibling = self._siblings["sglang" if kind == "sglang" else "vllm"]
        if sibling._calibration is None and sibling._ready is None:
            sibling._start()
        return sibling

    def _start(self) -> None:
        def calibrate() -> None:
            try:
                if self._variants:
                    self._calibration = Calibration(self._renderer, self._variants)
                elif self.settings.tokenize != self._siblings["vllm"].settings.tokenize:
                    logger.warning(
                        "Only SGLang can render the prompts of %s as it does, so it is asked", self.name
                    )
            except Exception as error:
                logger.warning(
                    "SGLang's tokenizer for %s cannot be built (%r), so it is asked", self.name, error
                )
                self.settings = replace(self.settings, tokenize="engine")
            ready.set_result(None)

        with self._adopting:
            if self._ready is not None:
                return
            self._ready = ready = Future[None]()
        if self._variants:
            threading.Thread(target=calibrate, name="tokenizer-build", daemon=True).start()
        else:
            calibrate()

    def wait_until_ready(self, keep_going: Callable[[], bool] | None = None) -> None:
        """Call it from a thread, after `for_engine`. Raises `Unscorable` if `keep_going` says to stop."""
        while self._ready is not None and not self._ready.done():
            Budget(keep_going).step()
            wait([self._ready], keep_going and _POLL_SECONDS)

    @property
    def format(self) -> str:
        """The name of the prompt format, such as `hf` for a Jinja template, or `harmony`."""
        return self._renderer.format

    @property
    def prints_date(self) -> bool:
        """Whether prompts show the date. If so, `adopt` needs fresh answers whenever a day may have begun."""
        return bool(self._calibration and self._calibration.dated)

    @property
    def varies(self) -> bool:
        """Whether the same chat may give another prompt a moment later."""
        return self._renderer.varies or self.prints_date

    def read(
        self, body: Body, adapter: str | None = None, keep_going: Callable[[], bool] | None = None
    ) -> Request:
        """Raises only `Unscorable`. `keep_going` is polled often, and False ends the work."""
        try:
            budget = Budget(keep_going)
            options, inputs = self._inputs(body, budget)
            if self._calibration is None:
                self.wait_until_ready(keep_going)
            reading = self._calibration.reading if self._calibration else None
            chars_left = self.settings.max_prompt_chars
            prompts = []
            for each in inputs:
                if isinstance(each, np.ndarray):
                    prompts.append(self._finish(Prompt(each), body, options, _NO_SPECIALS))
                    continue
                if reading is None:
                    raise self._no_tokenizer()
                parts: list[Part]
                if isinstance(each, str):
                    parts, encoder, adds_specials = [each], reading.encoder, options.add_special_tokens
                else:
                    parts = reading.renderer.render(each, body.api is not Api.RESPONSES, budget)
                    encoder = reading.chat_encoder
                    adds_specials = options.add_special_tokens and not reading.renderer.writes_ids
                chars = sum(len(part) for part in parts if isinstance(part, str))
                budget.build(chars)
                salt = options.cache_salt
                if len(parts) > 1 and isinstance(self._renderer, SglangRenderer):
                    bos_token = self._renderer.special_tokens.get("bos_token")
                    prompt = encode_continued(
                        parts, encoder, adds_specials, salt, budget, chars_left, bos_token
                    )
                else:
                    prompt = encode_parts(parts, encoder, adds_specials, salt, budget, chars_left)
                chars_left = max(chars_left - chars, 0)
                specials = encoder.special_counts if adds_specials else _NO_SPECIALS
                prompts.append(self._finish(prompt, body, options, specials))
            return options.request(self.name, adapter, tuple(prompts), _has_usage(body))
        except Exception as error:
            raise _unscorable(error) from None

    def needs_engine(self, body: Body) -> bool:
        """Whether to use `engine_query` and `read_ids`. If not, `read` gives the ids or the reason."""
        if self.settings.tokenize != "engine":
            return False
        try:
            return not isinstance(self._inputs(body, Budget())[1][0], np.ndarray)
        except Exception:
            return False

    def suits_render_route(self, body: Body) -> bool:
        """Whether the body itself can go to `<its path>/render`. With media, the engine would fetch it."""
        if self.engine_kind == "sglang":
            return False
        try:
            first = self._inputs(body, Budget())[1][0]
            has_media = isinstance(first, ChatRequest) and any(map(count_media, first.messages))
        except Exception:
            return False
        return body.api not in (Api.EMBEDDINGS, Api.TOKENS) and not has_media

    def read_rendered(
        self, body: Body, prompts: Sequence[Sequence[int]], adapter: str | None = None
    ) -> Request:
        """As `read`, given the ids of each prompt from the engine's render route."""
        answers = tuple(Prompt(_engine_answer(ids)) for ids in prompts)
        if not answers or not all(answer.length for answer in answers):
            raise Unscorable(Reason.ENGINE_TOKENIZE, "the engine's answer holds no token ids")
        try:
            return self._inputs(body, Budget())[0].request(self.name, adapter, answers, _has_usage(body))
        except Exception as error:
            raise _unscorable(error) from None

    def engine_query(self, body: Body, keep_going: Callable[[], bool] | None = None) -> Json:
        """What to POST to /tokenize, less `model`. For a list of prompts it asks about the first."""
        try:
            budget = Budget(keep_going)
            options, inputs = self._inputs(body, budget)
            if isinstance(inputs[0], np.ndarray):
                raise Unscorable(Reason.ENGINE_TOKENIZE, "the body already holds token ids")
            if self.engine_kind == "sglang":
                return sglang_inputs.tokenize_query(inputs[0])
            return engine.tokenize_query(options, inputs[0], body.api, self._renderer, budget)
        except Exception as error:
            raise _unscorable(error) from None

    def read_ids(self, body: Body, token_ids: Sequence[int], adapter: str | None = None) -> Request:
        """As `read`, given the engine's answer to `engine_query`."""
        answer = _engine_answer(token_ids)
        try:
            options, inputs = self._inputs(body, Budget())
            is_harmony = self.engine_kind == "vllm" and len(answer) and answer[0] == harmony_ids.START
            if isinstance(options, ChatRequest) and is_harmony:
                answer = harmony_ids.with_effort(answer, self._renderer.effort(options) or "medium")
            prompts = []
            for at, each in enumerate(inputs):
                if isinstance(each, np.ndarray):
                    prompts.append(self._finish(Prompt(each), body, options, _NO_SPECIALS))
                    continue
                prompt = Prompt(answer[:0] if at else answer, engine.unasked_tokens(each, was_asked=not at))
                specials = self._engine_specials if options.add_special_tokens and not at else _NO_SPECIALS
                prompts.append(self._finish(prompt, body, options, specials))
            return options.request(self.name, adapter, tuple(prompts), _has_usage(body))
        except Exception as error:
            raise _unscorable(error) from None

    def probes(self) -> dict[str, Json]:
        """By name, what to POST to /tokenize, less `model`. It is empty where the engine tokenizes."""
        self.wait_until_ready()
        return copy.deepcopy(self._calibration.probes) if self._calibration else {}

    def probe_ids(self, name: str) -> list[int]:
        self.wait_until_ready()
        if self._calibration is None:
            raise KeyError(name)
        return self._calibration.reading.probe_ids(self._calibration.probes[name])

    def adopt(self, answers: Mapping[str, Sequence[int]], version: str | None = None) -> list[str]:
        """Read requests as the engine does that gave these ids for the probes, and runs this vLLM version.

        Returns the probes that still differ. Where the engine tokenizes, its answers to `ENGINE_PROBES` tell
        its prompt format and its special tokens.
        """
        self.wait_until_ready()
        with self._adopting:
            if self._calibration is None:
                if self.engine_kind == "sglang":
                    return []
                renderer = engine.recognize(self._renderer, answers.get("plain", ()))
                self._renderer = renderer.with_traits(traits_of(renderer.traits, answers, version))
                self._engine_specials = engine.special_counts(answers) or self._engine_specials
                return []
            if self.engine_kind == "sglang":
                _adopt_tool_keys(self._calibration, answers)
            differing = self._calibration.adopt(answers, version)
            reading = self._calibration.reading
            self.variant, self._renderer = reading.variant, reading.renderer
            return differing

    def decode(self, ids: Sequence[int]) -> str:
        """The text, special tokens included. With no tokenizer, it shows the ids themselves."""
        self.wait_until_ready()
        if self._calibration is None:
            return "".join(f"[{number}]" for number in ids)
        return self._calibration.reading.encoder.decode(ids)

    def _inputs(self, body: Body, budget: Budget) -> tuple[Options, Sequence[Input]]:
        if self.settings.tokenize == "none" and body.api in (Api.MESSAGES, Api.RESPONSES):
            raise self._no_tokenizer()
        if body.api is Api.GENERATE and self.engine_kind == "vllm":
            raise Unscorable(Reason.UNKNOWN_PATH, "only SGLang serves /generate")
        if body.oversized:
            raise Unscorable(Reason.TOO_LARGE, "the body holds too many JSON values")
        if body.api is Api.RESPONSES and body.fields.get("previous_response_id") is not None:
            raise Unscorable(Reason.SERVER_STATE, "previous_response_id names history that one engine holds")
        options: Options
        if isinstance(self._renderer, SglangRenderer):
            options, inputs = sglang_inputs.inputs_of(body, self._renderer, self.server_flags, budget)
            options.unnamed_keys = self.server_flags.get("unnamed_keys", ())
        else:
            options, inputs = inputs_of(body, self._renderer, budget)
        if isinstance(options, ChatRequest) and not self.settings.trust_request_chat_template:
            kwargs = options.chat_template_kwargs
            if options.chat_template is not None or (kwargs and kwargs.get("chat_template") is not None):
                problem = "the request brings a template: see `trust_request_chat_template`"
                raise Unscorable(Reason.UNTRUSTED_TEMPLATE, problem)
        return options, inputs

    def _no_tokenizer(self) -> Unscorable:
        if self.settings.tokenize == "none":
            return Unscorable(Reason.NO_TOKENIZER, "this model has `tokenize: none`")
        return Unscorable(Reason.ENGINE_TOKENIZE, "only an engine can tokenize for this model")

    def _finish(self, prompt: Prompt, body: Body, options: Options, specials: tuple[int, int]) -> Prompt:
        if isinstance(options, TokensRequest):
            prompt = options.with_media(prompt.tokens)
        if options.truncate_prompt_tokens is not None:
            pooling, release = body.api is Api.EMBEDDINGS, self._renderer.traits.release
            length = self.settings.max_model_len or body.max_model_len or self.max_model_len
            prompt = truncate(prompt, options, pooling, length, specials, release)
        if not len(prompt.tokens) and not prompt.unknown_tokens:
            raise Unscorable(Reason.BAD_REQUEST, "the prompt is empty")
        return prompt


def _adopt_tool_keys(calibration: Calibration, answers: Mapping[str, Sequence[int]]) -> None:
    """The probe with tools shows which of its two ways to print them this release of SGLang has."""
    reading = calibration.reading
    traits = replace(reading.renderer.traits, fixed_tool_keys=not reading.renderer.traits.fixed_tool_keys)
    other = replace(reading, renderer=reading.renderer.with_traits(traits))
    calibration.reading = min(reading, other, key=lambda each: len(calibration.differing(answers, each)))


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
