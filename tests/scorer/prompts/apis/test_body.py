import gzip
import math

import pytest

from scorer.prompts import Api, api_of, parse_body
from scorer.request import Reason, Unscorable


@pytest.mark.parametrize(
    ("path", "api"),
    [
        ("/v1/chat/completions", Api.CHAT),
        ("/team/v1/x/v1/completions", Api.COMPLETIONS),
        ("/v1/messages?beta=true&next=/v1/completions", Api.MESSAGES),
        ("/openai/v1/responses/", Api.RESPONSES),
        ("/v1/embeddings", Api.EMBEDDINGS),
        ("/v1/messages/count_tokens", None),
        ("/v1/responses/resp_1/cancel", None),
        ("/health?x=/v1/completions", None),
        ("", None),
    ],
)
def test_paths(path, api):
    assert api_of(path) is api


@pytest.mark.parametrize(
    ("path", "data", "reason"),
    [
        ("/v1/models", b"{}", Reason.UNKNOWN_PATH),
        ("/v1/completions", b"", Reason.NO_BODY),
        ("/v1/completions", b'{"prompt": "a', Reason.BAD_JSON),
        ("/v1/completions", b'{"prompt": "\xff"}', Reason.BAD_JSON),
        ("/v1/completions", b'{"a":' + b"[" * 100_000, Reason.BAD_JSON),
        ("/v1/completions", b'{"a":' + b"[" * 2_000_000, Reason.BAD_JSON),
        ("/v1/completions", b'{"a":' + b"1" * 100_000 + b"}", Reason.BAD_JSON),
        ("/v1/completions", gzip.compress(b"{}", mtime=0), Reason.COMPRESSED),
        ("/v1/completions", b"[]", Reason.BAD_REQUEST),
        ("/v1/completions", b'{"model": 1}', Reason.BAD_REQUEST),
        ("/v1/completions", b'{"model": "\\ud800"}', Reason.BAD_REQUEST),
    ],
    ids=lambda value: str(value[:20]),
)
def test_unusable_bodies_have_a_reason(path, data, reason):
    with pytest.raises(Unscorable) as raised:
        parse_body(path, data)
    assert raised.value.reason is reason


def test_takes_what_pythons_parser_takes():
    data = b'\xef\xbb\xbf{"model": "m", "a": NaN, "b": 1e999, "c": 123456789012345678901234567890}'
    body = parse_body("/v1/completions", data)
    assert body.model == "m"
    assert math.isnan(body.fields["a"])
    assert (body.fields["b"], body.fields["c"]) == (math.inf, 123456789012345678901234567890)


def test_a_body_too_large_to_parse_still_names_its_model(model):
    data = b'{"messages": [' + b'{"role":"user"},' * 1_000_000 + b'{}], "model": "m"}'
    body = parse_body("/v1/chat/completions", data)
    assert body.model == "m"
    with pytest.raises(Unscorable) as raised:
        model.read(body)
    assert raised.value.reason is Reason.TOO_LARGE


@pytest.mark.parametrize(
    ("data", "brings"),
    [
        (b'{"chat_template": "x"}', True),
        (b'{"chat_template_kwargs": {"chat_template": "x"}}', True),
        (b'{"chat_template": null, "chat_template_kwargs": 1}', False),
    ],
)
def test_brings_template(data, brings):
    assert parse_body("/v1/chat/completions", data).brings_template is brings
