"""vLLM's NIXL handshake: the prefiller answers first, and its answer tells the decoder where to pull from."""

import msgspec

from extproc.engines.body import Changes, edited, members
from extproc.engines.calls import EngineError
from scorer.prompts import Api

FIELD = "kv_transfer_params"
PREFILL_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
# A million tokens have about half a megabyte of block ids.
_MAX_PARAMS_BYTES = 4 << 20


class _PrefillAnswer(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


class _Offer(msgspec.Struct):
    do_remote_prefill: bool


def _own_params(edits: Changes) -> Changes:
    """Our own parameters among a request's edits, such as its token ids. Both legs must keep them."""
    params = edits.get(FIELD)
    return params if isinstance(params, dict) else {}


def prefill_changes(body: bytes, api: Api | None, edits: Changes) -> Changes:
    """Asks for one token, and for the prompt's blocks to be kept."""
    changes: dict[str, object] = {"stream": False, "stream_options": None, "min_tokens": None}
    if api is Api.RESPONSES:
        changes |= {"max_output_tokens": 1, "store": False}
    elif api is Api.TOKENS:
        given = bytes((members(body) or {}).get("sampling_params", b""))
        sampling = edited(given, {"max_tokens": 1, "min_tokens": None})
        changes["sampling_params"] = sampling and msgspec.Raw(sampling)
    else:
        changes["max_tokens"] = 1
        if "max_completion_tokens" in (members(body) or ()):
            changes["max_completion_tokens"] = 1
    return changes | {FIELD: {**PREFILL_PARAMS, **_own_params(edits)}}


def decoder_fields(answer: bytes, edits: Changes) -> dict[str, object]:
    """Each release adds parameters, so the prefiller's are copied whole."""
    try:
        params = msgspec.json.decode(answer, type=_PrefillAnswer).kv_transfer_params
        if len(params) <= _MAX_PARAMS_BYTES and msgspec.json.decode(params, type=_Offer).do_remote_prefill:
            merged = (own := _own_params(edits)) and edited(bytes(params), own)
            return {FIELD: msgspec.Raw(merged) if merged else params}
    except (msgspec.MsgspecError, ValueError, RecursionError):
        pass
    raise EngineError(f"the answer has no usable {FIELD}; start the engine with the NixlConnector", 200)
