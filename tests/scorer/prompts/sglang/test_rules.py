"""Our token ids against those of SGLang's own classes, on small models of many kinds."""

import json

import pytest

from scorer.request import Reason, Unscorable
from tests.e2e.real_sglang import SGLANG
from tests.scorer.prompts.sglang.setups import DIGESTS, SETUPS, cases, digest, real_reader
from tests.scorer.prompts.small_models import body


def compare(model, cases, digests):
    """What SGLang serves must have its ids, or be left to the engine. What it refuses does not count."""
    served = exact = 0
    for (api, fields), expected in zip(cases, digests, strict=True):
        if expected == digest(None):
            continue
        served += 1
        try:
            ours = [prompt.tokens.tolist() for prompt in model.read(body(api, **fields)).prompts]
        except Unscorable as error:
            assert error.reason is Reason.ENGINE_TOKENIZE, (error, fields)
        else:
            assert digest(ours if len(ours) > 1 else ours[0]) == expected, fields
            exact += 1
    assert exact >= 0.95 * served > 100


@pytest.mark.parametrize("name", SETUPS)
def test_token_ids_equal_the_recorded_ones(tmp_path, name):
    model = SETUPS[name].model(SETUPS[name].write(tmp_path))
    compare(model, cases(0), json.loads(DIGESTS.read_text())[name].split())


@pytest.fixture(scope="module")
def ask():
    with real_reader() as ask:
        yield ask


@pytest.mark.skipif(not SGLANG, reason="set PREFIXROUTE_TEST_SGLANG to a Python that has SGLang")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SETUPS)
def test_token_ids_and_probes_equal_those_of_the_installed_sglang(ask, tmp_path, name):
    setup, others = SETUPS[name], cases(1)
    model = setup.model(setup.write(tmp_path))
    compare(model, others, map(digest, ask(tmp_path, setup.flags, others)))
    probes = model.probes()
    answers = ask(tmp_path, setup.flags, [("tokenize", probe) for probe in probes.values()])
    assert answers == [model.probe_ids(name) for name in probes]
