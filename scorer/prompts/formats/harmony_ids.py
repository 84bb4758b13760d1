"""The ids in gpt-oss's vocabulary that give a Harmony prompt its structure. They need no library."""

import numpy as np

from scorer.request import TokenIds

CHANNEL, START, END, MESSAGE, CALL = 200005, 200006, 200007, 200008, 200012
EFFORTS = {"low": 4465, "medium": 14093, "high": 1932}
"""The id of each effort's name with a space before it."""
_EFFORT_LABEL = [30377, 289, 25]  # "Reasoning:"


def with_effort(ids: TokenIds, effort: str) -> TokenIds:
    """Set the reasoning effort in a prompt's system message. vLLM 0.33's /tokenize has no field for it."""
    system = ids[: np.argmax(ids == END)]
    for at in reversed(np.flatnonzero(system == EFFORTS["medium"])):
        if effort in EFFORTS and system[at - len(_EFFORT_LABEL) : at].tolist() == _EFFORT_LABEL:
            ids = ids.copy()
            ids[at] = EFFORTS[effort]
            break
    return ids
