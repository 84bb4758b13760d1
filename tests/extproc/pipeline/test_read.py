"""Reading a body for a pool of two kinds of engine, and keeping unscored chats together."""

import json
import time

import pytest

from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.adapter import ServedName
from extproc.fleet.fleet import Fleet
from extproc.fleet.health.signals import State
from extproc.pipeline.constraints import need_of
from extproc.pipeline.read import Reader
from extproc.pipeline.request import Head, Upload

CHAT = "/v1/chat/completions"
FIRST_TURN = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the river " * 40}]
NEXT_TURN = [*FIRST_TURN, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]


@pytest.fixture
async def prepare(tiny_model):
    config = Config.model_validate({"models": "tiny", "endpoints": [], "deadline_seconds": 40})
    fleet = Fleet(config, {"tiny": tiny_model})
    fleet.sync([EndpointSpec(f"{kind}:1", None, engine=kind) for kind in ("vllm", "sglang")])
    for endpoint in fleet.endpoints.values():
        endpoint.checked(State.HEALTHY)
    reader = Reader(config, fleet)

    async def prepare(path, body, waited=0.0):
        return await reader.read(
            Upload(Head(path), json.dumps(body).encode(), time.monotonic(), None, waited)
        )

    prepare.slots = {
        name.split(":")[0]: next(iter(each.holders)).slot for name, each in fleet.endpoints.items()
    }
    yield prepare
    reader.close()
    await fleet.close()


@pytest.mark.parametrize("lengths", [(64, 32), (32, 64)])
async def test_each_engine_truncates_to_its_own_context(tiny_model, lengths):
    config = Config.model_validate({"models": "tiny", "endpoints": [], "deadline_seconds": 40})
    fleet = Fleet(config, {"tiny": tiny_model})
    fleet.sync([EndpointSpec(f"engine-{length}:1", None) for length in lengths])
    for endpoint, length in zip(fleet.endpoints.values(), lengths, strict=True):
        endpoint.set_names([ServedName("tiny", max_model_len=length)], tiny_model)
    reader, ids = Reader(config, fleet), list(range(10, 110))
    body = json.dumps({"prompt": ids, "max_tokens": 1, "truncate_prompt_tokens": -1}).encode()
    request = await reader.read(Upload(Head("/v1/completions"), body, time.monotonic(), None, 0.0))
    read = [request.tokens.as_read_by(each.holders[0].slot) for each in fleet.endpoints.values()]
    reader.close()
    await fleet.close()
    assert [each.prompts[0].tokens.tolist() for each in read] == [ids[1 - length :] for length in lengths]
    assert need_of(request, None).context_tokens == 32


async def test_each_kind_of_engine_gets_its_own_tokens(prepare):
    parts = [{"type": "text", "text": "the river"}, {"type": "text", "text": "the bank"}]
    prepared = await prepare(CHAT, {"messages": [{"role": "user", "content": parts}]})
    vllm, sglang = (
        prepared.tokens.as_read_by(prepare.slots[kind]).prompts[0].tokens.tolist()
        for kind in ("vllm", "sglang")
    )
    assert vllm != sglang and not need_of(prepared, None).refusing_kinds


async def test_a_route_of_one_kind_is_kept_from_the_other(prepare):
    prepared = await prepare("/generate", {"text": "the river " * 40})
    assert prepared.tokens and "vllm" in need_of(prepared, None).refusing_kinds


async def test_an_overloaded_router_still_tells_the_conversation(prepare):
    scored = await prepare(CHAT, {"messages": FIRST_TURN})
    later, salted, other = [
        await prepare(CHAT, body, waited=11)
        for body in (
            {"messages": NEXT_TURN},
            {"messages": NEXT_TURN, "cache_salt": "a"},
            {"messages": [FIRST_TURN[0], {"role": "user", "content": "the bank"}]},
        )
    ]
    assert (scored.problem, later.problem.reason) == (None, "overloaded")
    assert later.conversation == scored.conversation is not None
    assert len({later.conversation, salted.conversation, other.conversation}) == 3
