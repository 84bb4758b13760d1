"""Which requests may reach the engines: the `paths` setting, as patterns for Envoy and for the router."""

import re
from collections.abc import Sequence

from extproc.pipeline.request import Refused

INFERENCE_PATHS = (
    # Envoy stops at the first match, so the common paths lead.
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/generate",
    "/inference/v1/generate",
    "/health",
    "/v1/models",
    "/v1/models/**",
    "/v1/responses/**",
    "/v1/messages/count_tokens",
    "/v1/chat/completions/batch",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/audio/speech",
    "/v1/realtime",
    "/v1/score",
    "/v1/rerank",
    "/v1/classify",
    "/v2/rerank",
    "/v2/embed",
)
"""An engine's `--api-key` guards all of these that it has, but `/health`. Only SGLang has `/generate`.

vLLM's key does not guard `/invocations`, `/score` or `/tokenize`.
"""

NOT_SERVED = "This path is not served here. The `paths` setting of prefixroute lists those that are."

_RENDER_PATH = "/v1/responses/render"
"""Not an inference API, although it looks like the path of a stored response."""
_SEGMENT = "[A-Za-z0-9_.~:@=+-]+"
"""It has no `%`, because an engine would decode `%2F` into a slash after the path was matched."""
_WILDCARDS = {"*": _SEGMENT, "**": f"{_SEGMENT}(/{_SEGMENT})*"}

Conditions = list[tuple[str, bool]]
"""Patterns, each with whether a path must match it."""


def refusals(paths: Sequence[str]) -> list[Conditions]:
    """A path is refused if it meets all the conditions of one entry."""
    if "all" in paths:
        return []
    listed = [(_pattern(path), False) for path in dict.fromkeys(paths) if path != "inference"]
    if "inference" not in paths:
        return [listed]
    inference = [(_pattern(path), False) for path in INFERENCE_PATHS]
    return [[*inference, *listed], [(_pattern(_RENDER_PATH), True), *listed]]


def _pattern(path: str) -> str:
    segments = (_WILDCARDS.get(segment) or re.escape(segment) for segment in path.rstrip("/").split("/"))
    return f"{'/'.join(segments)}/?(\\?.*)?"


class PathCheck:
    """Stands in for the shipped Envoy's routes behind another proxy.

    A gateway strips a route's prefix only after it has called us, so a path may have any prefix here.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        prefix = f"(/{_SEGMENT}){{0,8}}?"
        self._refusals = [
            [(re.compile(prefix + pattern), must_match) for pattern, must_match in conditions]
            for conditions in refusals(paths)
        ]

    def check(self, path: str) -> None:
        for conditions in self._refusals:
            goes_up = "/../" in path.partition("?")[0] + "/"
            if goes_up or all(bool(each.fullmatch(path)) == must_match for each, must_match in conditions):
                raise Refused(404, "path_not_served", NOT_SERVED)
