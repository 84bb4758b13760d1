"""The fake's model: it turns a request body into jobs, and their output into text."""

import random
import tempfile
import zlib
from http import HTTPStatus
from pathlib import Path

import msgspec
import numpy as np

from fleetsim.engine.block_cache import block_hashes
from fleetsim.engine.job import Job
from fleetsim.server.replies import Json
from fleetsim.server.settings import FakeSettings
from fleetsim.tiny_model import words, write_tiny_model
from scorer.prompts import Model, ModelSettings, parse_body
from scorer.request import Prompt, Request, Unscorable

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
        self._model = load_model(settings.model, settings.tokenizer, settings.chat_template)
        self._loaded_adapters = dict.fromkeys(() if settings.adapters_on_demand else settings.adapters)
        # Every answer is a stretch of one fixed text, so an answer that is sent back gives the same tokens.
        script = {"prompt": " " + words(random.Random(0), _SCRIPT_WORDS), "add_special_tokens": False}
        self._script = self.read("/v1/completions", script).prompts[0].tokens
        self._texts = {token: self._model.decode([token]) for token in set(self._script.tolist())}

    def cards(self) -> list[Json]:
        """The entries of `/v1/models`."""
        settings = self._settings
        common = {"object": "model", "created": 0, "owned_by": "vllm"}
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

    def jobs(self, request: Request, generates: bool) -> list[Job]:
        if not 1 <= len(request.prompts) * request.samples <= _MOST_JOBS:
            raise RequestError(400, f"A request may have 1 to {_MOST_JOBS} choices.")
        return [
            self._job(request, prompt, sample, self._output_length(request, prompt) if generates else 1)
            for prompt in request.prompts
            for sample in range(request.samples)
        ]

    def texts(self, job: Job, start: int = 0, end: int | None = None) -> list[str]:
        """The text of each output token in that range."""
        return [self._texts[token] for token in job.tokens[job.prompt_length :][start:end].tolist()]

    def _output_length(self, request: Request, prompt: Prompt) -> int:
        if request.max_output_tokens is None:
            return max(1, min(self._settings.output_tokens, self._settings.context_length - prompt.length))
        return max(1, request.max_output_tokens)

    def _job(self, request: Request, prompt: Prompt, sample: int, output_length: int) -> Job:
        settings = self._settings
        if not prompt.length:
            raise RequestError(400, "The prompt cannot be empty.")
        if prompt.length + output_length > settings.context_length:
            raise RequestError(
                400,
                f"This model's maximum context length is {settings.context_length} tokens, but the request "
                f"has {prompt.length} input tokens and asks for {output_length} more.",
            )
        # Random tokens, which never hit the cache, stand in for unknown ones such as an image's.
        unknown = np.full(prompt.unknown_tokens, random.getrandbits(31), dtype=np.uint32)
        start = zlib.crc32(prompt.tokens.data) + sample
        output = self._script[np.arange(start, start + output_length) % len(self._script)]
        tokens = np.concatenate([prompt.tokens, unknown, output])
        return Job(
            tokens,
            prompt.length,
            block_hashes(tokens, settings.block_size, settings.hash_seed, request.adapter, request.salt),
            adapter=request.adapter,
            salt=request.salt,
            reads_cache=request.reads_cache,
            reannounces=request.reannounces,
        )
