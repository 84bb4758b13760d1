import json

import pytest

from scorer.prompts import parse_body
from tests.recordings import SCENARIOS, model_for, records


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_token_ids_equal_those_of_vllm(scenario):
    meta, *rest = records(scenario)
    model = model_for(meta)
    for record in rest:
        if record["kind"] != "request":
            continue
        body = parse_body(record["path"], json.dumps(record["body"]).encode())
        request = model.read(body)
        expected = record["prompt_token_ids"]
        expected = expected if isinstance(expected[0], list) else [expected]
        assert [prompt.tokens.tolist() for prompt in request.prompts] == expected, record.get("note")
        assert request.prompt_tokens == sum(map(len, expected))
        assert request.reads_cache or record["cached_tokens"] == 0
        assert body.fields == record["body"]
