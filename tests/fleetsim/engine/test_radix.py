"""The fake SGLang's cache and events, held to recordings of the real one."""

import base64
import json
import math
import re

import msgspec
import numpy as np

from fleetsim.engine.block_cache import block_hashes
from fleetsim.engine.job import EngineSettings, Job
from fleetsim.engine.radix import RadixEngine
from fleetsim.server import FakeSettings
from fleetsim.server.sglang.wire import encode_pages
from tests.recordings import SGLANG_FOLDER


def job_of(step, page):
    body, prompt = step["body"], step["prompt_token_ids"]
    tokens = np.array(prompt + step["output_token_ids"], np.uint32)
    line = 1 << 64 if body.get("extra_key") else 0
    hashes = [line | each for each in block_hashes(tokens, page, salt=body.get("cache_salt"))]
    return Job(
        tokens,
        len(prompt),
        hashes,
        salt=body.get("cache_salt"),
        reads_cache=body.get("logprob_start_len") != 0,
        session_id=body.get("session_id"),
    )


class Pages:
    """Lists what a stream says of each page. A hash is replaced by the order in which it first came."""

    def __init__(self):
        self.said, self._numbers = [], {None: None}

    def read(self, payload):
        for event in msgspec.msgpack.decode(payload)[1]:
            hashes = [
                self._numbers.setdefault(each, len(self._numbers)) for each in event.pop("block_hashes", ())
            ]
            assert all(-(2**63) <= each < 2**63 for each in self._numbers if each)
            if event["type"] == "BlockStored":
                parents = [self._numbers[event.pop("parent_block_hash")], *hashes]
                tokens = np.reshape(event.pop("token_ids"), (len(hashes), -1)).tolist()
                self.said += [(event, *page) for page in zip(hashes, parents, tokens, strict=False)]
            else:
                self.said.append((event, set(hashes)))


def test_the_fake_hits_stores_and_evicts_as_sglang_did():
    meta, *steps = map(json.loads, (SGLANG_FOLDER / "evictions.jsonl").read_text().splitlines())
    page, chunk = meta["page_size"], int(re.search(r"prefill-size (\d+)", meta["launch_command"])[1])
    engine = RadixEngine(EngineSettings(page, meta["max_total_num_tokens"] // page, max_step_tokens=chunk))
    real, fake = Pages(), Pages()
    for step in steps:
        if step["kind"] == "event":
            real.read(base64.b64decode(step["frames"][2]))
        elif step["kind"] == "reset":
            assert engine.reset_cache()
            fake.read(encode_pages(engine.take_events(), FakeSettings()))
        elif step["kind"] == "request":
            engine.submit(job := job_of(step, page), 0)
            while engine.due < math.inf:
                fake.read(encode_pages(engine.finish_step().events, FakeSettings()))
            assert job.cached_tokens == step["cached_tokens"], step["note"]
        elif step["kind"] == "health":
            break
    assert any(event["type"] == "BlockRemoved" for event, *_ in real.said)
    assert fake.said == real.said
