"""The two ways in which proxies show a body to the router."""

from tests.e2e.clients import ext_proc_of

MODES = ("buffered", "duplex")


def full_duplex(document):
    """Changes the shipped config to the body modes that gateways use."""
    _, ext_proc = ext_proc_of(document)
    ext_proc["allow_mode_override"] = False
    ext_proc["processing_mode"] = {
        f"{side}_{part}_mode": "FULL_DUPLEX_STREAMED" if part == "body" else "SEND"
        for side in ("request", "response")
        for part in ("header", "body", "trailer")
    }


def start_envoys(stack, router):
    return {"buffered": stack.start_envoy(router), "duplex": stack.start_envoy(router, edit=full_duplex)}
