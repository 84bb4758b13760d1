"""Asks vLLM for a prompt's token ids."""

from collections.abc import Mapping

import msgspec

from extproc.engines.calls import EngineCalls


class _Tokens(msgspec.Struct):
    tokens: list[int]


async def tokenize(calls: EngineCalls, target: str, query: Mapping[str, object], seconds: float) -> list[int]:
    return (await calls.json(target, "/tokenize", _Tokens, query, seconds)).tokens
