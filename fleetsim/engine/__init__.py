"""A model of vLLM's scheduler and KV cache, for the fake server and the simulator."""
