"""Disaggregated prefill between fake engines: vLLM's and SGLang's handshakes, and llm-d's sidecar."""
