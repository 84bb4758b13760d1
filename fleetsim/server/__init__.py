"""A fake vLLM or SGLang server. `python -m fleetsim.server --help` lists its flags."""

from fleetsim.server.app import FakeVllm
from fleetsim.server.settings import FakeSettings
from fleetsim.server.sglang.app import FakeSglang

__all__ = ["FakeSettings", "FakeVllm", "fake_server"]


def fake_server(settings: FakeSettings) -> FakeVllm:
    """Returns a server of the kind that the settings name. It is not started yet."""
    return FakeSglang(settings) if settings.kind == "sglang" else FakeVllm(settings)
