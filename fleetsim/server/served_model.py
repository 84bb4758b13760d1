"""The fake's model: it turns a request body into jobs, and their output into text."""

import random
import tempfile
import zlib
from functools import partial
from http import HTTPStatus
from pathlib import Path

import msgspec
import numpy as np

from fleetsim.engine.block_cache import block_hashes
from fleetsim.engine.job import Job, JobItem
from fleetsim.server.media import expand, identifiers, placed_items
from fleetsim.server.replies import Json
from fleetsim.server.settings import FakeSettings
from fleetsim.tiny_model import words, write_tiny_model
from scorer.prompts import Model, ModelSettings, parse_body
from scorer.request import Prompt, Request, TokenIds, Unscorable

_SCRIPT_WORDS = 4096
_MOST_JOBS = 4096


class RequestError(Exception):
    """A request that the server refuses. `kind` is the error's type, where the status does not imply it."""

    def __init__(self, status: int, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self._kind = kind or HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"

    def body(self) -> Json:
        return {"error": {"message": str(self), "type": self._kind, "param": None, "code": self.status}}


def decode_body(raw: bytes) -> Json:
    try:
        return msgspec.json.decode(raw, type=dict)
    except (ValueError, RecursionError) as error:
        raise RequestError(400, f"The body is not a JSON object: {error}") from None


def load_model(name: str, tokenizer: str | None, chat_template: str | None = None) -> Model:
    """Load the named tokenizer, or the tiny model's when none is named."""
    with tempfile.TemporaryDirectory() as folder:
        source = tokenizer or str(write_tiny_model(Path(folder)))
        return Model.load(ModelSettings(name=name, tokenizer=source, chat_template=chat_template))


class ServedModel:
    def __init__(self, settings: FakeSettings) -> None:
        self._settings = settings
        self._model = load_model(settings.model, settings.tokenizer, settings.chat_template).for_engine(
            settings.kind
        )
        if settings.version:
            takes_ids = settings.enable_prompt_token_ids or settings.connector
            self._model.adopt({"chat_ids": [1, 2, 3]} if takes_ids else {}, settings.version)
        self._loaded_adapters = dict.fromkeys(() if settings.adapters_on_demand else settings.adapters)
        # Every answer is a stretch of one fixed text, so an answer that is sent back gives the same tokens.
        script = {"prompt": " " + words(random.Random(0), _SCRIPT_WORDS), "add_special_tokens": False}
        self._script = self.read("/v1/completions", script).prompts[0].tokens
        self._texts = {token: self._model.decode([token]) for token in set(self._script.tolist())}

    def cards(self) -> list[Json]:
        """The entries of `/v1/models`."""
        settings = self._settings
        common = {"object": "model", "created": 0, "owned_by": settings.owned_by or settings.kind}
        base = {**common, "root": settings.model, "parent": None, "max_model_len": settings.context_length}
        adapter = {**common, "parent": settings.model, "max_model_len": None}
        return [{"id": name, **base} for name in (settings.model, *settings.aliases)] + [
            {"id": name, "root": f"adapters/{name}", **adapter} for name in self._loaded_adapters
        ]

    def adapter_of(self, name: str | None) -> str | None:
        """The adapter that a request's `model` names, which this loads, or None for the base model."""
        settings = self._settings
        if name and name in settings.adapters:
            self._loaded_adapters[name] = None
            return name
        if name and name not in (settings.model, *settings.aliases):
            raise RequestError(404, f"The model `{name}` does not exist.")
        return None

    def read(self, path: str, body: Json) -> Request:
        adapter = self.adapter_of(body.get("model"))
        try:
            return self._model.read(parse_body(path, msgspec.json.encode(body)), adapter)
        except Unscorable as error:
            raise RequestError(400, str(error)) from None

    def jobs(self, request: Request, body: Json, generates: bool) -> list[Job]:
        if not 1 <= len(request.prompts) * request.samples <= _MOST_JOBS:
            raise RequestError(400, f"A request may have 1 to {_MOST_JOBS} choices.")
        jobs = []
        for prompt in request.prompts:
            tokens, items = self._expand(prompt, body)
            output_length = self._output_length(request, len(tokens)) if generates else 1
            jobs += [
                self._job(request, tokens, items, sample, output_length) for sample in range(request.samples)
            ]
        return jobs

    def texts(self, job: Job, start: int, end: int, as_ids: bool) -> list[str]:
        """The text of each output token in that range."""
        tokens = job.tokens[job.prompt_length :][start:end].tolist()
        return [f"{token} " if as_ids else self._texts[token] for token in tokens]

    def _output_length(self, request: Request, prompt_length: int) -> int:
        if request.max_output_tokens is None:
            return max(1, min(self._settings.output_tokens, self._settings.context_length - prompt_length))
        return max(1, request.max_output_tokens)

    def _expand(self, prompt: Prompt, body: Json) -> tuple[TokenIds, tuple[JobItem, ...]]:
        if "token_ids" in body and body.get("features"):
            return np.array(body["token_ids"], np.uint32), placed_items(body["features"])
        if prompt.media and len(names := list(identifiers(body))) == len(prompt.media):
            return expand(prompt, names)
        # Random tokens, which never hit the cache, stand in for those that the body does not determine.
        unknown = np.full(prompt.unknown_tokens, random.getrandbits(31), dtype=np.uint32)
        return np.concatenate([prompt.tokens, unknown]), ()

    def _job(
        self, request: Request, prompt: TokenIds, items: tuple[JobItem, ...], sample: int, output_length: int
    ) -> Job:
        settings = self._settings
        if not len(prompt):
            raise RequestError(400, "The prompt cannot be empty.")
        if len(prompt) + output_length > settings.context_length:
            raise RequestError(
                400,
                f"This model's maximum context length is {settings.context_length} tokens, but the request "
                f"has {len(prompt)} input tokens and asks for {output_length} more.",
            )
        start = zlib.crc32(prompt.data) + sample
        output = self._script[np.arange(start, start + output_length) % len(self._script)]
        tokens = np.concatenate([prompt, output])
        hashes = partial(
            block_hashes,
            tokens,
            seed=settings.hash_seed,
            adapter=request.adapter,
            salt=request.salt,
            media=items,
        )
        return Job(
            tokens,
            len(prompt),
            hashes(settings.block_size),
            adapter=request.adapter,
            salt=request.salt,
            reads_cache=request.reads_cache,
            reannounces=request.reannounces,
            media=items,
            session_id=request.session_id,
            window_hashes=hashes(settings.window_block_size) if settings.window else [],
        )
