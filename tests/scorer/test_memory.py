"""A request's own count of its bytes, against what keeping it really takes."""

import tracemalloc

import numpy as np
import pytest

from scorer import Candidates, Prompt, Request, Router
from scorer.request import MediaItem


def ids(count):
    return np.zeros(count, np.uint32)


REQUESTS = {
    "long prompt": lambda: Request("m", (Prompt(ids(100_000)),)),
    "many prompts": lambda: Request("m", tuple(Prompt(ids(1)) for _ in range(4096))),
    "truncated": lambda: Request("m", (Prompt(np.frombuffer(ids(100_000).tobytes(), np.uint32)[:20]),)),
    "media": lambda: Request("m", (Prompt(ids(20), 1, (MediaItem(1, ids(100_000)),)),)),
    "two engines": lambda: Request("m", (Prompt(ids(20)),), readings=((1, REQUESTS["long prompt"]()),)),
    "session id": lambda: Request("m", (Prompt(ids(20)),), session_id="😀".ljust(100_000)),
    "salt": lambda: Request("m", (Prompt(ids(20)),), salt="好".ljust(100_000)),
    "adapter": lambda: Request("m", (Prompt(ids(20)),), adapter="a".ljust(100_000)),
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_request_counts_all_that_it_keeps_alive(kind):
    tracemalloc.start()
    try:
        request = REQUESTS[kind]()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.9 * held < request.kept_bytes < 3 * held


def test_bookings_keep_no_more_than_their_bound_of_long_session_ids():
    router = Router()
    candidates = Candidates([router.add_holder("pod:1", "m")])
    tracemalloc.start()
    try:
        for number in range(100):
            request = Request("m", (Prompt(ids(100) + number),), session_id="😀".ljust(500_000))
            router.release(router.book(router.decide(request, candidates, 0), 0))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 32 << 20 < held < 70 << 20
