"""The routes that take a prompt: generation, embeddings, `/tokenize` and the render routes."""

import contextlib
import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from aiohttp import web

from fleetsim.engine.job import Job
from fleetsim.server.faults import Faults
from fleetsim.server.live_engine import LiveEngine
from fleetsim.server.replies import REPLIES, Embedding, FakeReply, Json, Response, TokenCounts, TokensReply
from fleetsim.server.response_store import ResponseStore
from fleetsim.server.served_model import RequestError, ServedModel, decode_body
from fleetsim.server.settings import FakeSettings
from fleetsim.server.transfer.connector import Connector, Handover

_TOKENS_PATH = "/inference/v1/generate"
GENERATION_PATHS = (*REPLIES, _TOKENS_PATH, "/invocations", "/generate")
RANK = web.RequestKey("rank", int)


@dataclass(slots=True)
class _OpenRequest:
    """One request, from its admission to the end of its answer."""

    rank: LiveEngine
    reply: FakeReply
    jobs: list[Job]
    samples: int
    prompt_tokens: int
    generated: list[int]
    """How many tokens each job has so far."""
    handover: Handover

    @property
    def gives_ids(self) -> bool:
        return isinstance(self.reply, TokensReply)


class Inference:
    replies: ClassVar = REPLIES | {_TOKENS_PATH: TokensReply}

    def __init__(
        self,
        settings: FakeSettings,
        model: ServedModel,
        ranks: Sequence[LiveEngine],
        faults: Faults,
        connector: Connector,
    ) -> None:
        self.store = ResponseStore(settings.responses_store)
        self.admitted = 0
        self.rejected = 0
        """Requests that were refused because the queue was full."""
        self.sessions: set[str] = set()
        """Those that are open, with `session_cache`."""
        self._settings = settings
        self._model = model
        self._ranks = ranks
        self._faults = faults
        self._connector = connector
        self._unfinished_jobs = 0

    def routes(self) -> list[web.RouteDef]:
        rendered = [path for path, reply in REPLIES.items() if reply is not Embedding]
        return [
            *(web.post(path, self._generate) for path in (*self.replies, "/invocations")),
            *(web.post(f"{path}/render", self._render) for path in rendered),
            web.post("/tokenize", self._tokenize),
            *self.store.routes(),
        ]

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        if request.path == _TOKENS_PATH:
            self._require_scale_out()
        body = decode_body(await request.read())
        request[RANK] = self._choose_rank(request, body)
        path = request.path if request.path in self.replies else _api_of(body)
        if characters := request.headers.get("x-fake-prompt-characters"):
            body["prompt"] = body["prompt"][: int(characters)]
        if path == "/v1/responses":
            body = self.store.with_history(body)
        call = self._admit(self._ranks[request[RANK]], path, body, request.headers.get("x-session-id"))
        if body.get("stream") and not isinstance(call.reply, Embedding):
            return await self._stream(request, call)
        if body.get("background") and isinstance(call.reply, Response):
            queued = call.reply.queued()
            self.store.run_in_background(body, queued, self._run_to_end(call))
            return web.json_response(queued)
        await self._run_to_end(call)
        whole = call.reply.whole(self._texts(call), self._usage(call))
        return web.json_response(whole | call.handover.reply_fields)

    def _choose_rank(self, request: web.Request, body: Json) -> int:
        named = request.headers.get("x-data-parallel-rank")
        if named is None:
            loads = [4 * rank.waiting + len(rank.engine.running) for rank in self._ranks]
            return loads.index(min(loads))
        return self._named_rank(named)

    def _named_rank(self, named: str) -> int:
        if named not in map(str, range(len(self._ranks))):
            raise RequestError(400, f"data_parallel_rank {named} is out of range [0, {len(self._ranks)}).")
        return int(named)

    def _admit(self, rank: LiveEngine, path: str, body: Json, session_id: str | None) -> _OpenRequest:
        read = self._model.read(path, body)
        read.session_id = read.session_id or session_id
        if self._settings.session_cache and "session_id" in body:
            self.sessions.add(body["session_id"])
        reply = self.replies[path](body.get("model") or self._settings.model, body)
        jobs = self._model.jobs(read, body, generates=not isinstance(reply, Embedding))
        handover = Handover(body, rank, self._ranks.index(rank), jobs)
        self._connector.check(handover)
        limit = 1 if self._faults.full else self._settings.max_num_queued_reqs
        if limit is not None and self._unfinished_jobs + len(jobs) > limit:
            self.rejected += 1
            raise RequestError(
                503, "The engine is busy. Try again later, or on another.", "Service Unavailable"
            )
        self.admitted += 1
        prompt_tokens = sum(job.prompt_length for job in jobs[:: read.samples])
        return _OpenRequest(rank, reply, jobs, read.samples, prompt_tokens, [0] * len(jobs), handover)

    async def _run(self, call: _OpenRequest, stream: bool) -> AsyncGenerator[None]:
        """Yield whenever `call.generated` has grown."""
        if self._faults.paused:
            raise RequestError(503, "Generation is paused. Please retry after it resumes.")
        self._unfinished_jobs += len(call.jobs)
        try:
            async with (
                self._connector.around(call.handover),
                contextlib.aclosing(call.rank.generate(call.jobs, stream)) as progress,
            ):
                async for call.generated in progress:
                    yield
        finally:
            self._unfinished_jobs -= len(call.jobs)
        if call.generated != [_output_length(job) for job in call.jobs]:
            call.reply.finish_reason = "abort"
        if isinstance(call.reply, Response):
            self.store.keep(call.reply.body, call.reply.whole(self._texts(call), self._usage(call)))

    async def _run_to_end(self, call: _OpenRequest) -> None:
        async with contextlib.aclosing(self._run(call, stream=False)) as progress:
            async for _ in progress:
                pass

    async def _stream(self, request: web.Request, call: _OpenRequest) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        reply, sent = call.reply, call.generated
        # Like vLLM, send the headers at once, and the opening chunk with the first token.
        pending = reply.opening(len(call.jobs), self._usage(call))
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            try:
                async with contextlib.aclosing(self._run(call, stream=True)) as progress:
                    async for _ in progress:
                        await response.write(pending + self._token_chunks(call, sent))
                        sent, pending = call.generated, b""
            except RequestError as error:
                # The status is already 200, so the engine core's refusal can only come as an event.
                await response.write_eof(reply.failure(error.body()))
                return response
            aborted = [index for index, job in enumerate(call.jobs) if sent[index] < _output_length(job)]
            pending += b"".join(reply.token(index, "", True) for index in aborted)
            await response.write_eof(pending + reply.closing(self._texts(call), self._usage(call)))
        return response

    def _token_chunks(self, call: _OpenRequest, sent: list[int]) -> bytes:
        return b"".join(
            call.reply.token(index, text, position == _output_length(job) - 1)
            for index, (job, start, end) in enumerate(zip(call.jobs, sent, call.generated, strict=True))
            for position, text in enumerate(self._model.texts(job, start, end, call.gives_ids), start)
        )

    def _texts(self, call: _OpenRequest) -> list[str]:
        return [
            "".join(self._model.texts(job, 0, end, call.gives_ids))
            for job, end in zip(call.jobs, call.generated, strict=True)
        ]

    def _usage(self, call: _OpenRequest) -> TokenCounts:
        cached = self._cached_tokens(call.reply, call.jobs, call.samples)
        if self._settings.prompt_tokens_details and call.handover.cached_tokens is not None:
            cached = call.handover.cached_tokens
        return TokenCounts(call.prompt_tokens, sum(call.generated), cached)

    def _cached_tokens(self, reply: FakeReply, jobs: Sequence[Job], samples: int) -> int | None:
        """vLLM reports the hit of the last prompt, not the sum."""
        return jobs[-1].cached_tokens if self._settings.prompt_tokens_details else None

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = decode_body(await request.read())
        tokens = self._model.read(_api_of(body), body).prompts[0].tokens.tolist()
        limit = self._settings.context_length
        return web.json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    def _require_scale_out(self) -> None:
        if not self._settings.enable_scale_out:
            raise RequestError(403, "Scale-out endpoints need --enable-scale-out.", "PermissionDeniedError")

    async def _render(self, request: web.Request) -> web.Response:
        self._require_scale_out()
        path, body = request.path.removesuffix("/render"), decode_body(await request.read())
        common: Json = {
            "model": body.get("model"),
            "cache_salt": body.get("cache_salt"),
            "sampling_params": {},
        }
        rendered = [
            {"request_id": uuid.uuid4().hex[:16], "token_ids": prompt.tokens.tolist(), **common}
            for prompt in self._model.read(path, body).prompts
        ]
        return web.json_response(rendered if path == "/v1/completions" else rendered[0])


def _api_of(body: Json) -> str:
    """For routes that take either a chat or a completion."""
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _output_length(job: Job) -> int:
    return len(job.tokens) - job.prompt_length
