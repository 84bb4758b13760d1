"""Holds the NIXL handshake to the source of the vLLM that `PREFIXROUTE_TEST_VLLM` names."""

import ast
import os
import re
from pathlib import Path

import pytest

from extproc.engines.vllm import nixl
from extproc.pipeline.screening import TRANSFER_FIELDS

VLLM = os.environ.get("PREFIXROUTE_TEST_VLLM")
pytestmark = pytest.mark.skipif(not VLLM, reason="set PREFIXROUTE_TEST_VLLM to a vllm command")


@pytest.fixture(scope="module")
def source():
    return next(Path(VLLM).absolute().parents[1].glob("lib/*/site-packages/vllm"))


def fields_of(path, class_name):
    found = next(each for each in ast.parse(path.read_text()).body if getattr(each, "name", "") == class_name)
    return {each.target.id for each in found.body if isinstance(each, ast.AnnAssign)}


def test_the_prefiller_reads_our_parameters_and_offers_a_pull(source):
    scheduler = (source / "distributed/kv_transfer/kv_connector/v1/nixl/pull_scheduler.py").read_text()
    assert [name for name in nixl.PREFILL_PARAMS if f'"{name}"' not in scheduler] == []
    assert 'is_p_node = bool(params.get("do_remote_decode"))' in scheduler
    assert "do_remote_prefill=is_p_node" in scheduler


@pytest.mark.parametrize(
    ("folder", "request_class", "reply_class", "limit"),
    [
        (
            "openai/chat_completion",
            "ChatCompletionRequest",
            "ChatCompletionResponse",
            "max_completion_tokens",
        ),
        ("openai/completion", "CompletionRequest", "CompletionResponse", "max_tokens"),
        ("openai/responses", "ResponsesRequest", "ResponsesResponse", "max_output_tokens"),
        ("anthropic", "AnthropicMessagesRequest", "AnthropicMessagesResponse", "max_tokens"),
    ],
)
def test_each_api_carries_the_parameters_both_ways(source, folder, request_class, reply_class, limit):
    protocol = source / "entrypoints" / folder / "protocol.py"
    assert {nixl.FIELD, limit, "stream"} <= fields_of(protocol, request_class)
    assert nixl.FIELD in fields_of(protocol, reply_class)


def test_we_remove_every_kind_of_transfer_parameter(source):
    texts = (path.read_text() for path in (source / "entrypoints").rglob("protocol.py"))
    names = {
        name for text in texts for name in re.findall(r"^    (\w+_transfer_params):", text, re.MULTILINE)
    }
    assert nixl.FIELD in names
    assert names <= TRANSFER_FIELDS


def test_a_decoder_reports_its_prefillers_hit(source):
    processor = (source / "v1/engine/output_processor.py").read_text()
    assert "num_cached_tokens = req_state.remote_prefill_cached_tokens" in processor
