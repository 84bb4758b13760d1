"""A fake vLLM server. `python -m fleetsim.server --help` lists its flags."""

from fleetsim.server.app import FakeVllm
from fleetsim.server.settings import FakeSettings

__all__ = ["FakeSettings", "FakeVllm"]
