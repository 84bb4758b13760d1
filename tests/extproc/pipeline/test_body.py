import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.config.schema import Config
from extproc.engines.body import edited, members
from extproc.engines.calls import EngineError
from extproc.engines.vllm import nixl
from extproc.pipeline.request import Refused
from extproc.pipeline.screening import TRANSFER_FIELDS, Screening
from scorer.prompts import Api

VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("kv_transfer_params"), inner),
    max_leaves=4,
)
NAMES = st.sampled_from([*sorted(TRANSFER_FIELDS), "model", "tools", "é", ""])


def screened(data, **settings):
    config = Config.model_validate({"models": "tiny", "endpoints": [], **settings})
    screening = Screening(config)
    edits = screening.edits(data, members(data, screening.watched))
    return edited(data, edits) if edits else data


@given(
    st.dictionaries(NAMES, VALUES),
    st.sampled_from([None, 2]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_only_the_transfer_fields_are_taken_out(fields, indent, encoding):
    sent = json.dumps(fields, indent=indent, ensure_ascii=False).encode(encoding)
    body = screened(sent, disaggregation="direct")
    kept = {name: value for name, value in fields.items() if name not in TRANSFER_FIELDS}
    assert json.loads(body) == kept
    assert (body is not sent) == (kept != fields)
    assert json.loads(edited(body, {"ours": 1})) == kept | {"ours": 1}


def test_every_other_byte_stays():
    body = screened(rb'{ "b":1.50 , "kv\u005ftransfer_params":{"remote_host":"a"} , "a" : "\u00e9" }  ')
    assert edited(body, {"c": 2}) == rb'{ "b":1.50 , "a" : "\u00e9","c":2 }  '
    assert edited(body, {"b": "new"}) == rb'{ "b":"new" , "a" : "\u00e9" }  '


@pytest.mark.parametrize("start", [b'\xef\xbb\xbf{"a":1.50', b'{"a": NaN, "b":1.50', b'{"a":1, "a":1.50'])
def test_a_body_that_is_not_strict_json_gains_a_member_and_loses_no_byte(start):
    assert edited(start + b"}\n", {"c": 2}) == start + b',"c":2}\n'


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
    assert screened(sent.encode(), disaggregation="direct").decode() == left


@pytest.mark.parametrize(
    ("field", "settings", "stays"),
    [
        ({"priority": -5}, {}, False),
        ({"priority": -5}, {"queue": {"trust_priority": True}}, True),
        ({"routed_dp_rank": 1}, {"queue": {"trust_priority": True}}, False),
        ({"routed_dp_rank": 1, "priority": 1, "bootstrap_host": "a"}, {"trust_clients": True}, True),
        ({"bootstrap_host": "a"}, {"trust_clients": True, "disaggregation": "direct"}, False),
        ({"kv_transfer_params": {"max_load_tokens": 0, "lmcache.tag.user": "a"}}, {}, True),
        ({"kv_transfer_params": {"max_load_tokens": 0, "remote_kv_source": {}}}, {}, False),
        ({"sampling_params": {"priority": 1}}, {}, True),
    ],
)
def test_a_client_chooses_only_what_the_config_lets_it(field, settings, stays):
    sent = {"model": "tiny", **field}
    assert json.loads(screened(json.dumps(sent).encode(), **settings)) == (
        sent if stays else {"model": "tiny"}
    )


def test_a_body_with_too_many_names_to_take_apart_may_not_name_a_host():
    many = b'{"tools":{' + b'"a":1,' * 600_000 + b'"b":1}'
    assert screened(many + b"}") == many + b"}"
    with pytest.raises(Refused, match="may not set bootstrap_host"):
        screened(many + b',"bootstrap_host":"a"}')


def test_a_broken_body_is_refused_only_if_it_may_name_a_host():
    assert screened(b'{"a": ') == b'{"a": '
    with pytest.raises(Refused, match="not valid JSON"):
        screened(b'{"kv_transfer_params": {"remote_host": ')


def test_the_prefiller_is_asked_for_one_token_of_the_same_prompt():
    sent = b'{"tools":{"b":1.0,"a":2},"stream":true,"stream_options":{},'
    sent += b'"max_completion_tokens":9,"min_tokens":5}'
    asked = edited(sent, nixl.prefill_changes(sent, Api.CHAT, {}))
    assert b'{"b":1.0,"a":2}' in asked
    limits = {"stream": False, "max_tokens": 1, "max_completion_tokens": 1}
    assert json.loads(asked) == {"tools": {"b": 1, "a": 2}, **limits, nixl.FIELD: nixl.PREFILL_PARAMS}


@pytest.mark.parametrize("answer", [b"", b"{}", b'{"kv_transfer_params":{"do_remote_prefill":false}}'])
def test_an_answer_with_nothing_to_pull_is_a_failure(answer):
    with pytest.raises(EngineError, match="NixlConnector"):
        nixl.decoder_fields(answer, {})
