"""Encodes a chat that ends in an answer to continue. SGLang encodes that text apart from the rest."""

from collections.abc import Sequence

import numpy as np

from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import Part
from scorer.prompts.parts import encode_parts
from scorer.prompts.sglang.tokenizer import special_id
from scorer.prompts.tokenizer.encoder import CHARS_PER_TOKEN, Encoder
from scorer.request import Prompt


def encode_continued(
    parts: Sequence[Part],
    encoder: Encoder,
    add_special_tokens: bool,
    salt: str | None,
    budget: Budget,
    max_chars: int,
    bos_token: str | None,
) -> Prompt:
    """`parts` is the rendered chat, and then the text to continue."""
    head = encode_parts(parts[:1], encoder, add_special_tokens, salt, budget, max_chars)
    chat, answer = map(str, parts)
    if head.unknown_tokens:
        return Prompt(head.tokens, head.unknown_tokens + len(answer) // CHARS_PER_TOKEN)
    tail = encode_parts([answer], encoder, True, salt, budget, max_chars - len(chat))
    has_bos = bos_token is not None and tail.tokens[:1].tobytes() == special_id(encoder, bos_token)
    return Prompt(np.concatenate((head.tokens, tail.tokens[int(has_bos) :])), tail.unknown_tokens)
