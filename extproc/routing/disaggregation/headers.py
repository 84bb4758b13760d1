"""The request headers that concern a split."""

PREFILLER_HEADERS = ("x-prefiller-host-port", "x-llm-d-prefiller-host-port")
"""Each release of llm-d's sidecar reads one of these."""

HOST_HEADERS = (
    *PREFILLER_HEADERS,
    *(
        f"{prefix}{name}"
        for name in ("encoder-hosts-ports", "kv-cache-source-host-port", "data-parallel-host-port")
        for prefix in ("x-", "x-llm-d-")
    ),
    "x-override-bootstrap-host",
    "x-override-bootstrap-port",
    "x-override-bootstrap-room",
    "x-override-disagg-prefill-dp-rank",
    # With this one, SGLang would unpack a body whose fields we have not seen.
    "x-body-compressed",
)
"""A sidecar or an engine dials the host that these name, so no client may set them."""

PASSED_ON_HEADERS = frozenset(
    ("x-api-key", "api-key", "anthropic-version", "anthropic-beta", "x-vllm-priority", "x-override-priority")
)
"""What a prefiller gets of the client's headers, beside `Authorization`, the ids and the trace context."""
