"""Requests and events made from plain token ids."""

import hashlib

import numpy as np

from scorer import Prompt, Request, Stored

MODEL = "tiny"


def ids(count, start=0):
    return list(range(start + 10, start + 10 + count))


def request_of(*prompts, model=MODEL, **details):
    return Request(model, tuple(Prompt(np.array(each, np.uint32)) for each in prompts), **details)


def hashes_of(tokens, size=16, seed=""):
    """An engine's own hashes: chained, and nothing like our keys."""
    hashes, state = [], hashlib.sha256(seed.encode())
    for start in range(0, len(tokens) - size + 1, size):
        state.update(repr(list(tokens[start : start + size])).encode())
        hashes.append(int.from_bytes(state.digest()[-8:]))
    return hashes


def stored(tokens, first=0, end=None, size=16, seed="", **details):
    """Announces blocks `first` to `end` of the tokens."""
    hashes = hashes_of(tokens, size, seed)
    end = len(hashes) if end is None else end
    content = np.array(tokens[first * size : end * size], np.uint32).tobytes()
    return Stored(hashes[first:end], hashes[first - 1] if first else None, content, size, **details)
