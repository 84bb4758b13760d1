"""Chats about images, recorded from SmolVLM on a real vLLM, from their bodies to our predictions."""

import base64
import json

import pytest

from extproc.engines.vllm.kv_wire import decode_batch
from scorer import Candidates, Router
from scorer.prompts import Model, ModelSettings, parse_body
from tests.recordings import DATA, records, write_tokenizer

META, *STEPS = records("smolvlm", DATA / "image-recording")
WITH_A_NEW_IMAGE = {
    *("first sight", "changed image", "second image", "adjacent images", "uuid", "two open requests"),
    *("last block never filled", "last block never filled, then a question"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    write_tokenizer(folder, META["model"])
    return Model.load(ModelSettings(name=META["model"], tokenizer=str(folder)))


def replay(model, tagged):
    """Yields each request's record, what we read of it, and the cached tokens that we predicted."""
    router = Router()
    holder = router.add_holder("engine:8000", model.name)
    bookings = []
    for step in STEPS:
        if step["kind"] == "request":
            request = model.read(parse_body("/v1/chat/completions", json.dumps(step["body"]).encode()))
            request.session_id = step["session_id"] if tagged else None
            decision = router.decide(request, Candidates([holder]), 0)
            bookings.append(router.book(decision, 0))
            yield step, decision.request, decision.cached_tokens(holder)
        elif step["kind"] == "event":
            events = decode_batch(base64.b64decode(step["frames"][2])).events
            for event in events:
                if not tagged and hasattr(event, "session_id"):
                    event.session_id = None
            assert router.apply(holder, events, 0).orphaned == 0
        else:
            while bookings:
                router.release(bookings.pop())


def test_every_request_is_predicted_exactly(model):
    through_images = 0
    for step, request, predicted in replay(model, tagged=True):
        assert predicted == step["cached_tokens"], step["name"]
        prompt = request.prompts[-1]
        assert bool(prompt.unknown_tokens) == (step["name"] in WITH_A_NEW_IMAGE), step["name"]
        if not prompt.unknown_tokens:
            # Only the two ids that carry an image's mark differ from vLLM's.
            assert (prompt.tokens != step["prompt_token_ids"]).sum() == 2 * len(prompt.media)
            through_images += predicted > len(prompt.before_media) + 64
    assert through_images >= 12


def test_without_session_ids_only_the_two_open_requests_are_not_learned(model):
    missed = [
        (step["name"], predicted < step["cached_tokens"])
        for step, _, predicted in replay(model, tagged=False)
        if predicted != step["cached_tokens"]
    ]
    assert missed == [("one of the two, repeated", True)] * 2
