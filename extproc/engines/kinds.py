"""What holds for a kind of engine before any has been asked. The config reads it, so it imports nothing."""

from typing import Literal, NamedTuple

EngineKind = Literal["vllm", "sglang", "other"]

DEFAULT_KIND: EngineKind = "vllm"
HEALTH_PATH = "/health"


class Kind(NamedTuple):
    title: str
    health_path: str = HEALTH_PATH
    checks_model: bool = False
    """Whether it answers 404 to a request for another model. If not, it answers with its own."""
    has_fixed_roles: bool = False
    """Whether a role is fixed at an engine's start, so that a decoder refuses a request that is not split."""


KINDS: dict[EngineKind, Kind] = {
    "vllm": Kind("vLLM", checks_model=True),
    # Its /health generates a token.
    "sglang": Kind("SGLang", health_path="/ready", has_fixed_roles=True),
    "other": Kind("neither vLLM nor SGLang"),
}
