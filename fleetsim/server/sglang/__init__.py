"""Where the fake SGLang differs from the fake vLLM."""
