"""Explains why our ids for one of our own probes differ from an engine's."""

import json
import re
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import NamedTuple

from scorer.prompts.engine import format_of_ids
from scorer.prompts.model import Model

_IDS_BEFORE, _IDS_AFTER = 6, 8
_OPENING_CHARS = 40
_TOKENIZER = (
    "set `tokenizer` and `revision` as vLLM's --tokenizer and --tokenizer-revision, or set `tokenizer` to a "
    "folder saved from the engine's own environment (docs/tokenization.md)"
)
_TEMPLATE = "set `chat_template` as vLLM's --chat-template"
_MODE = "set `tokenizer_mode` as vLLM's --tokenizer-mode"
_KWARGS = "set `default_chat_template_kwargs` as vLLM's --default-chat-template-kwargs"
_CONTENT_FORMAT = "set `chat_template_content_format` as vLLM's --chat-template-content-format"
_EXCLUDE_TOOLS = "set `exclude_tools_when_tool_choice_none` as vLLM's flag of that name"
_DATE = "give all engines one time zone and one VLLM_SYSTEM_START_DATE"
_RENDER_ROUTE = "start vLLM with --enable-scale-out"
_ENGINE = "set `tokenize: engine`"
# None stands for a setting that SGLang has no flag for.
_FOR_SGLANG: dict[str, str | None] = {
    _TOKENIZER: (
        "set `tokenizer` and `revision` as SGLang's --tokenizer-path and --revision, or set `tokenizer` to a "
        "folder saved from the engine's own environment (docs/tokenization.md)"
    ),
    _TEMPLATE: "set `chat_template` as SGLang's --chat-template or --hf-chat-template-name",
    _KWARGS: "set `default_chat_template_kwargs` as SGLang's --default-chat-template-kwargs",
    _DATE: "give all engines one time zone",
    _RENDER_ROUTE: "use an SGLang whose /tokenize takes a whole chat",
    **dict.fromkeys((_MODE, _CONTENT_FORMAT, _EXCLUDE_TOOLS)),
}


class Mismatch(NamedTuple):
    place: str
    """The text at which the two prompts part."""
    fix: str
    """The things to try, with the likeliest first."""


def explain_mismatch(
    model: Model, name: str, ours: Sequence[int], theirs: Sequence[int], differing: Collection[str]
) -> Mismatch:
    """`differing` names all the probes that differ on that engine. `theirs` is empty if it gave no ids."""
    same = next((at for at, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), len(ours))
    before, our_next, their_next = (
        json.dumps(model.decode(ids), ensure_ascii=False)
        for ids in (
            ours[max(same - _IDS_BEFORE, 0) : same],
            ours[same : same + _IDS_AFTER],
            theirs[same : same + _IDS_AFTER],
        )
    )
    place = f"at token {same}, after {before}, we have {our_next} and the engine has {their_next}"
    fixes = _fixes(model, name, ours, theirs, same, differing)
    if model.engine_kind == "sglang":
        fixes = [advice for fix in fixes if (advice := _FOR_SGLANG.get(fix, fix))]
    return Mismatch(place, "; else ".join(dict.fromkeys(fixes)))


def _fixes(
    model: Model, name: str, ours: Sequence[int], theirs: Sequence[int], same: int, differing: Collection[str]
) -> list[str]:
    if model.settings.tokenize == "engine":
        return [_RENDER_ROUTE, _EXCLUDE_TOOLS]
    our_text, their_text = model.decode(ours), model.decode(theirs)
    renderer = _TEMPLATE if model.format == "hf" else _MODE
    their_format = format_of_ids(theirs)
    if their_format not in (None, model.format):
        return [f"set `tokenizer_mode: {their_format}`", renderer, _ENGINE]
    if "awkward" in differing or our_text == their_text:
        return [*[_MODE] * (model.format == "mistral"), _TOKENIZER, _ENGINE]
    if model.prints_date and re.sub(r"\d", "", our_text) == re.sub(r"\d", "", their_text):
        return [_DATE]
    # Switches such as `enable_thinking` mostly change only the opening of the answer.
    if model.format.startswith("deepseek") or (theirs and len(model.decode(ours[same:])) <= _OPENING_CHARS):
        return [_KWARGS, renderer, _ENGINE]
    if "plain" not in differing and name == "multi_turn" and model.format == "hf":
        return [_CONTENT_FORMAT, renderer, _ENGINE]
    if name == "chat" and not differing:
        return [_EXCLUDE_TOOLS, renderer, _ENGINE]
    return [renderer, _KWARGS, _ENGINE]
