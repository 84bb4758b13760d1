"""Shortens a prompt as vLLM does for `truncate_prompt_tokens`."""

import numpy as np

from scorer.prompts.apis.options import Options
from scorer.request import Prompt


def truncate(
    prompt: Prompt,
    options: Options,
    pooling: bool,
    max_model_len: int | None,
    specials: tuple[int, int],
    release: tuple[int, int],
) -> Prompt:
    """`specials` counts the ids that the tokenizer put before and after the text."""
    keep = options.truncate_prompt_tokens
    if keep == -1:
        keep = max_model_len and max_model_len - options.leaves_room_for_output
    if keep is None or prompt.length <= keep:
        return prompt
    # The special tokens stay, unless vLLM slices the ids: with a side, before 0.36 or in a prompt with media.
    is_sliced = options.truncation_side and (release < (0, 36) or prompt.media)
    before, after = (0, 0) if is_sliced or keep < sum(specials) else specials
    tokens = prompt.tokens
    if (options.truncation_side or ("right" if pooling else "left")) == "left":
        if prompt.unknown_tokens:
            return Prompt(tokens[:before], keep - before)
        return Prompt(np.concatenate((tokens[:before], tokens[len(tokens) - keep + before :])))
    if prompt.unknown_tokens:
        head = tokens[: keep - after]
        return Prompt(head, keep - len(head))
    return Prompt(np.concatenate((tokens[: keep - after], tokens[len(tokens) - after :])))
