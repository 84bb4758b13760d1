import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.engines.calls import EngineError
from extproc.routing.disaggregation import nixl
from extproc.routing.disaggregation.body import TRANSFER_FIELDS, without_transfer_fields
from extproc.routing.request import Refused
from scorer.prompts import Api

VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("kv_transfer_params"), inner),
    max_leaves=4,
)
NAMES = st.sampled_from([*sorted(TRANSFER_FIELDS), "model", "tools", "é", ""])


@given(
    st.dictionaries(NAMES, VALUES),
    st.sampled_from([None, 2]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_only_the_transfer_fields_are_taken_out(fields, indent, encoding):
    body = without_transfer_fields(json.dumps(fields, indent=indent, ensure_ascii=False).encode(encoding))
    kept = {name: value for name, value in fields.items() if name not in TRANSFER_FIELDS}
    assert json.loads(body.data) == kept
    assert body.is_changed == (kept != fields)
    assert json.loads(body.spliced({"ours": 1})) == kept | {"ours": 1}


def test_every_other_byte_stays():
    body = without_transfer_fields(rb'{ "b":1.50 , "kv\u005ftransfer_params":{}, "a" : "\u00e9" }  ')
    assert body.spliced({"c": 2}) == rb'{ "b":1.50 , "a" : "\u00e9" ,"c":2}  '


@pytest.mark.parametrize(
    ("sent", "left"),
    [
        ('{"kv_transfer_params":{},"a":NaN,"kv_transfer_params":{}}', '{"a":NaN}'),
        (
            '{"sampling_params":{"extra_args":{"kv_transfer_params":{}}}}',
            '{"sampling_params":{"extra_args":{}}}',
        ),
        ('{"vllm_xargs":{"x":1,"kv_transfer_params":{}}}', '{"vllm_xargs":{"x":1}}'),
    ],
)
def test_repeated_and_nested_fields_go_too(sent, left):
    assert without_transfer_fields(sent.encode()).data.decode() == left


def test_a_broken_body_is_refused_only_if_it_may_name_a_host():
    assert without_transfer_fields(b'{"a": ').fields is None
    with pytest.raises(Refused, match="not valid JSON"):
        without_transfer_fields(b'{"kv_transfer_params": {"remote_host": ')


def test_the_prefiller_is_asked_for_one_token_of_the_same_prompt():
    sent = b'{"tools":{"b":1.0,"a":2},"stream":true,"stream_options":{},'
    sent += b'"max_completion_tokens":9,"min_tokens":5}'
    asked = nixl.prefill_body(without_transfer_fields(sent), Api.CHAT)
    assert b'{"b":1.0,"a":2}' in asked
    limits = {"stream": False, "max_tokens": 1, "max_completion_tokens": 1}
    assert json.loads(asked) == {"tools": {"b": 1, "a": 2}, **limits, nixl.FIELD: nixl.PREFILL_PARAMS}


@pytest.mark.parametrize("answer", [b"", b"{}", b'{"kv_transfer_params":{"do_remote_prefill":false}}'])
def test_an_answer_with_nothing_to_pull_is_a_failure(answer):
    with pytest.raises(EngineError, match="NixlConnector"):
        nixl.decoder_fields(answer)
