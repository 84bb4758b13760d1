"""Which requests the shipped Envoy lets through to the engines: the `paths` setting, as Envoy routes.

Envoy normalises a path first, then matches it against a list, and sends on the path that it matched. A
spelling that is not on the list gets 404, so nothing depends on how an engine would have read it.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

INFERENCE_PATHS = (
    # Envoy stops at the first match, so the common paths lead.
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/generate",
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
"""An engine's `--api-key` guards all of these that it has. Only SGLang has `/generate`.

vLLM's key does not guard `/invocations`, `/score` or `/tokenize`.
"""

OPEN_DOOR_WARNING = (
    "Warning: the config has no `paths`, so clients can reach every route of the engines, also those that "
    "--api-key does not guard, such as /invocations and /metrics. Set `paths: inference`, or `paths: all` "
    "to keep them open."
)

_RENDER_PATH = "/v1/responses/render"
"""Not an inference API, although it looks like the path of a stored response."""
_SEGMENT = "[A-Za-z0-9_.~:@=+-]+"
"""It has no `%`, because an engine would decode `%2F` into a slash after Envoy has matched the path."""
_WILDCARDS = {"*": _SEGMENT, "**": f"{_SEGMENT}(/{_SEGMENT})*"}


def is_open(paths: Sequence[str] | None) -> bool:
    return paths is None or "all" in paths


def normalisation(paths: Sequence[str] | None) -> dict[str, Any]:
    """Settings of Envoy's connection manager. An open door leaves each path as the client wrote it."""
    return {} if is_open(paths) else {"normalize_path": True, "merge_slashes": True}


def refusals(paths: Sequence[str] | None) -> list[dict[str, Any]]:
    """The routes that answer 404. They go ahead of all others."""
    if paths is None or is_open(paths):
        return []
    listed = [path for path in paths if path != "inference"]
    allowed = [*INFERENCE_PATHS, *listed] if "inference" in paths else listed
    # A route matches when all its conditions hold, so this one matches a path that is none of the allowed.
    conditions = [[_path_is(path, False) for path in dict.fromkeys(allowed)]]
    if "inference" in paths:
        conditions.append([_path_is(_RENDER_PATH, True), *(_path_is(path, False) for path in listed)])
    return [_not_found(each) for each in conditions]


def _path_is(path: str, is_wanted: bool) -> dict[str, Any]:
    segments = (_WILDCARDS.get(segment) or re.escape(segment) for segment in path.rstrip("/").split("/"))
    # Envoy limits the size of a regex. The literal text after a leading ^ does not count towards it.
    regex = f"^{'/'.join(segments)}/?(\\?.*)?"
    return {"name": ":path", "string_match": {"safe_regex": {"regex": regex}}, "invert_match": not is_wanted}


def _not_found(conditions: list[dict[str, Any]]) -> dict[str, Any]:
    message = "This path is not served here. The `paths` setting of prefixroute lists those that are."
    error = {"error": {"message": message, "type": "invalid_request_error", "code": "path_not_served"}}
    return {
        "match": {"prefix": "/", "headers": conditions},
        "direct_response": {"status": 404, "body": {"inline_string": json.dumps(error)}},
        "response_headers_to_add": [
            {
                "header": {"key": "content-type", "value": "application/json"},
                "append_action": "OVERWRITE_IF_EXISTS_OR_ADD",
            }
        ],
    }
