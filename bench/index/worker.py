"""One index in a process of its own: ours, or Dynamo's `SelectionService` under the peer's Python.

    python -m bench.index.worker vllm|sglang|dynamo SOCKET_PATH EVENT_URL...

Each line on the socket is a JSON list of prompts as token ids. The answer holds the CPU seconds of the
lookups, and for each prompt the blocks that each endpoint has.
"""

import asyncio
import json
import sys
import time
from array import array
from typing import Any

import uvloop

_MODEL = "bench"
_BLOCK_SIZE = 16


class PrefixrouteIndex:
    def __init__(self, engine: str) -> None:
        self._engine = engine

    async def open(self, urls: list[str]) -> None:
        # Imported here, since the peer's environment has none of these.
        import numpy as np

        import scorer
        from extproc.engines.sglang import kv_wire as sglang
        from extproc.engines.vllm import kv_wire as vllm
        from extproc.events.sockets import EventSockets
        from extproc.events.stream import EventCounters, EventStream
        from extproc.events.subscription import Subscription
        from extproc.service import tune_collector

        tune_collector()
        self._np, self._scorer = np, scorer
        self._router = router = scorer.Router()
        self._holders = [router.add_holder(url, _MODEL) for url in urls]
        self._sockets = sockets = EventSockets()
        for url, holder in zip(urls, self._holders, strict=True):
            counters, wire = EventCounters(), sglang if self._engine == "sglang" else vllm
            stream = EventStream(router, holder, counters, wire.decode_batch, lambda: None)
            sockets.open(url, Subscription(stream, sockets.context), listen=False)

    async def look_up(self, ids: list[int]) -> Any:
        self._sockets.turns.catch_up()
        # One token more, since the block that ends a prompt never counts as cached.
        prompt = self._scorer.Prompt(self._np.frombuffer(array("I", ids), self._np.uint32), unknown_tokens=1)
        return self._scorer.cached_tokens(
            self._router.index, self._scorer.Request(_MODEL, (prompt,)), self._holders
        )

    def blocks(self, found: Any) -> list[int]:
        return [found[holder] // _BLOCK_SIZE for holder in self._holders]


class DynamoIndex:
    async def open(self, urls: list[str]) -> None:
        from dynamo.llm import SelectionService  # type: ignore[import-not-found]

        self._service = SelectionService(indexer_threads=1)
        for number, url in enumerate(urls):
            await self._service.upsert_worker(
                {
                    "worker_id": number,
                    "model_name": _MODEL,
                    # This is only a name. The service sends nothing to it.
                    "endpoint": url.replace("tcp", "http"),
                    "block_size": _BLOCK_SIZE,
                    "max_num_batched_tokens": 8192,
                    "kv_events_endpoints": {0: url},
                }
            )

    async def look_up(self, ids: list[int]) -> Any:
        return await self._service.overlap_scores({"model_name": _MODEL, "token_ids": ids})

    def blocks(self, found: Any) -> list[int]:
        return [
            each["device_blocks"] for each in sorted(found["workers"], key=lambda each: each["worker_id"])
        ]


async def serve(index: PrefixrouteIndex | DynamoIndex, path: str, urls: list[str]) -> None:
    await index.open(urls)
    reader, writer = await asyncio.open_unix_connection(path, limit=1 << 28)
    while line := await reader.readline():
        prompts = json.loads(line)
        started = time.process_time()
        found = [await index.look_up(ids) for ids in prompts]
        seconds = time.process_time() - started
        answer = {"cpu_seconds": seconds, "blocks": [index.blocks(each) for each in found]}
        writer.write(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    uvloop.run(
        serve(
            DynamoIndex() if sys.argv[1] == "dynamo" else PrefixrouteIndex(sys.argv[1]),
            sys.argv[2],
            sys.argv[3:],
        )
    )
