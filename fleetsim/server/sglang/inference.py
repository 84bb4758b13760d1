"""SGLang's way with a request: its names for adapters, its choice of rank, and `/generate`."""

import zlib
from collections.abc import Sequence
from typing import ClassVar

from aiohttp import web

from fleetsim.engine.job import Job
from fleetsim.server.inference import Inference
from fleetsim.server.replies import REPLIES, FakeReply, Json, TokenCounts, data_line
from fleetsim.server.served_model import RequestError, ServedModel
from fleetsim.server.transfer.rooms import is_before_1_0
from scorer.request import Request


class SglangModel(ServedModel):
    def adapter_of(self, name: str | None) -> str | None:
        """SGLang answers to any name. Only what follows a colon matters."""
        adapter = (name or "").partition(":")[2]
        if adapter and adapter not in self._settings.adapters:
            raise RequestError(400, f"Got LoRA adapter that has never been loaded: {adapter}")
        return adapter or None

    def jobs(self, request: Request, body: Json, generates: bool) -> list[Job]:
        jobs = super().jobs(request, body, generates)
        if key := body.get("extra_key"):
            line = (1 + zlib.crc32(str(key).encode())) << 64
            for job in jobs:
                job.hashes = [line | page_hash for page_hash in job.hashes]
        return jobs


class GenerateReply(FakeReply):
    """The real server repeats the text so far in each chunk of a stream. This one sends only the last."""

    def whole(self, texts: Sequence[str], usage: TokenCounts) -> Json:
        info = {
            "id": self.head["id"],
            "finish_reason": {"type": self.finish_reason},
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "cached_tokens": usage.cached,
        }
        return {"text": texts[0], "meta_info": info}

    def closing(self, texts: Sequence[str], usage: TokenCounts) -> bytes:
        return data_line(self.whole(texts, usage)) + b"data: [DONE]\n\n"

    def failure(self, error: Json) -> bytes:
        return data_line(error) + b"data: [DONE]\n\n"


class SglangInference(Inference):
    replies: ClassVar = REPLIES | {"/generate": GenerateReply}

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, self._generate) for path in self.replies),
            *(web.post(path, self._tokenize) for path in ("/tokenize", "/v1/tokenize")),
            *self.store.routes(),
        ]

    def _choose_rank(self, request: web.Request, body: Json) -> int:
        header = None if request.path == "/generate" else request.headers.get("x-data-parallel-rank")
        named = header or body.get("routed_dp_rank")
        settings = self._settings
        needs_room = settings.role == "prefill" and settings.ranks > 1 and is_before_1_0(settings)
        if named is None and needs_room and settings.connector and body.get("bootstrap_room") is None:
            # The real one exits here, as it chooses the rank by the room. This one hangs for good.
            self._faults.switch("hung")
            raise RequestError(500, "The data-parallel controller has exited.")
        return self.admitted % len(self._ranks) if named is None else self._named_rank(str(named))

    def _cached_tokens(self, reply: FakeReply, jobs: Sequence[Job], samples: int) -> int | None:
        """It is the sum over the prompts. An old release leaves out a sum of 0.

        For several samples SGLang first computes the prompt alone, so even the first sample hits.
        """
        cached = sum(job.cached_tokens or 0 for job in jobs[samples - 1 :: samples])
        if isinstance(reply, GenerateReply):
            return cached
        is_left_out = self._settings.old_release and not cached
        return cached if self._settings.prompt_tokens_details and not is_left_out else None
