"""One streamed chat turn against fake servers, timed as its user would see it."""

import json
import time
from dataclasses import dataclass

import aiohttp

from fleetsim.stack import MODEL


@dataclass(frozen=True)
class Reply:
    text: str
    endpoint: str
    first_token_s: float
    prompt_tokens: int
    cached_tokens: int


async def ask(session: aiohttp.ClientSession, messages: list[dict[str, str]], output_tokens: int) -> Reply:
    body = {
        "model": MODEL,
        "messages": messages,
        "max_tokens": output_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body) as response:
        first_line = await response.content.readline()
        first_token_s = time.perf_counter() - started
        lines = (first_line + await response.content.read()).split(b"\n\n")
    if lines[-2:] != [b"data: [DONE]", b""]:
        raise aiohttp.ClientPayloadError("the stream was cut short")
    chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines[:-2]]
    usage = chunks[-1]["usage"]
    return Reply(
        "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"]),
        response.headers["x-fake-endpoint"],
        first_token_s,
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
    )
