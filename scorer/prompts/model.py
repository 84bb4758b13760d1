"""One served model: reads a body into the token ids that its engines will compute."""

import copy
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from msgspec import ValidationError

from scorer.prompts import engine
from scorer.prompts.apis.body import Api, Body
from scorer.prompts.apis.inputs import Input, inputs_of, token_ids
from scorer.prompts.apis.options import ChatRequest, Options
from scorer.prompts.apis.truncation import truncate
from scorer.prompts.budget import Budget
from scorer.prompts.calibration import Calibration
from scorer.prompts.chat.media import Part, count_media
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.formats import harmony_ids
from scorer.prompts.formats.choice import LOCAL_FORMATS, choose_format, load_format
from scorer.prompts.parts import encode_parts
from scorer.prompts.settings import Json, ModelError, ModelSettings
from scorer.prompts.tokenizer.files import read_model
from scorer.prompts.tokenizer.variants import EXPORT_FIX, Variants
from scorer.request import Prompt, Reason, Request, TokenIds, Unscorable

logger = logging.getLogger(__name__)

_NO_SPECIALS = (0, 0)
_RELEASE = re.compile(r"(\d{1,4})\.(\d{1,4})")


class Model:
    """Safe to use from several threads. Only `load` does I/O."""

    def __init__(self, settings: ModelSettings, renderer: Renderer, variants: Variants | None) -> None:
        self.name = settings.name
        self.settings = settings
        """Its `tokenize` is `engine` also where `load` found that only an engine can render the prompts."""
        self.max_model_len = settings.max_model_len
        """What `truncate_prompt_tokens: -1` means. While it is None, such prompts are left whole."""
        self.variant = variants.names[0] if variants else "engine"
        self._renderer = renderer
        self._calibration = Calibration(renderer, variants) if variants else None
        self._adopting = threading.Lock()

    @classmethod
    def load(cls, settings: ModelSettings) -> Self:
        source = settings.tokenizer or settings.name
        try:
            if settings.tokenize == "engine":
                return cls(settings, engine.engine_renderer(settings), None)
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
            return model
        except ModelError as error:
            raise ModelError(f"model {settings.name}: {error}.") from error
        except Exception as error:
            raise ModelError(
                f"model {settings.name}: the files of {source} do not make a tokenizer and a chat template "
                f"({error!r:.300}). {EXPORT_FIX}."
            ) from error

    @property
    def format(self) -> str:
        """The name of the prompt format, such as `hf` for a Jinja template, or `harmony`."""
        return self._renderer.format

    @property
    def prints_date(self) -> bool:
        """Whether prompts show the date. If so, `adopt` needs fresh answers whenever a day may have begun."""
        return bool(self._calibration and self._calibration.dated)

    def read(
        self, body: Body, adapter: str | None = None, keep_going: Callable[[], bool] | None = None
    ) -> Request:
        """Raises only `Unscorable`. `keep_going` is polled often, and False ends the work."""
        try:
            budget = Budget(keep_going)
            options, inputs = self._inputs(body, budget)
            reading = self._calibration.reading if self._calibration else None
            chars_left = self.settings.max_prompt_chars
            prompts = []
            for each in inputs:
                if isinstance(each, np.ndarray):
                    prompts.append(self._finish(Prompt(each), body, options, _NO_SPECIALS))
                    continue
                if reading is None:
                    raise Unscorable(Reason.ENGINE_TOKENIZE, "only an engine can tokenize for this model")
                parts: list[Part]
                if isinstance(each, str):
                    parts, encoder, adds_specials = [each], reading.encoder, options.add_special_tokens
                else:
                    parts = reading.renderer.render(each, body.api is not Api.RESPONSES, budget)
                    encoder = reading.chat_encoder
                    adds_specials = options.add_special_tokens and not reading.renderer.writes_ids
                chars = sum(len(part) for part in parts if isinstance(part, str))
                budget.build(chars)
                prompt = encode_parts(parts, encoder, adds_specials, options.cache_salt, budget, chars_left)
                chars_left = max(chars_left - chars, 0)
                specials = encoder.special_counts if adds_specials else _NO_SPECIALS
                prompts.append(self._finish(prompt, body, options, specials))
            return options.request(self.name, adapter, tuple(prompts), _has_usage(body))
        except Exception as error:
            raise _unscorable(error) from None

    def needs_engine(self, body: Body) -> bool:
        """Whether to use `engine_query` and `read_ids`. If not, `read` gives the ids or the reason."""
        if self._calibration is not None:
            return False
        try:
            return not isinstance(self._inputs(body, Budget())[1][0], np.ndarray)
        except Exception:
            return False

    def suits_render_route(self, body: Body) -> bool:
        """Whether the body itself can go to `<its path>/render`. With media, the engine would fetch it."""
        try:
            first = self._inputs(body, Budget())[1][0]
            has_media = isinstance(first, ChatRequest) and any(map(count_media, first.messages))
        except Exception:
            return False
        return body.api is not Api.EMBEDDINGS and not has_media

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
            return engine.tokenize_query(
                options, inputs[0], body.api is not Api.RESPONSES, self._renderer, budget
            )
        except Exception as error:
            raise _unscorable(error) from None

    def read_ids(self, body: Body, token_ids: Sequence[int], adapter: str | None = None) -> Request:
        """As `read`, given the engine's answer to `engine_query`."""
        answer = _engine_answer(token_ids)
        try:
            options, inputs = self._inputs(body, Budget())
            if isinstance(options, ChatRequest) and len(answer) and answer[0] == harmony_ids.START:
                answer = harmony_ids.with_effort(answer, self._renderer.effort(options) or "medium")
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

    def probes(self) -> dict[str, Json]:
        """By name, what to POST to /tokenize, less `model`. It is empty where the engine tokenizes."""
        return copy.deepcopy(self._calibration.probes) if self._calibration else {}

    def probe_ids(self, name: str) -> list[int]:
        if self._calibration is None:
            raise KeyError(name)
        return self._calibration.reading.probe_ids(self._calibration.probes[name])

    def adopt(self, answers: Mapping[str, Sequence[int]], version: str | None = None) -> list[str]:
        """Read requests as the engine does that gave these ids for the probes, and runs this vLLM version.

        Returns the probes that still differ. Where the engine tokenizes, the ids of any short chat under the
        name `plain` tell its prompt format.
        """
        found = _RELEASE.match(version or "")
        release = (int(found[1]), int(found[2])) if found else None
        with self._adopting:
            if self._calibration is None:
                renderer = engine.recognize(self._renderer, answers.get("plain", ()))
                traits = replace(renderer.traits, release=release or renderer.traits.release)
                self._renderer = renderer.with_traits(traits)
                return []
            differing = self._calibration.adopt(answers, release)
            self.variant, self._renderer = (
                self._calibration.reading.variant,
                self._calibration.reading.renderer,
            )
            return differing

    def decode(self, ids: Sequence[int]) -> str:
        """The text, special tokens included. With no tokenizer, it shows the ids themselves."""
        if self._calibration is None:
            return "".join(f"[{number}]" for number in ids)
        return self._calibration.reading.encoder.decode(ids)

    def _inputs(self, body: Body, budget: Budget) -> tuple[Options, Sequence[Input]]:
        options, inputs = inputs_of(body, self._renderer, budget)
        if isinstance(options, ChatRequest) and not self.settings.trust_request_chat_template:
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
