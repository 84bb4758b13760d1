"""The `paths` setting, as routes of the shipped Envoy.

Envoy normalises a path first, then matches it against a list, and sends on the path that it matched. A
spelling that is not on the list gets 404, so nothing depends on how an engine would have read it.
"""

import json
from collections.abc import Sequence
from typing import Any

from extproc.pipeline.paths import NOT_SERVED, Conditions, refusals


def normalisation(paths: Sequence[str]) -> dict[str, Any]:
    """Settings of Envoy's connection manager. An open door leaves each path as the client wrote it."""
    return {} if "all" in paths else {"normalize_path": True, "merge_slashes": True}


def refusing_routes(paths: Sequence[str]) -> list[dict[str, Any]]:
    """The routes that answer 404. They go ahead of all others."""
    return [_not_found(conditions) for conditions in refusals(paths)]


def _not_found(conditions: Conditions) -> dict[str, Any]:
    # Envoy limits the size of a regex. The literal text after a leading ^ does not count towards it.
    headers = [
        {"name": ":path", "string_match": {"safe_regex": {"regex": f"^{each}"}}, "invert_match": not wanted}
        for each, wanted in conditions
    ]
    error = {"error": {"message": NOT_SERVED, "type": "invalid_request_error", "code": "path_not_served"}}
    return {
        "match": {"prefix": "/", "headers": headers},
        "direct_response": {"status": 404, "body": {"inline_string": json.dumps(error)}},
        "response_headers_to_add": [
            {
                "header": {"key": "content-type", "value": "application/json"},
                "append_action": "OVERWRITE_IF_EXISTS_OR_ADD",
            }
        ],
    }
